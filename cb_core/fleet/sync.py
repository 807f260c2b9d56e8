"""The one thread per process that talks to the store, and how callers wait for it.

A call waits for a read only when the view is stale, or when it needs a probe's lease. It waits for
a write after a probe, and after a new process's first calls, since `os._exit` gives no warning.
Otherwise a fleet of forked jobs would never close a circuit, and would report only the failures
that outlive a sync interval.
"""

import os
import queue
import time
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from contextvars import ContextVar
from enum import IntEnum
from math import inf
from typing import Protocol, TypeVar

from cb_core.errors import ConfigError, StoreError
from cb_core.stores.base import Store, describe_store_error, retry_while_busy
from cb_core.util import event_loops
from cb_core.util.event_loops import AWAITING, BLOCKING, Waits, finish
from cb_core.util.logs import log
from cb_core.util.process import Latch, Locked, PerProcess, Thread, uwsgi_will_fork

T = TypeVar("T")

DEFAULT_WAITS = (0.25, 2.0)  # Without `max_store_wait`: for a read, and for one that must connect.
IDLE_SECONDS = 60.0  # Without calls for this long, the thread ends.
CONTROL_SECONDS = 5.0  # How long an operator waits for the store.
CLOSE_SECONDS = 3.0  # How long `close` waits for the last flush.
HUNG_SECONDS = 15.0  # A round that takes this long is interrupted.
FIRST_CALLS = 3  # Of each breaker are flushed,
_FIRST_CALLS_IN_ALL = 30  # up to this many in all,
_NEW_SECONDS = 60.0  # within this long of the process's first.
_TRIPS_FOR_A_PROBE = 4  # Round trips: the rest of the round in progress, a read and a write.
_WAIT_SHARE = 0.8  # Of `max_store_wait` is spent waiting. The rest lets a busy machine wake us.
_SLOW_ROUNDS = 3  # In a row, to call a store slow, and as many quick ones to take that back.
_MESSAGES = {
    "read": "Cannot read %s: %s. Calls stay protected, with the last known settings.",
    "write": "Cannot write to %s: %s. This worker protects its calls alone.",
}


class Stage(IntEnum):
    """How much a round writes. Each stage includes those before it."""

    ROUTINE = 0
    FLUSH = 1  # Publish all that is new.
    OUTCOMES = 2  # And the history: a caller waits for this, and its process may then end.
    LEAVING = 3  # And say that this worker makes no more calls.
    LAST = 4  # And wait for nothing.


