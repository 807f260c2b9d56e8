"""Read what a replayed function returned or raised. No caller is there to look at it."""

from collections.abc import Mapping
from inspect import isasyncgen, isgenerator

from cb_core.guards.retry import retry_after
from cb_core.outcomes import error_status, peek
from cb_core.permit import Permit

_DEEPEST_CAUSE = 5


def why_undelivered(permit: Permit | None, result: object) -> str | None:
    """Return None only if the call is known to have succeeded."""
    if permit and permit._failed:
        return "is_failure refused the result"
    if not (permit and permit._succeeded):
        return "Its outcome is not known: is_failure raised, or it hid a failure of its breaker"
    if (status := response_status(result) or 0) >= 400:
        return f"It returned a response with the status {status}"
    if isgenerator(result) or isasyncgen(result):
        return "It returned a generator, whose work has not been done"
    return None


def response_status(result: object) -> int | None:
    """Return the status of any HTTP client's response, or None for another kind of result."""
    if isinstance(result, Mapping) or peek(result, "headers") is None:
        return None
    statuses = (peek(result, name) for name in ("status_code", "status"))
    return next((s for s in statuses if isinstance(s, int) and 100 <= s <= 599), None)


def asked_wait(outcome: object) -> float | None:
    """Return the Retry-After of a result or an error, 0 for a bare 429, or else None."""
    for _ in range(_DEEPEST_CAUSE):
        error = outcome if isinstance(outcome, BaseException) else None
        status = response_status(outcome) if error is None else error_status(error)
        if (seconds := retry_after(outcome)) or status == 429:
            return seconds
        outcome = None if error is None else error.__cause__
    return None
