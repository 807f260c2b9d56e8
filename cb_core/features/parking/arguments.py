"""What a parked call is made with: its arguments, and its surroundings, such as its language.

Both are stored as JSON values. Reading them builds only the types that are listed here.
"""

import math
from base64 import b64decode, b64encode
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from typing import Any, Protocol
from uuid import UUID

DEEPEST = 50
TAG = "$"  # An object with this key stands for a value that JSON lacks: {"$": [kind, data]}.


def encode(value: Any, max_bytes: float = math.inf) -> Any:
    """Raise `ValueError` for a value that would not come back as itself, or is surely too large."""
    return _Encoder(max_bytes).encode(value, 0)


class _Encoder:
    """It counts as it goes, since a value that holds its parts many times can be vast as JSON."""

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = self._room = max_bytes

    def encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if depth > DEEPEST:
            raise ValueError(f"it is nested more than {DEEPEST} deep, or holds itself")
        self._spend(2 + len(value) if isinstance(value, str | bytes) else 2)
        if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return self._each(value, depth)
        if kind is dict and TAG not in value and all(type(key) is str for key in value):
            self._spend(sum(map(len, value)))
            return dict(zip(value, self._each(value.values(), depth), strict=True))
        if kind is dict:
            return {TAG: ["dict", [self._each(pair, depth) for pair in value.items()]]}
        if kind in _COLLECTIONS:
            return {TAG: [kind.__name__, self._each(value, depth)]}
        if kind in _SCALARS:
            return {TAG: [kind.__name__, _SCALARS[kind][0](value)]}
        if isinstance(value, str) and not isinstance(value, Enum):  # Such as a rendered template.
            return "".join([value, ""])
        # Only the type: the value may be a secret.
        raise ValueError(
            f"a value of type {kind.__name__} cannot be stored; pass its id or its fields"
        )

    def _each(self, items: Iterable[Any], depth: int) -> list[Any]:
        return [self.encode(item, depth + 1) for item in items]

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError(f"there is too much to store: max_bytes is {self._max_bytes:,}")


def decode(value: Any) -> Any:
    """It may raise any `Exception` for damaged data."""
    if isinstance(value, list):
        return list(map(decode, value))
    if not isinstance(value, dict):
        return value
    if TAG not in value:
        return {key: decode(item) for key, item in value.items()}
    kind, data = value[TAG]
    if type(data) is not (str if kind in _WRITTEN_AS_TEXT else list):
        raise ValueError("a value's data is of the wrong type")
    return _READERS[kind](decode(data))


def _write_moment(moment: datetime | time) -> list[Any]:
    return [moment.isoformat(), moment.fold, getattr(moment.tzinfo, "key", None)]


def _read_moment(kind: type[datetime] | type[time], data: Any) -> datetime | time:
    text, fold, key = data
    moment = kind.fromisoformat(text).replace(fold=fold)
    return moment.replace(tzinfo=zone) if key and (zone := _time_zone(key)) else moment


@lru_cache(1000)
def _time_zone(key: str) -> tzinfo | None:
    import zoneinfo  # It is slow to import, and few arguments need it.

    return zoneinfo.ZoneInfo(key) if key in zoneinfo.available_timezones() else None


_COLLECTIONS = (tuple, set, frozenset)
# How each is written and read.
_SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: (repr, float),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    bytes: (lambda raw: b64encode(raw).decode(), lambda text: b64decode(text, validate=True)),
    date: (date.isoformat, date.fromisoformat),
    datetime: (_write_moment, partial(_read_moment, datetime)),
    time: (_write_moment, partial(_read_moment, time)),
    timedelta: (lambda d: [d.days, d.seconds, d.microseconds], lambda parts: timedelta(*parts)),
}
_WRITTEN_AS_TEXT = ("float", "Decimal", "UUID", "bytes", "date")
_READERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (dict, *_COLLECTIONS)},
    **{kind.__name__: read for kind, (_, read) in _SCALARS.items()},
}

Recorded = Mapping[str, Any]  # Of the types that an argument may have.
RunAsync = Callable[[Callable[[], Coroutine[Any, Any, Any]]], Any]


class SurroundingsError(Exception):
    """This replayer cannot run the call as its caller would have. The text holds no secret."""


class Surroundings(Protocol):
    def record(self) -> Recorded:
        """Return the caller's, or raise `ValueError`."""

    def check(self, recorded: Recorded) -> None:
        """Raise `SurroundingsError` unless this replayer's are already fit for the call."""

    def restore(self, recorded: Recorded) -> AbstractContextManager[RunAsync | None]:
        """Be entered around a replay. It gives the way to run a coroutine, if that matters."""


surroundings: dict[str, Surroundings] = {}  # Each framework registers its own kind here.


def record_surroundings() -> Recorded:
    return {name: own for name, kind in surroundings.items() if (own := kind.record())}


def check_surroundings(recorded: Recorded) -> None:
    for name, own in recorded.items():
        _kind(name).check(own)


@contextmanager
def restore_surroundings(recorded: Recorded) -> Iterator[RunAsync | None]:
    with ExitStack() as stack:
        runners = [stack.enter_context(_kind(name).restore(own)) for name, own in recorded.items()]
        yield next(filter(None, runners), None)


def _kind(name: str) -> Surroundings:
    if name not in surroundings:
        raise SurroundingsError(f"it was parked under {name}, which the replayer has not loaded")
    return surroundings[name]
