"""System checks. The docs list them by number."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from django.conf import settings
from django.core.cache import caches
from django.core.checks import CheckMessage, Error
from django.core.checks import Warning as CheckWarning
from django.db import Error as DatabaseError
from django.db import connections
from django.urls import URLResolver, get_resolver

from cb_core import ConfigError, Registry
from cb_core.incoming.routes import Routes
from cb_core.stores import Store, open_store
from cb_core.stores.sql_connection import CLOCKS
from cb_django import conf, db, mail
from cb_django.cache import ProtectedCache
from cb_django.registry import breakers, declare_outgoing
from cb_django.store import OrmStore
from cb_django.store.connection import defers_transactions, is_in_wal_mode, narrow_charset

Found = Iterator[CheckMessage]

_ADD_MIDDLEWARE = f"Add {conf.MIDDLEWARE!r} to MIDDLEWARE."


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    return _run("E001", conf.check_names) or [
        *_run("E005", _check_routes),
        *_run("E006", _check_outgoing),
        *_run("E002", _check_options),
        *(_run("E004", conf.database) or _run("E003", _check_stores)),
        *_check_backends(),
    ]


def _run(
    number: str, check: Callable[[], object], where: str | None = f"settings.{conf.SETTING}"
) -> list[CheckMessage]:
    """Return the warnings that a check yields, or its `ConfigError` under that number."""
    try:
        found = check()
        return list(found) if isinstance(found, Iterator) else []
    except ConfigError as error:
        return [Error(str(error), obj=where, id=f"cb_django.{number}")]


def _warning(number: str, text: str, hint: str | None = None) -> CheckMessage:
    return CheckWarning(text, hint=hint, id=f"cb_django.{number}")


def _check_routes() -> Found:
    routes = Routes(Registry(), conf.read().get("routes"))
    if not routes.all:
        return
    for pattern in routes.unknown(_view_names(_url_patterns())):
        text = f"The route {pattern!r} fits no URL name, so it protects nothing."
        hint = "A path starts with /. A name includes its namespace, as in shop:checkout."
        yield _warning("W006", text, hint)
    if not conf.has_middleware():
        yield _warning("W007", "ROUTES protects nothing without the middleware.", _ADD_MIDDLEWARE)


def _url_patterns() -> list[Any]:
    return get_resolver().url_patterns if getattr(settings, "ROOT_URLCONF", None) else []


def _view_names(patterns: list[Any], prefix: str = "") -> Iterator[str]:
    """Give each view's name as `ResolverMatch.view_name` has it."""
    for entry in patterns:
        if isinstance(entry, URLResolver):
            namespace = f"{entry.namespace}:" if entry.namespace else ""
            yield from _view_names(entry.url_patterns, prefix + namespace)
        else:
            yield prefix + (entry.name or entry.lookup_str)


def _check_outgoing() -> None:
    if "outgoing" in conf.read():
        _url_patterns()  # It imports the views, which may give a breaker other options.
    registry = Registry()
    for name, declaration in list(breakers._declarations.items()):
        registry._declare(name, declaration)
    declare_outgoing(registry)


def _check_options() -> None:
    receivers = Registry(**conf.options())._receivers
    for receiver in receivers.all if receivers else ():
        receiver.check()


def _check_stores() -> Found:
    open_store(conf.store_for_tests())
    conf.park_store(testing=False)
    store = conf.store()
    if caveat := store.caveat():
        yield _warning("W005", caveat)
    yield from _check_database(store)


def _check_database(store: Store) -> list[CheckMessage]:
    if not isinstance(store, OrmStore):
        return []
    connection = connections[store.alias]
    if connection.vendor not in CLOCKS:
        text = f"The database {store.alias!r} cannot hold breakers, so no switch will work."
        hint = "Use SQLite, PostgreSQL, MySQL or MariaDB, or set CIRCUIT_BREAKERS['STORE']."
        return [_warning("W001", text, hint)]
    options = connection.settings_dict["OPTIONS"]
    if connection.vendor != "sqlite" or not defers_transactions(options):
        return []
    asks_for_wal = re.search(r"(?i)journal_mode\W+wal", options.get("init_command", ""))
    if asks_for_wal or is_in_wal_mode(connection.settings_dict["NAME"]):
        text = (
            f"The database {store.alias!r} is SQLite in WAL mode with deferred transactions. "
            "A write could make one of yours fail, so breakers write nothing and no switch works."
        )
        return [_warning("W002", text, "Add 'transaction_mode': 'IMMEDIATE' to its OPTIONS.")]
    return []


def _check_backends() -> Found:
    for alias, params in settings.CACHES.items():
        if str(params.get("BACKEND")).startswith("cb_django."):
            yield from _run("E007", partial(_check_cache, alias), "settings.CACHES")
    for options in (mailers := mail.protected_mailers()):
        yield from _run("E008", partial(mail.read_options, options), None)
    if db.has_router():
        yield from _run("E009", db.read_replicas)
    for key, is_used, hint in (
        ("MAIL", mailers, "Set the mail backend to 'cb_django.mail.ProtectedEmailBackend'."),
        ("REPLICAS", db.has_router(), "Add 'cb_django.db.ReplicaRouter' to DATABASE_ROUTERS."),
    ):
        if key.lower() in conf.read() and not is_used:
            yield _warning("W010", f"{conf.SETTING}[{key!r}] does nothing.", hint)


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


def check_charsets(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    """It makes a query, so it runs only for `migrate`, tests and `check --database`."""
    if not databases:
        return []
    try:
        store = conf.store()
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
    found = []
    if not conf.has_middleware():
        text = "A rejection that a view does not catch will be a 500, and will mail ADMINS."
        found.append(_warning("W003", text, _ADD_MIDDLEWARE))
    with suppress(ConfigError):  # check_settings reports it.
        if not conf.store().shared:
            text = "The breakers' store is in memory, so a switch reaches only one process."
            hint = "Remove CIRCUIT_BREAKERS['STORE'] to use the database."
            found.append(_warning("W004", text, hint))
    return found
