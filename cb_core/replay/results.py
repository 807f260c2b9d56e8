"""Read what a replayed function returned or raised. No caller is there to look at it."""

from inspect import isasyncgen, isgenerator
from typing import NamedTuple

from cb_core.circuit.libraries import causes, error_status, response_status, retry_after
from cb_core.runtime.attempt import Attempt


class Undelivered(NamedTuple):
    why: str
    is_final: bool = False  # The dependency refused the request itself, and would do so again.


def undelivered(attempt: Attempt | None, result: object) -> Undelivered | None:
    """Return None only if the call is known to have succeeded."""
    status = response_status(result) or 0
    why = f"It returned a response with the status {status}"
    if attempt and attempt.failed:
        return Undelivered("is_failure refused the result" if attempt.needs_recovery else why)
    if not (attempt and attempt.succeeded):
        return Undelivered("Its outcome is not known: is_failure raised")
    if status == 429:  # The request was not carried out, so it is safe to make it again.
        return Undelivered(why)
    if status >= 400 and attempt.options.is_failure is None:
        return Undelivered(why, is_final=status not in attempt.policy.failure_statuses)
    if isgenerator(result) or isasyncgen(result):
        return Undelivered("It returned a generator, whose work has not been done")
    return None


class RequestedWait(NamedTuple):
    seconds: float  # 0 for a 429 that has no Retry-After.
    is_quota: bool  # It came with a 429.


def requested_wait(outcome: object) -> RequestedWait | None:
    """Return the wait that a result or an error asks for, if any."""
    if isinstance(outcome, BaseException):
        statuses = [error_status(each) for each in causes(outcome)]
    else:
        statuses = [response_status(outcome)]
    seconds, is_quota = retry_after(outcome), 429 in statuses
    return RequestedWait(seconds, is_quota) if seconds or is_quota else None
