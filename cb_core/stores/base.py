"""The contract that every store meets.

A store keeps text and knows nothing of circuits. It holds four things: versioned records, which
change by compare-and-set; each worker's reports, which expire; an append-only journal; and the
pages, which hold the history and the quotas.
"""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from cb_core.errors import StoreError
from cb_core.stores.parking import ParkStore
from cb_core.util.process import chance
from cb_core.util.text import type_and_text

FORMAT = 1  # Of the tables and of the JSON in them.
MARK_LENGTH = 8  # Characters in each of a revision's marks,
MARKS_LENGTH = 4 * MARK_LENGTH  # and in all of them.
# The scheme of each URL of Redis or Valkey, and how redis-py spells it.
REDIS_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "valkey": "redis",
    "valkeys": "rediss",
    "unix": "unix",
}

# The scheme of each URL of a database server, up to any "+", and how Django names that kind.
DATABASE_SCHEMES = {
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
}

T = TypeVar("T")
Keys = Sequence[str]  # Names of breakers, kinds or partitions.


class DatabaseUrlObject(Protocol):
    """SQLAlchemy's `URL`, which may stand for a store as its text does."""

    def render_as_string(self, hide_password: bool = ...) -> str: ...


class StoreBusyError(StoreError):
    """Someone else holds a lock. Nothing was done, and trying again soon is safe."""


class RecordRefusedError(StoreError):
    """The store works, but cannot hold something that it was given, such as a name's letters."""


class JournalEntry(NamedTuple):
    id: str  # Chosen by the writer, so that a repeated write adds nothing.
    name: str
    at: float
    audit: bool  # An operator's action, which is never pruned.
    data: str


class Revision(NamedTuple):
    """A point in a store's life. It shows a reader when the store has lost what the reader saw.

    The first write and each audited one put a new random mark at the front of `marks`, so a copy
    from before an operator's change never follows it. The counter is at least the store's time in
    milliseconds, so a restored store never gives out a version again.
    """

    marks: str = ""
    counter: int = 0  # Grows with each write, in commit order.

    def follows(self, earlier: "Revision") -> bool:
        """Tell whether what was read at `earlier` is still a base to apply changes to."""
        return earlier.marks[:MARK_LENGTH] in self.marks and self.counter >= earlier.counter

    def after_write(self, now: float, entries: Sequence[JournalEntry]) -> "Revision":
        marked = not self.marks or any(entry.audit for entry in entries)
        marks = (new_mark() + self.marks)[:MARKS_LENGTH] if marked else self.marks
        return Revision(marks, max(self.counter + 1, int(now * 1000)))


class Record(NamedTuple):
    kind: str
    name: str
    data: str | None  # None is a tombstone, which tells readers of a deletion.
    version: int = 0  # The counter at its last write; 0 if there was none.
    expires: float | None = None  # After this, pruning deletes it and tells no reader.


class Changes(NamedTuple):
    revision: Revision
    now: float  # The store's clock, in seconds since 1970.
    records: Sequence[Record]  # All of them, unless `revision` follows the one asked about.


class Report(NamedTuple):
    name: str
    worker: str
    data: str
    expires: float  # On the store's clock.


COMPONENTS = "components"  # The partition with a page for each worker that supervises any.
PARKING = "parking"  # And one with a page for each place in which a service parks calls.
REPLAYERS = "replayers"  # And one with a page for each backlog that a replayer attends to.
QUOTAS = "quotas"  # And one with a page for each breaker that has a rate_limit.


class Page(NamedTuple):
    """A named text in the history, such as one breaker's counts for one hour."""

    partition: str  # Up to 32 ASCII letters, digits and colons.
    name: str
    data: str | None  # None: there is no such page.
    expires: float = 0.0


