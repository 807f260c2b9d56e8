"""Decide what happened in a call, and whose fault it was. Every entry point asks here."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

from cb_core.circuit import libraries
from cb_core.circuit.policy import Policy
from cb_core.errors import as_rejection
from cb_core.util.queries import TimedQueryError

Matcher = tuple[type[BaseException], ...] | Callable[[Any], object]


class Blame(IntEnum):
    """In a group of exceptions, the greatest stands."""

    UNKNOWN = 0  # It shows nothing of the dependency, and is ignored.
    REQUEST = 1  # The dependency works, and refused this request. Ignored, but a good probe.
    OURSELVES = 2  # Our own pool or files. Ignored, but a retry or a fallback may follow.
    DEPENDENCY = 3  # A failure.


def blame(
    error: BaseException,
    waited: float,
    policy: Policy,
    failures: Matcher | None,
    ignore: Matcher | None,
) -> Blame:
    """Judge an exception. An error in a predicate propagates."""
    if isinstance(ignore, tuple) and isinstance(error, ignore):
        return _when_left_out(error, policy)
    is_named = isinstance(failures, tuple) and type(error) in failures
    if isinstance(error, BaseExceptionGroup) and not is_named:
        return max(blame(each, waited, policy, failures, ignore) for each in error.exceptions)
    if not isinstance(error, Exception):
        # A generator is closed while its consumer is busy, not while it waits.
        hung = policy.hung_after is not None and waited >= policy.hung_after
        counts = is_named or (hung and not isinstance(error, GeneratorExit))
        return Blame.DEPENDENCY if counts else Blame.UNKNOWN
    if callable(ignore) and ignore(error):
        return _when_left_out(error, policy)
    if not is_named and is_passing_through(error):
        return Blame.UNKNOWN
    if callable(failures):
        is_listed = bool(failures(error))
    else:
        is_listed = failures is None or isinstance(error, failures)
    if not is_listed:
        return _when_left_out(error, policy)
    if not is_named and libraries.is_own_fault(error):
        return Blame.OURSELVES
    if callable(failures) or (is_named and _is_specific(error)) or not _is_excused(error, policy):
        return Blame.DEPENDENCY
    return Blame.UNKNOWN if libraries.is_own_answer(error) else Blame.REQUEST


def blame_for_status(status: int, policy: Policy) -> Blame | None:
    """Judge a response that was returned. None is a plain success."""
    if status in policy.failure_statuses:
        return Blame.DEPENDENCY
    return Blame.REQUEST if status >= 400 else None


def is_passing_through(error: BaseException) -> bool:
    """Tell whether it is a rejection, a refused query, an aborted upload or a task's control."""
    if libraries.is_aborted_upload(error):
        return True
    if any(isinstance(each, TimedQueryError) for each in libraries.causes(error)):
        return True
    return as_rejection(error) is not None or libraries.is_task_control(error)


def members(error: BaseException) -> Iterator[BaseException]:
    """Give the exceptions inside a group, or else the exception itself."""
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from members(each)
    else:
        yield error


def _is_specific(error: BaseException) -> bool:
    """Naming a class such as RateLimitError counts it, whatever its status.

    Naming a client's one error for every status, such as requests.HTTPError, leaves the choice to
    `failure_statuses`.
    """
    return libraries.own_status(error) is not None or libraries.error_status(error) is None


def _is_excused(error: BaseException, policy: Policy) -> bool:
    status = libraries.error_status(error)
    if status is None:
        return libraries.is_refused_mail(error)
    # An exception with a 200 is a stream that broke after its headers.
    return status >= 300 and status not in policy.failure_statuses


def _when_left_out(error: BaseException, policy: Policy) -> Blame:
    """The user's own errors are often left out, and may have a status though nothing was sent."""
    has_answered = libraries.carries_a_reply(error) and _is_excused(error, policy)
    return Blame.REQUEST if has_answered else Blame.UNKNOWN
