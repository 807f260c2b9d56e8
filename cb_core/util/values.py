"""Read values as people type them, and write them back. A reader raises `ValueError` with why."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from itertools import groupby
from numbers import Number
from typing import Any, TypeVar, cast

from cb_core.errors import ConfigError
from cb_core.util.text import nearest, quoted, scrub

T = TypeVar("T")

YEAR = 365 * 86400.0
_MAX_TEXT = 500
_MAX_COUNT = 1_000_000_000

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_UNITS = {
    word: seconds
    for seconds, words in {
        0.001: "ms msec millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86400.0: "d day days",
        604800.0: "w week weeks",
    }.items()
    for word in words.split()
}


def read(field: str, value: object, reader: Callable[[object], T]) -> T:
    """Apply a reader; its complaint becomes a `ConfigError` that names the field and the value."""
    try:
        if isinstance(value, str) and len(value) > _MAX_TEXT:
            raise ValueError(f"it is longer than {_MAX_TEXT} characters")
        return reader(value.strip().casefold() if isinstance(value, str) else value)
    except ValueError as error:
        raise ConfigError(f"Invalid {field}={_shown(value)}: {error}.") from None
    except RecursionError:
        raise ConfigError(f"Invalid {field}: it is nested too deeply.") from None


def known_keys(given: Mapping[Any, T], valid: Iterable[str], kind: str) -> dict[str, T]:
    """Key `given` by the valid names, whatever their case. An unknown key is a `ConfigError`."""
    spelling = {name.casefold(): name for name in valid}
    found: dict[str, T] = {}
    for key, value in given.items():
        folded = str(key).strip().casefold().replace("-", "_")
        if folded not in spelling:
            closest = spelling[nearest(folded, spelling) or ""]
            is_secret = "token" in f"{folded} {closest}".casefold()
            shown = "" if value is ... or is_secret else f"={_shown(value)}"
            raise ConfigError(f"Unknown {kind} {scrub(str(key))}{shown}; did you mean {closest}?")
        if spelling[folded] in found:
            raise ConfigError(f"The {kind} {spelling[folded]} is given twice.")
        found[spelling[folded]] = value
    return found


def _shown(value: object) -> str:
    # Text goes unquoted, so that -1 in code and "-1" in a form get the same message.
    return scrub(value) if isinstance(value, str) and value.strip() else quoted(value)


def is_off(value: object) -> bool:
    return value is None or (isinstance(value, str) and value in ("off", "none", "null"))


def flag(value: object) -> bool:
    if value in (True, "true", "yes", "on", "1"):
        return True
    if value in (False, "false", "no", "off", "0"):
        return False
    raise ValueError("expected true or false")


def number(value: object, expected: str = "a number") -> float:
    if isinstance(value, str):
        if re.search(r"\d,\d", value):
            raise ValueError("a comma is ambiguous; write decimals with a point, as in 0.5")
        if not re.fullmatch(rf"[+-]?{_NUMBER}(?:e[+-]?\d+)?", value):
            raise ValueError(f"expected {expected}")
    elif isinstance(value, bool | complex) or not isinstance(value, Number):
        raise ValueError(f"expected {expected}")
    try:
        result = float(cast(float, value))
    except OverflowError:
        result = math.inf
    if not math.isfinite(result):
        raise ValueError(f"expected {expected}")
    return result or 0.0  # Never -0.0, which would be shown as "-0s".


def choice(value: object, among: Sequence[T]) -> T:
    for option in among:
        if option == value:
            return option
    raise ValueError(f"expected {', '.join(map(str, among[:-1]))} or {among[-1]}")


def count(
    value: object, expected: str = "a whole number", *, least: int = 1, most: int = _MAX_COUNT
) -> int:
    result = number(value, expected)
    if not result.is_integer():
        raise ValueError(f"expected {expected}")
    if not least <= result <= most:
        raise ValueError(f"it must be from {least} to {most}")
    return int(result)


def duration(value: object, *, zero: bool = False, most: float = YEAR) -> float:
    """Read seconds from a number, a `timedelta`, or text such as `500ms`, `2m` or `1h 30m`."""
    part = rf"({_NUMBER})\s*([a-z]+)\s*"
    parts = re.findall(part, value) if isinstance(value, str) else []
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif parts and not re.sub(part, "", str(value)) and all(unit in _UNITS for _, unit in parts):
        seconds = round(sum(float(amount) * _UNITS[unit] for amount, unit in parts), 9)
    else:
        seconds = number(value, "a duration such as 30, 500ms, 2m, 1h or 7d")
    if seconds < 0 or (seconds == 0 and not zero):
        raise ValueError("it must not be negative" if zero else "it must be more than 0")
    if seconds > most:
        raise ValueError(f"it must be at most {show_duration(most)}")
    return seconds


def duration_or_off(value: object) -> float | None:
    return None if is_off(value) else duration(value)


def share(value: object, *, zero: bool = False) -> float:
    """Read a share of one from `0.5` or `50%`."""
    expected = "a share such as 0.5 or 50%"
    if isinstance(value, str) and value.endswith("%"):
        result = round(number(value[:-1].rstrip(), expected) / 100, 12)
    else:
        result = number(value, expected)
        if 1 < result <= 100:
            raise ValueError(f"a share is at most 1; write {result:g}% or {result / 100:g}")
    if not 0 <= result <= 1 or (result == 0 and not zero):
        raise ValueError(f"it must be {'from 0 to' if zero else 'above 0 and at most'} 100%")
    return result


def statuses(value: object) -> frozenset[int]:
    """Read HTTP statuses from numbers, ranges, or text such as `408, 429, 500-599` or `5xx`."""
    expected = "expected HTTP statuses from 100 to 599, such as 429, 500-599"
    if isinstance(value, str):
        joined = re.sub(r"\s*[-\u2013]\s*", "-", value.casefold())
        tokens = re.findall(r"[^\s,;()\[\]{}]+", joined)
        if not tokens:
            raise ValueError(expected)
    elif isinstance(value, int):
        tokens = [str(int(value))]
    elif isinstance(value, Iterable) and not isinstance(value, bytes | Mapping):
        return frozenset().union(*map(statuses, value))
    else:
        raise ValueError(expected)
    found: set[int] = set()
    for token in tokens:
        span = re.sub(r"^(\d)xx$", r"\g<1>00-\g<1>99", token)
        match = re.fullmatch(r"([1-5]\d\d)(?:-([1-5]\d\d))?", span)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(expected)
        found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(found)


def show_duration(seconds: float) -> str:
    """Write a duration exactly, in a form that `duration` reads."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size and seconds % size == 0:
            return f"{seconds / size:.0f}{unit}"
    if 0 < seconds < 1e-9:
        return repr(seconds)
    return f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"


def show_share(value: float) -> str:
    return f"{value * 100:.10g}%"


def show_statuses(codes: Iterable[int]) -> str:
    runs = [
        [code for _, code in run]
        for _, run in groupby(enumerate(sorted(codes)), lambda pair: pair[1] - pair[0])
    ]
    return ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs) or "off"
