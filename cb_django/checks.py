"""System checks. The docs list them by number."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core.checks import CheckMessage, Error
from django.core.checks import Warning as CheckWarning
from django.db import Error as DatabaseError
from django.db import connections
from django.urls import get_resolver
from django.utils.module_loading import import_string

from cb_core import ConfigError, Registry
from cb_core.dashboard.monitoring import read_token
from cb_core.http.routes import Routes
from cb_core.stores import Store, open_store
from cb_django import conf
from cb_django.charsets import narrow_charset
from cb_django.connection import CLOCKS
from cb_django.middleware import CircuitBreakerMiddleware
from cb_django.registry import breakers
from cb_django.routes import view_names
from cb_django.sqlite_wal import is_in_wal_mode
from cb_django.store import OrmStore
from cb_django.url_shapes import url_shapes

_ADD_IT = "Add 'cb_django.middleware.CircuitBreakerMiddleware' to MIDDLEWARE."


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    try:
        arguments = conf.read()
    except ConfigError as error:
        return [_error(error, "E001")]

    found: list[CheckMessage] = []
    stores = {key: arguments.pop(key) for key in conf.STORE_KEYS if key in arguments}
    routes = arguments.pop("routes", None)
    found += _check_routes(routes)
    try:
        read_token(arguments.pop("monitor_token", None))
        registry = Registry(**arguments)
    except ConfigError as error:
        found.append(_error(error, "E002"))
    else:
        found += _check_names(registry, routes) if "breakers" in arguments else []
    try:
        conf.database(stores)
    except ConfigError as error:
        return [*found, _error(error, "E004")]
    try:
        open_store(conf.store_for_tests(stores))
        conf.park_store(stores, testing=False)
        store = conf.store(stores)
    except ConfigError as error:
        return [*found, _error(error, "E003")]
    if caveat := store.caveat():
        found.append(CheckWarning(caveat, id="cb_django.W005"))
    return found + _check_database(store)


def _check_names(registry: Registry, routes: object) -> list[CheckMessage]:
    """Compare the names in BREAKERS, which this scratch registry has read, with the code's."""
    if _has_urls():
        _ = get_resolver().url_patterns  # This imports the views, which declare breakers.
    with suppress(ConfigError):  # E005 reports it.
        Routes(registry, routes)
    for name in list(breakers._declarations):
        registry.get(name)
    return [CheckWarning(text, id="cb_django.W008") for text in registry._mistyped_settings()]


def _has_urls() -> bool:
    return bool(getattr(settings, "ROOT_URLCONF", None))


def _check_routes(given: object) -> list[CheckMessage]:
    try:
        routes = Routes(Registry(), given)
    except ConfigError as error:
        return [_error(error, "E005")]
    if not routes.all:
        return []
    found: list[CheckMessage] = [
        CheckWarning(
            f"The route {pattern!r} fits no URL name, so it protects nothing.",
            hint="A path starts with /. A name includes its namespace, as in shop:checkout.",
            id="cb_django.W006",
        )
        for pattern in routes.unknown(view_names() if _has_urls() else ())
    ]
    found += [
        CheckWarning(
            f"The route {pattern!r} fits no URL, so it protects nothing.",
            hint="Check its spelling, its letter case and its last slash.",
            id="cb_django.W006",
        )
        for pattern in (routes.unknown_paths(url_shapes()) if _has_urls() else ())
    ]
    if not any(map(_is_our_middleware, settings.MIDDLEWARE)):
        found.append(
            CheckWarning(
                "ROUTES protects nothing without the middleware.", hint=_ADD_IT, id="cb_django.W007"
            )
        )
    return found


def _check_database(store: Store) -> list[CheckMessage]:
    if not isinstance(store, OrmStore):
        return []
    connection = connections[store.alias]
    if connection.vendor not in CLOCKS:
        return [
            CheckWarning(
                f"The database {store.alias!r} cannot hold breakers, so no switch will work.",
                hint="Use SQLite, PostgreSQL, MySQL or MariaDB, or set CIRCUIT_BREAKERS['STORE'].",
                id="cb_django.W001",
            )
        ]
    options = connection.settings_dict["OPTIONS"]
    deferred = str(options.get("transaction_mode")).upper() not in ("IMMEDIATE", "EXCLUSIVE")
    if connection.vendor != "sqlite" or not deferred:
        return []
    asks_for_wal = re.search(r"(?i)journal_mode\W+wal", options.get("init_command", ""))
    if asks_for_wal or is_in_wal_mode(connection.settings_dict["NAME"]):
        return [
            CheckWarning(
                f"The database {store.alias!r} is SQLite in WAL mode with deferred transactions. "
                "An operator's switch or a replay can make one of yours fail with "
                "'database is locked'.",
                hint="Add 'transaction_mode': 'IMMEDIATE' to its OPTIONS.",
                id="cb_django.W002",
            )
        ]
    return []


def check_charsets(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    """It makes a query, so it runs only for `migrate`, tests and `check --database`."""
    if not databases:
        return []
    try:
        store = conf.store(conf.read())
        if not isinstance(store, OrmStore) or store.alias not in databases:
            return []
        charset = narrow_charset(connections[store.alias])
    except (ConfigError, DatabaseError):
        return []  # check_settings reports the one, and the command itself meets the other.
    if charset is None:
        return []
    return [
        CheckWarning(
            f"The breakers' tables in the database {store.alias!r} have the character set "
            f"{charset}. A breaker whose name does not fit it cannot be switched or shared.",
            hint="On MySQL or MariaDB, run ALTER TABLE ... CONVERT TO CHARACTER SET utf8mb4 on "
            "cb_django_record, cb_django_report, cb_django_journalentry and cb_django_page. "
            "On PostgreSQL, use a UTF8 database.",
            id="cb_django.W009",
        )
    ]


def check_deployment(**kwargs: Any) -> list[CheckMessage]:
    found: list[CheckMessage] = []
    if not any(map(_is_our_middleware, settings.MIDDLEWARE)):
        found.append(
            CheckWarning(
                "A rejection that a view does not catch will be a 500, and will mail ADMINS.",
                hint=_ADD_IT,
                id="cb_django.W003",
            )
        )
    try:
        shared = conf.store(conf.read()).shared
    except ConfigError:
        return found  # check_settings reports it.
    if not shared:
        found.append(
            CheckWarning(
                "The breakers' store is in memory, so a switch reaches only one process.",
                hint="Remove CIRCUIT_BREAKERS['STORE'] to use the database.",
                id="cb_django.W004",
            )
        )
    return found


def _is_our_middleware(path: str) -> bool:
    try:
        return issubclass(import_string(path), CircuitBreakerMiddleware)
    except (ImportError, TypeError):
        return False


def _error(error: ConfigError, number: str) -> Error:
    return Error(str(error), obj=f"settings.{conf.SETTING}", id=f"cb_django.{number}")
