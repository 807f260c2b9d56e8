"""The interface of the guards that decide whether an attempt may start: admit, then outcome."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from cb_core.circuit.policy import Policy
from cb_core.config.priorities import Priority
from cb_core.guards.slots import Slot, Waiter
from cb_core.util.latch import Latch

RETRY_AFTER = 1.0  # Seconds that a refused caller is told to wait, by default.


class Guarded(Protocol):
    """What a guard may use of an attempt."""

    started: float
    priority: Priority
    needs_thread: bool  # It has a timeout, and its function is blocking.
    may_wait: bool
    slot: Slot | None
    waiter: Waiter | None
    guards: Sequence["Guard"]  # Those to be told of its outcome.
    first_item_took: float | None  # Set once a stream has begun.
    # Once it has ended. If neither is set, it was refused or its outcome was ignored.
    failed: bool
    succeeded: bool

    @property
    def policy(self) -> Policy: ...

    def duration(self) -> float: ...

    def outer_slots(self) -> list[Slot]:
        """Return the slots of the same breaker's calls that this one is nested in."""


class Rejection(NamedTuple):
    kind: Literal["full", "shed", "limited"]  # Chooses the error's type and the counter.
    reason: str
    retry_after: float = RETRY_AFTER
    in_shadow_mode_too: bool = False  # Otherwise shadow mode only counts it.


class Wait(NamedTuple):
    """Ask the guard again when the latch is set, or after this long."""

    latch: Latch
    seconds: float


class Guard(ABC):
    """One breaker's guard in one process. It never blocks, so it serves sync and async calls."""

    @abstractmethod
    def admit(self, attempt: Guarded) -> Rejection | Wait | None:
        """Return None to let the attempt start."""

    def outcome(self, attempt: Guarded) -> None:  # noqa: B027
        """Free what the attempt held, or learn from its result and duration.

        Refused attempts come here too. The garbage collector may call it on any thread, and it is
        called again if a signal handler interrupts it.
        """
