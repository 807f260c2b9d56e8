"""Give up on an attempt at its deadline: cancel a coroutine, or abandon a blocking function."""

from typing import Any
from weakref import ref

from cb_core.calls.admission import can_wait
from cb_core.fleet.flush import under_timeout
from cb_core.guards.pool import Job, NoThreadError
from cb_core.runtime.attempt import Attempt, callers_slots
from cb_core.util import event_loops


def on_a_thread(attempt: Attempt, job: Job, seconds: float) -> Any:
    """Return the job's result, or raise its error or the timeout's."""
    pool = attempt.state.guards.get().pool
    job.context.run(under_timeout.set, True)
    if attempt.slot:
        job.context.run(
            callers_slots.set, (*callers_slots.get(), (attempt.state, ref(attempt.slot)))
        )
    try:
        pool.run(job, seconds)
    except NoThreadError as error:
        attempt.state.context.warnings.once(
            NoThreadError, f"{error}, so a call runs without its timeout."
        )
    except BaseException:  # The caller was aborted.
        if pool.give_up(job, attempt.slot):
            attempt.slot = None
        raise
    else:
        if not job.has_ended and pool.give_up(job, attempt.slot):
            attempt.slot = None
        if job.has_ended and not job.is_given_up:
            return job.outcome()
        raise attempt.timed_out(seconds)
    return job.work.pop()()


class AsyncTimeout:
    """Cancels an `async with` block when the policy's timeout has passed."""

    __slots__ = ("_attempt", "_seconds", "_timeout", "_was_under_timeout")

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._seconds = attempt.policy.timeout or 0.0
        applies = self._seconds and can_wait(attempt, "timeout")
        self._timeout = event_loops.timeout(self._seconds) if applies else None

    async def __aenter__(self) -> None:
        if self._timeout:
            await self._timeout.__aenter__()
            self._was_under_timeout = under_timeout.get()
            under_timeout.set(True)

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._timeout:
            under_timeout.set(self._was_under_timeout)
            try:
                await self._timeout.__aexit__(kind, error, traceback)
            except TimeoutError:
                # The cancellation's traceback shows where the call hung.
                raise self._attempt.timed_out(self._seconds) from error
