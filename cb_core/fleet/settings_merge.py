"""Merge two copies of a breaker's settings record, after a store has lost one of them.

The record has parts that operators change separately: the mode, the last reset, a rehearsal, and
each tuned field.
Under "changed" it keeps each part's timestamp, so the newer of each can be kept.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from cb_core.stores import json_fields

Fields = Mapping[str, Any]  # A record's JSON.

MODE_KEYS = ("mode", "since", "until", "actor", "reason", "switched")
_KEYS = {"mode": MODE_KEYS, "reset": ("reset",), "inject": ("inject",)}
_TUNED = "tuning."  # With a field's name after it, names that part.
_REST = "rest"  # Stands for every part that is not listed.


def stamped(old: Fields, new: Fields, timestamp: float, fields: Iterable[str] = ()) -> Fields:
    """Give an operator's change its timestamp. The policy `fields` count even if unchanged."""
    if new.get("removed"):
        return _with_timestamps(new, {_REST: timestamp}, timestamp)
    changed = [part for part in _parts(old, new) if _value(old, part) != _value(new, part)]
    changed += [_TUNED + field for field in fields]
    return _with_timestamps(new, _timestamps(old) | dict.fromkeys(changed, timestamp), timestamp)


def merged(known: Fields, found: Fields) -> Fields:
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
    return stamped(fields, {**fields, **times}, timestamp)


def last_end(fields: Fields) -> float:
    """Return when the last of its timed parts ends, or 0 if it has none."""
    return max(fields.get("until") or 0, _rehearsal(fields).get("until", 0))


def _moved(fields: Fields, seconds: float) -> dict[str, Any]:
    keys = ("since", "until") if fields.get("until") else ()
    return {key: fields[key] + seconds for key in keys if fields.get(key)}


def _rehearsal(fields: Fields) -> Fields:
    """One that is damaged has no times to move."""
    with suppress(ValueError):
        rehearsal: Fields = json_fields.get(fields, "inject", dict, {})
        if all(json_fields.number(rehearsal, key, 0) for key in ("since", "until")):
            return rehearsal
    return {}


def _parts(*records: Fields) -> set[str]:
    return {*_KEYS, *(_TUNED + field for each in records for field in each.get("tuning", {}))}


def _value(fields: Fields, part: str) -> dict[str, Any]:
    source = fields if part in _KEYS else fields.get("tuning", {})
    keys = _KEYS.get(part, [part.removeprefix(_TUNED)])
    return {key: source[key] for key in keys if key in source}


def _timestamp(fields: Fields) -> float:
    return json_fields.number(fields, "edition", 0)


def _timestamps(fields: Fields) -> dict[str, float]:
    """Without a readable list, every part is as old as the record."""
    listed: Mapping[str, float] = {}
    with suppress(ValueError):
        listed = json_fields.amounts(fields, "changed")
    known = {k: n for k, n in listed.items() if k in (*_KEYS, _REST) or k.startswith(_TUNED)}
    return {_REST: _timestamp(fields), **known}


def _with_timestamps(fields: Fields, timestamps: Mapping[str, float], timestamp: float) -> Fields:
    listed = {part: n for part, n in timestamps.items() if part == _REST or n != timestamps[_REST]}
    return {**fields, "edition": timestamp, "changed": listed}
