"""A store that lives and dies with its process."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from operator import attrgetter

from cb_core.stores.base import Changes, JournalEntry, Keys, Page, Record, Report, Revision, Store
from cb_core.stores.parking import ParkStore, QueueStats, Row
from cb_core.util.clock import Clock, SystemClock
from cb_core.util.process import Locked, per_process_lock

_PLACE = attrgetter("place")
_TURN = attrgetter("turn", "id")


class MemoryParking(ParkStore):
    durable = False

    def __init__(self, clock: Clock, locked: Locked) -> None:
        self.locked = locked
        self._clock = clock
        self._rows: dict[str, Row] = {}
        self._queues: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
        self._lines: dict[str, list[Row]] = {}

    def __str__(self) -> str:
        return "the memory store"

    def add(self, row: Row) -> None:
        with self.locked():
            if line := self._lines.get(row.order_key):
                row = row._replace(turn=max(row.turn, line[-1].turn + 1))
            self._insert(row)

    def _insert(self, row: Row) -> None:
        self._rows[row.id] = row
        insort(self._queues[row.name, row.state], row, key=_PLACE)
        if row.order_key:
            insort(self._lines.setdefault(row.order_key, []), row, key=_TURN)

    def count(self, name: str) -> int:
        with self.locked():
            return sum(len(rows) for key, rows in self._queues.items() if key[0] == name)

    def stats(self) -> Sequence[QueueStats]:
        with self.locked():
            queues = {key: rows[:] for key, rows in self._queues.items() if rows}
        return [
            QueueStats(*key, len(rows), min(row.parked_at for row in rows), rows[-1].place)
            for key, rows in queues.items()
        ]

    def rows(self, name: str, state: str, after: str, limit: int) -> Sequence[Row]:
        with self.locked():
            rows = self._queues.get((name, state), [])
            first = bisect_right(rows, after, key=_PLACE)
            return rows[first : first + limit]

    def line(self, order_key: str, limit: int) -> Sequence[Row]:
        with self.locked():
            return self._lines.get(order_key, [])[:limit]

    def get(self, id: str) -> Row | None:
        return self._rows.get(id)

    def replace(self, rows: Sequence[Row]) -> int:
        with self.locked():
            next_ones = [
                row._replace(name=old.name, parked_at=old.parked_at, call=old.call, turn=old.turn)
                for row in rows
                if (old := self.get(row.id)) and old.version + 1 == row.version
            ]
            self.delete([row.id for row in next_ones])
            for row in next_ones:
                self._insert(row)
            return len(next_ones)

    def delete(self, ids: Sequence[str]) -> int:
        with self.locked():
            found = [self._rows.pop(id) for id in ids if id in self._rows]
            for row in found:
                queue = self._queues[row.name, row.state]
                del queue[bisect_left(queue, row.place, key=_PLACE)]
                if line := self._lines.get(row.order_key):
                    del line[bisect_left(line, _TURN(row), key=_TURN)]
                    if not line:
                        del self._lines[row.order_key]
            return len(found)

    def now(self) -> float:
        return self._clock.time()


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