class Link:
    """How the store is doing, as one process sees it. A fault and its end are logged once."""

    def __init__(
        self, store: Store, now: Callable[[], float], locked: Locked, waits: tuple[float, float]
    ) -> None:
        self._store, self._now, self._locked = store, now, locked
        self.max_wait, self.connect_wait = waits
        self.is_down = False  # If set, calls do not wait for the store.
        self.trouble: str | None = None  # What was logged and has not ended: "read" or "write".
        self.is_connecting = True  # Until a new or idle process's first read has ended.
        self.has_answered = False
        self.fresh_until = -inf  # So a forked child does not trust its parent's view.
        self.wake = inf  # When a round is wanted, if sooner than the next.
        self.reading_since = inf  # By the real clock.
        self.read_seconds = 0.0  # That the last read took.
        self.busy_rounds = self._slow_rounds = self._quick_rounds_needed = 0
        self.waiting: Latch | None = None  # Set when callers should stop waiting for a read,
        self.flushing: Latch | None = None  # and this one when their outcomes have been written.
        self.first_calls: Counter[str] = Counter()
        self.first_calls_until = inf
        # The store was too slow for the first call, so only the first calls of a process that
        # lingers would be reported. They are then no evidence for the fleet.
        self.first_calls_are_late = False

    @property
    def patience(self) -> float:
        """The longest that a call waits for a read. Connecting takes several round trips."""
        return self.connect_wait if self.is_connecting else self.max_wait

    @property
    def is_fresh(self) -> bool:
        return self._now() < self.fresh_until

    @property
    def is_cut_off(self) -> bool:
        """Tell whether this worker must decide alone."""
        return self.trouble == "write" or (self.is_down and not self.is_fresh)

    def has_first_calls(self, name: str) -> bool:
        return self._now() < self.first_calls_until and self.first_calls[name] < FIRST_CALLS

    def count_call(self, name: str) -> bool:
        """Tell whether it is one of the first."""
        if not self.has_first_calls(name):
            return False
        self.first_calls[name] += 1
        is_last = sum(list(self.first_calls.values())) >= _FIRST_CALLS_IN_ALL
        until = -inf if is_last else self._now() + _NEW_SECONDS
        self.first_calls_until = min(self.first_calls_until, until)
        return True

    def wake_at(self, moment: float) -> None:
        """Have a round start then, even if another comes first. Only the soonest wish is kept."""
        if moment > self._now():
            self.wake = min(self.wake, moment)

    def give_up(self) -> None:
        """A caller has waited in vain."""
        self.is_down = True
        if not self.is_fresh:
            self.fail("read", f"it did not answer in {self.patience:g} s")

    def fail(self, trouble: str, why: str) -> None:
        self.is_down = self.is_down or trouble == "read"
        with self._locked():
            known, self.trouble = self.trouble, trouble
        if known != trouble:
            log.warning(_MESSAGES[trouble], self._store, why)

    def slow(self, why: str) -> None:
        self.is_down = True
        self._slow_rounds += 1
        if self._slow_rounds >= _SLOW_ROUNDS:
            self._quick_rounds_needed = _SLOW_ROUNDS - 1
            if self.trouble is None:
                self.fail("read", why)

    def succeed(self, *, wrote: bool) -> None:
        """Record a round whose read was quick."""
        self.is_down, self._slow_rounds = False, 0
        if self._quick_rounds_needed:
            self._quick_rounds_needed -= 1
        elif self.trouble == "read" or (self.trouble and wrote):
            verb = "write to" if self.trouble == "write" else "read"
            self.trouble = None
            log.info("Can %s %s again.", verb, self._store)


class Work(Protocol):
    """What the thread does. `round.Round` has the docstrings."""

    def run(self, stage: Stage = ...) -> bool: ...
    def for_operator(self, job: Callable[[], T]) -> T: ...
    def linger(self) -> float: ...
    def fall_back(self) -> None: ...


class _Queue:
    """One process's thread, and what is waiting for it."""

    def __init__(self, thread: Thread) -> None:
        self.pid = os.getpid()
        self.thread = thread
        # A job to run, or None for a round. SimpleQueue.put is safe inside a finalizer.
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.has_round = False
        self.last_used = -inf
        self.working_since = inf  # By the real clock.


