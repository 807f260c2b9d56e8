"""Log transitions, and tell listeners of the fleet's, and of incidents."""

import threading
from collections import deque
from contextlib import suppress

from cb_core.circuit.descriptions import without_text
from cb_core.circuit.machine import State
from cb_core.events import Event, StateChanged
from cb_core.events.listeners import Listeners
from cb_core.util.logs import log
from cb_core.util.process import Locked, PerProcess, ends_at_fork

THREAD_NAME = "breakerboard-announcer"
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


class _ProcessState:
    def __init__(self) -> None:
        self.changes: deque[Event] = deque()
        self.thread: threading.Thread | None = None


class Announcer:
    """Calls listeners on a short-lived thread, so that a slow one cannot stall the sync."""

    def __init__(self, listeners: Listeners, locked: Locked) -> None:
        self._locked = locked
        self._listeners = listeners
        self._process = PerProcess(_ProcessState)

    def put(self, change: Event) -> None:
        process = self._process.get()
        with self._locked():
            process.changes.append(change)
            if process.thread:
                return
            thread = process.thread = threading.Thread(
                target=self._tell, args=[process], name=THREAD_NAME, daemon=True
            )
        try:
            thread.start()
        except RuntimeError:  # The interpreter is shutting down, so `finish` comes next.
            process.thread = None

    def finish(self, seconds: float = FINISH_SECONDS) -> None:
        """Return when the listeners have been told, or after that long."""
        process = self._process.get()
        if thread := process.thread:
            with suppress(RuntimeError):  # It is this thread, or is only now being started.
                thread.join(seconds)
        else:
            self._tell(process)

    @property
    def is_busy(self) -> bool:
        return self._process.get().thread is not None

    @ends_at_fork
    def _tell(self, process: _ProcessState) -> None:
        try:
            while change := self._next(process):
                announce(change, self._listeners)
        except BaseException:
            process.thread = None
            raise

    def _next(self, process: _ProcessState) -> Event | None:
        with self._locked():
            if process.changes:
                return process.changes.popleft()
            if process.thread is threading.current_thread():
                process.thread = None
            return None
