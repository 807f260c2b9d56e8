"""A store that lives and dies with its process."""

from collections.abc import Sequence
from itertools import islice

from cb_core.stores.base import Changes, JournalEntry, Keys, Page, Record, Report, Revision, Store
from cb_core.stores.memory_parking import MemoryParking
from cb_core.stores.parking import ParkStore
from cb_core.util.clock import Clock, SystemClock
from cb_core.util.process import per_process_lock


class MemoryStore(Store):
    shared = blocking = durable = False

    def __init__(self, clock: Clock | None = None) -> None:
        self._clock = clock or SystemClock()
        self._revision = Revision()
        self._records: dict[tuple[str, str], Record] = {}
        self._reports: dict[tuple[str, str], Report] = {}
        self._journal: dict[str, JournalEntry] = {}
        self._partitions: dict[str, dict[str, Page]] = {}
        self.locked = per_process_lock()
        self._parking = MemoryParking(self._clock, self.locked)

    def __str__(self) -> str:
        return "the memory store"

    @property
    def url_for_messages(self) -> str:
        return "memory://"

    def parking(self) -> ParkStore:
        return self._parking

    def parking_risks(self) -> Sequence[str]:
        return [
            "Parked calls are kept in memory, and are lost when their process ends. "
            "Set park_store to a database, file or Redis."
        ]

    def changes(self, since: Revision) -> Changes:
        with self.locked():
            after = since.counter if self._revision.follows(since) else 0
            stored = self._records.values() if after < self._revision.counter else ()
            records = [record for record in stored if record.version > after]
            return Changes(self._revision, self._clock.time(), records)

    def write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> Revision | None:
        with self.locked():
            for record in records:
                stored = self._records.get((record.kind, record.name))
                if record.version != (stored.version if stored else 0):
                    return None
            self._revision = self._revision.after_write(self._clock.time(), entries)
            version = self._revision.counter
            self._records.update({(r.kind, r.name): r._replace(version=version) for r in records})
            self._append(entries)
            return self._revision

    def publish(self, reports: Sequence[Report], entries: Sequence[JournalEntry]) -> None:
        with self.locked():
            self._reports.update({(report.name, report.worker): report for report in reports})
            self._append(entries)

    def _append(self, entries: Sequence[JournalEntry]) -> None:
        for entry in entries:
            self._journal.setdefault(entry.id, entry)

    def withdraw(self, worker: str, names: Keys) -> None:
        with self.locked():
            for name in names:
                self._reports.pop((name, worker), None)

    def reports(self, now: float, names: Keys | None = None) -> Sequence[Report]:
        with self.locked():
            return [
                report
                for report in self._reports.values()
                if report.expires > now and (names is None or report.name in names)
            ]

    def journal(self, name: str | None, limit: int, audit_only: bool) -> Sequence[JournalEntry]:
        with self.locked():
            return [
                entry
                for entry in reversed(self._journal.values())
                if name in (None, entry.name) and (entry.audit or not audit_only)
            ][:limit]

    def prune(self, now: float, before: float, keep: int) -> None:
        with self.locked():
            self._records = {
                key: record
                for key, record in self._records.items()
                if record.expires is None or record.expires > now
            }
            self._reports = {key: r for key, r in self._reports.items() if r.expires > now}
            automatic = [entry for entry in reversed(self._journal.values()) if not entry.audit]
            for position, entry in enumerate(automatic):
                if position >= keep or entry.at < before:
                    del self._journal[entry.id]

    def pages(
        self, partitions: Keys, names: Keys | None = None, limit: int | None = None
    ) -> Sequence[Page]:
        with self.locked():
            held = [self._partitions.get(partition, {}) for partition in partitions]
            wanted = (pages.get(n) for pages in held for n in (pages if names is None else names))
            return list(filter(None, wanted))[:limit]

    def write_pages(self, pages: Sequence[Page], expected: Page | None = None) -> bool:
        with self.locked():
            if expected:
                found = self._partitions.get(expected.partition, {}).get(expected.name)
                if expected.data != (found.data if found else None):
                    return False
            for page in pages:
                partition = self._partitions.setdefault(page.partition, {})
                partition[page.name] = page
                if page.data is None:
                    del partition[page.name]
            return True

    def prune_pages(self, now: float, mixed: Keys) -> None:
        with self.locked():
            for key, pages in list(self._partitions.items()):
                # Where all expire together, one page tells for the rest.
                if key in mixed or any(page.expires <= now for page in islice(pages.values(), 1)):
                    self._partitions[key] = {n: p for n, p in pages.items() if p.expires > now}
                if not self._partitions[key]:
                    del self._partitions[key]
