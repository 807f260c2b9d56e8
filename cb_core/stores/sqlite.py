"""A store in one SQLite file, shared by the processes of one host."""

import os
import sqlite3
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from cb_core.stores.base import Keys, StoreBusyError
from cb_core.stores.parking import ParkStore
from cb_core.stores.sql import (
    Access,
    Condition,
    SqlParking,
    SqlStore,
    Table,
    Tables,
    among,
    read_head,
)
from cb_core.util.clock import Clock, SystemClock
from cb_core.util.process import per_process_lock

T = TypeVar("T")

# A file from an earlier release has only some of this, and gets the rest when it is opened.
_SCHEMA = [
    """CREATE TABLE IF NOT EXISTS $records (
        kind TEXT NOT NULL, name TEXT NOT NULL, data TEXT, version INTEGER NOT NULL, expires REAL,
        PRIMARY KEY (kind, name))""",
    "CREATE INDEX IF NOT EXISTS breakerboard_record_version ON $records (version)",
    """CREATE TABLE IF NOT EXISTS $reports (
        name TEXT NOT NULL, worker TEXT NOT NULL, data TEXT NOT NULL, expires REAL NOT NULL,
        PRIMARY KEY (name, worker))""",
    """CREATE TABLE IF NOT EXISTS $journal (
        position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL,
        at REAL NOT NULL, audit INTEGER NOT NULL, data TEXT NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS breakerboard_journal_name ON $journal (name)",
    """CREATE TABLE IF NOT EXISTS $head (
        id INTEGER PRIMARY KEY CHECK (id = 1), epoch TEXT NOT NULL, counter INTEGER NOT NULL,
        format INTEGER NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS $pages (
        shelf TEXT NOT NULL, name TEXT NOT NULL, data TEXT NOT NULL, expires REAL NOT NULL,
        PRIMARY KEY (shelf, name))""",
]
_PARKED_SCHEMA = [
    """CREATE TABLE IF NOT EXISTS $parked (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, state TEXT NOT NULL, place TEXT NOT NULL,
        parked_at REAL NOT NULL, version INTEGER NOT NULL, notes TEXT NOT NULL,
        call TEXT NOT NULL)""",
    """CREATE INDEX IF NOT EXISTS breakerboard_parked_order
        ON $parked (name, state, place, parked_at)""",
    "ALTER TABLE $parked ADD order_key TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE $parked ADD turn INTEGER NOT NULL DEFAULT 0",
    "CREATE INDEX breakerboard_parked_line ON $parked (order_key, turn)",
]


class SQLiteStore(SqlStore):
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
        # Users who may read the file but not write it cannot be its workers, so they lose nothing.
        with suppress(OSError):  # It is not made yet, or is another user's.
            mode = stat.S_IMODE(self._path.stat().st_mode)
            if mode & stat.S_IROTH and not mode & stat.S_IWOTH:
                self._path.chmod(mode & ~stat.S_IRWXO)
        return SQLiteParking(self._path, self._clock)

    def parking_risks(self) -> Sequence[str]:
        if not (self.exists() and self._path.stat().st_mode & stat.S_IROTH):
            return []
        return [
            f"Every user of this host can read the arguments of the calls parked in {self}. "
            "Put its workers in one group, and give the file the mode 660."
        ]

    @property
    def is_for_one_host(self) -> bool:
        return True

    @contextmanager
    def _open(self, access: Access) -> Iterator[Tables]:
        with _transaction(self._path, self._clock, write=access is not Access.READ) as tables:
            tables.create("breakerboard_page", _SCHEMA)
            read_head(tables)  # A newer format is left untouched.
            yield tables


class SQLiteParking(SqlParking):
    def __init__(self, path: Path, clock: Clock) -> None:
        self._path = path
        self._clock = clock

    def __str__(self) -> str:
        return f"the SQLite store {self._path}"

    def _run(self, work: Callable[[Tables], T], *, writes: int = 0, for_caller: bool = False) -> T:
        with _transaction(self._path, self._clock, write=writes > 0) as tables:
            tables.create("breakerboard_parked_line", _PARKED_SCHEMA)
            return work(tables)

    def now(self) -> float:
        return self._clock.time()


class _FileTables(Tables):
    """SQLite compares text exactly, so the file's rows are found by their names, not by hashes."""

    placeholder = "?"
    names = {
        "head": "breakerboard_head",
        "records": "breakerboard_record",
        "reports": "breakerboard_report",
        "journal": "breakerboard_journal",
        "pages": "breakerboard_page",
        "parked": "breakerboard_parked",
        "key": "id",
        "page_key": "rowid",
        "name_key": "name",
        "position": "position",
        "call": "call",
    }

    def create(self, last: str, schema: Sequence[str]) -> None:
        """Apply a schema, unless the last thing that it makes is there."""
        if not self.read("SELECT 1 FROM sqlite_master WHERE name = ?", last):
            for statement in schema:
                self.execute(statement)

    def name_key(self, name: str) -> str:
        return name

    def with_keys(self, table: Table, keys: Sequence[Keys]) -> Iterator[Condition]:
        # Every key is a pair that ends with a name. SQLite may scan for a list of pairs.
        for first, group in groupby(sorted(keys, key=itemgetter(0)), itemgetter(0)):
            for where, names in among("name", [name for _, name in group]):
                yield f"{table.key[0]} = ? AND {where}", [first, *names]

    def as_stored(self, table: Table, row: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(table.columns, row, strict=True))


@contextmanager
def _transaction(path: Path, clock: Clock, *, write: bool) -> Iterator[_FileTables]:
    # No lasting connection, which a forked child would inherit.
    # The cursor is closed first: a failed statement in it would keep the connection's locks.
    with using_sqlite(), closing(_connect(path)) as db, closing(db.cursor()) as cursor:
        db.text_factory = lambda raw: raw.decode(errors="replace")
        db.create_function("now", 0, clock.time)
        db.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
        yield _FileTables(cursor, "sqlite", "now()")
        db.execute("COMMIT")


def _connect(path: Path) -> sqlite3.Connection:
    # SQLite would let every user read a new file. An existing one is not opened here, since
    # closing it would drop this process's locks on it.
    with suppress(OSError):  # SQLite reports a missing folder itself.
        if not path.exists():
            path.resolve().touch(0o600, exist_ok=False)
    # No busy wait, which would freeze every greenlet under gevent: the caller tries again.
    return sqlite3.connect(path, timeout=0, isolation_level=None)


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
