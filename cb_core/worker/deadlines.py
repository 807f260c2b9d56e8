"""The deadlines of the calls that this thread or task is inside, which nested calls inherit.

A task that a call starts copies its context, and may live on. So a deadline binds only while its
call is running, or while a thread that the call has abandoned is.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from math import inf

from cb_core.util import event_loops

# Until a breaker in this process has a deadline, no call looks for one.
are_in_use = False
on_first_use: list[Callable[[], None]] = []


@dataclass(eq=False, slots=True)
class Deadline:
    now: Callable[[], float]
    at: float  # Infinite if it only inherits.
    seconds: float  # As it was configured.
    outer: "Deadline | None" = None
    is_timeout: bool = False  # An outer attempt's `timeout`, which stops only retries.
    is_binding: bool = True

    def own_left(self) -> float:
        return self.at - self.now()

    def nearest(self) -> "Deadline":
        """Return itself, or an outer deadline that still binds and comes sooner."""
        if self.outer and self.outer.is_binding:
            return min(self, self.outer.nearest(), key=Deadline.own_left)
        return self

    def left(self) -> float:
        return self.nearest().own_left()

    def bind(self) -> None:
        """Have it apply to the calls that this thread or task makes from now on."""
        self.is_binding = True
        _current.set((*(each for each in _current.get() if each.is_binding), self))

    def lift(self) -> None:
        self.is_binding = False
        self.forget()

    def forget(self) -> None:
        """Leave it to the threads that have copied this context."""
        _current.set(tuple(each for each in _current.get() if each is not self))


_current: ContextVar[tuple[Deadline, ...]] = ContextVar("breakerboard_deadlines", default=())
around = _current.get


def note_use() -> None:
    global are_in_use
    if not are_in_use:
        are_in_use = True
        for callback in on_first_use:
            callback()


def inherited() -> Deadline | None:
    binding = [each.nearest() for each in around() if each.is_binding and not each.is_timeout]
    return min(binding, key=Deadline.left, default=None)


def start(seconds: float | None, now: Callable[[], float], started: float) -> Deadline | None:
    """Return a new call's deadline, if it has one of its own or is inside another's."""
    outer = inherited()
    if not (seconds or outer):
        return None
    return Deadline(now, started + (seconds or inf), seconds or inf, outer)


def allow_a_retry(own: Deadline | None, pause: float) -> bool:
    """Tell whether anyone will still be waiting after the pause."""
    # A task needs no telling that a timeout has passed: it is cancelled, or else it is meant to
    # outlive the call.
    is_task = event_loops.running() is not None
    outer = [each for each in around() if each.is_binding and not (each.is_timeout and is_task)]
    return all(each.left() > pause for each in (own, *outer) if each)


@contextmanager
def only(deadlines: Iterable[Deadline]) -> Iterator[None]:
    """Run a block under these deadlines and no others, and lift them when it ends."""
    before = around()
    _current.set(own := tuple(deadlines))
    try:
        yield
    finally:
        for each in own:
            each.is_binding = False
        _current.set(before)


def endless() -> Deadline:
    """Return one that limits nothing. Like any other, it keeps calls off the fast path."""
    note_use()
    return Deadline(time.monotonic, inf, inf, is_timeout=True)


def copies() -> list[Deadline]:
    """Copy those that bind now, for a thread that may go on after its caller has left."""
    return [replace(each.nearest(), outer=None) for each in around() if each.is_binding]
