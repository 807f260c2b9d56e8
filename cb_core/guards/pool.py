"""One breaker's threads, on which its blocking calls run so that their callers can give up.

`ThreadPoolExecutor` would not do: a program waits for its threads at exit, and a full one queues.
"""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from cb_core.circuit.machine import Refusal
from cb_core.circuit.policy import Policy
from cb_core.guards.bulkhead import Slot
from cb_core.util import queries
from cb_core.util.logs import log_bug
from cb_core.util.process import Locked, Thread, uwsgi_will_fork

T = TypeVar("T")

MAX_ABANDONED = 32  # Or `max_concurrent`, if that is more.
IDLE_SECONDS = 10.0  # A thread without work ends after this long.
LATE_SECONDS = 600.0  # A caller that chose a thread and then sent no job was aborted.


# What a framework must do on the thread, in the caller's context, before each call. It may return
# a cleanup, which is given the call's error or None.
Cleanup = Callable[[BaseException | None], object]
preparations: list[Callable[[], Cleanup | None]] = []


class NoThreadError(Exception):
    """The process is out of threads, or is shutting down. The job has not begun."""


class Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        # The thread and the caller race to pop each of these two, and popping is atomic.
        self.work = [work]  # Is it run, or cancelled?
        self.awaited = [True]  # Does it end in time, or is it abandoned?
        self.context = copy_context()
        self.done = threading.Lock()
        self.done.acquire()
        self.has_ended = self.is_given_up = False
        self.slot: Slot | None = None  # An abandoned job's.
        self.result: Any = None
        self.error: BaseException | None = None

    def outcome(self) -> Any:
        if self.error is None:
            return self.result
        try:
            raise self.error
        finally:
            self.error = None  # Or the job and the error's traceback would keep each other alive.


class Pool:
    def __init__(self, name: str, locked: Locked) -> None:
        self._locked = locked
        self._abandoned: set[Job] = set()
        self._name = name
        self._idle: list[queue.SimpleQueue[Job]] = []

    @property
    def abandoned(self) -> int:
        """How many jobs are still running after their callers gave up."""
        return len(self._abandoned)

    def refusal(self, policy: Policy) -> Refusal | None:
        """Limit the threads whose callers gave up. The server limits the others."""
        if len(self._abandoned) < max(MAX_ABANDONED, policy.max_concurrent or 0):
            return None
        reason = f"{len(self._abandoned)} calls that timed out are still running"
        return Refusal(reason, kind="full", in_shadow_mode_too=True)

    def run(self, job: Job, seconds: float) -> None:
        """Start the job, and wait that long at most for it to end."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            inbox.put(job)
            thread = Thread(f"timeout {self._name}", partial(self._serve, inbox))
            if not thread.start():
                raise NoThreadError from None
            if uwsgi_will_fork():
                thread.join(seconds)
                return
        else:
            inbox.put(job)
        job.done.acquire(True, seconds)

    def give_up(self, job: Job, slot: Slot | None) -> bool:
        """Stop waiting for a job. If it is running, it keeps the slot, and the answer is true."""
        with self._locked():
            if not _pop(job.work) and _pop(job.awaited):
                job.is_given_up, job.slot = True, slot
                self._abandoned.add(job)
            return job.is_given_up

    def _serve(self, inbox: "queue.SimpleQueue[Job]") -> None:
        stays = not uwsgi_will_fork()
        while job := self._next(inbox):
            if work := _pop(job.work):
                job.context.run(_perform, job, work)
                job.has_ended = True
            if stays:
                self._idle.append(inbox)
            if work and not _pop(job.awaited):
                with self._locked():
                    self._abandoned.discard(job)
                if job.slot:
                    job.slot.release()
            done = job.done
            del job, work
            done.release()  # Last, since the caller cannot go on until this thread waits.
            if not stays:
                return

    def _next(self, inbox: "queue.SimpleQueue[Job]") -> Job | None:
        try:
            return inbox.get(True, IDLE_SECONDS)
        except queue.Empty:
            with suppress(ValueError):
                self._idle.remove(inbox)
                return None
        with suppress(queue.Empty):  # A caller has just chosen this thread.
            return inbox.get(True, LATE_SECONDS)
        return None


def _pop(items: list[T]) -> T | None:
    try:
        return items.pop()
    except IndexError:
        return None


def _perform(job: Job, work: Callable[[], Any]) -> None:
    cleanups = [_run_hook(prepare) for prepare in preparations]
    try:
        job.result = work()
    except BaseException as error:
        job.error = error
    for cleanup in filter(None, reversed(cleanups)):
        with queries.allowed():  # An app's teardown may commit.
            _run_hook(cleanup, job.error)


def _run_hook(hook: Callable[..., T], *args: object) -> T | None:
    try:
        return hook(*args)
    except Exception as error:
        log_bug("Preparing or cleaning up a timeout's thread", error)
        return None
