"""The one thread per process that talks to the store, and how callers wait for it."""

import asyncio
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from random import SystemRandom
from typing import TypeVar

from cb_core.errors import ConfigError, StoreError
from cb_core.process import PerProcess, locked
from cb_core.stores.base import Store, StoreBusyError
from cb_core.text import describe

log = logging.getLogger("breakerboard")

T = TypeVar("T")

IDLE_SECONDS = 60.0  # Without calls for this long, the thread ends.
CONTROL_SECONDS = 5.0  # How long an operator waits for the store.
CLOSE_SECONDS = 2.0  # How long `close` waits for the last flush.
_BUSY_ROUNDS = 20  # A lock that outlasts this many rounds of writing is worth a log line.
_jitter = SystemRandom().uniform


class _Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.thread: threading.Thread | None = None
        # A job to run, or None for a round. SimpleQueue.put is safe inside a finalizer.
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.round_queued = False
        self.waiting: Future[None] | None = None  # Done when callers should stop waiting.
        self.last_used = -inf
        self.down = False  # Not worth waiting for.
        self.troubles: set[str] = set()  # What has been logged and has not ended.
        self.busy_rounds = 0


class Sync:
    """Runs `pull` and `push` every interval while calls are being made.

    A store that does no I/O gets no thread: the same rounds run on the callers' threads.
    """

    def __init__(
        self,
        store: Store,
        now: Callable[[], float],
        pull: Callable[[], None],
        push: Callable[[bool], None],
        interval: float,
        max_wait: float,
    ) -> None:
        self._store = store
        self._now = now
        self._pull = pull
        self._push = push
        self._interval = interval
        self._max_wait = max_wait
        self._fresh_until = -inf
        self._process = PerProcess(_Process)

    # For protected calls.

    def trusted_until(self, now: float) -> float:
        """Return the time until which calls may go by the present view without asking again."""
        return now + self._interval if self._process.get().down else self._fresh_until

    def wait(self) -> None:
        """Wait, up to `max_store_wait`, for a stale view to be refreshed."""
        if waiting := self._ask():
            try:
                waiting.result(self._max_wait)
            except TimeoutError:
                self._give_up()

    async def wait_async(self) -> None:
        if waiting := self._ask():
            try:
                loop = asyncio.get_running_loop()
            except RuntimeError:
                return  # Another kind of event loop, which must not be blocked either.
            try:
                await asyncio.wait_for(asyncio.wrap_future(waiting, loop=loop), self._max_wait)
            except TimeoutError:
                self._give_up()

    def hurry(self) -> None:
        """Have the next round start now."""
        process = self._process.get()
        with locked():
            if self._store.blocking:
                self._queue_round(process)
            else:
                self._round(process)
        self._keep_running(process)

    def _ask(self) -> Future[None] | None:
        process = self._process.get()
        waiting = None
        with locked():
            stale = self._now() >= self._fresh_until
            if stale and not self._store.blocking:
                self._round(process)
            elif stale and not process.down and self._max_wait:
                if process.waiting is None:
                    process.waiting = Future()
                    # Running, so that one cancelled coroutine cannot cancel it for all.
                    process.waiting.set_running_or_notify_cancel()
                waiting = process.waiting
                self._queue_round(process)
        return waiting if self._keep_running(process) else None

    def _give_up(self) -> None:
        if self._now() >= self._fresh_until:
            process = self._process.get()
            process.down = True
            if "read" not in process.troubles:
                self._log_trouble(process, "slow", f"it did not answer in {self._max_wait:g} s")

    # For operators.

    def run(self, job: Callable[[], T]) -> T:
        """Run `job` on a view that is up to date, and return its result or raise `StoreError`."""

        def refreshed_job() -> T:
            self._refresh()
            self._try_push(self._process.get(), flush=True)
            return job()

        deadline = time.monotonic() + CONTROL_SECONDS
        try:
            return _patiently(lambda: self._submit(refreshed_job, deadline), CONTROL_SECONDS - 1)
        except ConfigError:
            raise
        except Exception as error:
            raise StoreError(f"Cannot use {self._store}: {_why(error)}.") from None

    def _submit(self, job: Callable[[], T], deadline: float) -> T:
        if not self._store.blocking:
            with locked():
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
        with suppress(TimeoutError):
            future.exception(max(0, deadline - time.monotonic()) if running else 0)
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
        with locked():
            process.last_used = -inf
            thread = process.thread
            if thread:
                self._queue_round(process)
        if thread and thread is not threading.current_thread():
            with suppress(RuntimeError):  # Another caller is only now starting it.
                thread.join(self._max_wait if process.down else CLOSE_SECONDS)

    # The thread.

    @staticmethod
    def _queue_round(process: _Process) -> None:
        if not process.round_queued:
            process.round_queued = True
            process.jobs.put(None)

    def _keep_running(self, process: _Process) -> bool:
        if not self._store.blocking:
            return True
        with locked():
            process.last_used = self._now()
            if process.thread is not None:
                return True
            thread = process.thread = threading.Thread(
                target=self._loop, args=[process], name="breakerboard-sync", daemon=True
            )
        try:
            thread.start()
        except RuntimeError as error:  # Out of threads, or the interpreter is shutting down.
            process.thread, process.down = None, True
            self._log_trouble(process, "read", _why(error))
            return False
        return True

    def _loop(self, process: _Process) -> None:
        due = -inf
        try:
            # Under gevent the thread is a greenlet, which lives on in a forked child.
            while os.getpid() == process.pid:
                try:
                    job = process.jobs.get(timeout=max(0, due - time.monotonic()))
                except queue.Empty:
                    job = None
                if os.getpid() != process.pid:
                    return
                if job is not None:
                    job()
                    if time.monotonic() < due:
                        continue
                due = time.monotonic() + self._interval
                process.round_queued = False
                idle = self._is_idle(process)
                self._round(process, flush=idle)
                if idle and self._park(process):
                    return
        finally:
            with locked():
                if process.thread is threading.current_thread():
                    process.thread = None

    def _is_idle(self, process: _Process) -> bool:
        return self._now() - process.last_used >= IDLE_SECONDS

    def _park(self, process: _Process) -> bool:
        with suppress(Exception):  # A connection that cannot be closed is already gone.
            self._store.close()
        with locked():
            if not self._is_idle(process) or not process.jobs.empty():
                return False
            # Nobody watches the store from here on, so the next call should wait for it again.
            process.thread, process.down = None, False
            return True

    def _round(self, process: _Process, *, flush: bool = False) -> None:
        began = time.monotonic()
        try:
            _patiently(self._refresh, 2 * self._interval)
        except Exception as error:
            process.down = True
            self._log_trouble(process, "read", _why(error))
            self._release(process)
            return
        slow = time.monotonic() - began > self._max_wait
        if slow or self._now() < self._fresh_until:
            self._release(process)
        self._try_push(process, flush=flush)
        process.down = slow or time.monotonic() - began > 2 * self._interval
        self._log_recovery(process, {"read"} if process.down else {"read", "slow"})

    def _refresh(self) -> None:
        # The view is as old as the question, not the answer.
        asked = self._now()
        self._pull()
        self._fresh_until = asked + 2 * self._interval

    def _try_push(self, process: _Process, *, flush: bool) -> None:
        try:
            # Briefly: callers may be waiting for the next pull.
            _patiently(lambda: self._push(flush), 1.0 if self._is_idle(process) else 0.05)
        except Exception as error:
            process.busy_rounds += 1
            if not isinstance(error, StoreBusyError) or process.busy_rounds >= _BUSY_ROUNDS:
                self._log_trouble(process, "write", _why(error))
        else:
            process.busy_rounds = 0
            self._log_recovery(process, {"write"})

    @staticmethod
    def _release(process: _Process) -> None:
        with locked():
            waiting, process.waiting = process.waiting, None
        if waiting:
            waiting.set_result(None)

    def _log_trouble(self, process: _Process, kind: str, why: str) -> None:
        with locked():
            if kind in process.troubles:
                return
            process.troubles.add(kind)
        if kind == "write":
            message = "Cannot write to %s: %s. Operators do not see this worker's state."
        else:
            message = "Cannot read %s: %s. Calls stay protected, with the last known settings."
        log.warning(message, self._store, why)

    def _log_recovery(self, process: _Process, kinds: set[str]) -> None:
        if process.troubles & kinds:
            process.troubles -= kinds
            log.info("Can %s %s again.", "write to" if "write" in kinds else "read", self._store)


def _patiently(action: Callable[[], T], seconds: float) -> T:
    """Run `action`, and again while the store is busy, for up to `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except StoreBusyError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_jitter(0.001, 0.01))


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, StoreError) else describe(error).rstrip(".")
