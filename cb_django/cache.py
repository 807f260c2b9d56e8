"""A cache backend that puts the project's own behind a breaker."""

from collections.abc import Callable, Mapping
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache
from django.utils.module_loading import import_string

from cb_core import ConfigError, RejectedError
from cb_core.circuit.libraries import causes, lineage
from cb_core.util import values
from cb_core.util.text import clean_name, nearest, quoted, type_and_text
from cb_django import breakers

# The keys that it adds to a cache's settings.
_OWN_KEYS = ("WRAPS", "BREAKER", "SOCKET_TIMEOUT", "DROP_WHILE_DOWN")
_STRICT = ("add", "incr", "delete", "clear")
# These clients wait for ever by default. Each backend's OPTIONS have other names for the limits.
_TIMEOUT_OPTIONS = {
    "django.core.cache.backends.redis.RedisCache": ("socket_timeout", "socket_connect_timeout"),
    "django.core.cache.backends.memcached.PyMemcacheCache": ("timeout", "connect_timeout"),
    "django_redis.cache.RedisCache": ("SOCKET_TIMEOUT", "SOCKET_CONNECT_TIMEOUT"),
}
_OUTAGES = {
    "builtins.OSError",
    "pylibmc.Error",
    "pymemcache.exceptions.MemcacheUnexpectedCloseError",
    *(
        f"{package}.exceptions.{name}"
        for package in ("redis", "valkey")
        for name in ("ConnectionError", "TimeoutError", "ReadOnlyError", "OutOfMemoryError")
    ),
}


def _is_outage(error: BaseException) -> bool:
    """Others, such as a missing key or a value that cannot be pickled, are the caller's."""
    has_no_server = "pymemcache.exceptions.MemcacheError" in lineage(error) and "down" in str(error)
    return has_no_server or any(not _OUTAGES.isdisjoint(lineage(each)) for each in causes(error))


def _no_such_key() -> None:
    raise ValueError("The cache is down, so the key is taken to be missing.")


