"""The fallback that answers with the last good result for the same arguments."""

import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

from cb_core.circuit.libraries import is_abort
from cb_core.circuit.results import is_unread
from cb_core.errors import ConfigError
from cb_core.util import event_loops, values
from cb_core.util.clock import Clock
from cb_core.util.logs import Warnings
from cb_core.util.process import per_process_lock
from cb_core.util.text import quoted

Found = tuple[Any] | None  # A result may itself be None.

_OBJECTS_PER_ENTRY = 4  # Arguments that are not plain values, on average.
_KEY_HINT = "Give last_good a key= that returns plain values."


class Cache(Protocol):
    def get(self, key: str, /) -> Any: ...

    def set(self, key: str, value: Any, seconds: int, /) -> object: ...


def last_good(
    max_age: float | str | timedelta,
    *,
    max_entries: int | str = 1000,
    cache: Cache | None = None,
    key: Callable[..., object] | None = None,
) -> "LastGood":
    """Make a fallback for reads. It answers rejections and failures while it has a fresh result.

    `key` is called with the call's arguments, and what it returns stands in for all of them.
    """
    if cache is not None and not all(callable(getattr(cache, m, None)) for m in ("get", "set")):
        raise ConfigError(
            f"Invalid cache: expected an object with get and set, not {type(cache).__name__}."
        )
    if key is not None and not callable(key):
        raise ConfigError(f"Invalid key={quoted(key)}: expected a function of the arguments.")
    most = values.read("max_entries", max_entries, values.count)
    return LastGood(values.read("max_age", max_age, values.duration), most, cache, key)


class LastGood:
    def __init__(
        self, max_age: float, most: int, cache: Cache | None, key: Callable[..., object] | None
    ) -> None:
        from cb_core.guards.keys import Keys  # It is slow to import.

        self.max_age = max_age
        self.most = most
        self.cache: Any = cache
        self.key = key
        self.keys = Keys(_OBJECTS_PER_ENTRY * most)
        self.warnings = Warnings()
        self.locked = per_process_lock()
        # Pickles, so that what one caller does to its result reaches no other. The oldest first.
        self.kept: OrderedDict[str, tuple[float, bytes]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return LastGood, (self.max_age, self.most, self.cache, self.key)

    def __deepcopy__(self, memo: object) -> "LastGood":
        return self

    def entry(
        self,
        name: str,
        clock: Clock,
        scope: str,
        source: object,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> "Entry | None":
        """Find the place for a call's result. `scope` tells one process's registries apart."""
        try:
            why, hint = "its key function failed", ""
            given = self.key(*args, **kwargs) if self.key else (args, tuple(sorted(kwargs.items())))
            why, hint = "its arguments cannot be a cache key", _KEY_HINT
            key = self.keys.of(name, scope if self.cache is None else "", source, given)
        except Exception as error:
            self.skip(name, why, error, hint)
            return None
        return Entry(self, name, clock, f"breakerboard:{key}")

    def skip(self, name: str, why: str, error: Exception, hint: str = "") -> None:
        if is_abort(error):
            raise error
        # Only the error's type: its text may quote an argument, a result or a password.
        message = f"Breaker {name!r} skipped last_good: {why} ({type(error).__name__}). {hint}"
        self.warnings.once(why, message.strip())


class Entry:
    """One call's place in the cache. No method raises an `Exception`."""

    __slots__ = ("_clock", "_key", "_name", "_owner")

    def __init__(self, owner: LastGood, name: str, clock: Clock, key: str) -> None:
        self._owner = owner
        self._name = name
        self._clock = clock
        self._key = key

    def keep(self, result: object) -> None:
        owner = self._owner
        if owner.cache is not None:
            with self:
                owner.cache.set(*self._item(result))
            return
        data = None
        with self:
            data = pickle.dumps(_whole(result), pickle.HIGHEST_PROTOCOL)
        with owner.locked():
            owner.kept.pop(self._key, None)
            if data is not None:
                owner.kept[self._key] = (self._clock.monotonic(), data)
            if len(owner.kept) > owner.most:
                owner.kept.popitem(last=False)

    def find(self) -> Found:
        owner = self._owner
        with self:
            if owner.cache is not None:
                return self._fresh(owner.cache.get(self._key))
            at, data = owner.kept.get(self._key, (-math.inf, b""))
            if self._clock.monotonic() - at <= owner.max_age:
                return (pickle.loads(data),)
        return None

    async def keep_async(self, result: object) -> None:
        if self._owner.cache is None:
            return self.keep(result)
        with self:
            await self._off_the_loop("set", *self._item(result))
        return None

    async def find_async(self) -> Found:
        if self._owner.cache is None:
            return self.find()
        with self:
            return self._fresh(await self._off_the_loop("get", self._key))
        return None

    def _off_the_loop(self, method: str, *args: object) -> Any:
        cache = self._owner.cache
        # The async methods of Django's caches work only on asyncio.
        if hasattr(cache, f"a{method}") and event_loops.running() == "asyncio":
            return getattr(cache, f"a{method}")(*args)
        return event_loops.in_thread(partial(getattr(cache, method), *args))

    def _item(self, result: object) -> tuple[str, tuple[float, object], int]:
        return self._key, (self._clock.time(), _whole(result)), math.ceil(self._owner.max_age)

    def _fresh(self, item: tuple[float, object] | None) -> Found:
        # The cache's expiry is the limit between hosts. This one is finer, and is this call site's.
        is_fresh = item is not None and self._clock.time() - item[0] <= self._owner.max_age
        return (item[1],) if item and is_fresh else None

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        why = "the result cannot be pickled" if self._owner.cache is None else "its cache failed"
        if isinstance(error, _Unread):
            why = "the result is a stream or a QuerySet that has not been read"
        self._owner.skip(self._name, why, error)
        return True


class _Unread(Exception):
    pass


def _whole(result: object) -> object:
    """Refuse a result that pickling would read, outside the call's guards."""
    if is_unread(result):
        raise _Unread
    return result