class Store(ABC):
    """A store is used by one thread of a process at a time. Any method may raise."""

    shared = True  # False: no other process sees it, so there is no fleet.
    blocking = True  # False: it does no I/O, so it needs no sync thread.
    durable = True  # False: it can lose data, so calls are parked in it only if the user says so.

    @property
    def identity(self) -> str:
        """Text that is equal in the workers of one fleet, and differs from other fleets'."""
        return str(self)

    @property
    def former_identity(self) -> str:
        """Its `identity` as earlier releases wrote it, which stored data may still have."""
        return self.identity

    @property
    def address(self) -> str | None:
        """Text that no other store has, without secrets. None if that cannot be promised."""
        return None

    @property
    def url_for_messages(self) -> str:
        """Its URL, or words that stand for one that may have a password."""
        return "the same value as the store"

    @abstractmethod
    def changes(self, since: Revision) -> Changes:
        """Return the records written after `since`."""

    def select(self, kinds: Keys, keys: Sequence[tuple[str, str]]) -> Changes:
        """Return the records of these kinds, and those with these kinds and names."""
        found, wanted = self.changes(Revision()), set(keys)
        records = [r for r in found.records if r.kind in kinds or (r.kind, r.name) in wanted]
        return found._replace(records=records)

    @abstractmethod
    def write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> Revision | None:
        """Replace records and add entries, all or nothing. The new counter is their version.

        Each record carries the version that it replaces. If one is out of date, return None.
        """

    @abstractmethod
    def publish(self, reports: Sequence[Report], entries: Sequence[JournalEntry]) -> None:
        """Overwrite reports, by name and worker, and add entries."""

    @abstractmethod
    def withdraw(self, worker: str, names: Keys) -> None:
        """Delete some of a worker's reports."""

    @abstractmethod
    def reports(self, now: float, names: Keys | None = None) -> Sequence[Report]:
        """Return the reports that expire after `now`, of some breakers or of all."""

    @abstractmethod
    def journal(self, name: str | None, limit: int, audit_only: bool) -> Sequence[JournalEntry]:
        """Return the newest entries of one breaker or of all, newest first."""

    @abstractmethod
    def prune(self, now: float, before: float, keep: int) -> None:
        """Delete what has expired, and the non-audit entries from `before` or past `keep`."""

    @abstractmethod
    def pages(
        self, partitions: Keys, names: Keys | None = None, limit: int | None = None
    ) -> Sequence[Page]:
        """Return some partitions' pages, in no order: all, those with `names`, or `limit`."""

    @abstractmethod
    def write_pages(self, pages: Sequence[Page], expected: Page | None = None) -> bool:
        """Replace or delete pages, all or nothing.

        `expected` is one of them as it was read. If its data has changed since, return False.
        """

    @abstractmethod
    def prune_pages(self, now: float, mixed: Keys) -> None:
        """Delete the expired pages. In a partition that is not `mixed`, all expire together."""

    def parking(self) -> ParkStore:
        """Return the parked calls that are kept in the same place."""
        raise StoreError("it cannot hold parked calls")

    def parking_refusal(self) -> str | None:
        """Ask the server whether it is set up to drop parked calls, and if so say how."""
        return None

    def parking_risks(self) -> Sequence[str]:
        """Say how the parked calls that it accepts could be lost or read, and what to change."""
        return []

    @property
    def is_for_one_host(self) -> bool:
        return False

    def is_locked_by_caller(self) -> bool:
        """Tell whether this thread's own transaction may keep the store from being written."""
        return False

    def caveat(self) -> str | None:
        """Return a warning, if the store is sure to reach fewer workers than its user may think."""
        if not ("KUBERNETES_SERVICE_HOST" in os.environ and self.is_for_one_host):
            return None
        return (
            "The breakers' store is SQLite under Kubernetes, so it is shared only inside one pod: "
            "a switch reaches no other. Use PostgreSQL, MariaDB or Redis."
        )

    def interrupt(self) -> None:  # noqa: B027
        """From another thread: make a method that hangs raise. It must not block."""

    def close(self) -> None:  # noqa: B027
        """Close any connection. The next use opens one again."""


def new_mark() -> str:
    return os.urandom(MARK_LENGTH // 2).hex()


def check_format(found: int) -> None:
    if found > FORMAT:
        raise StoreError(
            f"its data has format {found} and this release reads format {FORMAT}; "
            "upgrade breakerboard"
        )


def retry_while_busy(action: Callable[[], T], seconds: float) -> T:
    """Run `action`, and again while the store is busy, for up to `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except StoreBusyError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(chance.uniform(0.001, 0.01))


def describe_store_error(error: Exception) -> str:
    return str(error) if isinstance(error, StoreError) else type_and_text(error).rstrip(".")
