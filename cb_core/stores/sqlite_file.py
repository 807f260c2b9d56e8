"""Use a SQLite file beside other processes, forks and greenlets."""

import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from cb_core.stores.base import StoreBusyError
from cb_core.util.process import per_process_lock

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
