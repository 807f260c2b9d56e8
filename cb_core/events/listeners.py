"""Deliver events to listeners, on the caller's thread, without letting them hurt the call."""

import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from cb_core.errors import ConfigError
from cb_core.events import (
    CallFailed,
    CallRejected,
    CallRetried,
    Event,
    FallbackUsed,
    IncidentEnded,
    IncidentStarted,
    SettingsChanged,
    StateChanged,
)
from cb_core.util import queries
from cb_core.util.event_loops import has_asyncio_loop, in_background
from cb_core.util.logs import Warnings, log_bug
from cb_core.util.process import per_process_lock
from cb_core.util.text import quoted

Listener = Callable[[Event], object]
Receiver = Callable[..., Any]

# The name of each event's signal, in Django and in Flask.
SIGNAL_NAMES: dict[type[Event], str] = {
    StateChanged: "state_changed",
    CallFailed: "call_failed",
    CallRejected: "call_rejected",
    CallRetried: "call_retried",
    FallbackUsed: "fallback_used",
    SettingsChanged: "settings_changed",
    IncidentStarted: "incident_started",
    IncidentEnded: "incident_ended",
}
_NOT_OF_A_CALL = (StateChanged, SettingsChanged, IncidentStarted, IncidentEnded)

# Until some code in this process listens, no event is made for each refusal and failure.
anyone_listens = False

# A listener may start a task, whose event starts another, and so on. It hears this many rounds.
_MOST_ROUNDS = 2


class _Delivery(NamedTuple):
    """A listener's run. A task or thread that it starts inherits this, and keeps it for life."""

    thread: int
    running: "threading.Lock"  # Held meanwhile. No signal handler can keep `with` from freeing it.
    causes: tuple[Listener, ...]  # This listener, and those whose tasks led to its event.


_delivery: ContextVar[_Delivery | None] = ContextVar("breakerboard_delivery", default=None)


def note_a_listener(*_: object, **__: object) -> None:
    global anyone_listens
    anyone_listens = True


class Listeners:
    def __init__(self) -> None:
        self._all: tuple[Listener, ...] = ()
        self._locked = per_process_lock()
        self._warnings = Warnings()
        # For each breaker whose opening a caller has yet to announce, the events that follow it.
        self._held: dict[str, list[Event]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._all

    def add(self, listener: Listener) -> None:
        if not callable(listener) or inspect.iscoroutinefunction(listener):
            raise ConfigError(f"A listener must be a plain function, not {quoted(listener)}.")
        with self._locked():
            if listener not in self._all:
                self._all = (*self._all, listener)

    def remove(self, listener: Listener) -> None:
        with self._locked():
            self._all = tuple(other for other in self._all if other != listener)

    def expect_opening(self, name: str) -> None:
        with self._locked():
            self._held.setdefault(name, [])

    def hold(self, event: Event) -> bool:
        """Keep an event until its breaker's opening is announced. Tell whether one is expected."""
        with self._locked():
            self._held.get(event.name, []).append(event)
            return event.name in self._held

    def take_held(self, name: str) -> list[Event]:
        with self._locked():
            return self._held.pop(name, [])

    def emit(self, event: Event) -> None:
        if not self._all:
            return
        # A listener that reports each refusal through a refused call would never end.
        outer = _delivery.get()
        is_nested = outer and outer.running.locked() and outer.thread == threading.get_ident()
        if not is_nested or isinstance(event, _NOT_OF_A_CALL):
            self.forward(event)

    def forward(self, event: Event) -> None:
        """Deliver an event that another set of listeners is emitting."""
        outer = _delivery.get()
        is_of_a_call = not isinstance(event, _NOT_OF_A_CALL)
        causes = outer.causes if outer and is_of_a_call else ()
        for listener in self._all:
            if causes.count(listener) >= _MOST_ROUNDS:
                self._warnings.once(
                    _MOST_ROUNDS,
                    f"A listener is not told of the calls of breaker {event.name!r} in a task that "
                    "it started in answer to its own task's call, since that would never end. "
                    "Have it skip the events of the breakers that it calls.",
                )
                continue
            delivery = _Delivery(threading.get_ident(), threading.Lock(), (*causes, listener))
            with delivery.running, queries.allowed():
                try:
                    _delivery.set(delivery)
                    listener(event)
                except Exception as error:
                    log_bug(f"A listener of breaker {event.name!r}", error)
                finally:
                    _delivery.set(outer)


def tell_receiver(
    receiver: Receiver, to_sync: Callable[[Receiver], Receiver], *args: Any, **kwargs: Any
) -> None:
    """Call one receiver of a framework's signal. Its bug neither silences the rest nor escapes."""
    culprit = f"A receiver of breaker {kwargs['event'].name!r}"

    async def as_a_task() -> None:
        try:
            await receiver(*args, **kwargs)
        except Exception as error:
            log_bug(culprit, error)

    if inspect.iscoroutinefunction(receiver):
        if has_asyncio_loop():
            in_background(as_a_task())
            return
        receiver = to_sync(receiver)
    try:
        receiver(*args, **kwargs)
    except Exception as error:
        log_bug(culprit, error)
