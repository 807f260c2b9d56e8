"""What a guard is. It decides whether an attempt may start, and is told how that ended."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from cb_core.circuit.policy import Policy
from cb_core.util.process import Latch, chance

OVERDUE_FACTOR = 2.5  # A call is overdue after this many times the 99th percentile,
LEAST_OVERDUE = 0.5  # but at least so many seconds,
UNKNOWN_OVERDUE = 2.5  # and so many until there have been
KNOWN_AFTER = 10  # this many successes.


class Guarded(Protocol):
    """What a guard may use of an attempt's permit."""

    started: float
    succeeded: bool
    may_wait: bool
    slot: Any  # Its `Slot` in a bulkhead,
    waiter: Any  # and its `Waiter` in the queue for one.
    guards: Sequence["Guard"]  # Those to be told of its outcome.
    first_item_took: float | None  # Set once a stream has begun.

    @property
    def priority(self) -> str: ...

    @property
    def policy(self) -> Policy: ...

    def outer_slots(self) -> Sequence[Any]:
        """Return the slots of the same breaker's calls that this one is nested in."""


class Wait(NamedTuple):
    """Ask the guard again when the latch is set, or after this long."""

    latch: Latch
    seconds: float


class Guard(Protocol):
    """It answers an attempt with a `Refusal`, a `Wait` or None, and then hears how that ended.

    It never blocks, so it serves sync and async calls.
    """

    def outcome(self, permit: Guarded) -> None:
        """Free what the attempt held.

        Refused attempts come here too. The garbage collector may call it on any thread, and it is
        called again if a signal handler interrupts it.
        """


_GOLDEN = (5**0.5 - 1) / 2


class Sampler:
    """Numbers in [0, 1) for choosing a share of the calls of each priority.

    Unlike random draws, steps of the golden ratio hit the share within a few calls. They have no
    period, so they cannot line up with a page's own pattern of calls.
    """

    def __init__(self) -> None:
        self._last: dict[str, float] = {}

    def next(self, level: str) -> float:
        self._last[level] = ((self._last.get(level) or chance.random()) + _GOLDEN) % 1
        return self._last[level]
