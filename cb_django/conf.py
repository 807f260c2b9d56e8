"""Read `settings.CIRCUIT_BREAKERS`, and keep a project's tests away from its real store."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import connections
from django.db.backends.base.creation import TEST_DATABASE_PREFIX

from cb_core import ConfigError, StoreError
from cb_core.operator.dashboard.monitoring import read_token
from cb_core.registry import UncheckedUrls
from cb_core.registry.deferred import LIKE_OURS, SETTINGS, misnamed, read_settings
from cb_core.stores import Store, open_store
from cb_core.util.text import nearest, quoted
from cb_django.internals import under_test
from cb_django.store import OrmStore

SETTING = "CIRCUIT_BREAKERS"
_FEATURES = ("ROUTES", "OUTGOING", "MAIL", "REPLICAS")
_EXTRA = ("DATABASE", "TEST_STORE", "MONITOR_TOKEN", *_FEATURES)
FEATURE_KEYS = tuple(key.lower() for key in _FEATURES)
STORE_KEYS = ("store", "park_store", "database", "test_store")


def read() -> dict[str, Any]:
    given = getattr(settings, SETTING, None)
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"{SETTING} must be a dict, not {type(given).__name__}.")
    return read_settings(given or {}, extra=_EXTRA)


def refuse_misnamed() -> None:
    """Raise `ConfigError` for a setting that is meant for us, under a name that is not read."""
    names = [name for name in dir(settings) if name != SETTING and LIKE_OURS.fullmatch(name)]
    others = {name: getattr(settings, name) for name in names}
    for name, key in misnamed(others, (*SETTINGS, *_EXTRA), read()):
        raise ConfigError(f"{name} is not read. Set {SETTING}[{key!r}] instead.")


def database(arguments: Mapping[str, Any]) -> str | None:
    """Return the alias that the settings name. Without one the routers choose."""
    alias = arguments.get("database")
    if alias is None:
        return None
    if str(alias).strip() not in settings.DATABASES:
        raise ConfigError(
            f"Invalid DATABASE={quoted(alias)}: it is not in DATABASES; "
            f"did you mean {nearest(str(alias), settings.DATABASES)!r}?"
        )
    return str(alias).strip()


def store(arguments: Mapping[str, Any]) -> Store:
    if "store" in arguments:
        return open_store(arguments["store"])
    return OrmStore(database(arguments), _refuse_in_tests)


def store_for_tests(arguments: Mapping[str, Any]) -> Any:
    """Return it as it was given. From a URL, a registry can make a new store for each test."""
    return arguments.get("test_store", "memory://")


def park_store(arguments: Mapping[str, Any], *, testing: bool) -> Any:
    if "park_store" not in arguments:
        check_access = _require_test_database if testing else _refuse_in_tests
        return OrmStore(database(arguments), check_access)
    real = open_store(arguments["park_store"], option="PARK_STORE")
    return store_for_tests(arguments) if testing else real


def registry_arguments(*, testing: bool) -> dict[str, Any]:
    arguments = {key: value for key, value in read().items() if key not in FEATURE_KEYS}
    read_token(arguments.pop("monitor_token", None))
    # A circuit that a test opens must wake nobody. The system check reports a wrong URL.
    arguments["notify"] = None if testing else UncheckedUrls(arguments.get("notify"))
    chosen = store_for_tests(arguments) if testing else store(arguments)
    rest = {key: value for key, value in arguments.items() if key not in STORE_KEYS}
    return {**rest, "store": chosen, "park_store": park_store(arguments, testing=testing)}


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
