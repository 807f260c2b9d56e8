"""The one thread per process that talks to the store, and how callers wait for it."""

import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from typing import TypeVar

from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.link import Flush, Rounds, Stage
from cb_core.stores.base import describe_store_error, retry_while_busy
from cb_core.util import event_loops
from cb_core.util.process import PerProcess, ends_at_fork, uwsgi_will_fork
from cb_core.util.threads import Latch

T = TypeVar("T")

DEFAULT_WAITS = (0.25, 2.0)  # Without `max_store_wait`: for a read, and for one that must connect.
IDLE_SECONDS = 60.0  # Without calls for this long, the thread ends.
CONTROL_SECONDS = 5.0  # How long an operator waits for the store.
CLOSE_SECONDS = 3.0  # How long `close` waits for the last flush.
HUNG_SECONDS = 15.0  # A round that takes this long is interrupted.
START_SECONDS = 1.0  # A thread that has not begun by then is replaced.
_TRIPS_FOR_A_PROBE = 4  # Round trips: the rest of the round in progress, a read and a write.
_WAIT_SHARE = 0.8  # Of `max_store_wait` is spent waiting. The rest lets a busy machine wake us.


class _ProcessState:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.thread: threading.Thread | None = None
        # A job to run, or None for a round. SimpleQueue.put is safe inside a finalizer.
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.round_queued = False
        self.last_used = -inf
        self.starting_since = self.working_since = inf  # By the real clock.


