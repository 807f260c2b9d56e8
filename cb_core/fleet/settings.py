"""Merge two copies of a breaker's settings record, after a store has lost one of them.

The record has parts that operators change separately: the mode, the last reset, a rehearsal, and
each tuned field.
Under "changed" it keeps each part's timestamp, so the newer of each can be kept.
"""

import builtins
from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

from cb_core.circuit import libraries
from cb_core.circuit.policy import Policy
from cb_core.errors import ConfigError
from cb_core.fleet import codec
from cb_core.util import values

Fields = Mapping[str, Any]  # A record's JSON.

MODE_KEYS = ("mode", "since", "until", "actor", "reason", "switched")
_KEYS = {"mode": MODE_KEYS, "reset": ("reset",), "inject": ("inject",)}
_TUNED = "tuning."  # With a field's name after it, names that part.
_REST = "rest"  # Stands for every part that is not listed.


def stamp_change(old: Fields, new: Fields, timestamp: float, fields: Iterable[str] = ()) -> Fields:
    """Give an operator's change its timestamp. The policy `fields` count even if unchanged."""
    if new.get("removed"):
        return _with_timestamps(new, {_REST: timestamp}, timestamp)
    changed = [part for part in _parts(old, new) if _value(old, part) != _value(new, part)]
    changed += [_TUNED + field for field in fields]
    return _with_timestamps(new, _timestamps(old) | dict.fromkeys(changed, timestamp), timestamp)


def merge_copies(known: Fields, found: Fields) -> Fields:
    """Return `found` if it lacks nothing, else `known` if that lacks nothing, else both."""
    ours, theirs = _timestamps(known), _timestamps(found)
    pairs = {
        part: (ours.get(part, ours[_REST]), theirs.get(part, theirs[_REST]))
        for part in {*ours, *theirs, *_parts(known, found)}
    }
    if all(our <= their for our, their in pairs.values()):
        return found
    if all(our >= their for our, their in pairs.values()) and _timestamp(known) > _timestamp(found):
        return known

    newest = max(found, known, key=_timestamp)
    both = {key: value for key, value in newest.items() if key not in (*MODE_KEYS, *_KEYS)}
    both["tuning"] = {}
    for part, (our, their) in pairs.items():
        value = _value(known if our > their else found, part)
        (both if part in _KEYS else both["tuning"]).update(value)
    timestamps = {part: max(pair) for part, pair in pairs.items()}
    return _with_timestamps(both, timestamps, _timestamp(newest) + 0.001)


def without_mode(fields: Fields) -> Fields:
    """Return the record as if its mode had never been set."""
    rest = {key: value for key, value in fields.items() if key not in MODE_KEYS}
    return _with_timestamps(rest, _timestamps(fields) | {"mode": 0.0}, _timestamp(fields))


def moved_in_time(fields: Fields, seconds: float) -> Fields:
    """Move the start and end of a timed mode, rehearsal or rule, as the store's clock has moved."""
    # By less than any operator's change, which must win.
    timestamp = _timestamp(fields) + 0.0001
    times = _moved(fields, seconds)
    if rehearsal := _rehearsal(fields):
        times["inject"] = {**rehearsal, **_moved(rehearsal, seconds)}
    elif "mode" not in fields:
        return {**fields, **times, "edition": timestamp}
    return stamp_change(fields, {**fields, **times}, timestamp)


def last_end(fields: Fields) -> float:
    """Return when the last of its timed parts ends, or 0 if it has none."""
    return max(fields.get("until") or 0, _rehearsal(fields).get("until", 0))


def _moved(fields: Fields, seconds: float) -> dict[str, Any]:
    keys = ("since", "until") if fields.get("until") else ()
    return {key: fields[key] + seconds for key in keys if fields.get(key)}


def _rehearsal(fields: Fields) -> Fields:
    """One that is damaged has no times to move."""
    with suppress(ValueError):
        rehearsal: Fields = codec.get(fields, "inject", dict, {})
        if all(codec.number(rehearsal, key, 0) for key in ("since", "until")):
            return rehearsal
    return {}


def _parts(*records: Fields) -> set[str]:
    return {*_KEYS, *(_TUNED + field for each in records for field in each.get("tuning", {}))}


def _value(fields: Fields, part: str) -> dict[str, Any]:
    source = fields if part in _KEYS else fields.get("tuning", {})
    keys = _KEYS.get(part, [part.removeprefix(_TUNED)])
    return {key: source[key] for key in keys if key in source}


