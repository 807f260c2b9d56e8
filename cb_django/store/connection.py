"""The ORM store's own connection, and the limits that keep it from hanging or blocking others."""

import hashlib
import os
import socket
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import cached_property
from typing import Any
from weakref import WeakSet

from django.apps import apps
from django.db import Error, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from cb_core.errors import StoreError
from cb_core.util.process import disown_socket
from cb_core.util.text import type_and_text
from cb_django.store.sqlite_wal import StoreWrites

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


# Choose the one database that every worker and replayer uses, whatever request it is serving.

_ADVICE = (
    "Set CIRCUIT_BREAKERS['DATABASE'] to one alias, and pass the tenant in the call's arguments"
)


class Database:
    """The named alias, or else the routers' choice. A router may answer by the request's tenant."""

    def __init__(self, named: str | None) -> None:
        self._named = named

    @cached_property
    def alias(self) -> str:
        if self._named or not router.routers:
            return self._named or _routed()
        answers: list[str | Exception] = []

        def ask() -> None:
            try:
                answers.append(Context().run(_routed))
            except Exception as error:
                answers.append(error)

        outside_any_request = threading.Thread(target=ask)
        outside_any_request.start()
        outside_any_request.join()
        if isinstance(answers[0], Exception):
            raise StoreError(
                f"outside a request, as in a replayer, the database routers raise "
                f"{type_and_text(answers[0])}. {_ADVICE}"
            )
        return answers[0]

    def __str__(self) -> str:
        return f"the database {self._named or vars(self).get('alias', 'default')!r}"

    def check_caller(self) -> None:
        """Refuse a call that would miss its caller's transaction and be replayed for no tenant."""
        if not self._named and router.routers and (routed := _routed()) != self.alias:
            raise StoreError(
                f"the database routers choose {routed!r} for this caller, where no replayer would "
                f"look. {_ADVICE}"
            )


def _routed() -> str:
    return router.db_for_write(apps.get_model("cb_django.CircuitBreaker"))


# What the ORM's two stores share: their rows' keys, and the advice to migrate.


def hashed(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def lacks_table(connection: BaseDatabaseWrapper, model: str) -> bool:
    if connection.connection is None:
        return False
    table = apps.get_model("cb_django", model)._meta.db_table
    try:
        return table not in connection.introspection.table_names()
    except Error:
        return False


def unmigrated(alias: str) -> StoreError:
    flag = "" if alias == "default" else f" cb_django --database {alias}"
    return StoreError(f"its tables are missing; run `python manage.py migrate{flag}`")


# Databases whose character set cannot hold every breaker's name.

_QUERIES = {
    # The columns that hold names, or before `migrate` the default that they will get.
    "mysql": "SELECT IF(COUNT(*), MAX(NULLIF(character_set_name, 'utf8mb4')), "
    "NULLIF(@@character_set_database, 'utf8mb4')) FROM information_schema.columns "
    "WHERE table_schema = DATABASE() AND LEFT(table_name, 10) = 'cb_django_' "
    "AND column_name = 'name'",
    # SQL_ASCII stores any bytes.
    "postgresql": "SELECT NULLIF(NULLIF(current_setting('server_encoding'), 'UTF8'), 'SQL_ASCII')",
}


def narrow_charset(connection: BaseDatabaseWrapper) -> str | None:
    """Return the name of the character set of our tables, unless it holds all of Unicode."""
    if connection.vendor not in _QUERIES:
        return None
    with connection.cursor() as cursor:
        cursor.execute(_QUERIES[connection.vendor])
        charset: str | None = cursor.fetchone()[0]
    return charset


def is_charset_error(error: BaseException | None) -> bool:
    """Tell whether the database refused a character, in this error or in one that caused it."""
    if error is None:
        return False
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    # PostgreSQL's "untranslatable character", and MySQL's "incorrect string value".
    return state == "22P05" or error.args[:1] == (1366,) or is_charset_error(error.__cause__)
