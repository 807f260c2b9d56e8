"""Get an outcome to the store before its call returns, since `os._exit` gives no warning.

This is done for a probe, and for a new process's first calls. Otherwise a fleet of forked jobs
would never close a circuit, and would report only the failures that outlive a sync interval.

A blocking caller waits where the outcome is counted. Under an event loop that place cannot wait, so
the wait is left for the call site, which ends in `with flushed` or `async with flushed`.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import ContextVar
from math import inf
from typing import NamedTuple

from cb_core.util import event_loops
from cb_core.util.latch import Latch

FIRST_CALLS = 3  # Of each breaker,
_FIRST_CALLS_IN_ALL = 30  # up to this many in all,
_NEW_SECONDS = 60.0  # within this long of the process's first.


class FirstCalls:
    """Counts the calls of one process whose outcomes are still to be flushed."""

    def __init__(self) -> None:
        self._made: Counter[str] = Counter()
        self._until = inf
        # The store was too slow for the first of them, so only those whose process lingers would
        # be reported. They are then no evidence for the fleet.
        self.are_late = False

    def remain(self, name: str, now: float) -> bool:
        return now < self._until and self._made[name] < FIRST_CALLS

    def take(self, name: str, now: float) -> bool:
        """Count a call, and tell whether it is one of the first."""
        if not self.remain(name, now):
            return False
        self._made[name] += 1
        self._until = min(self._until, now + _NEW_SECONDS)
        if sum(list(self._made.values())) >= _FIRST_CALLS_IN_ALL:
            self.end()
        return True

    def end(self) -> None:
        self._until = -inf


class Flush(NamedTuple):
    done: Latch
    seconds: float  # The longest to wait.
    give_up: Callable[[], None]

    def wait(self) -> None:
        if not self.done.wait(self.seconds):
            self.give_up()

    def wait_or_defer(self) -> None:
        if under_timeout.get():
            return
        if event_loops.running():
            _deferred.set(self)
        else:
            self.wait()


# Set inside a call that has a timeout, which a wait must not use up once the work is done.
under_timeout = ContextVar("breakerboard_under_timeout", default=False)
_deferred: ContextVar[Flush | None] = ContextVar("breakerboard_flush", default=None)


def _take_deferred(error: BaseException | None) -> Flush | None:
    if flush := _deferred.get():
        _deferred.set(None)
    # A call that is being cancelled or closed must not wait.
    return flush if error is None or isinstance(error, Exception) else None


class _Flushed(AbstractContextManager[object], AbstractAsyncContextManager[object]):
    """Waits, as its block ends, for a flush that was deferred inside it."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if flush := _take_deferred(error):
            flush.wait()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        flush = _take_deferred(error)
        if flush and not await event_loops.wait(flush.done, flush.seconds):
            flush.give_up()


flushed = _Flushed()
