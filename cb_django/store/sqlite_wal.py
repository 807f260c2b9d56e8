"""Keep the ORM store's writes from failing the project's transactions on SQLite in WAL mode.

There, a transaction that has read cannot write once another connection has committed, and trying
again does not help. SQLite lets that other connection commit freely. So each deferred transaction
of the project holds a shared lock on the WAL file, and the store writes only while it holds that
lock exclusively. SQLite itself never locks this file, so its own locks are not disturbed.

Transactions that overlap would never leave that lock free. So a write that has to wait closes a
turnstile, at which new transactions wait until the open ones have ended.
"""

import os
import sqlite3
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from django.db.backends.base.base import BaseDatabaseWrapper

from cb_core.stores.base import StoreBusyError

if sys.platform != "win32":
    import fcntl

Execute = Callable[..., Any]

TRANSACTION_WAIT_SECONDS = 2.0  # For a write of the store's to end. It takes milliseconds.
WRITE_WAIT_SECONDS = 0.8  # For the project's transactions to end. A fork waits 1 s for a write.
REST_SECONDS = 3.0  # The turnstile stays open this long after a wait that timed out.

_is_for_operator = ContextVar("breakerboard_operators_write", default=False)


def is_in_wal_mode(name: object) -> bool:
    """Ask the database file with this `NAME`, if there is one. It keeps its mode for good."""
    text = str(name)
    path = Path(unquote(urlsplit(text).path) if text.startswith("file:") else text)
    try:
        # Not by reading its header: closing the file would drop this process's locks on it.
        with closing(
            sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", timeout=0, uri=True)
        ) as db:
            return _wal_file(db) is not None
    except (sqlite3.Error, OSError):
        return False


def _wal_file(db: sqlite3.Connection) -> str | None:
    """Return its path, if the database is in WAL mode. It exists while `db` is open."""
    if db.execute("PRAGMA journal_mode").fetchall() != [("wal",)]:
        return None
    return f"{db.execute('PRAGMA database_list').fetchall()[0][2]}-wal"


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.001)
    return True


class _Lock:
    """A lock on a file. It ends with `close`, or when nothing refers to it any more."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        self._close = weakref.finalize(self, _unlock, self._descriptor, os.getpid())

    def try_acquire(self, *, shared: bool) -> bool:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(self._descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        self._close()


def _unlock(descriptor: int, owner: int) -> None:
    # A forked child shares the lock. It must neither keep it alive nor end it.
    if os.getpid() == owner:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


class _Turnstile:
    """A file beside the WAL file, made when a write first has to wait.

    It is closed while any write holds a shared lock on it. Its text is the time of the last wait
    that timed out, so that all processes stop closing it while a long transaction is open.
    """

    def __init__(self, wal_file: str) -> None:
        self._path = Path(f"{wal_file}-breakers")

    def pass_through(self) -> None:
        # Usually, no write has made the file.
        with suppress(OSError), closing(_Lock(str(self._path))) as lock:
            self._wait(lambda: lock.try_acquire(shared=False))

    def close_until(self, condition: Callable[[], bool]) -> bool:
        """Hold new transactions back until the condition is met, and tell whether it was."""
        try:
            self._path.open("a").close()
            lock = _Lock(str(self._path))
        except OSError:  # It belongs to another user.
            return _wait_until(condition, WRITE_WAIT_SECONDS)
        with closing(lock):
            return self._wait(lambda: lock.try_acquire(shared=True) and condition())

    def _wait(self, condition: Callable[[], bool]) -> bool:
        if not _wait_until(lambda: condition() or self._is_resting(), WRITE_WAIT_SECONDS):
            with suppress(OSError):
                self._path.write_text(str(time.time()))
        return condition()

    def _is_resting(self) -> bool:
        try:
            return 0 <= time.time() - float(self._path.read_text()) < REST_SECONDS
        except (OSError, ValueError):
            return False


def _lock_until_transaction_ends(connection: BaseDatabaseWrapper, path: str) -> None:
    # A function of its own, so that no traceback of a failed statement refers to the lock.
    _Turnstile(path).pass_through()
    with suppress(OSError):
        lock = _Lock(path)
        _wait_until(lambda: lock.try_acquire(shared=True), TRANSACTION_WAIT_SECONDS)
        # A rollback discards the callback, which releases the lock too.
        connection.on_commit(lock.close)


class ProjectTransactions:
    """An execute wrapper for one of the project's connections. It takes the shared lock."""

    def __init__(self, holds_the_store: Callable[[str], bool]) -> None:
        self._holds_the_store = holds_the_store
        self._to_lock: str | None = None

    def __call__(self, execute: Execute, sql: str, params: Any, many: bool, context: Any) -> Any:
        connection: BaseDatabaseWrapper = context["connection"]
        path, self._to_lock = self._to_lock, None
        if sql in ("BEGIN", "BEGIN DEFERRED"):
            if sys.platform != "win32":
                with suppress(sqlite3.Error):
                    self._to_lock = _wal_file(connection.connection)
        elif path and connection.in_atomic_block and self._holds_the_store(connection.alias):
            # This is the transaction's first statement. At BEGIN, on_commit would run at once.
            _lock_until_transaction_ends(connection, path)
        return execute(sql, params, many, context)


class StoreWrites:
    """An execute wrapper for the store's connection. It takes the exclusive lock."""

    def __init__(self) -> None:
        self._lock: _Lock | None = None

    def __call__(self, execute: Execute, sql: str, params: Any, many: bool, context: Any) -> Any:
        if sql.startswith("BEGIN") and sys.platform != "win32":
            self.release()
            if path := _wal_file(context["connection"].connection):
                with suppress(OSError):  # The file system has no such locks.
                    self._acquire(path)
        return execute(sql, params, many, context)

    def _acquire(self, path: str) -> None:
        lock = self._lock = _Lock(path)
        acquire = partial(lock.try_acquire, shared=False)
        if acquire():
            return
        deadline = time.monotonic() + WRITE_WAIT_SECONDS
        if _Turnstile(path).close_until(acquire):
            return
        if _is_for_operator.get():  # It waits its full time, even while the turnstile stays open.
            _wait_until(acquire, deadline - time.monotonic())
        else:
            raise StoreBusyError("one of the project's transactions is open")

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.close()


@contextmanager
def for_operator() -> Iterator[None]:
    """Wait briefly, then write anyway: a transaction that hangs must not block a switch."""
    token = _is_for_operator.set(True)
    try:
        yield
    finally:
        _is_for_operator.reset(token)
