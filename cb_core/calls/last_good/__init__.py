"""The fallback that answers with the last good result for the same arguments and visitor."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, Protocol

from cb_core.calls.last_good import answers
from cb_core.calls.last_good.visitor import Visitor, visitor_for, watch_django
from cb_core.circuit.libraries import is_abort
from cb_core.circuit.outcomes import is_unread
from cb_core.errors import ConfigError
from cb_core.util import event_loops, values
from cb_core.util.clock import Clock
from cb_core.util.event_loops import Waits
from cb_core.util.logs import Warnings
from cb_core.util.process import per_process_lock
from cb_core.util.text import quoted

Found = tuple[Any] | None  # A result may itself be None.
Moment = tuple[float, int]  # The time, and a count that orders the moments of one process.

_OBJECTS_PER_ENTRY = 4  # Arguments that are not plain values, on average.
_PREFIX = "breakerboard:2:"  # Items without the 2 may be anyone's, and are never read.
_KEY_HINT = "Give last_good a key= that returns plain values."
_SHARED_HINT = "If the result depends only on the arguments, give last_good shared=True."
_CACHE_FAILED = "its cache failed"
_count = itertools.count()


class Cache(Protocol):
    def get(self, key: str, /) -> Any: ...

    def set(self, key: str, value: Any, seconds: int, /) -> object: ...


def last_good(
    max_age: float | str | timedelta,
    *,
    max_entries: int | str = 1000,
    cache: Cache | None = None,
    key: Callable[..., object] | None = None,
    shared: bool = False,
) -> "LastGood":
    """Make a fallback for reads. It answers rejections and failures while it has a fresh result.

    `key` is called with the call's arguments, and what it returns stands in for all of them.
    A result goes only to the visitor, site and language that it was made for, unless `shared`
    says that it is the same for all.
    """
    if cache is not None and not all(callable(getattr(cache, m, None)) for m in ("get", "set")):
        raise ConfigError(
            f"Invalid cache: expected an object with get and set, not {type(cache).__name__}."
        )
    if key is not None and not callable(key):
        raise ConfigError(f"Invalid key={quoted(key)}: expected a function of the arguments.")
    most = values.read("max_entries", max_entries, values.count)
    seconds = values.read("max_age", max_age, values.duration)
    return LastGood(seconds, most, cache, key, values.read("shared", shared, values.flag))


class Item(NamedTuple):
    """A kept result. Apart from the result, all that it says of the call is hashed."""

    began: Moment
    kept_at: float  # By the monotonic clock in memory, and by the wall clock in a cache.
    subject: str | None  # What it is a reading of. A write to that withdraws it.
    facts: dict[str, str]  # What must still be so of the visitor.
    data: bytes  # A pickle, so that what one caller does to its result reaches no other.


@dataclass(eq=False, repr=False)
class LastGood:
    max_age: float
    most: int
    cache: Any
    key: Callable[..., object] | None
    shared: bool = False

    def __post_init__(self) -> None:
        from cb_core.calls.last_good.keys import Keys  # It is slow to import.

        self.keys = Keys(_OBJECTS_PER_ENTRY * self.most)
        self.warnings = Warnings()
        self.locked = per_process_lock()
        # Both have the oldest first. The second stops a slow call from undoing a withdrawal.
        self.kept: OrderedDict[str, Item] = OrderedDict()
        self.withdrawn: OrderedDict[str, Moment] = OrderedDict()
        watch_django()

    def __reduce__(self) -> tuple[Any, ...]:
        return LastGood, (self.max_age, self.most, self.cache, self.key, self.shared)

    def __deepcopy__(self, memo: object) -> "LastGood":
        return self


class Entry:
    """One call's place among the kept results. No method raises an `Exception`.

    A change takes effect in memory at once, and in a cache at the next `flush`.
    """

    def __init__(self, owner: LastGood, name: str, clock: Clock, scope: str) -> None:
        """`scope` tells one process's registries apart."""
        self.owner = owner
        self.may_answer = True
        self._name = name
        self._clock = clock
        self._scope = scope if owner.cache is None else ""
        self._began = self._now()
        self._key = ""  # Until it is placed, it keeps and finds nothing.
        self._commands: list[tuple[Any, ...]] = []  # For the cache: a method and its arguments.

    def place(
        self,
        source: object,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        visitor: Visitor | None = None,
    ) -> None:
        """Say what is called, before the work can change its arguments."""
        owner, arguments = self.owner, (*args, *kwargs.values())
        try:
            why, hint = "its visitor cannot be told from others", _SHARED_HINT
            self._visitor = visitor = visitor or visitor_for(arguments)
            may_go_by_url = owner.shared and not owner.key
            by_url = may_go_by_url and visitor.is_given_the_request(source, arguments)
            if visitor.has_body and (by_url or not owner.shared):
                hint = _KEY_HINT if by_url else _SHARED_HINT
                self.skip("the request has a body, which the result may depend on", hint)
                return
            if owner.shared:
                visitor.share(by_url=by_url)
                audience = visitor.url() if by_url else None
            else:
                audience = owner.keys.of(visitor.identity())
            why, hint = "its key function failed", ""
            given = owner.key(*args, **kwargs) if owner.key else visitor.stand_ins(args, kwargs)
            why, hint = "its arguments cannot be a cache key", _KEY_HINT
            source = visitor.view_method(source) or source
            self._key = self._hash(self._name, self._scope, source, audience, given)
        except Exception as error:
            self.skip(why, hint, error)

    def skip(self, why: str, hint: str = "", error: Exception | None = None) -> None:
        if error is not None and is_abort(error):
            raise error
        # Only the error's type: its text may quote an argument, a result or a password.
        kind = "" if error is None else f" ({type(error).__name__})"
        message = f"Breaker {self._name!r} skipped last_good: {why}{kind}. {hint}"
        self.owner.warnings.once(why, message.strip())

    @contextmanager
    def _skipping(self, why: str) -> Iterator[None]:
        """A block whose error is logged, and fails no call."""
        try:
            yield
        except Exception as error:
            self.skip(why, error=error)

    # Changes.

    def keep(
        self,
        result: object,
        *,
        is_private: bool = False,
        subject: object = None,
        facts: Iterable[str] = (),
    ) -> None:
        """Replace the kept result. A private one stays in this process."""
        if not self._key:
            return
        owner, item = self.owner, None
        if is_unread(result):  # Pickling would read it, outside the call's guards.
            self.skip("the result is a stream or a QuerySet that has not been read")
            self.withdraw()
            return
        with self._skipping("the result cannot be pickled"):
            data, has_credentials = answers.pickled(result)
            hashed = {name: self._fact(name) for name in (*facts, *self._visitor.consulted())}
            about = None if subject is None else self._hash(subject)
            item = Item(self._began, self._clock.monotonic(), about, hashed, data)
        if item is None:
            self.withdraw()
            return
        is_private = is_private or has_credentials or self._visitor.was_given_a_token()
        with owner.locked():
            if self._is_withdrawn(item):
                return
            owner.kept.pop(self._key, None)
            if owner.cache is None or is_private:
                _put(owner.kept, self._key, item, owner.most)
        self._send(self._key, None if is_private else (*item._replace(kept_at=self._clock.time()),))

    def withdraw(self) -> None:
        """Let go of this call's result."""
        if self._key:
            with self.owner.locked():
                self.owner.kept.pop(self._key, None)
                _put(self.owner.withdrawn, self._key, self._now(), self.owner.most)
            self._send(self._key, None)

    def withdraw_all(self, subject: object) -> None:
        """Let go of every result that was kept with this subject."""
        owner, key, now = self.owner, self._hash(subject), self._now()
        with owner.locked():
            for each in [each for each, item in owner.kept.items() if item.subject == key]:
                del owner.kept[each]
            _put(owner.withdrawn, key, now, owner.most)
        self._send(key, now)  # A cache cannot be searched, so its readers look for this.

    async def flush(self, waits: Waits) -> None:
        cache = self.owner.cache
        while self._commands:
            method, *args = self._commands.pop()
            with self._skipping(_CACHE_FAILED):
                # The async methods of Django's caches work only on asyncio.
                has_own = waits.can_await and hasattr(cache, f"a{method}")
                if has_own and event_loops.running() == "asyncio":
                    await getattr(cache, f"a{method}")(*args)
                else:
                    await waits.work(partial(getattr(cache, method), *args))

    def _send(self, key: str, value: object) -> None:
        cache = self.owner.cache
        if value is None and hasattr(cache, "delete"):
            self._commands.append(("delete", key))
        elif cache is not None:
            self._commands.append(("set", key, value, math.ceil(self.owner.max_age)))

    # Answers.

    async def find(self, waits: Waits) -> Found:
        item = self._in_memory()
        # It may wait for the cache, or load the visitor's session from a database.
        may_wait = self._key and (self.owner.cache is not None or (item and item.facts))
        if may_wait and waits.can_await:
            return await self._visitor.in_thread(self._find)
        return self._find()

    def _find(self) -> Found:
        if not (self._key and self.may_answer):
            return None
        item = self._in_the_cache() or self._in_memory()
        if item is None or self._is_withdrawn(item) or self._was_written_elsewhere(item):
            return None
        with self._skipping("the result or its visitor could not be loaded"):
            if all(self._fact(name) == hashed for name, hashed in item.facts.items()):
                return (answers.unpickled(item.data),)
        return None

    def _in_memory(self) -> Item | None:
        item = self.owner.kept.get(self._key)
        is_fresh = item and self._clock.monotonic() - item.kept_at <= self.owner.max_age
        return item if is_fresh else None

    def _in_the_cache(self) -> Item | None:
        with self._skipping(_CACHE_FAILED):
            if self.owner.cache is not None and (fields := self.owner.cache.get(self._key)):
                item = Item(*fields)
                # The cache's expiry is the limit between hosts. This one is finer, and is ours.
                if self._clock.time() - item.kept_at <= self.owner.max_age:
                    return item
        return None

    def _is_withdrawn(self, item: Item) -> bool:
        moments = (self.owner.withdrawn.get(key) for key in (self._key, item.subject) if key)
        return any(moment and moment > item.began for moment in moments)

    def _was_written_elsewhere(self, item: Item) -> bool:
        if self.owner.cache is None or item.subject is None:
            return False
        with self._skipping(_CACHE_FAILED):
            moment = self.owner.cache.get(item.subject)
            return bool(moment and moment > item.began)
        return True

    def _fact(self, name: str) -> str:
        return self.owner.keys.of(self._key, self._visitor.fact(name))

    def _hash(self, *parts: object) -> str:
        return _PREFIX + self.owner.keys.of(*parts)

    def _now(self) -> Moment:
        return self._clock.time(), next(_count)


def _put(table: OrderedDict[str, Any], key: str, value: object, most: int) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
