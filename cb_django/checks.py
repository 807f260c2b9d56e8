"""System checks. The docs list them by number."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from django.conf import settings
from django.core.cache import caches
from django.core.checks import CheckMessage, Error
from django.core.checks import Warning as CheckWarning
from django.db import Error as DatabaseError
from django.db import connections, router
from django.urls import get_resolver
from django.utils.module_loading import import_string

from cb_core import ConfigError, Registry
from cb_core.incoming.routes import Routes
from cb_core.operator.dashboard.monitoring import read_token
from cb_core.stores import Store, open_store
from cb_django import conf, db, mail, outgoing
from cb_django.cache import ProtectedCache
from cb_django.middleware import CircuitBreakerMiddleware
from cb_django.registry import breakers
from cb_django.routes import url_shapes, view_names
from cb_django.store import OrmStore
from cb_django.store.connection import CLOCKS, narrow_charset
from cb_django.store.sqlite_wal import is_in_wal_mode


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    try:
        conf.refuse_misnamed()
        arguments = conf.read()
    except ConfigError as error:
        return [_error(error, "E001")]

    stores = {key: arguments.pop(key) for key in conf.STORE_KEYS if key in arguments}
    routes = {key: arguments.pop(key, None) for key in conf.FEATURE_KEYS}["routes"]
    found = _check_routes(routes) + _check_outgoing()
    try:
        read_token(arguments.pop("monitor_token", None))
        registry = Registry(**arguments)
        for receiver in registry._receivers.all if registry._receivers else ():
            receiver.check()
    except ConfigError as error:
        found.append(_error(error, "E002"))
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
        found.append(_warning("W005", caveat))
    return found + _check_database(store)


def _has_urls() -> bool:
    return bool(getattr(settings, "ROOT_URLCONF", None))


def _check_routes(given: object) -> list[CheckMessage]:
    try:
        routes = Routes(Registry(), given)
    except ConfigError as error:
        return [_error(error, "E005")]
    if not routes.all:
        return []
    found = []
    for pattern in routes.unknown(view_names() if _has_urls() else ()):
        text = f"The route {pattern!r} fits no URL name, so it protects nothing."
        hint = "A path starts with /. A name includes its namespace, as in shop:checkout."
        found.append(_warning("W006", text, hint))
    for pattern in routes.unknown_paths(url_shapes()) if _has_urls() else ():
        text = f"The route {pattern!r} fits no URL, so it protects nothing."
        hint = "Check its spelling, its letter case and its last slash."
        found.append(_warning("W006", text, hint))
    return found + _check_middleware("W007", "ROUTES protects nothing without the middleware.")


def _check_outgoing() -> list[CheckMessage]:
    registry = Registry()
    try:
        if outgoing.read(registry) and _has_urls():
            _ = get_resolver().url_patterns  # The views may give a breaker other options.
        for name, declaration in list(breakers._declarations.items()):
            registry._declare(name, declaration)
        outgoing.declare(registry)
    except ConfigError as error:
        return [_error(error, "E006")]
    return []


def _check_database(store: Store) -> list[CheckMessage]:
    if not isinstance(store, OrmStore):
        return []
    connection = connections[store.alias]
    if connection.vendor not in CLOCKS:
        text = f"The database {store.alias!r} cannot hold breakers, so no switch will work."
        hint = "Use SQLite, PostgreSQL, MySQL or MariaDB, or set CIRCUIT_BREAKERS['STORE']."
        return [_warning("W001", text, hint)]
    options = connection.settings_dict["OPTIONS"]
    deferred = str(options.get("transaction_mode")).upper() not in ("IMMEDIATE", "EXCLUSIVE")
    if connection.vendor != "sqlite" or not deferred:
        return []
    asks_for_wal = re.search(r"(?i)journal_mode\W+wal", options.get("init_command", ""))
    if asks_for_wal or is_in_wal_mode(connection.settings_dict["NAME"]):
        text = (
            f"The database {store.alias!r} is SQLite in WAL mode with deferred transactions. "
            "An operator's switch or a replay can make one of yours fail with 'database is locked'."
        )
        return [_warning("W002", text, "Add 'transaction_mode': 'IMMEDIATE' to its OPTIONS.")]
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
        return []  # check_settings reports a ConfigError, and the command a database error.
    if charset is None:
        return []
    return [
        _warning(
            "W009",
            f"The breakers' tables in the database {store.alias!r} have the character set "
            f"{charset}. A breaker whose name does not fit it cannot be switched or shared.",
            "On MySQL or MariaDB, run ALTER TABLE ... CONVERT TO CHARACTER SET utf8mb4 on "
            "cb_django_record, cb_django_report, cb_django_journalentry and cb_django_page. "
            "On PostgreSQL, use a UTF8 database.",
        )
    ]


def check_deployment(**kwargs: Any) -> list[CheckMessage]:
    text = "A rejection that a view does not catch will be a 500, and will mail ADMINS."
    found = _check_middleware("W003", text)
    with suppress(ConfigError):  # check_settings reports it.
        if not conf.store(conf.read()).shared:
            text = "The breakers' store is in memory, so a switch reaches only one process."
            hint = "Remove CIRCUIT_BREAKERS['STORE'] to use the database."
            found.append(_warning("W004", text, hint))
    return found


def _check_middleware(number: str, text: str) -> list[CheckMessage]:
    """Give this warning unless our middleware, or a subclass, is installed."""
    for path in settings.MIDDLEWARE:
        with suppress(ImportError, TypeError):
            if issubclass(import_string(path), CircuitBreakerMiddleware):
                return []
    hint = "Add 'cb_django.middleware.CircuitBreakerMiddleware' to MIDDLEWARE."
    return [_warning(number, text, hint)]


def _error(error: ConfigError, number: str) -> Error:
    return Error(str(error), obj=f"settings.{conf.SETTING}", id=f"cb_django.{number}")


def _warning(number: str, text: str, hint: str | None = None) -> CheckMessage:
    return CheckWarning(text, hint=hint, id=f"cb_django.{number}")


# The system checks of the protected cache, mail backend and replicas.


def check_backends(**kwargs: Any) -> list[CheckMessage]:
    try:
        given = conf.read()
    except ConfigError:
        return []  # check_settings reports it.
    has_router = any(isinstance(each, db.ReplicaRouter) for each in router.routers)
    readers: list[tuple[str, Callable[[], object]]] = [
        ("E007", partial(_check_cache, alias))
        for alias, params in settings.CACHES.items()
        if str(params.get("BACKEND")).startswith("cb_django.")
    ]
    mailers = mail.protected_mailers()
    readers += [("E008", partial(mail.read_options, options)) for options in mailers]
    readers += [("E009", db.read_replicas)] if has_router else []
    found: list[CheckMessage] = []
    for number, read in readers:
        try:
            read()
        except ConfigError as error:
            found.append(Error(str(error), id=f"cb_django.{number}"))
    for key, is_used, hint in (
        ("MAIL", mailers, "Set the mail backend to 'cb_django.mail.ProtectedEmailBackend'."),
        ("REPLICAS", has_router, "Add 'cb_django.db.ReplicaRouter' to DATABASE_ROUTERS."),
    ):
        if key.lower() in given and not is_used:
            text = f"{conf.SETTING}[{key!r}] does nothing."
            found.append(CheckWarning(text, hint=hint, id="cb_django.W010"))
    return found


def _check_cache(alias: str) -> None:
    made = caches.create_connection(alias)
    is_their_only_copy = settings.SESSION_ENGINE == "django.contrib.sessions.backends.cache"
    holds_sessions = is_their_only_copy and alias == settings.SESSION_CACHE_ALIAS
    if holds_sessions and isinstance(made, ProtectedCache) and made._dropped & {"set", "delete"}:
        raise ConfigError(
            f"The cache {alias!r} holds the only copy of each session, so with set or delete in "
            "DROP_WHILE_DOWN a sign-out could be lost. Remove those, or set SESSION_ENGINE = "
            "'django.contrib.sessions.backends.cached_db'."
        )
