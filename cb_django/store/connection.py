"""The ORM store's own connection, and the choice of its database."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from contextvars import Context
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from django.apps import apps
from django.db import Error, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from cb_core.errors import StoreError
from cb_core.stores.connecting import connecting
from cb_core.stores.sql import Access, Tables
from cb_core.stores.sql_connection import (
    CLOCKS,
    CONNECT_SECONDS,
    MYSQL_ANSWER_SECONDS,
    MYSQL_STRICT,
    OwnConnection,
    shut_down_socket,
)
from cb_core.stores.sqlite import using_sqlite
from cb_core.util.process import Latch, Thread, uwsgi_will_fork
from cb_core.util.text import type_and_text

# It goes by this alias, which is in no settings. So nothing that Django does to the project's
# connections, such as opening a transaction or counting queries, touches it.
ALIAS = "breakerboard.store"

CHECK_SECONDS = 3.0  # Between checks of a server that a caller is waiting for.

_OPTIONS: dict[str, dict[str, Any]] = {
    # A writer that waits for SQLite's lock makes the project's own read-then-write transactions
    # fail at once. So take the whole lock or none, and try again later.
    "sqlite": {"transaction_mode": "EXCLUSIVE", "timeout": 0},
    "postgresql": {"connect_timeout": CONNECT_SECONDS},
    "mysql": {
        "connect_timeout": CONNECT_SECONDS,
        "read_timeout": MYSQL_ANSWER_SECONDS,
        "write_timeout": MYSQL_ANSWER_SECONDS,
        "charset": "utf8mb4",
    },
}
_NOT_INHERITED = ("pool", "collation")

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


class Connection(OwnConnection):
    """It has the settings of a database alias, and none of its connections or its pool."""

    def __init__(self, alias: str) -> None:
        original = connections.settings[alias]
        backend = load_backend(original["ENGINE"])
        vendor = backend.DatabaseWrapper.vendor
        clock_of(vendor)  # It refuses any other kind of database.
        options = {k: v for k, v in original["OPTIONS"].items() if k not in _NOT_INHERITED}
        options |= _OPTIONS[vendor]
        if vendor == "sqlite":
            options.setdefault("factory", _ClosedWhenDropped)
        own = {**original, "OPTIONS": options, "AUTOCOMMIT": True, "CONN_HEALTH_CHECKS": False}
        self.database: BaseDatabaseWrapper = backend.DatabaseWrapper(own, ALIAS)
        self.database.inc_thread_sharing()  # The sync thread ends when idle, and a new one starts.
        self._alias = alias
        super().__init__(vendor)

    @contextmanager
    def tables(self, access: Access) -> Iterator[Tables]:
        is_sqlite = self.vendor == "sqlite"
        with using_sqlite() if is_sqlite else nullcontext():
            try:
                with super().tables(access) as tables:
                    yield tables
            finally:
                self.database.queries_log.clear()
                if is_sqlite:  # A forked child must not inherit an open one.
                    self.close()

    def _cursor(self) -> AbstractContextManager[Any]:
        database = connections[ALIAS] = self.database
        if database.connection is None and self.vendor != "sqlite":  # It has `using_sqlite`.
            with connecting(), database.cursor() as cursor:
                if self.vendor == "mysql":
                    cursor.execute(MYSQL_STRICT)
        return database.cursor()

    def _transaction(self, tables: Tables) -> AbstractContextManager[object]:
        if self.vendor == "sqlite":
            _refuse_to_fail_transactions(tables, connections.settings[self._alias]["OPTIONS"])
        return transaction.atomic(ALIAS)

    def fileno(self) -> int:
        return int(self.database.connection.fileno())

    def _disconnect(self) -> None:
        with suppress(Error):
            self.database.close()

    def _without_tables(self) -> StoreError:
        return unmigrated(self._alias)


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
                        shut_down_socket(connection.connection.fileno())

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


def unmigrated(alias: str) -> StoreError:
    flag = "" if alias == "default" else f" cb_django --database {alias}"
    return StoreError(
        f"its tables are missing or out of date; run `python manage.py migrate{flag}`"
    )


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
