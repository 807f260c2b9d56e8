"""The store in the project's own database."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from django.apps import apps
from django.core.exceptions import AppRegistryNotReady
from django.db import OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.utils import load_backend

from cb_core.errors import StoreError
from cb_core.stores.base import StoreBusyError
from cb_core.stores.parking import ParkStore
from cb_core.stores.sql import Access, SqlStore, Tables
from cb_core.stores.sql_connection import DEFAULT_PORTS, database_address, database_identity
from cb_core.util.process import PerProcess
from cb_core.worker.wiring import Worker
from cb_django.store.connection import ALIAS, Connection, Database
from cb_django.store.parking import OrmParking

# Long enough for a descheduled worker to let go of SQLite's lock. A clash between two of the
# project's own transactions looks the same, and fails this much later.
RETRY_SECONDS = 0.25


class OrmStore(SqlStore):
    """Uses one connection of its own, with the settings of a database alias."""

    def __init__(
        self, alias: str | None = None, check_access: Callable[[str], None] = lambda alias: None
    ) -> None:
        self._database = Database(alias)
        self._check_access = check_access  # It may raise `StoreError`.
        self._connection = PerProcess(lambda: Connection(self.alias))

    def __str__(self) -> str:
        return str(self._database)

    @property
    def alias(self) -> str:
        return self._database.alias

    @property
    def identity(self) -> str:
        database = connections.settings[self.alias]
        vendor = load_backend(database["ENGINE"]).DatabaseWrapper.vendor
        if vendor not in DEFAULT_PORTS:
            return self.former_identity
        return database_identity(vendor, database["HOST"], database["PORT"], database["NAME"])

    @property
    def former_identity(self) -> str:
        database = connections.settings[self.alias]
        return repr([str(database[key]) for key in ("HOST", "PORT", "NAME")])

    @property
    def address(self) -> str | None:
        try:
            database = connections.settings[self.alias]
        except (AppRegistryNotReady, LookupError, StoreError):  # The sync reports each of these.
            return None
        if "memory" in str(database["NAME"]) and "sqlite" in database["ENGINE"]:
            return None
        return database_address(self.identity, database["USER"], database["OPTIONS"])

    def parking(self) -> ParkStore:
        return OrmParking(self._database, self._check_access)

    @property
    def is_for_one_host(self) -> bool:
        return connections[self.alias].vendor == "sqlite"

    def is_locked_by_caller(self) -> bool:
        if self.address is None or not self.is_for_one_host:
            return False
        sqlite = connections[self.alias].connection
        return bool(sqlite and sqlite.in_transaction)

    def _open(self, access: Access) -> AbstractContextManager[Tables]:
        if not apps.models_ready:
            raise StoreBusyError("Django has not finished starting")
        if not apps.is_installed("cb_django"):
            raise StoreError("cb_django is not in INSTALLED_APPS")
        self._check_access(self.alias)
        return self._connection.get().tables(access)

    @property
    def _charset_advice(self) -> str:
        return f"`manage.py check --database {self.alias}` says how to convert it (W009)"

    def interrupt(self) -> None:
        if connection := self._connection.peek():
            connection.interrupt()

    def close(self) -> None:
        if connection := self._connection.peek():
            connection.close()


@cache  # A test that changes INSTALLED_APPS makes the apps ready again.
def retry_sqlite_clashes(find_worker: Callable[[], Worker]) -> None:
    """Keep the store's try for SQLite's lock from failing one of the project's transactions.

    SQLite takes an exclusive lock in steps, so even a try that fails holds the reserved lock for a
    moment. A transaction that has read, and writes in that moment, is refused with no busy wait.
    Its read lock makes sure that the store's try fails, so the same statement soon succeeds.
    """

    def holds_the_store(alias: str) -> bool:
        try:
            return isinstance(store := find_worker().store, OrmStore) and store.alias == alias
        except Exception:  # Wrong settings, or a router's error, must not fail the project's query.
            return False

    def retry(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any) -> Any:
        deadline = time.monotonic() + RETRY_SECONDS
        while True:
            try:
                return execute(sql, params, many, context)
            except OperationalError as error:
                busy = getattr(error.__cause__, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
                # `executemany` may have used up part of its rows.
                may_retry = busy and not many and time.monotonic() < deadline
                if not (may_retry and holds_the_store(context["connection"].alias)):
                    raise
            time.sleep(0.002)

    def install(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
        wrappers = connection.execute_wrappers
        if connection.vendor == "sqlite" and connection.alias != ALIAS and retry not in wrappers:
            # First, because a `with execute_wrapper(...)` around us will pop the last.
            wrappers.insert(0, retry)

    connection_created.connect(install, weak=False)
    for connection in connections.all(initialized_only=True):
        install(connection)
