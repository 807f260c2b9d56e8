"""A cache backend that puts the project's own behind a breaker."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache

from cb_core import ConfigError, RejectedError
from cb_core.calls import runs
from cb_core.calls.admission import InjectedStatusError
from cb_core.calls.breaker import Breaker
from cb_core.calls.options import Client, read_options
from cb_core.util import values
from cb_core.util.text import clean_name, nearest
from cb_core.util.unwatched import unwatched
from cb_django import breakers, conf
from cb_django.backends.cache_clients import client_for, is_outage
from cb_django.backends.cache_generations import Generations, generations_of

# The keys that it adds to a cache's settings.
_OWN_KEYS = ("WRAPS", "BREAKER", "SOCKET_TIMEOUT", "DROP_WHILE_DOWN")
# What DROP_WHILE_DOWN may name, and the methods that each name stands for.
_OPERATIONS = {
    "get": ("get", "get_many", "has_key"),
    "set": ("set", "set_many", "touch"),
    "add": ("add",),
    "incr": ("incr", "decr", "incr_version"),
    "delete": ("delete", "delete_many"),
    "clear": ("clear",),
}
_BACKEND_SETTINGS = ("default_timeout", "key_prefix", "version", "key_func")


def _is_down(error: Exception) -> bool:
    return isinstance(error, RejectedError | InjectedStatusError) or is_outage(error)


def _in_a_thread(name: str) -> Any:
    async def method(self: BaseCache, *args: Any, **kwargs: Any) -> Any:
        return await sync_to_async(getattr(self, name))(*args, **kwargs)

    return method


class ProtectedCache(BaseCache):
    """While the cache is down it fails fast, except for pages, fragments and cached sessions."""

    def __init__(self, location: str, params: Mapping[str, Any]) -> None:
        own = _own_settings(params)
        theirs = {key: value for key, value in params.items() if not _is_ours(key)}
        if not isinstance(own.get("WRAPS"), str):
            raise ConfigError(
                "A ProtectedCache needs WRAPS: the real backend's path, such as "
                "'django.core.cache.backends.redis.RedisCache'."
            )
        kind = conf.wrapped_backend("WRAPS", own["WRAPS"], ProtectedCache)
        seconds = values.read(
            "SOCKET_TIMEOUT", own.get("SOCKET_TIMEOUT", 1), values.duration_or_off
        )
        dropped = values.read("DROP_WHILE_DOWN", own.get("DROP_WHILE_DOWN", ()), _operations)
        self._dropped = {method for each in dropped for method in _OPERATIONS[each]}
        self._clients = client_for(kind)(kind, location, theirs, seconds)
        options, declaration = read_options({"failures": is_outage})
        options = replace(options, errors=self._clients.rejections(), client=Client.BACKEND)
        self._breaker = Breaker(
            breakers._site(_breaker_name(location, params), options, declaration)
        )

    # It stands in for the backend. What only that offers, such as a lock, is not protected.

    def __getattr__(self, name: str) -> Any:
        if name == "_clients":
            raise AttributeError(name)
        return getattr(self._clients.plain, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BACKEND_SETTINGS:
            setattr(self._clients.plain, name, value)
            setattr(self._clients.watched, name, value)
        else:
            super().__setattr__(name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Django finds its own backends with `isinstance`, as in `createcachetable`."""
        return type(self._clients.plain)

    def make_key(self, *args: Any, **kwargs: Any) -> Any:
        return self._clients.plain.make_key(*args, **kwargs)

    def close(self, **kwargs: Any) -> None:
        self._clients.close(**kwargs)

    # Django's operations. Each names its answer for when it may be dropped.

    def get(self, key: Any, default: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._read("get", default, key, default, *args, **kwargs)

    def has_key(self, *args: Any, **kwargs: Any) -> Any:
        return self._read("has_key", False, *args, **kwargs)

    def set(self, *args: Any, **kwargs: Any) -> Any:
        return self._write("set", None, *args, **kwargs)

    def add(self, *args: Any, **kwargs: Any) -> Any:
        return self._write("add", False, *args, **kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> Any:
        return self._write("delete", False, *args, **kwargs)

    def touch(self, *args: Any, **kwargs: Any) -> Any:
        return self._change("touch", False, *args, **kwargs)

    def incr(self, *args: Any, **kwargs: Any) -> Any:
        return self._change("incr", _no_such_key(), *args, **kwargs)

    def decr(self, *args: Any, **kwargs: Any) -> Any:
        return self._change("decr", _no_such_key(), *args, **kwargs)

    def incr_version(self, *args: Any, **kwargs: Any) -> Any:
        return self._change("incr_version", _no_such_key(), *args, **kwargs)

    def clear(self) -> Any:
        return self._call("clear", None)

    def get_many(self, *args: Any, **kwargs: Any) -> Any:
        return self._get_many(*args, **kwargs)

    def set_many(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        disposable, rest = self._split(data)
        for key in disposable:
            self.set(key, data[key], *args, **kwargs)
        if disposable and not rest:
            return []
        return self._call("set_many", rest, {key: data[key] for key in rest}, *args, **kwargs)

    def delete_many(self, *args: Any, **kwargs: Any) -> Any:
        return self._delete_many(*args, **kwargs)

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        if (found := self.get(key, missing := object(), version=version)) is not missing:
            return found
        value = default() if callable(default) else default  # Outside the breaker.
        try:
            if self.add(key, value, timeout=timeout, version=version):
                return value
        except Exception as error:
            if _is_down(error) and not self._dropped.isdisjoint({"get", "set"}):
                return value
            raise
        return self.get(key, value, version=version)

    # BaseCache builds these from other operations, and would lose what each does while it is down.
    aget_many = _in_a_thread("get_many")
    aget_or_set = _in_a_thread("get_or_set")
    ahas_key = _in_a_thread("has_key")
    aset_many = _in_a_thread("set_many")
    aincr = _in_a_thread("incr")
    aincr_version = _in_a_thread("incr_version")
    adelete_many = _in_a_thread("delete_many")

    # The project's own keys.

    def _call(self, method: str, if_dropped: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._protected(method, *args, **kwargs)
        except Exception as error:
            is_hidden = self._is_hidden(error)
            if not (is_hidden or (method in self._dropped and _is_down(error))):
                raise
        if is_hidden and method not in (*self._dropped, "get", "get_many", "set_many"):
            return self._clients.hidden_answer
        if method in _OPERATIONS["incr"]:
            raise if_dropped
        return if_dropped

    def _protected(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._breaker, unwatched():
            runs.note_timeout(self._clients.has_timeout)
            return getattr(self._clients.watched, method)(*args, **kwargs)

    def _is_hidden(self, error: Exception) -> bool:
        if isinstance(error, RejectedError | InjectedStatusError):
            return self._clients.hides_errors
        return self._clients.hide(error)

    # Keys that may be pages, fragments or sessions.

    def _generations(self, key: Any) -> Generations | None:
        return generations_of(key, self._breaker.name, self._clients.plain)

    def _split(self, keys: Any) -> tuple[list[Any], list[Any]]:
        disposable: list[Any] = []
        rest: list[Any] = []
        for key in keys:
            (disposable if self._generations(key) else rest).append(key)
        return disposable, rest

    def _get_many(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        disposable, rest = self._split(keys)
        missing = object()
        each = {key: self.get(key, missing, *args, **kwargs) for key in disposable}
        found = self._call("get_many", {}, rest, *args, **kwargs) if rest else {}
        return {**found, **{key: value for key, value in each.items() if value is not missing}}

    def _delete_many(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        disposable, rest = self._split(keys)
        deleted = sum(bool(self.delete(key, *args, **kwargs)) for key in disposable)
        if disposable and not rest:
            return deleted
        count = self._call("delete_many", None, rest, *args, **kwargs)
        return count if count is None else count + deleted  # Django's own backends give no count.

    def _read(self, method: str, miss: Any, /, key: Any, *args: Any, **kwargs: Any) -> Any:
        if not (generations := self._generations(key)):
            return self._call(method, miss, key, *args, **kwargs)
        if (current := generations.key_to_read(key)) is None:
            return miss
        try:
            return self._protected(method, current, *args, **kwargs)
        except Exception as error:
            if self._is_hidden(error) or _is_down(error):
                return miss
            raise

    def _write(self, method: str, if_dropped: Any, /, key: Any, *args: Any, **kwargs: Any) -> Any:
        if not (generations := self._generations(key)):
            return self._call(method, if_dropped, key, *args, **kwargs)
        current, may_store = generations.key_to_write(key)
        try:
            if may_store:
                return self._protected(method, current, *args, **kwargs)
            self._protected("delete", current, version=_version(method, args, kwargs))
        except Exception as error:
            is_hidden = self._is_hidden(error)
            if not (is_hidden or _is_down(error)):
                raise
            # A page that is not stored is only a miss. One that is not deleted is wrong.
            must_be_noted = method == "delete" and not (is_hidden or method in self._dropped)
            if not generations.note_dropped_write() and must_be_noted:
                raise
        else:
            generations.settle()
        return if_dropped

    def _change(self, method: str, if_dropped: Any, /, key: Any, *args: Any, **kwargs: Any) -> Any:
        """Django never does these to its own keys, so they fail as they would for any other."""
        if generations := self._generations(key):
            key, _ = generations.key_to_write(key)
        return self._call(method, if_dropped, key, *args, **kwargs)


def _no_such_key() -> ValueError:
    return ValueError("The cache is down, so the key is taken to be missing.")


def _version(method: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Find that argument among those that follow the key."""
    names = ["version"] if method == "delete" else ["value", "timeout", "version"]
    return {**dict(zip(names, args, strict=False)), **kwargs}.get("version")


def breaker_names() -> Iterator[str]:
    for params in _protected_caches().values():
        with suppress(ConfigError):  # The system check reports it.
            yield _breaker_name(params.get("LOCATION", ""), params)


def _protected_caches() -> dict[str, Mapping[str, Any]]:
    caches: Mapping[str, Mapping[str, Any]] = settings.CACHES
    return {alias: each for alias, each in caches.items() if "WRAPS" in map(str.upper, each)}


def _own_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    return values.known_keys(
        {key: params[key] for key in filter(_is_ours, params)}, _OWN_KEYS, "key of a ProtectedCache"
    )


@cache  # Under ASGI, each request makes its own backends.
def _is_ours(key: object) -> bool:
    """A key that is nearly one of ours is a typing mistake. Any other is the real backend's."""
    return bool(nearest(str(key).upper(), _OWN_KEYS, cutoff=0.8))


def _breaker_name(location: object, params: Mapping[str, Any]) -> str:
    """Give each server a breaker, so that one's outage does not make the others fail."""
    if "BREAKER" in (own := _own_settings(params)):
        return clean_name(own["BREAKER"])
    caches = _protected_caches()
    aliases = [alias for alias, each in caches.items() if each.get("LOCATION", "") == location]
    return "cache" if not aliases or "default" in aliases else clean_name(f"cache/{aliases[0]}")


def _operations(given: Any) -> list[str]:
    if isinstance(given, str):
        given = given.replace(",", " ").split()
    if not isinstance(given, list | tuple | set | frozenset):
        raise ValueError(f"expected a list of {', '.join(_OPERATIONS)}")
    return [values.choice(str(each).strip().casefold(), [*_OPERATIONS]) for each in given]
