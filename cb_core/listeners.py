"""Deliver events to listeners, on the caller's thread, without letting them hurt the call."""

import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar

from cb_core.errors import ConfigError
from cb_core.events import (
    CallFailed,
    CallRejected,
    Event,
    FallbackUsed,
    SettingsChanged,
    StateChanged,
)
from cb_core.process import locked
from cb_core.text import describe, quoted

log = logging.getLogger("breakerboard")

Listener = Callable[[Event], object]

# The name of each event's signal, in Django and in Flask.
SIGNAL_NAMES: dict[type[Event], str] = {
    StateChanged: "state_changed",
    CallFailed: "call_failed",
    CallRejected: "call_rejected",
    FallbackUsed: "fallback_used",
    SettingsChanged: "settings_changed",
}

_delivering = ContextVar("breakerboard_delivering", default=False)


class Listeners:
    def __init__(self) -> None:
        self._all: tuple[Listener, ...] = ()

    def add(self, listener: Listener) -> None:
        if not callable(listener) or inspect.iscoroutinefunction(listener):
            raise ConfigError(f"A listener must be a plain function, not {quoted(listener)}.")
        with locked():
            if listener not in self._all:
                self._all = (*self._all, listener)

    def remove(self, listener: Listener) -> None:
        with locked():
            self._all = tuple(other for other in self._all if other != listener)

    def emit(self, event: Event) -> None:
        # A listener that reports each refusal through a refused call would never end.
        if not self._all or (
            _delivering.get() and isinstance(event, CallFailed | CallRejected | FallbackUsed)
        ):
            return
        token = _delivering.set(True)
        try:
            self.forward(event)
        finally:
            _delivering.reset(token)

    def forward(self, event: Event) -> None:
        """Deliver an event that another set of listeners is emitting."""
        for listener in self._all:
            try:
                listener(event)
            except Exception as error:
                log_bug(f"A listener of breaker {event.name!r}", error)


def log_bug(culprit: str, error: BaseException) -> None:
    """Log an error in a user's callback.

    There is no traceback: it would print the dependency's own exception, secrets and all, as the
    context of this one.
    """
    place = ""
    trace = error.__traceback__
    while trace:
        place = f" at {trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}"
        trace = trace.tb_next
    log.error("%s raised %s%s", culprit, describe(error), place)
