"""One round of talking to the store: read, serve probes, then report."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf
from typing import TypeVar

from cb_core.fleet.bugs import BugTrap
from cb_core.fleet.coordinator import ANSWERED, Coordinator
from cb_core.fleet.local_copy import LocalCopy
from cb_core.fleet.probes import Probes
from cb_core.fleet.publisher import Publisher
from cb_core.fleet.sync import Link, Stage
from cb_core.fleet.view import View
from cb_core.stores.base import StoreBusyError, describe_store_error, retry_while_busy
from cb_core.util.logs import log
from cb_core.util.process import Latch

T = TypeVar("T")

_BUSY_ROUNDS = 20  # A lock that outlasts this many rounds of writing is a fault.


@dataclass(eq=False, repr=False)
class Round:
    view: View
    link: Callable[[], Link]
    local_copy: LocalCopy
    probes: Probes
    publisher: Publisher
    coordinator: Coordinator
    housekeeping: Callable[[Stage], None]  # All that the fleet's circuits can do without.

    def __post_init__(self) -> None:
        self._now, self._interval = self.view.clock.now, self.view.clock.interval
        self._trap = BugTrap("the sync")

    def run(self, stage: Stage = Stage.ROUTINE) -> bool:
        """Tell whether the store could be read."""
        link = self.link()
        with self.view.locked():
            flushing, link.flushing = link.flushing, None
        try:
            return self._read_and_write(link, max(stage, Stage.OUTCOMES) if flushing else stage)
        finally:
            _release(flushing)

    def for_operator(self, job: Callable[[], T]) -> T:
        """Run a job when the view is whole, and the store has all of this worker's news."""
        self._read(self.link(), whole=True)
        self._write(self.link(), Stage.FLUSH)
        result = job()
        self.local_copy.save()
        return result

    def linger(self) -> float:
        """Return the seconds that a leaving worker should stay for, to finish a verdict."""
        return ANSWERED * self._interval if self.coordinator.is_polling else 0.0

    def fall_back(self) -> None:
        """On a caller's thread: go by the host's copy, since the store has not answered."""
        self.local_copy.consult()

    def _read_and_write(self, link: Link, stage: Stage) -> bool:
        began, limit = time.monotonic(), link.patience or self._interval
        if link.wake <= self._now():
            link.wake = inf
        # A caller is waiting for the writing, which often comes just after a read.
        has_just_read = link.fresh_until - self._now() > 1.5 * self._interval
        try:
            if not (stage is Stage.OUTCOMES and has_just_read):
                with _reading(link):  # All the tries at a locked store are one slow read.
                    retry_while_busy(lambda: self._read(link), 2 * self._interval)
        except Exception as error:
            link.fail("read", self._describe(error))
            _release(self._take_waiters(link))
            return False
        is_slow = time.monotonic() - began > limit
        # A read from before the caller came may be stale already. Then it waits for the next.
        waiters = self._take_waiters(link) if is_slow or link.is_fresh else None
        served = self._try_writing(link, self._serve, min(self._interval, 0.15))
        _release(waiters)
        if link.flushing and stage is Stage.ROUTINE and not is_slow:
            return True  # The round that a caller now waits for will do the rest.
        wrote = served and self._write(link, stage)
        if wrote:
            link.busy_rounds = 0
        if is_slow:
            link.slow(f"it takes over {limit:g} s to answer")
        elif wrote is not None:
            link.succeed(wrote=wrote)
        if stage is Stage.OUTCOMES and not wrote:  # A caller has waited in vain, so spare the next.
            link.first_calls_until, link.is_down = -inf, True
        return True

    def _read(self, link: Link, *, whole: bool = False) -> None:
        # The view's age counts from when the read was sent.
        asked, began = self._now(), time.monotonic()
        with _reading(link):
            self.view.pull(whole=whole)
        link.is_connecting = False
        link.read_seconds = time.monotonic() - began
        self.local_copy.save()
        link.fresh_until = asked + 2 * self._interval
        if not link.has_answered:
            link.has_answered = True
            if caveat := self.view.store.caveat():
                log.warning("%s", caveat)

    def _serve(self) -> None:
        """Do the writing that calls wait for."""
        if self.view.store.shared:
            self.view.put_back(self.publisher.identity.worker)
            self.probes.serve()

    def _write(self, link: Link, stage: Stage) -> bool | None:
        # Briefly, unless this is the end: callers may be waiting for the next pull.
        seconds = 1.0 if stage >= Stage.LEAVING else 0.15 if stage is Stage.OUTCOMES else 0.05
        return self._try_writing(link, lambda: self._report(stage), seconds)

    def _report(self, stage: Stage) -> None:
        leaving = stage >= Stage.LEAVING
        if stage is Stage.ROUTINE:
            self.view.recheck()
        self.view.put_back(self.publisher.identity.worker)
        if leaving:
            self.probes.serve(leaving=True)
        self.publisher.push(stage, hold=4 * self._interval)
        self.coordinator.run(leaving=leaving, last=stage is Stage.LAST)
        if leaving and not self.coordinator.is_polling:
            self.publisher.push(stage, hold=0)
        self.housekeeping(stage)
        with self._trap:
            self.publisher.prune(stage)

    def _try_writing(self, link: Link, write: Callable[[], None], seconds: float) -> bool | None:
        """Tell whether it worked, or return None if the whole store was unreachable."""
        was_readable = link.trouble != "read"
        try:
            retry_while_busy(write, seconds)
        except StoreBusyError as error:
            link.busy_rounds += 1
            if link.busy_rounds >= _BUSY_ROUNDS:
                link.fail("write", describe_store_error(error))
            return False
        except Exception as error:
            try:
                with suppress(StoreBusyError):
                    self._read(link)
            except Exception as worse:
                link.fail("read", self._describe(worse))
                return None
            if was_readable and link.trouble == "read":
                return None  # A caller has logged this same outage, while the write hung.
            link.fail("write", self._describe(error))
            return False
        return True

    def _describe(self, error: Exception) -> str:
        """A worker whose own reading or reporting has a bug must decide alone too."""
        is_bug = self._trap.log_if_bug(error)
        return "the sync has a bug" if is_bug else describe_store_error(error)

    def _take_waiters(self, link: Link) -> Latch | None:
        with self.view.locked():
            waiting, link.waiting = link.waiting, None
        return waiting


@contextmanager
def _reading(link: Link) -> Iterator[None]:
    """Let callers see for how long the store has kept this process waiting."""
    outer = link.reading_since
    link.reading_since = min(outer, time.monotonic())
    try:
        yield
    finally:
        link.reading_since = outer


def _release(waiters: Latch | None) -> None:
    if waiters:
        waiters.set()
