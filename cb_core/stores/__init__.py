"""Stores, and the choice of one by URL."""

import re
from typing import Any

from cb_core.errors import ConfigError
from cb_core.stores.base import DATABASE_SCHEMES, REDIS_SCHEMES, Store
from cb_core.stores.memory import MemoryStore
from cb_core.util.clock import Clock

__all__ = ["MemoryStore", "Store", "open_store"]


def open_store(store: Any, clock: Clock | None = None, option: str = "store") -> Store:
    """Return the store that a URL or a Redis client stands for. Nothing is opened until used."""
    if isinstance(store, Store):
        return store
    if hasattr(store, "render_as_string"):  # SQLAlchemy's URL, whose `str` hides the password.
        store = store.render_as_string(hide_password=False)
    scheme, separator, rest = str(store).strip().partition("://")
    scheme = scheme.lower()
    if hasattr(store, "register_script") or (separator and scheme in REDIS_SCHEMES):
        from cb_core.stores.redis import RedisStore

        return RedisStore(store)
    if separator and scheme.partition("+")[0] in DATABASE_SCHEMES:
        from cb_core.stores.database import DatabaseStore

        return DatabaseStore(str(store), option)
    if separator and (scheme, rest) in (("memory", ""), ("sqlite", "/:memory:")):
        return MemoryStore(clock)
    if scheme == "sqlite" and "?" in rest:
        raise ConfigError(
            f"Invalid {option}: a SQLite URL takes no options, so remove the ? and all after it. "
            "If a file has that in its name, rename the file too."
        )
    if scheme == "sqlite" and rest.startswith("/") and not rest.endswith("/"):
        from cb_core.stores.sqlite import SQLiteStore

        return SQLiteStore(rest[1:], clock)
    # Only the scheme is shown: in a malformed URL, any other part may be a password.
    shown = f"={scheme}://..." if separator and re.fullmatch(r"[\w+.-]{1,30}", scheme) else ""
    raise ConfigError(
        f"Invalid {option}{shown}: expected memory://, sqlite:///relative/path.db, "
        "sqlite:////absolute/path.db, postgresql://user@host/name, mysql://user@host/name, "
        "unix:///run/redis.sock, or redis://host:6379/0 (also rediss://, valkey:// and valkeys://)."
    )
