"""A store in one SQLite file, shared by the processes of one host."""

import json
import os
import sqlite3
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from cb_core.stores import base
from cb_core.stores.base import (
    Changes,
    JournalEntry,
    Keys,
    Page,
    Record,
    Report,
    Revision,
    Store,
    StoreBusyError,
)
from cb_core.stores.parking import ParkStore, QueueStats, Row
from cb_core.util.clock import Clock, SystemClock
from cb_core.util.process import per_process_lock

# Use a SQLite file beside other processes, forks and greenlets.

# SQLite keeps its file locks' state in the process's memory. A child forked in the middle of a
# transaction would see those locks as held for ever, so a fork waits for the transaction to end.
_in_sqlite = per_process_lock()


def _after_fork() -> None:
    with suppress(RuntimeError):  # The wait timed out.
        _in_sqlite().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _in_sqlite().acquire(timeout=1), after_in_parent=_after_fork)


@contextmanager
def using_sqlite() -> Iterator[None]:
    """Hold off forks while a connection is open, and tell a lock apart from a fault."""
    with _in_sqlite():
        try:
            yield
        except Exception as error:
            original = error.__cause__ or error  # Django wraps the driver's errors.
            code = getattr(original, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                raise StoreBusyError(
                    "it is locked by another transaction, which may be the caller's own"
                ) from error
            raise


def sqlite_caveat() -> str | None:
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return None
    return (
        "The breakers' store is SQLite under Kubernetes, so it is shared only inside one pod: "
        "a switch reaches no other. Use PostgreSQL, MariaDB or Redis."
    )


@contextmanager
def transaction(path: Path, *, write: bool) -> Iterator[sqlite3.Connection]:
    # No lasting connection, which a forked child would inherit.
    with using_sqlite(), closing(_connect(path)) as db:
        db.text_factory = lambda raw: raw.decode(errors="replace")
        db.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
        yield db
        db.execute("COMMIT")


def _connect(path: Path) -> sqlite3.Connection:
    # SQLite would let every user read a new file. An existing one is not opened here, since
    # closing it would drop this process's locks on it.
    with suppress(OSError):  # SQLite reports a missing folder itself.
        if not path.exists():
            path.resolve().touch(0o600, exist_ok=False)
    # No busy wait, which would freeze every greenlet under gevent: the caller tries again.
    return sqlite3.connect(path, timeout=0, isolation_level=None)


def hide_from_other_users(path: Path) -> None:
    """Users who may read the file but not write it cannot be its workers, so they lose nothing."""
    with suppress(OSError):  # It is not made yet, or is another user's.
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & stat.S_IROTH and not mode & stat.S_IWOTH:
            path.chmod(mode & ~stat.S_IRWXO)


def has_table(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchall())


# Parked calls in a SQLite file.

_PARKED_SCHEMA = [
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
            _create_parked(db)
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


def _create_parked(db: sqlite3.Connection) -> None:
    for name, statements in (
        ("breakerboard_parked", _PARKED_SCHEMA),
        ("breakerboard_parked_line", _LINES),
    ):
        if not has_table(db, name):
            for statement in statements:
                db.execute(statement)


# A store in one SQLite file, shared by the processes of one host.

_SCHEMA = [
    """CREATE TABLE IF NOT EXISTS breakerboard_record (
        kind TEXT NOT NULL, name TEXT NOT NULL, data TEXT, version INTEGER NOT NULL, expires REAL,
        PRIMARY KEY (kind, name))""",
    "CREATE INDEX IF NOT EXISTS breakerboard_record_version ON breakerboard_record (version)",
    """CREATE TABLE IF NOT EXISTS breakerboard_report (
        name TEXT NOT NULL, worker TEXT NOT NULL, data TEXT NOT NULL, expires REAL NOT NULL,
        PRIMARY KEY (name, worker))""",
    """CREATE TABLE IF NOT EXISTS breakerboard_journal (
        position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL,
        at REAL NOT NULL, audit INTEGER NOT NULL, data TEXT NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS breakerboard_journal_name ON breakerboard_journal (name)",
    """CREATE TABLE IF NOT EXISTS breakerboard_head (
        id INTEGER PRIMARY KEY CHECK (id = 1), epoch TEXT NOT NULL, counter INTEGER NOT NULL,
        format INTEGER NOT NULL)""",
]
# Made by the first write of a page, since a file from an earlier release lacks it.
_PAGES = """CREATE TABLE IF NOT EXISTS breakerboard_page (
    shelf TEXT NOT NULL, name TEXT NOT NULL, data TEXT NOT NULL, expires REAL NOT NULL,
    PRIMARY KEY (shelf, name))"""


class SQLiteStore(Store):
    def __init__(self, path: str | os.PathLike[str], clock: Clock | None = None) -> None:
        self._path = Path(path).expanduser().absolute()
        self._clock = clock or SystemClock()

    def __str__(self) -> str:
        return f"the SQLite store {self._path}"

    @property
    def address(self) -> str:
        return str(self._path)

    @property
    def url_for_messages(self) -> str:
        return f"sqlite:///{self._path}"

    def exists(self) -> bool:
        return self._path.exists()

    def parking(self) -> ParkStore:
        hide_from_other_users(self._path)
        return SQLiteParking(self._path, self._clock)

    def parking_risks(self) -> Sequence[str]:
        if not (self.exists() and self._path.stat().st_mode & stat.S_IROTH):
            return []
        return [
            f"Every user of this host can read the arguments of the calls parked in {self}. "
            "Put its workers in one group, and give the file the mode 660."
        ]

    def caveat(self) -> str | None:
        return sqlite_caveat()

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[tuple[sqlite3.Connection, Revision]]:
        with transaction(self._path, write=write) as db:
            yield db, _head(db) or _create(db)

    def changes(self, since: Revision) -> Changes:
        with self._transaction() as (db, head):
            rows = db.execute(
                "SELECT * FROM breakerboard_record WHERE version > ?",
                [since.counter if head.follows(since) else 0],
            )
            return Changes(head, self._clock.time(), [Record(*row) for row in rows])

    def select(self, kinds: Keys, keys: Sequence[tuple[str, str]]) -> Changes:
        query = "SELECT * FROM breakerboard_record WHERE kind = ?"
        with self._transaction() as (db, head):
            rows = [row for kind in kinds for row in db.execute(query, [kind])]
            rows += [row for key in keys for row in db.execute(f"{query} AND name = ?", key)]
            return Changes(head, self._clock.time(), [Record(*row) for row in rows])

    def write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> Revision | None:
        query = "SELECT version FROM breakerboard_record WHERE kind = ? AND name = ?"
        with self._transaction(write=True) as (db, head):
            for record in records:
                stored = db.execute(query, record[:2]).fetchone()
                if record.version != (stored[0] if stored else 0):
                    return None
            head = head.after_write(self._clock.time(), entries)
            db.execute("UPDATE breakerboard_head SET epoch = ?, counter = ?", head)
            db.executemany(
                "REPLACE INTO breakerboard_record VALUES (?, ?, ?, ?, ?)",
                [record._replace(version=head.counter) for record in records],
            )
            _append(db, entries)
            return head

    def publish(self, reports: Sequence[Report], entries: Sequence[JournalEntry]) -> None:
        with self._transaction(write=True) as (db, _):
            db.executemany("REPLACE INTO breakerboard_report VALUES (?, ?, ?, ?)", reports)
            _append(db, entries)

    def withdraw(self, worker: str, names: Keys) -> None:
        with self._transaction(write=True) as (db, _):
            db.executemany(
                "DELETE FROM breakerboard_report WHERE name = ? AND worker = ?",
                [(name, worker) for name in names],
            )

    def reports(self, now: float, names: Keys | None = None) -> Sequence[Report]:
        with self._transaction() as (db, _):
            rows = db.execute(
                "SELECT * FROM breakerboard_report WHERE expires > :now "
                + ("" if names is None else "AND name IN (SELECT value FROM json_each(:names))"),
                {"now": now, "names": json.dumps(names)},
            )
            return [Report(*row) for row in rows]

    def journal(self, name: str | None, limit: int, audit_only: bool) -> Sequence[JournalEntry]:
        with self._transaction() as (db, _):
            rows = db.execute(
                "SELECT id, name, at, audit, data FROM breakerboard_journal WHERE audit >= :audit "
                + ("" if name is None else "AND name = :name ")
                + "ORDER BY position DESC LIMIT :limit",
                {"audit": audit_only, "name": name, "limit": limit},
            )
            return [JournalEntry(*row) for row in rows]

    def prune(self, now: float, before: float, keep: int) -> None:
        with self._transaction(write=True) as (db, _):
            db.execute("DELETE FROM breakerboard_record WHERE expires <= ?", [now])
            db.execute("DELETE FROM breakerboard_report WHERE expires <= ?", [now])
            db.execute(
                """DELETE FROM breakerboard_journal WHERE NOT audit AND (at < ? OR position <= (
                    SELECT position FROM breakerboard_journal WHERE NOT audit
                    ORDER BY position DESC LIMIT 1 OFFSET ?))""",
                (before, keep),
            )

    def pages(
        self, partitions: Keys, names: Keys | None = None, limit: int | None = None
    ) -> Sequence[Page]:
        with self._transaction() as (db, _):
            if not has_table(db, "breakerboard_page"):
                return []
            rows = db.execute(
                "SELECT * FROM breakerboard_page "
                "WHERE shelf IN (SELECT value FROM json_each(:keys)) "
                + ("" if names is None else "AND name IN (SELECT value FROM json_each(:names)) ")
                + "LIMIT :n",
                {"keys": json.dumps(partitions), "names": json.dumps(names), "n": limit or -1},
            )
            return [Page(*row) for row in rows]

    def write_pages(self, pages: Sequence[Page], expected: Page | None = None) -> bool:
        one = "FROM breakerboard_page WHERE shelf = ? AND name = ?"
        with self._transaction(write=True) as (db, _):
            db.execute(_PAGES)
            if expected:
                found = db.execute(f"SELECT data {one}", expected[:2]).fetchone()
                if expected.data != (found[0] if found else None):
                    return False
            db.executemany(f"DELETE {one}", [page[:2] for page in pages if page.data is None])
            db.executemany(
                "REPLACE INTO breakerboard_page VALUES (?, ?, ?, ?)",
                [page for page in pages if page.data is not None],
            )
            return True

    def prune_pages(self, now: float, mixed: Keys) -> None:
        with self._transaction(write=True) as (db, _):
            db.execute(_PAGES)
            db.execute("DELETE FROM breakerboard_page WHERE expires <= ?", [now])


def _head(db: sqlite3.Connection) -> Revision | None:
    query = "SELECT epoch, counter, format FROM breakerboard_head"
    if not (has_table(db, "breakerboard_head") and (row := db.execute(query).fetchone())):
        return None
    base.check_format(row[2])
    return Revision(*row[:2])


def _create(db: sqlite3.Connection) -> Revision:
    for statement in _SCHEMA:
        db.execute(statement)
    (counter,) = db.execute("SELECT max(version) FROM breakerboard_record").fetchone()
    head = Revision("", counter or 0)
    db.execute("INSERT INTO breakerboard_head VALUES (1, ?, ?, ?)", (*head, base.FORMAT))
    return head


def _append(db: sqlite3.Connection, entries: Sequence[JournalEntry]) -> None:
    statement = "INSERT OR IGNORE INTO breakerboard_journal VALUES (NULL, ?, ?, ?, ?, ?)"
    db.executemany(statement, entries)