class Sync:
    """Runs a round every interval while calls are being made.

    A store that does no I/O gets no thread: the same rounds run on the callers' threads.
    """

    def __init__(
        self,
        store: Store,
        now: Callable[[], float],
        locked: Locked,
        interval: float,
        link: Callable[[], Link],
        work: Work,
    ) -> None:
        self.store, self.now, self.locked, self.interval = store, now, locked, interval
        self.link, self.work = link, work
        # Each lets calls go on trusting the view, and tells whether any have been made.
        self.after_round: list[Callable[[], bool]] = []
        self.before_fork: list[Callable[[], None]] = []
        self._queue = PerProcess(lambda: _Queue(Thread("sync", self._loop, locked)))
        self._flushes = bool(link().max_wait and store.shared and store.blocking)

    @property
    def is_fresh(self) -> bool:
        return self.link().is_fresh

    @property
    def is_cut_off(self) -> bool:
        return self.link().is_cut_off

    @property
    def is_running(self) -> bool:
        return self._queue.get().thread.is_running

    def trusted_until(self, now: float) -> float:
        """Return the time until which calls may go by the present view without asking again."""
        link = self.link()
        return now + self.interval if link.is_down else link.fresh_until

    # For protected calls.

    def wait(self, for_lease: bool = False) -> None:
        finish(self.refresh(BLOCKING, for_lease))

    async def refresh(self, waits: Waits, for_lease: bool = False) -> None:
        """Wait, up to `max_store_wait`, for a stale view to be refreshed or a lease to be won."""
        link, waiting = self.link(), None
        seconds = link.patience * _WAIT_SHARE
        if time.monotonic() - link.reading_since > link.patience > 0 and not link.is_down:
            link.give_up()
        with self.locked():
            if (for_lease or not link.is_fresh) and not link.is_down:
                if link.max_wait and self.store.blocking:
                    waiting = link.waiting = link.waiting or Latch()
                self._queue_round()
        will_wait = self._keep_running() and waiting and waits.are_possible
        if will_wait and waiting and not await waits.until(waiting, seconds):
            link.give_up()
            link.first_calls_are_late |= not link.has_answered
        if link.is_down and not link.is_fresh:
            self.work.fall_back()

    def has_first_calls(self, name: str) -> bool:
        """Tell whether the breaker's next outcome is to be flushed."""
        return self._flushes and self.link().has_first_calls(name)

    def is_fair_evidence(self, name: str) -> bool:
        """Tell whether the breaker's next outcome is as likely to be reported, good or bad."""
        return not (self.link().first_calls_are_late and self.has_first_calls(name))

    def flush_outcome(self, name: str, *, is_probe: bool = False) -> None:
        """After a probe or a first call, wait up to `max_store_wait` for the store to have it.

        Under an event loop this cannot wait, so it leaves that to the call site's `flushed`.
        """
        link = self.link()
        is_first = self._flushes and link.count_call(name)
        if not (is_first or (is_probe and self._flushes)) or self._queue.get().thread.is_current:
            return
        # A store that was only too slow to grant a new process's lease is still told how it went.
        if link.is_cut_off or (link.is_down and not (is_first and is_probe)):
            return
        seconds = link.max_wait * _WAIT_SHARE
        if is_first and is_probe:  # If it is lost, a fleet of jobs may stay open for good.
            seconds = max(seconds, _TRIPS_FOR_A_PROBE * min(link.read_seconds, link.max_wait))
        self._flush(link, seconds)

    def flush(self) -> None:
        """Wait up to `max_store_wait` for a store that works to have all that has happened."""
        link = self.link()
        if self._flushes and not (link.is_cut_off or link.is_down):
            self._flush(link, link.max_wait * _WAIT_SHARE)

    def _flush(self, link: Link, seconds: float) -> None:
        with self.locked():
            done = link.flushing = link.flushing or Latch()
            self._queue_round()
        if self._keep_running() and not under_timeout.get():
            pending_flush.set((link, done, seconds))
            if not event_loops.running():
                finish(flushed(BLOCKING))

    def hurry(self) -> None:
        """Have the next round start now."""
        with self.locked():
            self._queue_round()
        self._keep_running()

    def submit(self, job: Callable[[], None]) -> bool:
        """Have the thread run a job that raises nothing. Tell whether there is one to run it."""
        if not self.store.blocking:
            with self.locked():
                job()
            return True
        self._queue.get().jobs.put(job)
        return self._keep_running()

    # For operators.

    def run(self, job: Callable[[], T], *, briefly: bool = False) -> T:
        """Run `job` on a view that is up to date, and return its result or raise `StoreError`.

        With `briefly`, a store that is known to be down gets a fifth of the time.
        """
        seconds = CONTROL_SECONDS / (5 if briefly and self.is_cut_off else 1)
        deadline = time.monotonic() + seconds
        try:
            return retry_while_busy(lambda: self._submit(job, deadline), 0.8 * seconds)
        except ConfigError:
            raise
        except Exception as error:
            raise StoreError(f"Cannot use {self.store}: {describe_store_error(error)}.") from None

    def _submit(self, job: Callable[[], T], deadline: float) -> T:
        if not self.store.blocking:
            with self.locked():
                return self.work.for_operator(job)
        future: futures.Future[T] = futures.Future()
        done = Latch()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self.work.for_operator(job))
                except Exception as error:
                    future.set_exception(error)
                done.set()

        self._queue.get().jobs.put(work)
        done.wait(deadline - time.monotonic() if self._keep_running() else 0)
        if future.cancel():
            raise StoreError("it is not answering; nothing was changed")
        if not future.done():
            raise StoreError("it is not answering; a change may still arrive, so check again")
        return future.result()

    def close(self) -> None:
        """Flush and end the thread. A later call starts it again."""
        self.hurry()
        self._end_thread(self.link().max_wait if self.link().is_down else CLOSE_SECONDS)

    # The thread.

    def _end_thread(self, seconds: float) -> None:
        own = self._queue.get()
        with self.locked():
            own.last_used = -inf
            if own.thread.is_running:
                self._queue_round()
        own.thread.join(seconds)

    def _queue_round(self) -> None:
        if not self.store.blocking:
            self.work.run()
        elif not (own := self._queue.get()).has_round:
            own.has_round = True
            own.jobs.put(None)

    def _keep_running(self) -> bool:
        if not self.store.blocking:
            return True
        own = self._queue.get()
        if time.monotonic() - own.working_since > HUNG_SECONDS:
            own.working_since = time.monotonic()
            self.store.interrupt()
        with self.locked():
            own.last_used = self.now()
        will_fork = uwsgi_will_fork()
        if will_fork and self.link().trouble == "read":
            return False  # Or each call at import would wait for the store's own timeout.
        if not own.thread.start():
            self.link().fail("read", "this process cannot start a thread")
            return False
        if will_fork:  # It cannot do that beside a thread, so finish what is queued.
            self._end_thread(HUNG_SECONDS)
            if own.thread.is_running:
                self.store.interrupt()
                own.thread.join(HUNG_SECONDS)
            for end in self.before_fork:
                end()
        return True

    def _loop(self) -> None:
        own, link, due = self._queue.get(), self.link(), -inf
        while True:
            own.working_since = inf
            until_wake = link.wake - self.now()
            timeout = min(due - time.monotonic(), until_wake)
            try:
                job = own.jobs.get(timeout=max(0, timeout))
            except queue.Empty:
                job = None
                if until_wake <= timeout:  # A fake clock would never reach it.
                    link.wake = inf
            if os.getpid() != own.pid:  # uWSGI forks without the hook that ends a greenlet.
                return
            own.working_since = time.monotonic()
            if job is not None:
                job()
                if time.monotonic() < due:
                    continue
            due = time.monotonic() + self.interval
            own.has_round = False
            if not self._is_idle(own):
                self.work.run()
                self._renew(own, link)
            elif self._leave(own, link):
                return

    def _renew(self, own: _Queue, link: Link) -> None:
        """Keep fast paths open. Their calls keep this thread alive, as other calls do."""
        # A fast path that outlived the thread would take calls that nobody reports.
        will_last = link.fresh_until < own.last_used + IDLE_SECONDS
        if link.is_fresh and will_last and sum(renew() for renew in self.after_round):
            with self.locked():
                if own.last_used > -inf:  # Unless it has just been told to end.
                    own.last_used = self.now()

    def _is_idle(self, own: _Queue) -> bool:
        return self.now() - own.last_used >= IDLE_SECONDS

    def _leave(self, own: _Queue, link: Link) -> bool:
        """Send the final report and close the connection, unless a call comes meanwhile."""
        if self.work.run(Stage.LEAVING) and (seconds := self.work.linger()):
            until = time.monotonic() + min(seconds, CLOSE_SECONDS / 2)
            while self._is_idle(own) and time.monotonic() < until:
                time.sleep(0.01)
            if not self._is_idle(own):
                return False
            self.work.run(Stage.LAST)
        with suppress(Exception):  # A connection that cannot be closed is already gone.
            self.store.close()
        with self.locked():
            if not self._is_idle(own) or not own.jobs.empty():
                return False
            own.thread.retire()
            # Nobody watches the store from here on, so the next call should wait for it again.
            own.working_since, link.is_down, link.is_connecting = inf, False, True
            return True


# Set inside a call that has a timeout, which a wait must not use up once the work is done.
under_timeout = ContextVar("breakerboard_under_timeout", default=False)
# The write that this thread or task has yet to wait for, and for how many seconds at most.
pending_flush: ContextVar[tuple[Link, Latch, float] | None] = ContextVar(
    "breakerboard_flush", default=None
)


async def flushed(waits: Waits, error: BaseException | None = None) -> None:
    """Wait for the pending flush, unless `error` shows that the call is being cancelled."""
    if pending := pending_flush.get():
        pending_flush.set(None)
        link, done, seconds = pending
        if isinstance(error, Exception | None) and not await waits.until(done, seconds):
            link.first_calls_until = -inf
            link.give_up()


class _Flushing:
    """A block that ends in `flushed`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if pending_flush.get():
            finish(flushed(BLOCKING, error))

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await flushed(AWAITING, error)


flushing = _Flushing()
