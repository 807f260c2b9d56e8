"""Read `settings.CIRCUIT_BREAKERS`, and keep a project's tests away from its real store."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import connections
from django.db.backends.base.creation import TEST_DATABASE_PREFIX
from django.utils.module_loading import import_string

from cb_core import ConfigError, StoreError
from cb_core.control_room.monitoring import read_token
from cb_core.registry import UncheckedUrls
from cb_core.registry.deferred import LIKE_OURS, SETTINGS, read_settings, refuse_misnamed
from cb_core.stores import Store, open_store
from cb_core.util.text import nearest, quoted, type_and_text
from cb_django.internals import under_test
from cb_django.store import OrmStore

SETTING = "CIRCUIT_BREAKERS"
MIDDLEWARE = "cb_django.middleware.CircuitBreakerMiddleware"
# Besides the arguments of `Registry`.
_EXTRA = ("DATABASE", "TEST_STORE", "MONITOR_TOKEN", "ROUTES", "OUTGOING", "MAIL", "REPLICAS")


def read() -> dict[str, Any]:
    given = getattr(settings, SETTING, None)
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"{SETTING} must be a dict, not {type(given).__name__}.")
    return read_settings(given or {}, extra=_EXTRA)


def check_names() -> None:
    """Raise `ConfigError` for a setting that is meant for us, under a name that is not read."""
    names = [name for name in dir(settings) if name != SETTING and LIKE_OURS.fullmatch(name)]
    others = {name: getattr(settings, name) for name in names}
    refuse_misnamed(others, _EXTRA, read(), SETTING + "[{!r}]")


def database() -> str | None:
    """Return the alias that the settings name. Without one the routers choose."""
    alias = read().get("database")
    if alias is None:
        return None
    if str(alias).strip() not in settings.DATABASES:
        raise ConfigError(
            f"Invalid DATABASE={quoted(alias)}: it is not in DATABASES; "
            f"did you mean {nearest(str(alias), settings.DATABASES)!r}?"
        )
    return str(alias).strip()


def store() -> Store:
    given = read().get("store")
    return OrmStore(database(), _refuse_in_tests) if given is None else open_store(given)


def store_for_tests() -> Any:
    """Return it as it was given. From a URL, a registry can make a new store for each test."""
    return read().get("test_store", "memory://")


def park_store(*, testing: bool) -> Any:
    if (given := read().get("park_store")) is None:
        return OrmStore(database(), _require_test_database if testing else _refuse_in_tests)
    real = open_store(given, option="PARK_STORE")
    return store_for_tests() if testing else real


def options() -> dict[str, Any]:
    """Return the arguments of `Registry`, other than its stores."""
    given, names = read(), set(SETTINGS) - {"STORE", "PARK_STORE"}
    read_token(given.get("monitor_token"))
    return {key: value for key, value in given.items() if key.upper() in names}


def registry_arguments(*, testing: bool) -> dict[str, Any]:
    return {
        **options(),
        # A circuit that a test opens must wake nobody. The system check reports a wrong URL.
        "notify": None if testing else UncheckedUrls(read().get("notify")),
        "store": store_for_tests() if testing else store(),
        "park_store": park_store(testing=testing),
    }


def has_middleware() -> bool:
    """Tell whether ours, or a subclass, is installed."""
    for path in settings.MIDDLEWARE:
        with suppress(ImportError, TypeError):
            if issubclass(import_string(path), import_string(MIDDLEWARE)):
                return True
    return False


def wrapped_backend(option: str, path: str, ours: type) -> Any:
    """Import the real backend that one of ours stands in for."""
    try:
        backend = import_string(path.strip())
    except ImportError as error:
        why = type_and_text(error)
        raise ConfigError(f"Cannot import {option}={quoted(path)} ({why}).") from None
    if not isinstance(backend, type) or issubclass(backend, ours):
        raise ConfigError(f"Invalid {option}={quoted(path)}: expected a real backend.")
    return backend


def _refuse_in_tests(alias: str) -> None:
    if under_test():
        raise StoreError("tests are running")


def _require_test_database(alias: str) -> None:
    """Django makes one only for tests that ask for it. Until then the alias is the real one."""
    database = connections[alias]
    name, chosen = str(database.settings_dict["NAME"]), database.settings_dict["TEST"]["NAME"]
    # A parallel run adds a number to the name, before any extension.
    is_chosen = chosen and name.startswith(str(chosen).removesuffix(Path(chosen).suffix))
    is_in_memory = name == ":memory:" or "mode=memory" in name
    if not (is_chosen or is_in_memory or name.startswith(TEST_DATABASE_PREFIX)):
        raise StoreError(
            "tests are running, and it is no test database. Use django.test.TestCase or the "
            "django_db mark, or set PARK_STORE to memory:// in the tests' settings"
        )
