"""Make a timeout's thread look like the caller's, except for its connections."""

from contextlib import suppress

from django.conf import settings
from django.core.cache import caches
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from cb_core.guards import pool
from cb_django import internals


def install() -> None:
    pool.preparations.append(_prepare_thread)
    pool.cleanups += [_close_connections, _close_caches]  # No request ends on that thread.


def _prepare_thread() -> None:
    if not settings.configured:  # The call belongs to another app in this process.
        return
    internals.adopt_context()
    # An abandoned call runs beside its caller, and a cache's client may not be thread-safe.
    for alias in caches:
        with suppress(AttributeError):
            del caches[alias]
    for alias, database in connections.settings.items():
        if database["OPTIONS"].get("pool"):
            connections[alias] = _outside_the_pool(alias)


def _outside_the_pool(alias: str) -> BaseDatabaseWrapper:
    """Callers hold their connections while they wait, so the pool may have none left for this."""
    connection = connections.create_connection(alias)
    options = {k: v for k, v in connection.settings_dict["OPTIONS"].items() if k != "pool"}
    connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
    return connection


def _close_connections() -> None:
    if settings.configured:
        connections.close_all()


def _close_caches() -> None:
    if settings.configured:
        caches.close_all()
