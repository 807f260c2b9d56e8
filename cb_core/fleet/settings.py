"""What operators have set on a breaker or a pattern: its mode, its tuning and a rehearsal.

Operators change the parts of a record separately: the mode, the last reset, a rehearsal, and each
tuned field. Under "changed" it keeps each part's timestamp. So after a store has lost one copy, two
copies can be merged by taking the newer of each part.
"""

import builtins
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import reduce
from math import inf
from typing import Annotated, Any, NamedTuple

from cb_core.circuit import policy
from cb_core.circuit.policy import Policy
from cb_core.errors import ConfigError
from cb_core.fleet import codec
from cb_core.fleet.codec import NOT_STORED, REHEARSAL, TIMESTAMP, Amount, Fields, Moment, Number
from cb_core.fleet.records import SETTINGS, Records, StoreClock
from cb_core.util import values
from cb_core.util.text import covers, without_port

ALLOWED = "injection"  # Among what a worker's report allows, if it has `allow_injection`.
LONGEST = 86400.0  # For a rehearsal.
# Stored text only chooses among these, so it never causes an import.
ERRORS = (
    *("TimeoutError", "ConnectionError", "ConnectionRefusedError", "ConnectionResetError"),
    *("OSError", "RuntimeError"),
)

MODE_KEYS = ("mode", "since", "until", "actor", "reason", "switched")
_KEYS = {"mode": MODE_KEYS, "reset": ("reset",), REHEARSAL: (REHEARSAL,)}  # Of each part.
_TUNED = "tuning."  # With a field's name after it, names that part.
_REST = "rest"  # Stands for every part that is not listed.


class Mode(StrEnum):
    AUTO = "auto"
    FORCED_OPEN = "forced_open"
    FORCED_CLOSED = "forced_closed"
    SHADOW = "shadow"


class Fault(NamedTuple):
    """What a rehearsal does to a share of the calls."""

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


class Rehearsal(NamedTuple):
    fault: Annotated[Fault, NOT_STORED]
    until: Moment
    actor: str = ""
    reason: str = ""
    is_a_tests: Annotated[bool, NOT_STORED] = False  # Then it needs no `allow_injection`.


@dataclass(frozen=True, slots=True)
class Settings:
    mode: Mode = Mode.AUTO
    since: Moment = -inf
    until: Moment = inf
    actor: str = ""
    reason: str = ""
    reset: str = ""  # Changes with each reset.
    timestamp: float = 0.0
    removed: bool = False  # Then the record only says that older copies are void.
    stored: Annotated[Fields, NOT_STORED] = field(default_factory=dict)  # An edit starts from it.
    tuning: Annotated[Fields, NOT_STORED] = field(default_factory=dict)
    unreadable: Annotated[tuple[str, ...], NOT_STORED] = ()  # Tuned fields that were skipped.
    rehearsal: Annotated[Rehearsal | None, NOT_STORED] = None  # It may have ended.

    @property
    def past(self) -> dict[str, list[tuple[float, float]]]:
        """The last few intervals of each kind in which it was overridden, on the store's clock."""
        with suppress(ValueError):
            kinds = codec.convert(self.stored.get("past", {}), dict[str, codec.rows(2)])  # type: ignore[misc]
            return {kind: [(start, end) for start, end, *_ in rows] for kind, rows in kinds.items()}
        return {}

    def rehearsal_at(self, now: float) -> Rehearsal | None:
        return self.rehearsal if self.rehearsal and now < self.rehearsal.until else None

    def mode_at(self, now: float) -> Mode:
        return self.mode if now < self.until else Mode.AUTO

    def mode_under(self, rules: Policy, now: float) -> Mode:
        """Return the mode that calls meet: the operator's switch, or else the policy's."""
        mode = self.mode_at(now)
        return Mode.SHADOW if rules.shadow and mode is Mode.AUTO else mode

    def applies(self, now: float) -> bool:
        return bool(self.tuning or self.rehearsal_at(now)) or self.mode_at(now) is not Mode.AUTO

    def as_stored(self, offset: float) -> tuple[str, None]:
        return json.dumps(self.stored), None

    @classmethod
    def read(cls, fields: Fields, offset: float) -> "Settings":
        """The mode holds even if a tuned field or the rehearsal is damaged."""
        given = codec.convert(fields.get("tuning", {}), dict[str, Any])
        tuning: dict[str, Any] = {}
        for key, value in given.items():
            with suppress(ValueError):
                tuning |= policy.read_fields({key: value} if key in policy.FIELDS else {})
        unreadable = tuple(key for key in given if key in policy.FIELDS and key not in tuning)
        rehearsal = None
        if isinstance(rehearsed := fields.get(REHEARSAL), dict):
            with suppress(ValueError):
                fault = Fault.read(*map(rehearsed.get, Fault._fields))
                rehearsal = codec.read(Rehearsal, rehearsed, offset, fault=fault)
        parts = {"tuning": tuning, "unreadable": unreadable, "rehearsal": rehearsal}
        return codec.read(cls, fields, offset, stored=fields, **parts)


