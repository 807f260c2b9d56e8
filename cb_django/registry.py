"""The project's breakers: declared at any time, and bound to the settings on first use."""

import logging
import threading
from collections.abc import Callable
from itertools import chain
from typing import Any

from asgiref.sync import async_to_sync
from django.core.signals import setting_changed
from django.db import connections

from cb_core import Event, Registry
from cb_core.events.listeners import SIGNAL_NAMES, tell_receiver
from cb_core.fleet import announcer
from cb_core.http.routes import Routes
from cb_core.registry.base import BaseRegistry, configuring
from cb_core.registry.deferred import DeferredRegistry
from cb_core.runtime.worker import Worker
from cb_django import conf, isolation, parking, signals, threads

log = logging.getLogger("breakerboard")


class ProjectBreakers(DeferredRegistry):
    def __init__(self) -> None:
        super().__init__()
        self._registry: Registry | None = None
        self._testing = self._is_test_runner = False
        self._routes = Routes(self, None)

    def _worker(self) -> Worker:
        if not self._is_test_runner and conf.under_test() != self._testing:
            self._change_stores()
        registry = self._registry
        if registry is None:
            # Outside the lock, since reading the settings may import the project's modules.
            made = Registry(**conf.registry_arguments(testing=self._testing))
            worker, testing = made._worker(), self._testing
            worker.park_queue.around_replay = parking.like_a_request
            worker.table.is_current = lambda: conf.under_test() == testing
            routes = Routes(made, conf.read().get("routes"))
            with configuring():
                if self._registry is None:
                    self._attach(made)
                    self._registry, self._routes = made, routes
                registry = self._registry
        return registry._worker()

    def _change_stores(self) -> None:
        """Go from the real store to the tests' store, or back."""
        with configuring():
            if conf.under_test() == self._testing:
                return  # Another thread has just done it.
            self._testing = testing = not self._testing
            # A runner never goes back: what it runs after the tests, as at exit, is theirs too.
            self._is_test_runner = conf.is_test_runner()
            left = self._take_registry()
        if left:
            if testing:
                log.warning("Tests have begun, so this process uses TEST_STORE until they end.")
            left._was_closed = True  # Or the end of a test would undo its real switches.
            left._worker().retire()
        if testing:
            isolation.install()

    def _bound_routes(self) -> Routes:
        self._worker()
        return self._routes

    def _take_registry(self) -> Registry | None:
        with configuring():
            registry, self._registry = self._registry, None
            if registry:
                self._detach(registry)
        return registry

    def _unbind(self) -> None:
        if registry := self._take_registry():
            registry._worker().retire()

    def _recipe(self) -> Callable[[], BaseRegistry]:
        return _project_breakers


breakers = ProjectBreakers()


def _project_breakers() -> BaseRegistry:
    return breakers


def _send_signal(event: Event) -> None:
    # Not send_robust. It logs a receiver's bug with the dependency's exception, secrets and all,
    # and cannot call an async receiver from an async view.
    signal, sender = getattr(signals, SIGNAL_NAMES[type(event)]), type(event)
    if signal.receivers:
        for receiver in chain(*signal._live_receivers(sender)):
            tell_receiver(receiver, async_to_sync, signal=signal, sender=sender, event=event)
        if threading.current_thread().name == announcer.THREAD_NAME:
            connections.close_all()  # No request ends on that thread to close a receiver's.


def _on_setting_changed(setting: str, **kwargs: Any) -> None:
    if setting == conf.SETTING:
        breakers._unbind()


breakers._listeners.add(_send_signal)
setting_changed.connect(_on_setting_changed)
threads.install()
