"""Parked calls in a SQLite file."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cb_core.stores.parking import ParkStore, QueueStats, Row
from cb_core.stores.sqlite_file import has_table, transaction
from cb_core.util.clock import Clock

_SCHEMA = [
    """CREATE TABLE breakerboard_parked (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, state TEXT NOT NULL, place TEXT NOT NULL,
        parked_at REAL NOT NULL, version INTEGER NOT NULL, notes TEXT NOT NULL,
        call TEXT NOT NULL)""",
    "CREATE INDEX breakerboard_parked_order ON breakerboard_parked (name, state, place, parked_at)",
]
# A file that an earlier release wrote gets these at its first write.
_LINES = [
    "ALTER TABLE breakerboard_parked ADD order_key TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE breakerboard_parked ADD turn INTEGER NOT NULL DEFAULT 0",
    "CREATE INDEX breakerboard_parked_line ON breakerboard_parked (order_key, turn)",
]


class SQLiteParking(ParkStore):
    def __init__(self, path: Path, clock: Clock) -> None:
        self._path = path
        self._clock = clock

    def __str__(self) -> str:
        return f"the SQLite store {self._path}"

    def _read(
        self, statement: str, *parameters: object, needs: str = "breakerboard_parked"
    ) -> list[Any]:
        with transaction(self._path, write=False) as db:
            if not has_table(db, needs):
                return []
            return db.execute(statement, parameters).fetchall()

    def _write(self, statement: str, rows: Sequence[Sequence[object]]) -> int:
        with transaction(self._path, write=True) as db:
            _create(db)
            return db.executemany(statement, rows).rowcount

    def add(self, row: Row) -> None:
        self._write(
            "INSERT INTO breakerboard_parked SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?, "
            "max(?, coalesce(max(turn) + 1, 0)) FROM breakerboard_parked WHERE order_key = ?",
            [(*row, row.order_key or None)],
        )

    def count(self, name: str) -> int:
        found = self._read("SELECT count(*) FROM breakerboard_parked WHERE name = ?", name)
        return sum(count for (count,) in found)

    def stats(self) -> Sequence[QueueStats]:
        found = self._read(
            "SELECT name, state, count(*), min(parked_at), max(place) FROM breakerboard_parked "
            "GROUP BY name, state"
        )
        return list(map(QueueStats._make, found))

    def rows(self, name: str, state: str, after: str, limit: int) -> Sequence[Row]:
        found = self._read(
            "SELECT * FROM breakerboard_parked WHERE name = ? AND state = ? AND place > ? "
            "ORDER BY place LIMIT ?",
            *(name, state, after, limit),
        )
        return [Row(*row) for row in found]

    def line(self, order_key: str, limit: int) -> Sequence[Row]:
        found = self._read(
            "SELECT * FROM breakerboard_parked WHERE order_key = ? ORDER BY turn LIMIT ?",
            *(order_key, limit),
            needs="breakerboard_parked_line",
        )
        return [Row(*row) for row in found]

    def get(self, id: str) -> Row | None:
        found = self._read("SELECT * FROM breakerboard_parked WHERE id = ?", id)
        return Row(*found[0]) if found else None

    def replace(self, rows: Sequence[Row]) -> int:
        return self._write(
            "UPDATE breakerboard_parked SET state = ?, place = ?, notes = ?, order_key = ?, "
            "version = version + 1 WHERE id = ? AND version = ?",
            [(r.state, r.place, r.notes, r.order_key, r.id, r.version - 1) for r in rows],
        )

    def delete(self, ids: Sequence[str]) -> int:
        return self._write("DELETE FROM breakerboard_parked WHERE id = ?", [(id,) for id in ids])

    def now(self) -> float:
        return self._clock.time()


def _create(db: sqlite3.Connection) -> None:
    for name, statements in ("breakerboard_parked", _SCHEMA), ("breakerboard_parked_line", _LINES):
        if not has_table(db, name):
            for statement in statements:
                db.execute(statement)
