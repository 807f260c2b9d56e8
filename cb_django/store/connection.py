"""The ORM store's own connection, and the limits that keep it from hanging or harming others."""

import os
import socket
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import Context
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakSet

from django.apps import apps
from django.db import Error, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from cb_core.errors import StoreError
from cb_core.stores.base import RecordRefusedError, StoreBusyError
from cb_core.stores.sql import Access, Tables
from cb_core.stores.sqlite import using_sqlite
from cb_core.util.process import Latch, Thread, after_fork, disown_socket, uwsgi_will_fork
from cb_core.util.text import type_and_text

# It goes by this alias, which is in no settings. So nothing that Django does to the project's
# connections, such as opening a transaction or counting queries, touches it.
ALIAS = "breakerboard.store"

# Seconds since 1970. Django's Now() follows the connection's time zone on MySQL.
CLOCKS = {
    "sqlite": "(julianday('now') - 2440587.5) * 86400.0",
    "postgresql": "EXTRACT(EPOCH FROM clock_timestamp())",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6",
}

CONNECT_SECONDS = 5
CHECK_SECONDS = 3.0  # Between checks of a server that a caller is waiting for.

_OPTIONS: dict[str, dict[str, Any]] = {
    # A writer that waits for SQLite's lock makes the project's own read-then-write transactions
    # fail at once. So take the whole lock or none, and try again later.
    "sqlite": {"transaction_mode": "EXCLUSIVE", "timeout": 0},
    "postgresql": {"connect_timeout": CONNECT_SECONDS},
    "mysql": {
        "connect_timeout": CONNECT_SECONDS,
        "read_timeout": 10,
        "write_timeout": 10,
        "charset": "utf8mb4",
    },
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

_ADVICE = (
    "Set CIRCUIT_BREAKERS['DATABASE'] to one alias, and pass the tenant in the call's arguments"
)


class Database:
    """The one database that every worker and replayer uses, whatever request it is serving.

    It is the named alias, or else the routers' choice. A router may answer by the request's tenant.
    """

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

        outside_any_request = Thread("routers", ask)
        if not outside_any_request.start():
            raise StoreError("no thread can be started to ask the database routers")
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


def clock_of(vendor: str) -> str:
    if vendor not in CLOCKS:
        raise StoreError("it is not SQLite, PostgreSQL, MySQL or MariaDB; set STORE and PARK_STORE")
    return CLOCKS[vendor]


class _ClosedWhenDropped(sqlite3.Connection):
    """Django drops a new connection unclosed if the file is locked while it sets that up."""

    def __del__(self) -> None:
        with suppress(sqlite3.Error):  # It was never opened.
            self.close()


class Connection:
    """It has the settings of a database alias, and none of its connections or its pool."""

    def __init__(self, alias: str) -> None:
        original = connections.settings[alias]
        backend = load_backend(original["ENGINE"])
        vendor = backend.DatabaseWrapper.vendor
        self._clock = clock_of(vendor)
        options = {k: v for k, v in original["OPTIONS"].items() if k not in _NOT_INHERITED}
        options |= _OPTIONS[vendor]
        if vendor == "sqlite":
            options.setdefault("factory", _ClosedWhenDropped)
        own = {**original, "OPTIONS": options, "AUTOCOMMIT": True, "CONN_HEALTH_CHECKS": False}
        self.database: BaseDatabaseWrapper = backend.DatabaseWrapper(own, ALIAS)
        self.database.inc_thread_sharing()  # The sync thread ends when idle, and a new one starts.
        self._alias = alias
        self._descriptor: int | None = None
        _all.add(self)

    @contextmanager
    def tables(self, access: Access) -> Iterator[Tables]:
        is_sqlite = self.database.vendor == "sqlite"
        with using_sqlite() if is_sqlite else nullcontext():
            try:
                self._connect()
                with self.database.cursor() as cursor:
                    tables = Tables(cursor, self.database.vendor, self._clock)
                    with nullcontext() if access is Access.READ else self._writing(tables, access):
                        yield tables
            except Exception as error:
                self.close()
                if lacks_table(error):
                    raise unmigrated(self._alias) from None
                if lost_a_race(error):
                    raise StoreBusyError("another transaction was in the way") from error
                if _has_code(error, "22P05", 1366):  # The character set lacks a character.
                    raise RecordRefusedError(type_and_text(error)) from error
                raise
            finally:
                self.database.queries_log.clear()
                if is_sqlite:  # A forked child must not inherit an open one.
                    self.close()

    def _connect(self) -> None:
        database = connections[ALIAS] = self.database
        is_new = database.connection is None
        database.ensure_connection()
        if is_new and database.vendor == "mysql":
            with database.cursor() as cursor:
                cursor.execute(_STRICT)
        if database.vendor == "postgresql":
            self._descriptor = database.connection.fileno()

    @contextmanager
    def _writing(self, tables: Tables, access: Access) -> Iterator[None]:
        if tables.vendor == "sqlite":
            _refuse_to_fail_transactions(tables, connections.settings[self._alias]["OPTIONS"])
        with transaction.atomic(ALIAS):
            if access is Access.LOCK and tables.vendor in _LIMITS:
                tables.execute(_LIMITS[tables.vendor])
            yield
        if access is Access.LOCK and tables.vendor == "mysql":
            tables.execute("SET SESSION wait_timeout = DEFAULT")

    def interrupt(self) -> None:
        """Shut the socket from another thread. PostgreSQL's drivers have no timeout for a reply."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            _shut_down_socket(descriptor)

    def close(self) -> None:
        self._descriptor = None
        with suppress(Error):
            self.database.close()


_all: WeakSet[Connection] = WeakSet()


@after_fork
def _disown_the_parents_sockets() -> None:
    """A greenlet that ends in a forked child would roll back its parent's work, or hang up."""
    for each in _all:
        if each.database.vendor == "postgresql" and each.database.connection:
            disown_socket(each.database.connection.fileno)


@contextmanager
def cut_if_down(connection: BaseDatabaseWrapper, alias: str) -> Iterator[Latch]:
    """End a wait for a server that is silent to a new connection too, and then set the latch.

    PostgreSQL's drivers have no timeout for a reply, and a frozen server obeys no
    `statement_timeout`. A plain time limit would also cut a live session that waits for a lock.
    """
    ended, was_cut, lock = Latch(), Latch(), threading.Lock()

    def watch() -> None:
        while not ended.wait(CHECK_SECONDS):
            if _is_silent(alias):
                # It may not be connected. PyMySQL hides its socket, and needs a `read_timeout`.
                with lock, suppress(Exception):
                    if not ended.done():
                        was_cut.set()
                        _shut_down_socket(connection.connection.fileno())

    settings = connection.settings_dict  # Other threads share it, but not the connection.
    if connection.vendor != "sqlite" and not uwsgi_will_fork():  # SQLite has its own limit.
        options = {"connect_timeout": CONNECT_SECONDS, **settings["OPTIONS"]}
        connection.settings_dict = {**settings, "OPTIONS": options}
        Thread("park", watch).start()
    try:
        yield was_cut
    finally:
        with lock:
            ended.set()
        connection.settings_dict = settings
        if was_cut.done():  # Perhaps just after its last answer.
            with suppress(Error):
                connection.close()


def _is_silent(alias: str) -> bool:
    """It sends no statement, which a busy PgBouncer would make wait."""
    began = time.monotonic()
    with suppress(Exception):
        database = Connection(alias).database
        database.get_new_connection(database.get_connection_params()).close()
        return False
    # A refusal, such as "too many clients", is an answer, and comes at once.
    return time.monotonic() - began > CONNECT_SECONDS / 2


def _shut_down_socket(descriptor: int) -> None:
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        copy.shutdown(socket.SHUT_RDWR)


def _refuse_to_fail_transactions(tables: Tables, options: dict[str, Any]) -> None:
    """In WAL mode, a transaction that has read cannot write once another connection has."""
    if defers_transactions(options) and tables.read("PRAGMA journal_mode") == [("wal",)]:
        raise StoreError(
            "it is SQLite in WAL mode, where a write would make your open transactions fail; "
            "add 'transaction_mode': 'IMMEDIATE' to its OPTIONS"
        )


def defers_transactions(options: dict[str, Any]) -> bool:
    return str(options.get("transaction_mode")).upper() not in ("IMMEDIATE", "EXCLUSIVE")


def is_in_wal_mode(name: object) -> bool:
    """Ask the SQLite file with this `NAME`, if there is one. It keeps its mode for good."""
    text = str(name)
    path = Path(unquote(urlsplit(text).path) if text.startswith("file:") else text)
    with suppress(sqlite3.Error, OSError):
        # Not by reading its header: closing the file would drop this process's locks on it.
        url = f"{path.resolve().as_uri()}?mode=rw"
        with closing(sqlite3.connect(url, timeout=0, uri=True)) as db:
            return db.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
    return False


def _has_code(error: Exception, *codes: str | int) -> bool:
    """Tell whether it has one of these of PostgreSQL's states or MySQL's numbers."""
    cause = error.__cause__
    state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    return any(found in codes for found in (state, *error.args[:1]))


def lost_a_race(error: Exception) -> bool:
    """Tell whether the server gave up on the transaction, and asks for it to be tried again."""
    # Each one's deadlock, serialization failure and lock timeout.
    return _has_code(error, "40P01", "40001", "55P03", 1213, 1020, 1205)


def lacks_table(error: Exception) -> bool:
    return _has_code(error, "42P01", 1146) or str(error).startswith("no such table")


def unmigrated(alias: str) -> StoreError:
    flag = "" if alias == "default" else f" cb_django --database {alias}"
    return StoreError(f"its tables are missing; run `python manage.py migrate{flag}`")


_CHARSET_QUERIES = {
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
    if connection.vendor not in _CHARSET_QUERIES:
        return None
    with connection.cursor() as cursor:
        cursor.execute(_CHARSET_QUERIES[connection.vendor])
        charset: str | None = cursor.fetchone()[0]
    return charset