def _timestamp(fields: Fields) -> float:
    return codec.number(fields, "edition", 0)


def _timestamps(fields: Fields) -> dict[str, float]:
    """Without a readable list, every part is as old as the record."""
    listed: Mapping[str, float] = {}
    with suppress(ValueError):
        listed = codec.amounts(fields, "changed")
    known = {k: n for k, n in listed.items() if k in (*_KEYS, _REST) or k.startswith(_TUNED)}
    return {_REST: _timestamp(fields), **known}


def _with_timestamps(fields: Fields, timestamps: Mapping[str, float], timestamp: float) -> Fields:
    listed = {part: n for part, n in timestamps.items() if part == _REST or n != timestamps[_REST]}
    return {**fields, "edition": timestamp, "changed": listed}


# An operator's order to rehearse a fault, as settings keep it, and the mark on its errors.

ALLOWED = "injection"  # Among what a worker's report allows, if it has `allow_injection`.
HEADER = "Breakerboard-Injected"  # On a response that a rehearsal made up.
_FIELD = "breakerboard_injected"  # On an exception that a rehearsal caused.
LONGEST = 86400.0
# Stored text only chooses among these, so it never causes an import.
ERRORS = (
    *("TimeoutError", "ConnectionError", "ConnectionRefusedError", "ConnectionResetError"),
    *("OSError", "RuntimeError"),
)


class Fault(NamedTuple):
    error: str | int | None  # One of `ERRORS`, or an HTTP status.
    latency: float | None
    share: float

    @classmethod
    def read(cls, error: object, latency: object, share: object) -> "Fault":
        fault = cls(
            values.read("error", error, _error),
            values.read("latency", latency, _latency),
            values.read("share", share, values.share),
        )
        if fault.error is None and fault.latency is None:
            raise ConfigError("There is nothing to inject: give an error, a latency or both.")
        return fault

    @property
    def error_type(self) -> type[Exception] | None:
        return getattr(builtins, self.error) if isinstance(self.error, str) else None

    def is_excused(self, policy: Policy) -> bool:
        """Tell whether it is a status that the policy counts as no failure."""
        return isinstance(self.error, int) and self.error not in policy.failure_statuses

    def __str__(self) -> str:
        delay = f"a delay of {values.show_duration(self.latency)}" if self.latency else None
        error = f"HTTP {self.error}" if isinstance(self.error, int) else self.error
        what = " and then ".join(filter(None, (delay, error)))
        return f"{what} in {values.show_share(self.share)} of calls"


class Injection(NamedTuple):
    fault: Fault
    until: float = inf  # On this process's clock.
    actor: str = ""
    reason: str = ""
    is_a_tests: bool = False  # It is in no store, and needs no `allow_injection`.

    @classmethod
    def read(cls, settings: Mapping[str, Any], offset: float) -> "Injection | None":
        """One that is damaged, or has no end, injects nothing."""
        try:
            fields = codec.get(settings, "inject", dict, {})
            return cls(
                Fault.read(*map(fields.get, Fault._fields)),
                codec.number(fields, "until", -inf) - offset,
                codec.text(fields, "actor"),
                codec.text(fields, "reason"),
            )
        except ValueError:
            return None


def mark(error: BaseException) -> None:
    """Tell the outer breakers that this exception reaches that a rehearsal caused it."""
    with suppress(AttributeError):  # It may be frozen.
        setattr(error, _FIELD, True)


def is_marked(error: BaseException) -> bool:
    return any(libraries.peek(each, _FIELD) is True for each in libraries.wrapped_errors(error))


def is_made_up(response: object) -> bool:
    with suppress(Exception):  # It may be any object.
        return HEADER in response.headers  # type: ignore[attr-defined]
    return False


def _error(given: object) -> str | int | None:
    if values.is_off(given) or given == "":
        return None
    names = {name.casefold(): name for name in ERRORS}
    if isinstance(given, type) and given.__module__ == "builtins":
        given = given.__name__.casefold()
    if isinstance(given, str) and given in names:
        return names[given]
    try:
        status = given.removeprefix("http").strip() if isinstance(given, str) else given
        return values.count(status, least=400, most=599)
    except ValueError:
        raise ValueError(
            f"expected an HTTP status from 400 to 599, or one of {', '.join(ERRORS)}"
        ) from None


def _latency(given: object) -> float | None:
    return None if values.is_off(given) or given == "" else values.duration(given, most=600)
