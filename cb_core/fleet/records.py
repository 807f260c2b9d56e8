"""What workers and operators keep in the store, and its JSON.

In memory every time is on the process's monotonic clock; in the store, on the store's clock.
`offset` is the second minus the first. A reader raises `ValueError` for damaged data. It passes
over keys and policy fields that it does not know, which a later release may have written.
"""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, TypeVar
from uuid import uuid4

from cb_core import policy
from cb_core.circuit import State
from cb_core.stores.base import JournalEntry, Report
from cb_core.text import clean_name, one_line
from cb_core.window import Counts

T = TypeVar("T")

BREAKER = "breaker"  # The kind of record that lists a breaker, with the policy its code declares.
SETTINGS = "settings"  # The kind that holds what operators set. No worker writes it unasked.

# How long a report outlives its worker's last word, beyond any cool-down.
_KEEP_CLOSED = 600.0
_KEEP_TRIPPED = 3600.0
_LAST_MOMENT = 2.0**37  # Within what datetime can hold.


class Mode(StrEnum):
    AUTO = "auto"
    FORCED_OPEN = "forced_open"
    FORCED_CLOSED = "forced_closed"
    SHADOW = "shadow"


@dataclass(frozen=True, slots=True)
class Settings:
    """What operators have set on one breaker."""

    mode: Mode = Mode.AUTO
    since: float = -math.inf
    until: float = math.inf
    actor: str = ""
    reason: str = ""
    tuning: Mapping[str, Any] = field(default_factory=dict)
    reset: str = ""  # Changes with each reset.
    stored: Mapping[str, Any] = field(default_factory=dict)  # The JSON that an edit starts from.
    unreadable: tuple[str, ...] = ()  # Tuned fields that were skipped. The mode holds without them.

    def mode_at(self, now: float) -> Mode:
        return self.mode if now < self.until else Mode.AUTO

    @classmethod
    def read(cls, data: str, offset: float) -> "Settings":
        stored = _object(data)
        given = {k: v for k, v in _get(stored, "tuning", dict, {}).items() if k in policy.FIELDS}
        tuning: dict[str, Any] = {}
        for key, value in given.items():
            with suppress(ValueError):
                tuning |= policy.read_fields({key: value})
        return cls(
            mode=Mode(_get(stored, "mode", str, "auto")),
            since=_moment(stored, "since", -math.inf) - offset,
            until=_moment(stored, "until", math.inf) - offset,
            actor=_text(stored, "actor"),
            reason=_text(stored, "reason"),
            tuning=tuning,
            unreadable=tuple(key for key in given if key not in tuning),
            reset=_text(stored, "reset"),
            stored=stored,
        )


NO_SETTINGS = Settings()


def read_declared(data: str) -> dict[str, Any] | None:
    """Return a breaker's declared policy, or None if only an operator has named it."""
    return _fields(_object(data), "policy")


def write_declared(fields: Mapping[str, Any]) -> str:
    return json.dumps({"policy": policy.fields_as_json(fields)})


@dataclass(frozen=True, slots=True)
class WorkerReport:
    """One worker's account of one breaker."""

    name: str
    at: float
    state: State
    since: float
    retry_at: float
    reason: str
    last_success: float
    last_error: str
    last_error_at: float
    counts: Counts
    reset: str  # The last reset that the worker had seen.
    declared: Mapping[str, Any] | None  # For a name made at run time, which has no record.
    worker: str = ""
    host: str = ""
    service: str = ""

    _MOMENTS = ("at", "since", "retry_at", "last_success", "last_error_at")
    _TEXTS = ("reason", "last_error", "reset", "host", "service")

    def write(self, offset: float) -> Report:
        data: dict[str, Any] = {key: getattr(self, key) for key in ("state", *self._TEXTS)}
        moments = {key: getattr(self, key) + offset for key in self._MOMENTS}
        data.update({key: moment for key, moment in moments.items() if math.isfinite(moment)})
        data["counts"] = self.counts._asdict()
        if self.declared is not None:
            data["policy"] = policy.fields_as_json(self.declared)
        keep = _KEEP_CLOSED if self.state is State.CLOSED else _KEEP_TRIPPED
        expires = max(self.at, self.retry_at) + keep + offset
        return Report(self.name, self.worker, json.dumps(data), expires)

    @classmethod
    def read(cls, report: Report, offset: float) -> "WorkerReport":
        stored = _object(report.data)
        counts = _get(stored, "counts", dict, {})
        plain: dict[str, Any] = {key: _text(stored, key) for key in cls._TEXTS}
        plain.update({key: _moment(stored, key, -math.inf) - offset for key in cls._MOMENTS})
        return cls(
            name=clean_name(report.name),
            worker=one_line(str(report.worker)),
            state=State(_get(stored, "state", str, "")),
            counts=Counts._make(_moment(counts, key, 0) for key in Counts._fields),
            declared=_fields(stored, "policy"),
            **plain,
        )


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """An operator's action, or a worker's transition, whose action is the new state."""

    name: str
    at: datetime
    action: str
    actor: str  # Empty for a transition.
    reason: str
    details: Mapping[str, Any]
    worker: str

    @classmethod
    def read(cls, entry: JournalEntry) -> "HistoryEntry":
        stored = _object(entry.data)
        return cls(
            name=clean_name(entry.name),
            at=datetime.fromtimestamp(_moment({"at": entry.at}, "at", 0), UTC),
            details=_get(stored, "details", dict, {}),
            **{key: _text(stored, key) for key in ("action", "actor", "reason", "worker")},
        )


def journal_entry(name: str, at: float, **data: Any) -> JournalEntry:
    """Make the stored form of a `HistoryEntry`."""
    return JournalEntry(uuid4().hex, name, at, bool(data.get("actor")), json.dumps(data))


def _object(data: object) -> dict[str, Any]:
    try:
        stored = json.loads(data) if isinstance(data, str) else None
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict):
        raise ValueError("it is not a JSON object")
    return stored


def _get(stored: Mapping[str, Any], key: str, kind: type[T], default: T) -> T:
    value = stored.get(key, default)
    if not isinstance(value, kind):
        raise ValueError(f"its {key} is of the wrong type")
    return value


def _text(stored: Mapping[str, Any], key: str) -> str:
    return one_line(_get(stored, key, str, ""))


def _moment(stored: Mapping[str, Any], key: str, default: float) -> float:
    value = stored.get(key)
    if value is None:
        return default
    if not isinstance(value, int | float) or not -1 < value < _LAST_MOMENT:
        raise ValueError(f"its {key} is not a number in range")
    return value


def _fields(stored: Mapping[str, Any], key: str) -> dict[str, Any] | None:
    if key not in stored:
        return None
    fields = _get(stored, key, dict, {})
    return policy.read_fields({k: v for k, v in fields.items() if k in policy.FIELDS})
