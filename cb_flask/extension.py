"""The extension: one registry for each app, found from the app context."""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from flask import Blueprint, Flask, current_app, has_app_context, request_started

from cb_core import ConfigError, Event, Registry
from cb_core.events import SIGNAL_NAMES, Listener, tell_receiver
from cb_core.features.parking import Parking
from cb_core.incoming.routes import Routes
from cb_core.operator.dashboard.monitoring import read_token
from cb_core.registry.deferred import DeferredRegistry, read_settings
from cb_core.stores.sqlite import SQLiteStore
from cb_core.util.process import under_pytest
from cb_core.worker.wiring import Worker
from cb_flask import checks, cli, config, dashboard, errors, routes, signals
from cb_flask.config import EXTRA, PREFIX
from cb_flask.dashboard import Authorize

KEY = "circuit_breakers"
_PENDING_SETUP = "breakerboard.pending_setup"  # In the app's extensions, until its first request.


class NoAppError(ConfigError, RuntimeError):
    """It is a `RuntimeError` too, as Flask's own error outside an app context is."""


class _InstanceFile(SQLiteStore):
    durable = False  # In a container, each deploy begins with an empty instance folder.


class CircuitBreakers(DeferredRegistry):
    def __init__(self, app: Flask | None = None) -> None:
        super().__init__()
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Read the app's config, and add its routes' breakers, the 503 and `flask breakers`."""
        registry = app.extensions.get(KEY)
        if registry is None:
            arguments = _settings(app)
            config.watch(app)
            given, outgoing = arguments.pop("routes", None), arguments.pop("outgoing", None)
            app.extensions[dashboard.TOKEN_KEY] = read_token(arguments.pop("monitor_token", None))
            registry = Registry(**arguments)
            registry._park_store_line = f'app.config["{PREFIX}PARK_STORE"] = "{{}}"'
            protected = Routes(registry, given or None)
            if outgoing is not None:
                _instrument(app, registry, outgoing)
            if protected.all:
                routes.install(app, protected)
            registry._listeners.add(_signal_sender(app))
            Parking.of(registry._worker()).queue.around_replay = _context_maker(app)
            errors.install(app)
            app.extensions[_PENDING_SETUP] = protected, threading.Lock()
            request_started.connect(_finish_setting_up, app)
            app.cli.add_command(cli.command_for(registry))
            app.extensions[KEY] = registry
        self._attach(registry)

    def dashboard(self, authorize: Authorize | None = None) -> Blueprint:
        """Return the dashboard as a blueprint, at /breakers/ unless it is given a prefix.

        `authorize` is called with "view", "change", "arguments" or "inject", and returns the
        operator's name if they may.
        """
        return dashboard.blueprint(self, authorize)

    def _worker(self) -> Worker:
        registry = current_app.extensions.get(KEY) if has_app_context() else None
        if isinstance(registry, Registry) and registry in self._registries:
            return registry._worker()
        registries = self._registries
        latest = max((each._recency for each in registries), default=None)
        registries = [each for each in registries if each._recency == latest]
        if len(registries) == 1:
            return registries[0]._worker()
        if registries:
            raise NoAppError(
                f"These breakers serve {len(registries)} apps. "
                "Make the call inside `with app.app_context():` to say which."
            )
        raise NoAppError(
            "These breakers have no app yet. Call init_app(app) before the first call."
        )


def _instrument(app: Flask, registry: Registry, given: object) -> None:
    """For as long as the app lives, protect the requests that no other app's context makes."""
    from cb_core.outgoing.hooks import Instrumented
    from cb_core.outgoing.patterns import Outgoing

    outgoing = Outgoing(registry, given)
    outgoing.declare(registry)
    outgoing.applies = lambda: not has_app_context() or current_app.extensions.get(KEY) is registry
    weakref.finalize(app, Instrumented(outgoing).__exit__).atexit = False


def _finish_setting_up(app: Flask, **extra: Any) -> None:
    """Do what must wait for the app's first request, after which it gains no view or handler."""
    if pending := app.extensions.get(_PENDING_SETUP):
        protected, lock = pending
        with lock:  # Other first requests wait here.
            if _PENDING_SETUP not in app.extensions:
                return
            errors.watch_handlers(app)
            del app.extensions[_PENDING_SETUP]
        request_started.disconnect(_finish_setting_up, app)
        checks.warn_of_mistakes(app, app.extensions[KEY], protected)


def _settings(app: Flask) -> dict[str, Any]:
    if PREFIX[:-1] in app.config:
        raise ConfigError(f"Flask takes flat keys, such as {PREFIX}STORE, not one dict.")
    given = {key: value for key, value in app.config.items() if key.upper().startswith(PREFIX)}
    arguments = read_settings(given, prefix=PREFIX, extra=EXTRA)
    if under_pytest():
        arguments.pop("notify", None)  # A test must wake nobody.
    if "store" in arguments:
        return arguments
    if under_pytest() and app.instance_path == app.auto_find_instance_path():
        # That folder is the development server's.
        return {"store": "memory://", "park_store": "memory://", **arguments}
    folder = Path(app.instance_path)
    with suppress(OSError):  # Calls work without it, and the store logs why it cannot be read.
        folder.mkdir(parents=True, exist_ok=True)
    return {**arguments, "store": _InstanceFile(folder / "breakers.db")}


def _context_maker(app: Flask) -> Callable[[], AbstractContextManager[object]]:
    """Give each replayed call an app context of its own, whose end frees its session."""
    app_ref = weakref.ref(app)
    return lambda: alive.app_context() if (alive := app_ref()) else nullcontext()


def _signal_sender(app: Flask) -> Listener:
    app_ref = weakref.ref(app)  # The sync thread must not keep a discarded app alive.

    def send(event: Event) -> None:
        sender = app_ref()
        if sender is None:
            return
        for receiver in getattr(signals, SIGNAL_NAMES[type(event)]).receivers_for(sender):
            # The fleet's transitions come on a thread that has no context.
            with nullcontext() if has_app_context() else sender.app_context():
                tell_receiver(receiver, sender.ensure_sync, sender, event=event)

    return send