class Sync(Rounds):
    """Runs a round every interval while calls are being made.

    A store that does no I/O gets no thread: the same rounds run on the callers' threads.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._process = PerProcess(_ProcessState)
        self._flushes = bool(self.max_wait and self.store.shared and self.store.blocking)

    # For protected calls.

    def wait(self, for_lease: bool = False) -> None:
        """Wait, up to `max_store_wait`, for a stale view to be refreshed or a lease to be won."""
        seconds, waiting = self.patience * _WAIT_SHARE, self._request_round(for_lease)
        self._after_waiting(timed_out=bool(waiting and not waiting.wait(seconds)))

    async def wait_async(self, for_lease: bool = False) -> None:
        seconds, timed_out = self.patience * _WAIT_SHARE, False
        if (waiting := self._request_round(for_lease)) and event_loops.running():
            timed_out = not await event_loops.wait(waiting, seconds)
        self._after_waiting(timed_out=timed_out)

    def _after_waiting(self, *, timed_out: bool) -> None:
        link = self._link.get()
        if timed_out:
            self._give_up()
            link.first_calls.are_late |= not link.has_answered
        if link.health.down and not self.is_fresh:
            self.tasks.local_copy.consult()

    def has_first_calls(self, name: str) -> bool:
        """Tell whether the breaker's next outcome is to be flushed."""
        return self._flushes and self._link.get().first_calls.remain(name, self.now())

    def is_fair_evidence(self, name: str) -> bool:
        """Tell whether the breaker's next outcome is as likely to be reported, good or bad."""
        return not (self._link.get().first_calls.are_late and self.has_first_calls(name))

    def flush_outcome(self, name: str, *, is_probe: bool = False) -> None:
        """After a probe or a first call, wait up to `max_store_wait` for the store to have it."""
        if not self._flushes:
            return
        process, link = self._process.get(), self._link.get()
        is_first = link.first_calls.take(name, self.now())
        # A store that was only too slow to grant a new process's lease is still told how it went.
        is_down = self.is_cut_off or (link.health.down and not (is_first and is_probe))
        if is_down or not (is_first or is_probe) or threading.current_thread() is process.thread:
            return
        with self.locked():
            done = link.flushing = link.flushing or Latch()
            self._queue_round(process)
        seconds = self.max_wait * _WAIT_SHARE
        if is_first and is_probe:  # If it is lost, a fleet of jobs may stay open for good.
            seconds = max(seconds, _TRIPS_FOR_A_PROBE * min(link.read_seconds, self.max_wait))
        if self._keep_running(process):
            Flush(done, seconds, self._give_up_flushing).wait_or_defer()

    def _give_up_flushing(self) -> None:
        self._link.get().first_calls.end()
        self._give_up()

    def hurry(self) -> None:
        """Have the next round start now."""
        process = self._process.get()
        with self.locked():
            self._queue_round(process)
        self._keep_running(process)

    def _request_round(self, for_lease: bool) -> Latch | None:
        process, link = self._process.get(), self._link.get()
        waiting = None
        if time.monotonic() - link.reading_since > self.patience > 0 and not link.health.down:
            self._give_up()
        with self.locked():
            if (for_lease or not self.is_fresh) and not link.health.down:
                if self.max_wait and self.store.blocking:
                    waiting = link.waiting = link.waiting or Latch()
                self._queue_round(process)
        return waiting if self._keep_running(process) else None

    def _give_up(self) -> None:
        health = self._link.get().health
        health.down = True
        if not self.is_fresh:
            health.fail("read", f"it did not answer in {self.patience:g} s")

    # For operators.

    def run(self, job: Callable[[], T], *, briefly: bool = False) -> T:
        """Run `job` on a view that is up to date, and return its result or raise `StoreError`.

        With `briefly`, a store that is known to be down gets a fifth of the time.
        """

        def refreshed_job() -> T:
            self._refresh(whole=True)
            self._push(Stage.FLUSH)
            result = job()
            self.tasks.local_copy.save()
            return result

        seconds = CONTROL_SECONDS / (5 if briefly and self.is_cut_off else 1)
        deadline = time.monotonic() + seconds
        try:
            return retry_while_busy(lambda: self._submit(refreshed_job, deadline), 0.8 * seconds)
        except ConfigError:
            raise
        except Exception as error:
            raise StoreError(f"Cannot use {self.store}: {describe_store_error(error)}.") from None

    def _submit(self, job: Callable[[], T], deadline: float) -> T:
        if not self.store.blocking:
            with self.locked():
                return job()
        future: Future[T] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)

        process = self._process.get()
        process.jobs.put(work)
        running = self._keep_running(process)
        futures.wait([future], max(0, deadline - time.monotonic()) if running else 0)
        if future.cancel():
            raise StoreError("it is not answering; nothing was changed")
        if not future.done():
            raise StoreError("it is not answering; a change may still arrive, so check again")
        return future.result()

    @property
    def is_running(self) -> bool:
        return self._process.get().thread is not None

    def close(self) -> None:
        """Flush and end the thread. A later call starts it again."""
        process = self._process.get()
        self.hurry()
        with self.locked():
            process.last_used = -inf
            thread = process.thread
            if thread:
                self._queue_round(process)
        if thread and thread is not threading.current_thread():
            with suppress(RuntimeError):  # Another caller is only now starting it.
                thread.join(self.max_wait if self._link.get().health.down else CLOSE_SECONDS)

    # The thread.

    def _queue_round(self, process: _ProcessState) -> None:
        if not self.store.blocking:
            self._round()
        elif not process.round_queued:
            process.round_queued = True
            process.jobs.put(None)

    def _keep_running(self, process: _ProcessState) -> bool:
        if not self.store.blocking:
            return True
        if time.monotonic() - process.working_since > HUNG_SECONDS:
            process.working_since = time.monotonic()
            self.store.interrupt()
        with self.locked():
            process.last_used = self.now()
            # A signal handler that raises, as Celery's time limit does, can cut a start short.
            if process.thread and time.monotonic() - process.starting_since < START_SECONDS:
                return True
            if uwsgi_will_fork() and self._link.get().health.trouble == "read":
                return False  # Or each call at import would wait for the store's own timeout.
            process.starting_since = time.monotonic()
            thread = process.thread = threading.Thread(
                target=self._loop, args=[process], name="breakerboard-sync", daemon=True
            )
        try:
            thread.start()
        except RuntimeError as error:  # Out of threads, or the interpreter is shutting down.
            with self.locked():
                if process.thread is thread:
                    process.thread = None
            self._link.get().health.fail("read", describe_store_error(error))
            return False
        if uwsgi_will_fork():
            self._stop_before_fork(process, thread)
        return True

    def _stop_before_fork(self, process: _ProcessState, thread: threading.Thread) -> None:
        """Finish what is queued and end the thread, since uWSGI cannot fork beside one."""
        with self.locked():
            process.last_used = -inf
            self._queue_round(process)
        thread.join(HUNG_SECONDS)
        if thread.is_alive():
            self.store.interrupt()
            thread.join(HUNG_SECONDS)
        self.tasks.announcer.finish()

    @ends_at_fork
    def _loop(self, process: _ProcessState) -> None:
        with self.locked():
            if process.thread is not threading.current_thread():
                return
            process.starting_since = inf
        due = -inf
        try:
            # uWSGI forks without the hook that ends a greenlet in the child.
            while os.getpid() == process.pid:
                process.working_since = inf
                link = self._link.get()
                until_wake = link.wake - self.now()
                timeout = min(due - time.monotonic(), until_wake)
                try:
                    job = process.jobs.get(timeout=max(0, timeout))
                except queue.Empty:
                    job = None
                    if until_wake <= timeout:  # A fake clock would never reach it.
                        link.wake = inf
                if os.getpid() != process.pid:
                    return
                process.working_since = time.monotonic()
                if job is not None:
                    job()
                    if time.monotonic() < due:
                        continue
                due = time.monotonic() + self.interval
                process.round_queued = False
                if not self._is_idle(process):
                    self._round()
                    self._renew(process)
                elif self._leave(process):
                    return
        finally:
            with self.locked():
                if process.thread is threading.current_thread():
                    process.thread, process.working_since = None, inf

    def _renew(self, process: _ProcessState) -> None:
        """Keep fast paths open. Their calls keep this thread alive, as other calls do."""
        # A fast path that outlived the thread would take calls that nobody reports.
        will_last = self._link.get().fresh_until < process.last_used + IDLE_SECONDS
        if self.is_fresh and will_last and self.tasks.renew():
            with self.locked():
                if process.last_used > -inf:  # Unless it has just been told to end.
                    process.last_used = self.now()

    def _is_idle(self, process: _ProcessState) -> bool:
        return self.now() - process.last_used >= IDLE_SECONDS

    def _leave(self, process: _ProcessState) -> bool:
        """Send the final report and close the connection, unless a call comes meanwhile."""
        if self._round(Stage.LEAVING) and (seconds := self.tasks.linger()):
            until = time.monotonic() + min(seconds, CLOSE_SECONDS / 2)
            while self._is_idle(process) and time.monotonic() < until:
                time.sleep(0.01)
            if not self._is_idle(process):
                return False
            self._round(Stage.LAST)
        with suppress(Exception):  # A connection that cannot be closed is already gone.
            self.store.close()
        with self.locked():
            if not self._is_idle(process) or not process.jobs.empty():
                return False
            # Nobody watches the store from here on, so the next call should wait for it again.
            process.thread, process.working_since = None, inf
            link = self._link.get()
            link.health.down, link.is_connecting = False, True
            return True
