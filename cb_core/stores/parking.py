"""The contract that every store of parked calls meets. It keeps text, and decides nothing."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

from cb_core.errors import StoreError
from cb_core.util.event_loops import AWAITING

T = TypeVar("T")

NO_ID = "0" * 32  # No call has it.
WAITING, FLAGGED, DEAD = STATES = ("waiting", "flagged", "dead")
REPLAYABLE = (WAITING, FLAGGED)


class UnknownResultError(StoreError):
    """A row was sent and no answer came, so it may or may not be stored."""


class Row(NamedTuple):
    id: str
    name: str  # The breaker's.
    state: str
    place: str  # Lower-case hexadecimal, which sorts in the order of delivery.
    parked_at: float
    version: int
    notes: str  # What replays have found.
    call: str  # It never changes.
    order_key: str = ""  # Of the line that it stands in, if any.
    turn: int = 0  # Its position in that line. It never changes.


class QueueStats(NamedTuple):
    """The size and age of a queue: one breaker's rows in one state."""

    name: str
    state: str
    size: int
    oldest: float
    last_place: str


class ParkStore(ABC):
    """It is used on its callers' threads, by many at once. Any method may raise."""

    durable = True
    joins_transactions = False

    @abstractmethod
    def add(self, row: Row) -> None:
        """Return only once the row is stored, or is part of the caller's transaction.

        Any error but `UnknownResultError` means that it is not stored. A row with an `order_key`
        gets a later turn than any in its line, whatever it brings: workers' clocks differ.
        """

    @abstractmethod
    def count(self, name: str) -> int: ...

    @abstractmethod
    def stats(self) -> Sequence[QueueStats]: ...

    @abstractmethod
    def rows(self, name: str, state: str, after: str, limit: int) -> Sequence[Row]:
        """Return the first rows of a queue whose place is after `after`, in order."""

    @abstractmethod
    def line(self, order_key: str, limit: int) -> Sequence[Row]:
        """Return the first rows that have this key, by turn."""

    @abstractmethod
    def get(self, id: str) -> Row | None: ...

    @abstractmethod
    def replace(self, rows: Sequence[Row]) -> int:
        """Write each row's state, place, notes and key, if its version is the stored one plus one.

        Return how many were written.
        """

    @abstractmethod
    def delete(self, ids: Sequence[str]) -> int:
        """Return how many there were."""

    @abstractmethod
    def now(self) -> float:
        """Return the store's time, by which leases end."""

    def has_backlog(self, name: str) -> bool:
        """Tell whether any call is waiting or flagged. It runs on a thread of its own."""
        return any(self.rows(name, state, "", 1) for state in REPLAYABLE)

    def end_thread(self) -> None:  # noqa: B027
        """Close the connections of one of our own threads, which is about to end."""

    def ping(self) -> None:
        """Return once the store could take a row. It runs on a thread of its own."""
        self.delete([NO_ID])

    def check_caller(self) -> None:  # noqa: B027
        """Raise `StoreError` if this caller must not park here."""

    def is_in_transaction(self) -> bool:
        """Tell whether the caller could roll back what it writes here."""
        return False

    def run_in_thread(self, work: Callable[[], T]) -> Awaitable[T]:
        """Do blocking work on this store without holding up a coroutine's event loop."""
        return AWAITING.work(work)
