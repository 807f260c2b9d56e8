"""Read what a replayed function returned or raised. No caller is there to look at it."""

from collections.abc import Mapping
from inspect import isasyncgen, isgenerator
from typing import NamedTuple

from cb_core.circuit.libraries import error_status, peek, retry_after
from cb_core.runtime.attempt import Attempt

_DEEPEST_CAUSE = 5


class Undelivered(NamedTuple):
    why: str
    is_final: bool = False  # The dependency refused the request itself, and would do so again.


def undelivered(attempt: Attempt | None, result: object) -> Undelivered | None:
    """Return None only if the call is known to have succeeded."""
    if attempt and attempt.failed:
        return Undelivered("is_failure refused the result")
    if not (attempt and attempt.succeeded):
        return Undelivered("Its outcome is not known: is_failure raised")
    status = response_status(result) or 0
    why = f"It returned a response with the status {status}"
    if status == 429:  # The request was not carried out, so it is safe to make it again.
        return Undelivered(why)
    if status >= 400 and attempt.options.is_failure is None:
        return Undelivered(why, is_final=status not in attempt.policy.failure_statuses)
    if isgenerator(result) or isasyncgen(result):
        return Undelivered("It returned a generator, whose work has not been done")
    return None


def response_status(result: object) -> int | None:
    """Return the status of any HTTP client's response, or None for another kind of result."""
    if isinstance(result, Mapping) or peek(result, "headers") is None:
        return None
    statuses = (peek(result, name) for name in ("status_code", "status"))
    return next((s for s in statuses if isinstance(s, int) and 100 <= s <= 599), None)


class RequestedWait(NamedTuple):
    seconds: float  # 0 for a 429 that has no Retry-After.
    is_quota: bool  # It came with a 429.


def requested_wait(outcome: object) -> RequestedWait | None:
    """Return the wait that a result or an error asks for, if any."""
    for _ in range(_DEEPEST_CAUSE):
        error = outcome if isinstance(outcome, BaseException) else None
        status = response_status(outcome) if error is None else error_status(error)
        if (seconds := retry_after(outcome)) or status == 429:
            return RequestedWait(seconds, is_quota=status == 429)
        outcome = None if error is None else error.__cause__
    return None
