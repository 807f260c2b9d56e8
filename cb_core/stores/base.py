"""The contract that every store meets.

A store keeps text and knows nothing of circuits. It holds three things: versioned records, which
change by compare-and-set; each worker's reports, which expire; and an append-only journal.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from cb_core.errors import StoreError

FORMAT = 1  # Of the tables and of the JSON in them.


class StoreBusyError(StoreError):
    """Someone else holds a lock. Nothing was done, and trying again soon is safe."""


class Revision(NamedTuple):
    """A point in a store's life. An emptied store starts a new epoch."""

    epoch: str = ""
    counter: int = 0  # Grows with each write, in commit order.

    def follows(self, earlier: "Revision") -> bool:
        """Tell whether what was read at `earlier` is still a base to apply changes to."""
        return self.epoch == earlier.epoch and self.counter >= earlier.counter


class Record(NamedTuple):
    kind: str
    name: str
    data: str | None  # None is a tombstone, which tells readers of a deletion.
    version: int = 0  # The counter at its last write; 0 if there was none.


class Changes(NamedTuple):
    revision: Revision
    now: float  # The store's clock, in seconds since 1970.
    records: Sequence[Record]  # All of them, unless `revision` follows the one asked about.


class Report(NamedTuple):
    name: str
    worker: str
    data: str
    expires: float  # On the store's clock.


class JournalEntry(NamedTuple):
    id: str  # Chosen by the writer, so that a repeated write adds nothing.
    name: str
    at: float
    audit: bool  # An operator's action, which is never pruned.
    data: str


class Store(ABC):
    """A store is used by one thread of a process at a time. Any method may raise."""

    blocking = True  # False: it does no I/O, so it needs no sync thread.

    @abstractmethod
    def changes(self, since: Revision) -> Changes:
        """Return the records written after `since`."""

    @abstractmethod
    def write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> int | None:
        """Replace records and add entries, all or nothing, and return the records' new version.

        Each record carries the version that it replaces. If one is out of date, return None.
        """

    @abstractmethod
    def publish(self, reports: Sequence[Report], entries: Sequence[JournalEntry]) -> None:
        """Overwrite reports, by name and worker, and add entries."""

    @abstractmethod
    def withdraw(self, worker: str, names: Sequence[str]) -> None:
        """Delete some of a worker's reports."""

    @abstractmethod
    def reports(self, now: float) -> Sequence[Report]:
        """Return the reports that expire after `now`."""

    @abstractmethod
    def journal(self, name: str | None, limit: int, audit_only: bool) -> Sequence[JournalEntry]:
        """Return the newest entries of one breaker or of all, newest first."""

    @abstractmethod
    def prune(self, now: float, before: float, keep: int) -> None:
        """Delete expired reports, and the non-audit entries from `before` or past `keep`."""

    def close(self) -> None:  # noqa: B027
        """Let go of any connection. The next use opens one again."""


def check_format(found: int) -> None:
    if found > FORMAT:
        raise StoreError(
            f"its data has format {found} and this release reads format {FORMAT}; "
            "upgrade breakerboard"
        )
