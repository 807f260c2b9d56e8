"""How the store is doing, as one process sees it. Each fault is one log line, and so is its end."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from math import inf
from typing import NamedTuple, Protocol

from cb_core.events import Announcer
from cb_core.fleet.bugs import BugTrap
from cb_core.fleet.local_copy import LocalCopy
from cb_core.fleet.view import View
from cb_core.stores.base import Store, StoreBusyError, describe_store_error, retry_while_busy
from cb_core.util import event_loops
from cb_core.util.logs import log
from cb_core.util.process import Locked, PerProcess
from cb_core.util.threads import Latch

_SLOW_ROUNDS = 3  # In a row, to call a store slow, and as many quick ones to take that back.
_MESSAGES = {
    "read": "Cannot read %s: %s. Calls stay protected, with the last known settings.",
    "write": "Cannot write to %s: %s. This worker protects its calls alone.",
}


@dataclass(eq=False, repr=False)
class Health:
    store: Store
    locked: Locked
    down: bool = False  # If set, calls do not wait for the store.
    trouble: str | None = None  # What was logged and has not ended: "read" or "write".
    _slow_rounds: int = 0
    _quick_rounds_needed: int = 0

    def fail(self, trouble: str, why: str) -> None:
        self.down = self.down or trouble == "read"
        with self.locked():
            known, self.trouble = self.trouble, trouble
        if known != trouble:
            log.warning(_MESSAGES[trouble], self.store, why)

    def slow(self, why: str) -> None:
        self.down = True
        self._slow_rounds += 1
        if self._slow_rounds >= _SLOW_ROUNDS:
            self._quick_rounds_needed = _SLOW_ROUNDS - 1
            if self.trouble is None:
                self.fail("read", why)

    def succeed(self, *, wrote: bool) -> None:
        """Record a round whose read was quick."""
        self.down, self._slow_rounds = False, 0
        if self._quick_rounds_needed:
            self._quick_rounds_needed -= 1
        elif self.trouble == "read" or (self.trouble and wrote):
            verb = "write to" if self.trouble == "write" else "read"
            self.trouble = None
            log.info("Can %s %s again.", verb, self.store)


# Get an outcome to the store before its call returns, since `os._exit` gives no warning.
# This is done for a probe, and for a new process's first calls. Otherwise a fleet of forked jobs
# would never close a circuit, and would report only the failures that outlive a sync interval.
# A blocking caller waits where the outcome is counted. Under an event loop that place cannot wait,
# so the wait is left for the call site, which ends in `with flushed` or `async with flushed`.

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


# One round of talking to the store, and what its success or failure means for the worker.

_BUSY_ROUNDS = 20  # A lock that outlasts this many rounds of writing is a fault.


class Stage(IntEnum):
    """How much a round writes. Each stage includes those before it."""

    ROUTINE = 0
    FLUSH = 1  # Publish all that is new.
    OUTCOMES = 2  # And the history: a caller waits for this, and its process may then end.
    LEAVING = 3  # And say that this worker makes no more calls.
    LAST = 4  # And wait for nothing.


class Tasks(Protocol):
    """The parts of a round, in order. It begins by having the view read what has changed."""

    view: View
    local_copy: LocalCopy
    announcer: Announcer

    def renew(self) -> bool:
        """Let calls go on trusting the view, and tell whether any were made since the last time."""

    def serve(self) -> None:
        """Do the writing that calls wait for."""

    def push(self, stage: Stage) -> None: ...

    def linger(self) -> float:
        """Return the seconds that a leaving worker should stay for, to finish a verdict."""


class StoreLink:
    """The health of one process's connection to the store, and who is waiting on it."""

    def __init__(self, store: Store, locked: Locked) -> None:
        self.health = Health(store, locked)
        self.waiting: Latch | None = None  # Set when callers should stop waiting for a read,
        self.flushing: Latch | None = None  # and this one when their outcomes have been written.
        self.first_calls = FirstCalls()
        self.fresh_until = -inf  # So a forked child does not trust its parent's view.
        self.wake = inf  # When a round is wanted, if sooner than the next.
        self.reading_since = inf  # By the real clock.
        self.read_seconds = 0.0  # That the last read took.
        self.busy_rounds = 0
        self.has_answered = False
        self.is_connecting = True  # Until a new or idle process's first read has ended.

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Let callers see for how long the store has kept this process waiting."""
        outer = self.reading_since
        self.reading_since = min(outer, time.monotonic())
        try:
            yield
        finally:
            self.reading_since = outer


@dataclass(eq=False, repr=False)
class Rounds:
    store: Store
    now: Callable[[], float]
    locked: Locked  # Gives the registry's lock.
    interval: float
    max_wait: float
    connect_wait: float  # Takes its place while the process connects, in several round trips.
    tasks: Tasks = field(init=False)  # Set by the worker, once it has made the parts that do them.

    def __post_init__(self) -> None:
        self._link = PerProcess(lambda: StoreLink(self.store, self.locked))
        self._trap = BugTrap("the sync")

    @property
    def patience(self) -> float:
        """The longest that a call waits for a read."""
        return self.connect_wait if self._link.get().is_connecting else self.max_wait

    @property
    def is_fresh(self) -> bool:
        return self.now() < self._link.get().fresh_until

    @property
    def is_cut_off(self) -> bool:
        """Tell whether this worker must decide alone."""
        health = self._link.get().health
        return health.trouble == "write" or (health.down and not self.is_fresh)

    def is_new_and_gave_up(self, name: str) -> bool:
        """Tell whether one of this process's first calls has waited for the store in vain."""
        link = self._link.get()
        return link.health.down and link.first_calls.remain(name, self.now())

    def trusted_until(self, now: float) -> float:
        """Return the time until which calls may go by the present view without asking again."""
        link = self._link.get()
        return now + self.interval if link.health.down else link.fresh_until

    def wake_at(self, moment: float) -> None:
        """Have a round start then, even if another comes first. Only the soonest wish is kept."""
        link = self._link.get()
        if moment > self.now():
            link.wake = min(link.wake, moment)

    def _round(self, stage: Stage = Stage.ROUTINE) -> bool:
        """Read, serve probes and write. Tell whether the store could be read."""
        link = self._link.get()
        with self.locked():
            flushing, link.flushing = link.flushing, None
        try:
            return self._read_and_write(link, max(stage, Stage.OUTCOMES) if flushing else stage)
        finally:
            _release(flushing)

    def _read_and_write(self, link: StoreLink, stage: Stage) -> bool:
        health, began, limit = link.health, time.monotonic(), self.patience or self.interval
        if link.wake <= self.now():
            link.wake = inf
        # A caller is waiting for the writing, which often comes just after a read.
        has_just_read = link.fresh_until - self.now() > 1.5 * self.interval
        try:
            if not (stage is Stage.OUTCOMES and has_just_read):
                with link.reading():  # All the tries at a locked store are one slow read.
                    retry_while_busy(self._refresh, 2 * self.interval)
        except Exception as error:
            health.fail("read", self._describe(error))
            _release(self._waiters(link))
            return False
        slow = time.monotonic() - began > limit
        # A read from before the caller came may be stale already. Then it waits for the next.
        waiters = self._waiters(link) if slow or self.is_fresh else None
        served = self._try_writing(self.tasks.serve, min(self.interval, 0.15))
        _release(waiters)
        if link.flushing and stage is Stage.ROUTINE and not slow:
            return True  # The round that a caller now waits for will do the rest.
        wrote = served and self._push(stage)
        if wrote:
            link.busy_rounds = 0
        if slow:
            health.slow(f"it takes over {limit:g} s to answer")
        elif wrote is not None:
            health.succeed(wrote=wrote)
        if stage is Stage.OUTCOMES and not wrote:  # A caller has waited in vain, so spare the next.
            link.first_calls.end()
            health.down = True
        return True

    def _refresh(self, *, whole: bool = False) -> None:
        link = self._link.get()
        # The view's age counts from when the read was sent.
        asked, began = self.now(), time.monotonic()
        with link.reading():
            self.tasks.view.pull(whole=whole)
        link.is_connecting = False
        link.read_seconds = time.monotonic() - began
        self.tasks.local_copy.save()
        link.fresh_until = asked + 2 * self.interval
        if not link.has_answered:
            link.has_answered = True
            if caveat := self.store.caveat():
                log.warning("%s", caveat)

    def _push(self, stage: Stage) -> bool | None:
        # Briefly, unless this is the end: callers may be waiting for the next pull.
        seconds = 1.0 if stage >= Stage.LEAVING else 0.15 if stage is Stage.OUTCOMES else 0.05
        return self._try_writing(lambda: self.tasks.push(stage), seconds)

    def _try_writing(self, write: Callable[[], None], seconds: float) -> bool | None:
        """Tell whether it worked, or return None if the whole store was unreachable."""
        link = self._link.get()
        was_readable = link.health.trouble != "read"
        try:
            retry_while_busy(write, seconds)
        except StoreBusyError as error:
            link.busy_rounds += 1
            if link.busy_rounds >= _BUSY_ROUNDS:
                link.health.fail("write", describe_store_error(error))
            return False
        except Exception as error:
            try:
                with suppress(StoreBusyError):
                    self._refresh()
            except Exception as worse:
                link.health.fail("read", self._describe(worse))
                return None
            if was_readable and link.health.trouble == "read":
                return None  # A caller has logged this same outage, while the write hung.
            link.health.fail("write", self._describe(error))
            return False
        return True

    def _describe(self, error: Exception) -> str:
        """A worker whose own reading or reporting has a bug must decide alone too."""
        is_bug = self._trap.log_if_bug(error)
        return "the sync has a bug" if is_bug else describe_store_error(error)

    def _waiters(self, link: StoreLink) -> Latch | None:
        with self.locked():
            waiting, link.waiting = link.waiting, None
        return waiting


def _release(waiters: Latch | None) -> None:
    if waiters:
        waiters.set()
