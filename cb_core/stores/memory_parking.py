"""Parked calls that die with their process."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from cb_core.stores.parking import ParkStore, QueueStats, Row
from cb_core.util.clock import Clock
from cb_core.util.process import Locked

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
