"""The extension: one registry for each app, set up from its config, and found from its context."""

import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import click
from flask import Blueprint, Flask, current_app, has_app_context, request_started
from flask.cli import ScriptInfo, with_appcontext

from cb_core import ConfigError, Event, Registry
from cb_core.calls import decorator
from cb_core.control_room import cli
from cb_core.control_room.monitoring import read_token
from cb_core.events import SIGNAL_NAMES, Listener, tell_receiver
from cb_core.features.exposure import jobs
from cb_core.features.parking import Parking
from cb_core.incoming.routes import Routes
from cb_core.registry.deferred import DeferredRegistry, read_settings, refuse_misnamed
from cb_core.stores.sqlite import SQLiteStore
from cb_core.util.logs import log
from cb_core.util.process import under_pytest
from cb_core.worker.callers import COMMAND
from cb_core.worker.wiring import Worker
from cb_flask import dashboard, hooks, signals
from cb_flask.dashboard import Authorize

# In the app's extensions.
KEY = "circuit_breakers"
_SETUP = "breakerboard.setup"

_PREFIX = "CIRCUIT_BREAKERS_"
_EXTRA = ("ROUTES", "OUTGOING", "MONITOR_TOKEN")  # Besides the arguments of `Registry`.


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
        if KEY not in app.extensions:
            setup = app.extensions[_SETUP] = _Setup(app)
            app.extensions[KEY] = setup.registry
        self._attach(app.extensions[KEY])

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


class _Setup:
    """Sets an app up in two steps, since it may gain views and handlers until its first request."""

    def __init__(self, app: Flask) -> None:
        given = _read_config(app)
        self._as_read = _copied(given)
        app.extensions[dashboard.TOKEN_KEY] = read_token(given.get("monitor_token"))
        registry = self.registry = Registry(**_registry_arguments(app, given))
        registry._park_store_line = f'app.config["{_PREFIX}PARK_STORE"] = "{{}}"'
        self._routes = Routes(registry, given.get("routes") or None)
        if "outgoing" in given:
            _instrument(app, registry, given["outgoing"])
        if self._routes.all or registry._worker().config.max_queue_time:
            hooks.protect_routes(app, registry, self._routes)
        hooks.watch_requests(app)  # Last, so that a route's call ends before its request.
        _watch_commands()
        registry._listeners.add(_signal_sender(app))
        Parking.of(registry._worker()).around_replay = _context_maker(app)
        hooks.answer_rejections(app)
        app.cli.add_command(_command)
        self._lock, self._is_finished = threading.Lock(), False
        request_started.connect(self._finish, app)

    def refuse_late_changes(self, app: Flask) -> None:
        now = _copied(_read_config(app))
        for key in sorted(self._as_read.keys() | now.keys()):
            if self._as_read.get(key) != now.get(key):
                raise ConfigError(
                    f"{_PREFIX}{key.upper()} was set after the breakers had read the config, so it "
                    "would do nothing. Set it before CircuitBreakers(app) or init_app(app)."
                )

    def _finish(self, app: Flask, **extra: Any) -> None:
        with self._lock:  # Other first requests wait here.
            if self._is_finished:
                return
            self.refuse_late_changes(app)
            hooks.watch_handlers(app)
            self._is_finished = True
        request_started.disconnect(self._finish, app)
        for pattern in self._routes.unknown(app.view_functions):
            log.warning("The route %r fits no endpoint, so it protects nothing.", pattern)
        for endpoint, breaker in decorator.registered_unprotected(app.view_functions):
            log.warning(
                "Breaker %r does not protect the view %r, which Flask was given without it. "
                "Put @breakers.protect below @app.route.",
                breaker,
                endpoint,
            )


def _read_config(app: Flask) -> dict[str, Any]:
    if _PREFIX[:-1] in app.config:
        raise ConfigError(f"Flask takes flat keys, such as {_PREFIX}STORE, not one dict.")
    ours = {name: value for name, value in app.config.items() if name.upper().startswith(_PREFIX)}
    others = {name: value for name, value in app.config.items() if name not in ours}
    given = read_settings(ours, prefix=_PREFIX, extra=_EXTRA)
    refuse_misnamed(others, _EXTRA, given, _PREFIX + "{}")
    return given


def _copied(value: Any) -> Any:
    """Unlike `deepcopy`, leave a Redis client or a function as it is."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value


def _registry_arguments(app: Flask, given: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {key: value for key, value in given.items() if key.upper() not in _EXTRA}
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


def _instrument(app: Flask, registry: Registry, given: object) -> None:
    """For as long as the app lives, protect the requests that no other app's context makes."""
    from cb_core.outgoing.hooks import Instrumented, Outgoing

    outgoing = Outgoing(registry, given)
    outgoing.declare(registry)
    outgoing.applies = lambda: not has_app_context() or current_app.extensions.get(KEY) is registry
    weakref.finalize(app, Instrumented(outgoing).__exit__).atexit = False


@cache  # Once.
def _watch_commands() -> None:
    jobs.watch(click.Command, "invoke", COMMAND, _command_name)


def _command_name(command: click.Command) -> str | None:
    """Name one of the `flask` program's commands. A server that it runs is no job."""
    context = click.get_current_context(silent=True)
    if not (context and context.find_object(ScriptInfo)) or command.name in ("run", "shell"):
        return None
    jobs.watch_tasks()  # It may be a queue's worker.
    return context.command_path.removeprefix(context.find_root().command_path).strip()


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


@click.command(
    "breakers",
    help=cli.DESCRIPTION,
    add_help_option=False,
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
@with_appcontext
def _command(context: click.Context, arguments: tuple[str, ...]) -> None:
    setup = current_app.extensions[_SETUP]
    try:
        setup.refuse_late_changes(current_app)
    except ConfigError as error:  # Or a switch could go to another store than was meant.
        raise click.ClickException(str(error)) from None
    context.exit(cli.main(arguments, setup.registry, prog="flask breakers"))