NO_SETTINGS = Settings()


class SettingsRecords(Records[Settings]):
    kind = SETTINGS
    by_operators = True

    def __init__(self, clock: StoreClock) -> None:
        super().__init__(clock)
        self.patterns: set[str] = set()  # The keys that have a `*`.

    def take(self, name: str, data: str | None) -> bool:
        found = NO_SETTINGS if data is None else Settings.read(codec.load(data), self.clock.offset)
        if known := self.get(name):
            if found.timestamp == known.timestamp and len(found.unreadable) > len(known.unreadable):
                return False
            if (both := merge_copies(known.stored, found.stored)) is not found.stored:
                self[name] = Settings.read(both, self.clock.offset)
                return False
        self[name] = found
        self.patterns |= {name} if "*" in name else set()
        if data is None:
            self.forget(name)
        return True

    def forget(self, name: str) -> None:
        super().forget(name)
        self.patterns.discard(name)

    def in_force(self) -> list[str]:
        return [name for name, each in self.items() if each.applies(self.clock.now())]

    def moved_in_time(self, name: str, seconds: float) -> str | None:
        settings, time = self[name], self.clock.time()
        fields = moved_times(settings.stored, seconds, time)
        if settings.rehearsal:
            fields[REHEARSAL] = moved_times(fields[REHEARSAL], seconds, time)
        # Later by less than any operator's change, which must win.
        stamped = stamp_change(settings.stored, fields, settings.timestamp + 0.0001)
        return None if fields == settings.stored else json.dumps(stamped)

    def patterns_for(self, name: str) -> list[str]:
        host = {without_port(name)} & self.keys()
        return sorted(each for each in (*self.patterns, *host) if covers(each, name))

    def of(self, name: str) -> Settings:
        """Add what is set on the patterns that it fits. The later change wins, until it expires."""
        own, wider = self.get(name, NO_SETTINGS), [self[each] for each in self.patterns_for(name)]
        if not wider:
            return own
        now, every = self.clock.now(), (own, *wider)
        settings = self._merged(each.stored for each in every)
        if now >= settings.until:
            live = self._merged(e.stored if now < e.until else _modeless(e.stored) for e in every)
            settings = settings if live.mode is Mode.AUTO else live
        timestamp = max(each.timestamp for each in every)
        return replace(settings, reset=own.reset, rehearsal=own.rehearsal, timestamp=timestamp)

    def _merged(self, copies: Iterable[Fields]) -> Settings:
        return Settings.read(reduce(merge_copies, copies), self.clock.offset)


def moved_times(fields: Fields, seconds: float, now: float) -> dict[str, Any]:
    """Move the start and the end of something timed, unless it has ended."""
    keys = ("since", "until") if (fields.get("until") or 0) > now else ()
    times = {key: fields[key] + seconds for key in keys if isinstance(fields.get(key), int | float)}
    return {**fields, **times}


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
    newest = max(found, known, key=timestamp_of)
    if all(our >= their for our, their in pairs.values()) and newest is known:
        return known
    both = {key: value for key, value in newest.items() if key not in (*MODE_KEYS, *_KEYS)}
    both["tuning"] = {}
    for part, (our, their) in pairs.items():
        value = _value(known if our > their else found, part)
        (both if part in _KEYS else both["tuning"]).update(value)
    timestamps = {part: max(pair) for part, pair in pairs.items()}
    return _with_timestamps(both, timestamps, timestamp_of(newest) + 0.001)


def timestamp_of(fields: Fields) -> float:
    return float(codec.convert(fields.get(TIMESTAMP) or 0, Number))


def _modeless(fields: Fields) -> Fields:
    """Return the record as if its mode had never been set."""
    rest = {key: value for key, value in fields.items() if key not in MODE_KEYS}
    return _with_timestamps(rest, _timestamps(fields) | {"mode": 0.0}, timestamp_of(fields))


def _parts(*records: Fields) -> set[str]:
    return {*_KEYS, *(_TUNED + field for each in records for field in each.get("tuning", {}))}


def _value(fields: Fields, part: str) -> dict[str, Any]:
    source = fields if part in _KEYS else fields.get("tuning", {})
    keys = _KEYS.get(part, [part.removeprefix(_TUNED)])
    return {key: source[key] for key in keys if key in source}


def _timestamps(fields: Fields) -> dict[str, float]:
    """Without a readable list, every part is as old as the record."""
    listed: dict[str, float] = {}
    with suppress(ValueError):
        listed = codec.convert(fields.get("changed", {}), dict[str, Amount])
    known = {k: n for k, n in listed.items() if k in (*_KEYS, _REST) or k.startswith(_TUNED)}
    return {_REST: timestamp_of(fields), **known}


def _with_timestamps(fields: Fields, timestamps: dict[str, float], timestamp: float) -> Fields:
    listed = {part: n for part, n in timestamps.items() if part == _REST or n != timestamps[_REST]}
    return {**fields, TIMESTAMP: timestamp, "changed": listed}
