"""The interface of the guards that decide whether an attempt may start: admit, then outcome."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from io import FileIO
from typing import Literal, NamedTuple, Protocol
from weakref import ref

from cb_core.circuit.policy import Policy
from cb_core.util.process import Locked
from cb_core.util.threads import Latch
from cb_core.worker.ambient import Priority

# A call's place in a bulkhead, and its place in the queue for one.
# A signal handler may raise between any two steps. So a slot exists before it is counted, freeing
# it can be repeated, and a bulkhead holds slots and waiters by weak references: what a call drops
# is gone. Those references call built-in methods, inside which no signal handler runs.


class Owner(Protocol):
    """A bulkhead, or the slot of an outer call that lent its place."""

    def free(self, slot: "Slot", /) -> None: ...


class Slot:
    """A call's place in a bulkhead, once filled. It is free again when released or dropped."""

    __slots__ = ("__weakref__", "_is_wanted", "_loan", "_locked", "files", "owner")

    def __init__(self, locked: Locked) -> None:
        self._locked = locked
        self.files: list[FileIO] = []  # The locked one, for a slot of the host.
        self.owner: Owner | None = None
        self._loan: ref[Slot] | None = None
        self._is_wanted = True

    def lend(self, loan: "Slot") -> bool:
        """Let one nested call at a time use it. Otherwise a full bulkhead would fail them all."""
        with self._locked():
            if (self._loan and self._loan()) or not (self._is_wanted and self.owner):
                return False
            loan.owner = self
            self._loan = ref(loan, self._take_back)
            return True

    def release(self) -> None:
        with self._locked():
            self._is_wanted = False
            owner = None if self._loan and self._loan() else self.owner
        if owner:
            owner.free(self)
            self.owner = None

    def free(self, loan: "Slot") -> None:
        self._take_back(ref(loan))

    def _take_back(self, loan: "ref[Slot]") -> None:
        with self._locked():
            if self._loan == loan:
                self._loan = None
        if not self._is_wanted:
            self.release()


class Waiter:
    __slots__ = ("__weakref__", "turn", "until")

    def __init__(self, until: float) -> None:
        self.until = until  # By the real clock.
        self.turn: Latch | None = None  # Set when it should try again.


# The interface of the guards that decide whether an attempt may start: admit, then outcome.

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
