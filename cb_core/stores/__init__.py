"""Stores, and the choice of one by URL."""

from cb_core.clock import Clock
from cb_core.errors import ConfigError
from cb_core.stores.base import Store
from cb_core.stores.memory import MemoryStore
from cb_core.stores.sqlite import SQLiteStore
from cb_core.text import quoted

__all__ = ["MemoryStore", "SQLiteStore", "Store", "open_store"]


def open_store(store: object, clock: Clock | None = None) -> Store:
    """Return the store that a URL names. Nothing is opened until it is used."""
    if isinstance(store, Store):
        return store
    scheme, separator, rest = str(store).strip().partition("://")
    if separator and scheme.lower() == "memory" and not rest:
        return MemoryStore(clock)
    if scheme.lower() == "sqlite" and rest == "/:memory:":
        return MemoryStore(clock)
    if scheme.lower() == "sqlite" and rest.startswith("/") and not rest.endswith("/"):
        return SQLiteStore(rest[1:], clock)
    raise ConfigError(
        f"Invalid store={quoted(store)}: expected memory://, sqlite:///relative/path.db "
        "or sqlite:////absolute/path.db."
    )
