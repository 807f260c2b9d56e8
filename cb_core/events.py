"""What listeners are told, and how. A success sends nothing, so it costs a healthy call nothing."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from cb_core.circuit.machine import State
from cb_core.circuit.outcomes import without_text
from cb_core.errors import ConfigError, RejectedError
from cb_core.util import queries
from cb_core.util.event_loops import has_asyncio_loop, in_background
from cb_core.util.logs import Warnings, log, log_bug
from cb_core.util.process import Locked, PerProcess, Thread, per_process_lock
from cb_core.util.text import quoted


@dataclass(frozen=True, slots=True)
class Event:
    name: str  # The breaker's.
    injected: bool = field(default=False, kw_only=True)  # An operator's rehearsal caused it.


@dataclass(frozen=True, slots=True)
class StateChanged(Event):
    """A circuit opened, began to probe, or closed."""

    old: State
    new: State
    reason: str
    retry_after: float | None  # The cool-down, if it opened.
    last_error: str | None
    shadow: bool
    fleet: bool = False  # The fleet's circuit, which one worker announces; otherwise its own.


@dataclass(frozen=True, slots=True)
class CallFailed(Event):
    """A call counted as a failure. `error` is None if a result was the failure."""

    error: BaseException | None
    description: str
    duration: float


@dataclass(frozen=True, slots=True)
class CallRejected(Event):
    """A call was refused, or in shadow mode would have been."""

    error: RejectedError
    shadow: bool


@dataclass(frozen=True, slots=True)
class CallRetried(Event):
    """A retry is about to start. `error` is None if the last attempt's result was the failure."""

    error: BaseException | None
    retry: int  # 1 for the first.
    delay: float  # The pause before it.


@dataclass(frozen=True, slots=True)
class FallbackUsed(Event):
    """A fallback is about to answer. `error` is None if `last_good` answers a failed result."""

    error: BaseException | None


@dataclass(frozen=True, slots=True)
class SettingsChanged(Event):
    """An operator changed a breaker. Only the process that made the change is told."""

    action: str
    actor: str
    reason: str
    details: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class IncidentStarted(Event):
    """Callers began to be refused. One worker in the fleet is told, once for each incident."""

    id: str
    started: datetime
    cause: str
    last_error: str | None


@dataclass(frozen=True, slots=True)
class IncidentEnded(Event):
    """No caller has been refused for a while. One worker in the fleet is told."""

    id: str
    started: datetime
    cause: str
    last_error: str | None
    ended: datetime
    duration: float
    outcome: str  # "recovered", "overridden" or "no_calls".
    failed: int
    refused: int
    fallbacks: int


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
    """Delivers events on the caller's thread, without letting a listener hurt the call."""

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


FINISH_SECONDS = 5.0  # How long `close` waits for a listener.


def announce(event: Event, listeners: Listeners) -> None:
    if isinstance(event, StateChanged):
        _log(event)
    listeners.emit(event)
    if isinstance(event, StateChanged) and event.new is State.OPEN:
        for later in listeners.take_held(event.name):
            listeners.emit(later)


def _log(change: StateChanged) -> None:
    where = " for the fleet" if change.fleet else ""
    where += " (shadow mode: nothing is refused)" if change.shadow else ""
    if change.new is State.OPEN:
        last_error = f" Last error: {without_text(change.last_error)}" if change.last_error else ""
        log.warning(
            "Breaker %r opened%s: %s. Next probe in %.1f s.%s",
            *(change.name, where, change.reason, change.retry_after, last_error),
        )
    else:
        verb = "closed" if change.new is State.CLOSED else "is half-open"
        log.info("Breaker %r %s%s: %s.", change.name, verb, where, change.reason)


class Announcer:
    """Calls listeners on a short-lived thread, so that a slow one cannot stall the sync."""

    def __init__(self, listeners: Listeners, locked: Locked) -> None:
        self._locked = locked
        self._listeners = listeners
        self._waiting: PerProcess[deque[Event]] = PerProcess(deque)
        self._thread = PerProcess(lambda: Thread("announcer", self._tell, locked))

    @property
    def is_busy(self) -> bool:
        return self._thread.get().is_running

    def put(self, event: Event) -> None:
        self._waiting.get().append(event)
        self._thread.get().start()  # If the interpreter is shutting down, `finish` comes next.

    def finish(self, seconds: float = FINISH_SECONDS) -> None:
        """Return when the listeners have been told, or after that long."""
        if self.is_busy:
            self._thread.get().join(seconds)
        else:
            self._tell()

    def _tell(self) -> None:
        while True:
            with self._locked():
                if not (waiting := self._waiting.get()):
                    return self._thread.get().retire()
                event = waiting.popleft()
            announce(event, self._listeners)
