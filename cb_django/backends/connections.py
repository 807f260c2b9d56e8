"""Django's database connections in `OUTGOING`.

Statements pass an execute wrapper. Django has no hook for connecting, committing or rolling back.
"""

import sys
from contextlib import closing
from functools import partial
from types import ModuleType
from typing import Any

from django.apps import apps
from django.db import OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper

from cb_core.outgoing import Function
from cb_core.outgoing.drivers import Driver, safely
from cb_core.outgoing.drivers.databases import Database, Session, is_outage, server_of
from cb_core.outgoing.errors import error_types
from cb_core.outgoing.hooks import Hook
from cb_django import db
from cb_django.internals import is_management_command, watch_queries
from cb_django.store.connection import ALIAS

_DRIVER = Driver(
    error_types(globals(), "Database", OperationalError, OperationalError),
    is_outage,
    OperationalError,
)
_STATE = "_breakerboard"  # A connection's attribute, which holds its `Database` and `Session`.


def _database_of(connection: Any) -> Database | None:
    given, alias = connection.settings_dict, connection.alias
    server = server_of(connection.vendor, given["HOST"], given["PORT"])
    # A refusal could leave a migration half applied.
    is_migrating = sys.argv[1:2] == ["migrate"] and is_management_command()
    if server is None or alias == ALIAS or is_migrating or db.has_own_breaker(alias):
        return None
    return Database(_DRIVER, server, partial(_ping, type(connection), given, alias))


def _renew(connection: Any) -> tuple[Database | None, Session]:
    database = safely(_database_of, connection)
    # It may have been opened before the hooks were put on.
    session = Session(is_in_transaction=bool(connection.connection and connection.in_atomic_block))
    vars(connection)[_STATE] = database, session
    return database, session


def _state(connection: Any) -> tuple[Database | None, Session]:
    """While the apps load, our own store cannot be read yet."""
    database, session = vars(connection).get(_STATE) or _renew(connection)
    return database if apps.ready else None, session


def _ping(kind: Any, settings: dict[str, Any], alias: str) -> None:
    options = {key: value for key, value in settings["OPTIONS"].items() if key != "pool"}
    own = kind({**settings, "OPTIONS": options}, alias)
    with closing(own.get_new_connection(own.get_connection_params())) as connection:
        connection.cursor().execute("SELECT 1")


def _connect(connect: Function, connection: Any, args: Any, kwargs: Any) -> Any:
    _renew(connection)  # Tests and tenants change a connection's settings.
    return _prepare(connect, connection, args, kwargs)


def _prepare(method: Function, connection: Any, args: Any, kwargs: Any) -> Any:
    database, session = _state(connection)
    return database.prepare(session, method, args, kwargs) if database else method(*args, **kwargs)


def _check_health(check: Function, connection: Any, args: Any, kwargs: Any) -> Any:
    will_ask = connection.health_check_enabled and not connection.health_check_done
    if will_ask and connection.connection:
        return _prepare(check, connection, args, kwargs)
    return check(*args, **kwargs)


def _set_autocommit(method: Function, connection: Any, args: Any, kwargs: Any) -> Any:
    """MySQL's drivers send a statement for it, so a transaction's first wait is here."""
    if connection.vendor == "mysql" and not kwargs.get("autocommit", args and args[0]):
        return _prepare(method, connection, args, kwargs)
    return method(*args, **kwargs)


def _end_transaction(method: Function, connection: Any, args: Any, kwargs: Any) -> Any:
    database, session = _state(connection)
    if database and not connection.in_atomic_block:  # Inside one, Django only raises.
        return database.end_transaction(session, method, args, kwargs)
    return method(*args, **kwargs)


def _execute(execute: Function, sql: object, params: Any, many: bool, context: Any) -> Any:
    connection, args = context["connection"], (sql, params, many, context)
    database, session = _state(connection)
    if database:
        return database.execute(session, sql, execute, args, autocommit=connection.autocommit)
    return execute(*args)


def hooks(library: ModuleType) -> list[Hook]:
    watch_queries(_execute, lambda alias: alias != ALIAS)
    return [
        Hook(BaseDatabaseWrapper, "connect", _connect),
        Hook(BaseDatabaseWrapper, "close_if_health_check_failed", _check_health),
        Hook(BaseDatabaseWrapper, "set_autocommit", _set_autocommit),
        Hook(BaseDatabaseWrapper, "commit", _end_transaction),
        Hook(BaseDatabaseWrapper, "rollback", _end_transaction),
    ]
