"""One breaker's threads, on which its blocking calls run so that their callers can give up.

`ThreadPoolExecutor` would not do: a program waits for its threads at exit, and a full one queues.
"""

import queue
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from cb_core.guards.bulkhead import Slot
from cb_core.listeners import log_bug
from cb_core.policy import Policy
from cb_core.process import locked, uwsgi_will_fork

MAX_ABANDONED = 32  # Or `max_concurrent`, if that is more.
IDLE_SECONDS = 10.0  # A thread without work ends after this long.

# What a framework must do on the thread, in the caller's context, before and after each call.
preparations: list[Callable[[], object]] = []
cleanups: list[Callable[[], object]] = []


class NoThreadError(Exception):
    """The process is out of threads, or is shutting down. The job has not begun."""


class Job:
    __slots__ = ("context", "done", "error", "has_ended", "is_given_up", "result", "slot", "work")

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = [work]  # Whoever empties this either runs the work or knows it never ran.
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
    """A thread whose caller still waits needs no limit here: the server limits the callers."""

    def __init__(self, name: str) -> None:
        self.abandoned = 0
        self._name = name
        self._idle: list[queue.SimpleQueue[Job]] = []

    def is_full(self, policy: Policy) -> bool:
        return self.abandoned >= max(MAX_ABANDONED, policy.max_concurrent or 0)

    def run(self, job: Job, seconds: float) -> None:
        """Start the job, and wait that long at most for it to end."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox, name = queue.SimpleQueue(), f"breakerboard-timeout {self._name}"
            thread = threading.Thread(target=self._serve, args=[inbox], name=name, daemon=True)
            inbox.put(job)
            try:
                thread.start()
            except RuntimeError as error:
                raise NoThreadError(f"Cannot start a thread ({error})") from None
            if uwsgi_will_fork():
                thread.join(seconds)
                return
        else:
            inbox.put(job)
        job.done.acquire(timeout=seconds)

    def give_up(self, job: Job, slot: Slot | None) -> bool:
        """Stop waiting for a job. If it is running, it keeps the slot, and the answer is true."""
        with locked():
            if job.work:
                job.work.clear()
            elif not job.has_ended:
                job.is_given_up, job.slot = True, slot
                self.abandoned += 1
            return job.is_given_up

    def _serve(self, inbox: "queue.SimpleQueue[Job]") -> None:
        while job := self._next(inbox):
            with locked():
                work = job.work.pop() if job.work else None
            if work:
                job.context.run(_perform, job, work)
            stays = not uwsgi_will_fork()
            with locked():
                job.has_ended = work is not None
                self.abandoned -= job.is_given_up
                if stays:
                    self._idle.append(inbox)
            if job.slot:
                job.slot.release()
            job.done.release()
            del job, work
            if not stays:
                return

    def _next(self, inbox: "queue.SimpleQueue[Job]") -> Job | None:
        for _ in range(2):
            try:
                return inbox.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                try:
                    self._idle.remove(inbox)
                except ValueError:
                    continue  # A caller has just chosen this thread.
                break
        return None


def _perform(job: Job, work: Callable[[], Any]) -> None:
    _do(preparations)
    try:
        job.result = work()
    except BaseException as error:
        job.error = error
    _do(cleanups)


def _do(chores: list[Callable[[], object]]) -> None:
    for chore in chores:
        try:
            chore()
        except Exception as error:
            log_bug("Looking after a timeout's thread", error)
