"""The project's breakers: declared at any time, and bound to the settings on first use."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from asgiref.sync import async_to_sync
from django.apps import apps
from django.core.signals import setting_changed
from django.db import connections

from cb_core import ConfigError, Event, Registry, features
from cb_core.events import SIGNAL_NAMES, tell_receiver
from cb_core.features.parking import Parking
from cb_core.incoming.routes import Routes
from cb_core.outgoing import CLIENTS, DATABASES, Client
from cb_core.registry.base import BaseRegistry, configuring
from cb_core.registry.deferred import DeferredRegistry
from cb_core.util.logs import log
from cb_core.worker.wiring import Worker
from cb_django import conf, internals, signals, surroundings, threads
from cb_django.store import OrmStore, parking


class ProjectBreakers(DeferredRegistry):
    def __init__(self) -> None:
        super().__init__()
        self._registry: Registry | None = None
        self._testing = self._is_test_runner = False
        self._routes = Routes(self, None)

    def _worker(self) -> Worker:
        if not self._is_test_runner and internals.under_test() != self._testing:
            self._change_stores()
        registry = self._registry
        if registry is None:
            # Outside the lock, since reading the settings may import the project's modules.
            new = Registry(**conf.registry_arguments(testing=self._testing))
            worker, testing = new._worker(), self._testing
            Parking.of(worker).around_replay = parking.closing_broken_connections
            parks_in = worker.config.park_store
            if testing and isinstance(parks_in, OrmStore) and parks_in is not worker.store:
                parks_in.shared = False  # So a test that parks nothing needs no database.
            worker.table.is_current = lambda: internals.under_test() == testing
            routes = Routes(new, conf.read().get("routes"))
            declare_outgoing(new)
            with configuring():
                if self._registry is None:
                    self._attach(new)
                    self._registry, self._routes = new, routes
                registry = self._registry
        return registry._worker()

    def _change_stores(self) -> None:
        """Go from the real store to the tests' store, or back."""
        with configuring():
            if internals.under_test() == self._testing:
                return  # Another thread has just done it.
            self._testing = testing = not self._testing
            # A test runner keeps the tests' store to its end, for exit handlers too.
            self._is_test_runner = internals.is_test_runner()
            previous = self._unbind()
        if previous:
            if testing:
                log.warning("Tests have begun, so this process uses TEST_STORE until they end.")
            previous._was_closed = True  # Or the end of a test would undo its real switches.
            previous._worker().retire()
        if testing:
            internals.isolate_tests()

    def _bound_routes(self) -> Routes:
        self._worker()
        return self._routes

    def _unbind(self) -> Registry | None:
        with configuring():
            registry, self._registry = self._registry, None
            if registry:
                self._detach(registry)
        return registry

    def _recipe(self) -> Callable[[], BaseRegistry]:
        return _project_breakers


breakers = ProjectBreakers()
_outgoing_in_force = ExitStack()


def _project_breakers() -> BaseRegistry:
    return breakers


def declare_outgoing(registry: Registry) -> None:
    """Declared there and not on the project's breakers, its options end when the settings do."""
    if (given := conf.read().get("outgoing")) is not None:
        from cb_core.outgoing.hooks import Outgoing

        Outgoing(registry, given).declare(registry)


def apply_outgoing() -> None:
    """Put the `OUTGOING` setting in force, in place of any earlier one."""
    _outgoing_in_force.close()
    try:
        if not apps.ready:
            conf.check_names()
        if (given := conf.read().get("outgoing")) is not None:
            from cb_core.outgoing.hooks import Instrumented, Outgoing

            _outgoing_in_force.enter_context(Instrumented(Outgoing(breakers, given)))
    except ConfigError as error:
        # A server or a script runs no system checks, so it must not start. A management command
        # goes on to report every mistake, as does a test that has overridden the settings.
        if not (apps.ready or internals.is_management_command()):
            raise
        log.error("The breakers' settings are wrong, so OUTGOING protects nothing. %s", error)


def _send_signal(event: Event) -> None:
    signal, sender = getattr(signals, SIGNAL_NAMES[type(event)]), type(event)
    if signal.receivers:
        for receiver in internals.live_receivers(signal, sender):
            tell_receiver(receiver, async_to_sync, signal=signal, sender=sender, event=event)
        if threading.current_thread().name == "breakerboard-announcer":
            connections.close_all()  # No request ends on that thread to close a receiver's.


def _on_setting_changed(setting: str, **kwargs: Any) -> None:
    if setting == conf.SETTING:
        apply_outgoing()
        if registry := breakers._unbind():
            registry._worker().retire()


CLIENTS["django.db"] = Client("cb_django.backends.connections", DATABASES)
features.MODULES.append("cb_django.backends.cache_generations")
breakers._listeners.add(_send_signal)
setting_changed.connect(_on_setting_changed)
threads.install()
surroundings.install()
