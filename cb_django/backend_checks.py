"""The system checks of the protected cache, mail backend and replicas."""

from collections.abc import Callable
from functools import partial
from typing import Any

from django.conf import settings
from django.core.cache import caches
from django.core.checks import CheckMessage, Error
from django.core.checks import Warning as CheckWarning
from django.db import router

from cb_core import ConfigError
from cb_django import conf, db, mail
from cb_django.cache import ProtectedCache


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