class ProtectedCache(BaseCache):
    """While the cache is down, reads miss and `set` is dropped. What must be right raises."""

    def __init__(self, location: str, params: Mapping[str, Any]) -> None:
        # A key that is nearly one of ours is a typing mistake. Any other is the real backend's.
        ours = {k: v for k, v in params.items() if nearest(str(k).upper(), _OWN_KEYS, cutoff=0.8)}
        theirs = {key: value for key, value in params.items() if key not in ours}
        own = values.known_keys(ours, _OWN_KEYS, "key of a ProtectedCache")
        backend = _backend(own.get("WRAPS"))
        seconds = values.read(
            "SOCKET_TIMEOUT", own.get("SOCKET_TIMEOUT", 1), values.duration_or_off
        )
        for base in backend.__mro__ if seconds else ():
            limits = _TIMEOUT_OPTIONS.get(f"{base.__module__}.{base.__name__}", ())
            theirs["OPTIONS"] = {**dict.fromkeys(limits, seconds), **theirs.get("OPTIONS", {})}
        super().__init__(theirs)
        self._cache_backend = self._unprotected = backend(location, theirs)
        # With IGNORE_EXCEPTIONS, django-redis would hide its failures from the breaker too.
        self._is_silent = bool(getattr(self._unprotected, "_ignore_exceptions", False))
        if self._is_silent:
            options = {**theirs.get("OPTIONS", {}), "IGNORE_EXCEPTIONS": False}
            self._cache_backend = backend(location, {**theirs, "OPTIONS": options})
        self._dropped = values.read("DROP_WHILE_DOWN", own.get("DROP_WHILE_DOWN", ()), _operations)
        name = clean_name(own["BREAKER"]) if "BREAKER" in own else _default_name(location)
        self._breaker = breakers.get(name, failures=_is_outage)

    def __getattr__(self, name: str) -> Any:
        """What only the wrapped backend offers, such as a lock or its client, is not protected."""
        return getattr(vars(self).get("_unprotected"), name)

    def _call(
        self, method: str, while_down: Callable[[], Any] | None, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            with self._breaker:
                return getattr(self._cache_backend, method)(*args, **kwargs)
        except Exception as error:
            if while_down is None or not (isinstance(error, RejectedError) or _is_outage(error)):
                raise
        return while_down()

    def _strict(self, operation: str, answer: Callable[[], Any]) -> Callable[[], Any] | None:
        if operation in self._dropped:
            return answer
        return (lambda: None) if self._is_silent else None

    def get(self, key: Any, default: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._call("get", lambda: default, key, default, *args, **kwargs)

    def get_many(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("get_many", dict, *args, **kwargs)

    def has_key(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("has_key", bool, *args, **kwargs)

    def set(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("set", lambda: None, *args, **kwargs)

    def set_many(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call("set_many", lambda: list(data), data, *args, **kwargs)

    def touch(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("touch", bool, *args, **kwargs)

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        if (found := self.get(key, missing := object(), version=version)) is not missing:
            return found
        value = default() if callable(default) else default  # Outside the breaker.
        is_settled = self._call("add", lambda: True, key, value, timeout=timeout, version=version)
        return value if is_settled else self.get(key, value, version=version)

    def add(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("add", self._strict("add", bool), *args, **kwargs)

    def incr(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("incr", self._strict("incr", _no_such_key), *args, **kwargs)

    def decr(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("decr", self._strict("incr", _no_such_key), *args, **kwargs)

    def incr_version(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("incr_version", self._strict("incr", _no_such_key), *args, **kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("delete", self._strict("delete", bool), *args, **kwargs)

    def delete_many(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("delete_many", self._strict("delete", lambda: None), *args, **kwargs)

    def clear(self) -> Any:
        return self._call("clear", self._strict("clear", lambda: None))

    def make_key(self, *args: Any, **kwargs: Any) -> Any:
        return self._cache_backend.make_key(*args, **kwargs)

    def close(self, **kwargs: Any) -> None:
        self._cache_backend.close(**kwargs)
        if self._is_silent:
            self._unprotected.close(**kwargs)


def _in_a_thread(name: str) -> Any:
    async def method(self: ProtectedCache, *args: Any, **kwargs: Any) -> Any:
        return await sync_to_async(getattr(self, name))(*args, **kwargs)

    return method


# BaseCache builds these from other operations, which would lose what each does while it is down.
for _name in (
    "get_many",
    "get_or_set",
    "has_key",
    "set_many",
    "incr",
    "incr_version",
    "delete_many",
):
    setattr(ProtectedCache, f"a{_name}", _in_a_thread(_name))


def _default_name(location: object) -> str:
    """Give each server a breaker, so that one's outage does not make the others miss."""
    aliases = [
        alias
        for alias, params in settings.CACHES.items()
        if "WRAPS" in map(str.upper, params) and params.get("LOCATION", "") == location
    ]
    return "cache" if not aliases or "default" in aliases else clean_name(f"cache/{aliases[0]}")


def _backend(path: object) -> Any:
    example = "such as 'django.core.cache.backends.redis.RedisCache'"
    if not isinstance(path, str):
        raise ConfigError(f"A ProtectedCache needs WRAPS: the real backend's path, {example}.")
    try:
        backend = import_string(path.strip())
    except ImportError as error:
        raise ConfigError(f"Cannot import WRAPS={quoted(path)} ({type_and_text(error)}).") from None
    if not isinstance(backend, type) or issubclass(backend, ProtectedCache):
        raise ConfigError(f"Invalid WRAPS={quoted(path)}: expected a real backend, {example}.")
    return backend


def _operations(given: Any) -> list[str]:
    if isinstance(given, str):
        given = given.replace(",", " ").split()
    if not isinstance(given, list | tuple | set | frozenset):
        raise ValueError(f"expected a list of {', '.join(_STRICT)}")
    return [values.choice(str(each).strip().casefold(), _STRICT) for each in given]
