"""Keep the ORM store's try for SQLite's lock from failing one of the project's transactions.

SQLite takes an exclusive lock in steps, so even a try that fails holds the reserved lock for a
moment. A transaction that has read, and writes in that moment, is refused with no busy wait. Its
read lock makes sure that the store's try fails, so the same statement soon succeeds.
"""

import sqlite3
import time
from collections.abc import Callable
from typing import Any

from django.db import OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper

from cb_django.registry import breakers
from cb_django.store import OrmStore
from cb_django.store.connection import ALIAS
from cb_django.store.sqlite_wal import ProjectTransactions

# Long enough for a descheduled worker to let go. A clash between two of the project's own
# transactions looks the same, and fails this much later.
RETRY_SECONDS = 0.25


def install(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    wrappers = connection.execute_wrappers
    if connection.vendor == "sqlite" and connection.alias != ALIAS and _retry not in wrappers:
        # First, because a `with execute_wrapper(...)` around us will pop the last.
        wrappers[:0] = [ProjectTransactions(_holds_the_store), _retry]


def _retry(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any) -> Any:
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        try:
            return execute(sql, params, many, context)
        except OperationalError as error:
            busy = getattr(error.__cause__, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            # `executemany` may have used up part of its rows.
            if many or not busy or time.monotonic() > deadline:
                raise
            if not _holds_the_store(context["connection"].alias):
                raise
        time.sleep(0.002)


def _holds_the_store(alias: str) -> bool:
    try:
        store = breakers._worker().store
        return isinstance(store, OrmStore) and store.alias == alias
    except Exception:  # Wrong settings, or a router's error, must not fail the project's query.
        return False
