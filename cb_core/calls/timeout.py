"""Give up on an attempt when its time is up: cancel a coroutine, or abandon a blocking function."""

import time
from collections.abc import Callable
from math import inf
from typing import Any
from weakref import ref

from cb_core.calls.admission import can_wait
from cb_core.calls.options import Client
from cb_core.calls.permit import CallPermit, callers_slots
from cb_core.fleet.sync import under_timeout
from cb_core.guards.pool import Job, NoThreadError
from cb_core.util import event_loops, queries
from cb_core.worker import deadlines
from cb_core.worker.deadlines import Deadline

_SAME_MOMENT = 0.005


def make_job(work: Callable[[], Any], seconds: float) -> Job:
    """The work keeps its caller's deadlines, and stops retrying at the timeout."""
    limits = [*(deadlines.copies() if deadlines.around() else ()), _as_deadline(seconds)]

    def limited() -> Any:
        with deadlines.only(limits):
            return work()

    job = Job(limited)
    job.context.run(under_timeout.set, True)
    return job


def on_a_thread(permit: CallPermit, job: Job, seconds: float) -> Any:
    """Return the job's result, or raise its error or the timeout's."""
    _note_timeout(permit)
    pool = permit.state.guards.get().pool
    call = queries.TimedCall(permit.state.name, permit.options.own_connection)
    job.context.run(queries.timed_call.set, call)
    if permit.slot:
        job.context.run(callers_slots.set, (*callers_slots.get(), (permit.state, ref(permit.slot))))
    try:
        pool.run(job, seconds)
    except NoThreadError:
        message = "Cannot start a thread, so a call runs without its timeout."
        permit.state.context.warnings.once(NoThreadError, message)
    except BaseException:  # The caller was aborted.
        if pool.give_up(job, permit.slot):
            permit.slot = None
        raise
    else:
        if not job.has_ended and pool.give_up(job, permit.slot):
            permit.slot = None
        if job.has_ended and not job.is_given_up:
            job.error = call.error or job.error  # Even if the function caught it.
            return job.outcome()
        raise permit.timed_out(seconds)
    return job.work.pop()()


class AsyncTimeout:
    """Cancels an `async with` block at the policy's timeout or the call's deadline."""

    __slots__ = ("_limit", "_permit", "_seconds", "_timeout", "_was_under_timeout")

    def __init__(self, permit: CallPermit) -> None:
        self._permit = permit
        self._seconds = permit.time_limit() or 0.0
        option = "timeout" if permit.policy.timeout else "deadline"
        applies = self._seconds and can_wait(event_loops.AWAITING, permit, option)
        self._timeout = None
        if applies:
            _note_timeout(permit)
            # A task may outlive the call whose deadline it inherited, and is then left to its own.
            own = permit.time_limit(inherits=False) or inf
            grace = self._grace if self._seconds < own - _SAME_MOMENT else None
            self._timeout = event_loops.timeout(self._seconds, grace)

    def _grace(self) -> float:
        """Return how much longer it may run, now that an inherited deadline is due."""
        permit = self._permit
        if permit.deadline and permit.deadline.nearest() is not permit.deadline:
            return 0.0
        began, timeout = self._limit.at - self._seconds, permit.policy.timeout or inf
        left = permit.deadline.own_left() if permit.deadline else inf
        self._limit.at = min(began + timeout, time.monotonic() + left)
        self._seconds = self._limit.at - began
        return self._limit.left()

    async def __aenter__(self) -> None:
        if self._timeout:
            await self._timeout.__aenter__()
            self._was_under_timeout = under_timeout.get()
            under_timeout.set(True)
            self._limit = _as_deadline(self._seconds)
            self._limit.bind()

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not self._timeout:
            return
        under_timeout.set(self._was_under_timeout)
        # An outer call with the same deadline may have cancelled it a moment sooner.
        is_cancelled = not isinstance(error, Exception | GeneratorExit | None)
        is_late = self._timeout.expired() or (is_cancelled and self._limit.left() < _SAME_MOMENT)
        if is_late:
            self._limit.at = -inf
            self._limit.forget()
        else:
            self._limit.lift()
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            # The cancellation's traceback shows where the call hung.
            raise self._permit.timed_out(self._seconds) from error
        if is_late:
            timed_out = self._permit.timed_out(self._seconds)
            if isinstance(error, StopAsyncIteration | None):  # It swallowed its cancellation.
                raise timed_out from None


def _note_timeout(permit: CallPermit) -> None:
    """A request has noted its own, without one that only an operator or a probe gives it."""
    if permit.sighting and permit.options.client is not Client.HTTP:
        permit.sighting.note_timeout(True)


def _as_deadline(seconds: float) -> Deadline:
    """Tell the calls inside an attempt when to stop retrying. Timeouts go by the real clock."""
    return Deadline(time.monotonic, time.monotonic() + seconds, seconds, is_timeout=True)
