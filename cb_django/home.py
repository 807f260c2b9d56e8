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
from cb_core.deferred import DeferredHome
from cb_core.fleet import announcer
from cb_core.home import Home
from cb_core.listeners import SIGNAL_NAMES, tell_receiver
from cb_core.process import locked
from cb_core.routes import Routes
from cb_core.worker import Worker
from cb_django import conf, isolation, parking, signals, threads

log = logging.getLogger("breakerboard")


class ProjectBreakers(DeferredHome):
    def __init__(self) -> None:
        super().__init__()
        self._registry: Registry | None = None
        self._testing = False
        self._routes = Routes(self, None)

    def _worker(self) -> Worker:
        if not self._testing and conf.under_test():
            self._testing = True  # For good: code that runs after the tests is theirs too.
            if self._registry:
                log.warning("Tests have begun, so this process uses TEST_STORE until it ends.")
            self._unbind()
            isolation.install()
        registry = self._registry
        if registry is None:
            # Outside the lock, since reading the settings may import the project's modules.
            made = Registry(**conf.registry_arguments(testing=self._testing))
            made._worker().lot.around_replay = parking.like_a_request
            routes = Routes(made, conf.read().get("routes"))
            with locked():
                if self._registry is None:
                    self._attach(made)
                    self._registry, self._routes = made, routes
                registry = self._registry
        return registry._worker()

    def _bound_routes(self) -> Routes:
        self._worker()
        return self._routes

    def _unbind(self) -> None:
        with locked():
            registry, self._registry = self._registry, None
            if registry is None:
                return
            self._detach(registry)
        registry._worker().retire()

    def _recipe(self) -> Callable[[], Home]:
        return _project_breakers


breakers = ProjectBreakers()


def _project_breakers() -> Home:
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
