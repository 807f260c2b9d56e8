"""Read what a replayed function returned or raised. No caller is there to look at it."""

from inspect import isasyncgen, isgenerator
from typing import NamedTuple

from cb_core.circuit.libraries import causes, error_status, response_status, retry_after
from cb_core.events.inner_calls import Setback
from cb_core.runtime.attempt import Attempt


class NotDelivered(Exception):
    """The function returned, but its work is not known to be done."""

    def __init__(self, why: str, outcome: object, *, is_final: bool = False) -> None:
        super().__init__(why)
        self.why = why
        self.outcome = outcome  # The result, or what a call inside the function met.
        self.is_final = is_final  # The dependency refused the request itself, and would again.


def check_delivered(attempt: Attempt | None, result: object, inside: Setback | None) -> None:
    """Raise `NotDelivered` unless the call is known to have succeeded."""
    if inside:
        raise NotDelivered(inside.why, inside.outcome)
    status = response_status(result) or 0
    why = f"It returned a response with the status {status}"
    if attempt and attempt.failed:
        raise NotDelivered(
            "is_failure refused the result" if attempt.needs_recovery else why, result
        )
    if not (attempt and attempt.succeeded):
        raise NotDelivered("Its outcome is not known: is_failure raised", result)
    if status == 429:  # The request was not carried out, so it is safe to make it again.
        raise NotDelivered(why, result)
    if status >= 400 and attempt.options.is_failure is None:
        raise NotDelivered(why, result, is_final=status not in attempt.policy.failure_statuses)
    if isgenerator(result) or isasyncgen(result):
        raise NotDelivered("It returned a generator, whose work has not been done", result)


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
