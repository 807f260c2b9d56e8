"""What is noted of a view, task or command that calls a breaker."""

from collections.abc import Iterable
from typing import NamedTuple

from cb_core.util.text import MAX_NAME, one_line

VIEW, TASK, COMMAND = "view", "task", "command"
OTHERS = "(others)"  # The name of the callers past a limit.

# What is asked of its calls. Each question has one of the answers beside it.
CLIENT = "client"  # A value of `Client`.
HAS_FALLBACK = "fallback"  # YES, NO, or REFUSED for one that answers only refusals.
HAS_TIMEOUT = "timeout"  # YES or NO. A function without its own has INSIDE or UNSEEN.
IS_SPARED = "spared"  # YES, if they got no refusal or injected fault since an operator made them.
FAILED, REFUSED = "failed", "refused"  # What the caller then did: an outcome.
YES, NO = "yes", "no"
INSIDE, UNSEEN = "inside", "unseen"  # The call inside it has one; or none inside it was seen.
# The outcomes, besides a view's status from "400" to "599".
FALLBACK, HANDLED, RAISED = "fallback", "handled", "raised"

# While this is empty, no call looks for its caller. It has each command that is running, and VIEW
# and TASK from the first of each, since those keep coming.
expected: set[object] = set()


class Usage(NamedTuple):
    """One caller's calls to one breaker."""

    runs: int  # Its requests or executions that made any.
    calls: int
    seconds: float  # Spent in those calls,
    run_seconds: float  # and in those runs.
    slowest: float  # The seconds of a call that succeeded.
    answers: tuple[tuple[str, str], ...]  # Each with its question.
    is_only_a_route: bool  # The breaker stands before the caller, and refused it.


def stored_name(name: str | None) -> str:
    """A request that fits no view has no name, and its path is a visitor's text."""
    return one_line(str(name or "(no view)"))[:MAX_NAME]


def harm(outcome: str | None) -> int:
    """Rank an outcome. None stands for one that has not been seen, which may be anything."""
    return {FALLBACK: 0, HANDLED: 1, None: 2, "500": 4, RAISED: 4}.get(outcome, 3)


def worst(outcomes: Iterable[str]) -> str | None:
    return max(outcomes, key=lambda outcome: (harm(outcome), outcome), default=None)
