"""Read the JSON that a store holds. Each reader raises `ValueError` for damaged data."""

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import repeat
from typing import Any, TypeVar

from cb_core.circuit.counts import EDGES, Counts
from cb_core.util.text import one_line

T = TypeVar("T")

_LARGEST = 2.0**37  # As a time, this is within what datetime can hold.
_LARGEST_AMOUNT = 2.0**63
_BUCKETS = {str(number): number for number in range(len(EDGES) + 1)}  # Of a latency histogram.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def load(data: object) -> dict[str, Any]:
    try:
        stored = json.loads(data) if isinstance(data, str) else None
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict):
        raise ValueError("it is not a JSON object")
    return stored


def dump(data: Mapping[str, Any]) -> str:
    """Write an object, without the times that never were."""
    kept = {k: v for k, v in data.items() if not isinstance(v, float) or math.isfinite(v)}
    return _encode(kept)


def get(stored: Mapping[str, Any], key: str, kind: type[T], default: T) -> T:
    value = stored.get(key, default)
    if not isinstance(value, kind):
        raise ValueError(f"its {key} is of the wrong type")
    return value


def text(stored: Mapping[str, Any], key: str) -> str:
    return one_line(get(stored, key, str, ""))


def texts(stored: Mapping[str, Any], key: str) -> list[str]:
    found = get(stored, key, list, [])
    if not all(isinstance(item, str) for item in found):
        raise ValueError(f"its {key} is of the wrong type")
    return found


def index(text: str, key: str) -> int:
    """Read an object's key that is a number. Each has one spelling, so none can hide another."""
    found = int(text)
    if str(found) != text or not 0 <= found < _LARGEST:
        raise ValueError(f"its {key} is not a number in range")
    return found


def number(stored: Mapping[str, Any], key: str, default: float) -> float:
    value = stored.get(key)
    return default if value is None else _in_range(value, key)


def rows(stored: Mapping[str, Any], key: str, width: int) -> list[list[float]]:
    """Read a table of numbers. A later release may have added columns."""
    table = get(stored, key, list, [])
    if not all(isinstance(row, list) and len(row) >= width for row in table):
        raise ValueError(f"its {key} is of the wrong type")
    return [[_in_range(value, key) for value in row[:width]] for row in table]


def _in_range(value: object, key: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not -1 < value < _LARGEST:
        raise ValueError(f"its {key} is not a number in range")
    return value


def amounts(stored: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Read an object whose values are all numbers."""
    found = get(stored, key, dict, {})
    for value in found.values():
        if type(value) not in (int, float) or not -1 < value < _LARGEST_AMOUNT:
            raise ValueError(f"its {key} is not a number in range")
    return found


def read_counts(stored: Mapping[str, Any]) -> Counts:
    found = amounts(stored, "counts")
    return Counts._make(map(found.get, Counts._fields, repeat(0)))


def write_counts(counts: Counts) -> dict[str, float]:
    return {key: round(n, 6) for key, n in zip(Counts._fields, counts, strict=True) if n}


def utc(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)


def read_latency(fields: Mapping[str, Any]) -> dict[int, int]:
    try:
        return {_BUCKETS[key]: count for key, count in amounts(fields, "latency").items()}
    except KeyError:
        raise ValueError("its latency is not a number in range") from None
