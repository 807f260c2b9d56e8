"""Give a timeout's thread its caller's language and time zone, and none of its connections."""

import threading
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core.cache import caches
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from cb_core.guards import pool
from cb_core.util import queries
from cb_django import internals


def install() -> None:
    pool.preparations.append(_prepare_thread)
    # The signal `connection_created` is too late: by then it has connected, or waited for a pool.
    create = connections.create_connection
    connections.create_connection = lambda alias: _adapted(create(alias))  # type: ignore[method-assign]


def _prepare_thread() -> pool.Cleanup | None:
    if not settings.configured:  # The call belongs to another app in this process.
        return None
    internals.adopt_context()
    # An abandoned call runs beside its caller, and a cache's client may not be thread-safe.
    for alias in caches:
        with suppress(AttributeError):
            del caches[alias]
    return _clean_up


def _adapted(connection: Any) -> Any:
    """It is given each connection object that Django makes, on the thread that will use it."""

    def ensure_connection() -> None:
        queries.check()  # An execute wrapper would miss `atomic` and `on_commit`.
        type(connection).ensure_connection(connection)

    if threading.current_thread().name.startswith("breakerboard-timeout"):
        connection.ensure_connection = ensure_connection
        # Callers hold their connections while they wait, so a pool may have none left for this.
        options = {k: v for k, v in connection.settings_dict["OPTIONS"].items() if k != "pool"}
        connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
    return connection


def _clean_up(error: BaseException | None) -> None:
    """No request ends on this thread to close what the call opened."""
    for connection in connections.all(initialized_only=True):
        # The next caller must not find what this one set on the object, such as a tenant.
        del connections[connection.alias]
        with suppress(Error):
            connection.close()
            BaseDatabaseWrapper.close(connection)  # SQLite's `close` skips a database in memory.
    caches.close_all()
