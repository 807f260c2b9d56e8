"""The ORM store's own connection, and the limits that keep it from hanging or blocking others."""

import os
import socket
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from django.db import Error, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from cb_core import StoreError
from cb_core.util.process import disown_socket
from cb_django.sqlite_wal import StoreWrites

# It goes by this alias, which is in no settings. So nothing that Django does to the project's
# connections, such as opening a transaction or counting queries, touches it.
ALIAS = "breakerboard.store"

# Seconds since 1970. Django's Now() follows the connection's time zone on MySQL.
CLOCKS = {
    "sqlite": "(julianday('now') - 2440587.5) * 86400.0",
    "postgresql": "EXTRACT(EPOCH FROM clock_timestamp())",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6",
}

_OPTIONS: dict[str, dict[str, Any]] = {
    # A writer that waits for SQLite's lock makes the project's own read-then-write transactions
    # fail at once. So take the whole lock or none, and try again later.
    "sqlite": {"transaction_mode": "EXCLUSIVE", "timeout": 0},
    "postgresql": {"connect_timeout": 5},
    "mysql": {"connect_timeout": 5, "read_timeout": 10, "write_timeout": 10, "charset": "utf8mb4"},
}
_NOT_INHERITED = ("pool", "collation")

# Otherwise MySQL stores "?" for a character that a column cannot hold, which makes another name.
_STRICT = "SET SESSION sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES')"

# A worker that is frozen while it holds the write lock must not block the operator, so the
# server ends its session. PostgreSQL's settings last for the transaction, which suits PgBouncer.
_LIMITS = {
    "postgresql": "SELECT set_config('idle_in_transaction_session_timeout', '2s', true), "
    "set_config('lock_timeout', '3s', true)",
    "mysql": "SET SESSION wait_timeout = 2, innodb_lock_wait_timeout = 3",
}


class _ClosedWhenDropped(sqlite3.Connection):
    """Django drops a new connection unclosed if the file is locked while it sets that up."""

    def __del__(self) -> None:
        with suppress(sqlite3.Error):  # It was never opened.
            self.close()


_all: WeakSet["Connection"] = WeakSet()


def _disown_the_parents_sockets() -> None:
    """A greenlet that ends in a forked child would roll back its parent's work, or hang up."""
    for each in _all:
        if each.database.vendor == "postgresql" and each.database.connection:
            disown_socket(each.database.connection.fileno)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_the_parents_sockets)


class Connection:
    """One per process. It has the settings of a database alias, and none of its connections."""

    def __init__(self, alias: str) -> None:
        original = connections.settings[alias]
        backend = load_backend(original["ENGINE"])
        vendor = backend.DatabaseWrapper.vendor
        if vendor not in CLOCKS:
            raise StoreError("it is not SQLite, PostgreSQL, MySQL or MariaDB; set STORE")
        options = {k: v for k, v in original["OPTIONS"].items() if k not in _NOT_INHERITED}
        options |= _OPTIONS[vendor]
        if vendor == "sqlite":
            options.setdefault("factory", _ClosedWhenDropped)
        own = {**original, "OPTIONS": options, "AUTOCOMMIT": True, "CONN_HEALTH_CHECKS": False}
        self.database: BaseDatabaseWrapper = backend.DatabaseWrapper(own, ALIAS)
        self.database.inc_thread_sharing()  # The sync thread ends when idle, and a new one starts.
        self._descriptor: int | None = None
        self._wal_writes = StoreWrites()
        _all.add(self)
        if vendor == "sqlite":
            self.database.execute_wrappers.append(self._wal_writes)

    def open(self) -> BaseDatabaseWrapper:
        database = connections[ALIAS] = self.database
        is_new = database.connection is None
        database.ensure_connection()
        if is_new and database.vendor == "mysql":
            self._execute(_STRICT)
        if database.vendor == "postgresql":
            self._descriptor = database.connection.fileno()
        return database

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """A transaction that will take a lock which every writer needs."""
        vendor = self.database.vendor
        with transaction.atomic(ALIAS):
            if vendor in _LIMITS:
                self._execute(_LIMITS[vendor])
            yield
        if vendor == "mysql":
            self._execute("SET SESSION wait_timeout = DEFAULT")

    def _execute(self, statement: str) -> None:
        with self.database.cursor() as cursor:
            cursor.execute(statement)

    def interrupt(self) -> None:
        """Shut the socket from another thread. PostgreSQL's drivers have no timeout for a reply."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            shut_down_socket(descriptor)

    def close(self) -> None:
        self._descriptor = None
        with suppress(Error):
            self.database.close()
        self._wal_writes.release()


def shut_down_socket(descriptor: int) -> None:
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        copy.shutdown(socket.SHUT_RDWR)


def lost_a_race(error: Exception) -> bool:
    """Tell whether the server gave up on the transaction, and asks for it to be tried again."""
    cause = error.__cause__
    state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    # PostgreSQL's and MySQL's deadlock, serialization failure and lock timeout.
    return state in ("40P01", "40001", "55P03") or error.args[:1] in ((1213,), (1020,), (1205,))
