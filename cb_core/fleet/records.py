"""What workers and operators keep in the store, and its JSON.

In memory every time is on the process's monotonic clock; in the store, on the store's clock.
`offset` is the second minus the first. A reader raises `ValueError` for damaged data. It passes
over keys and policy fields that it does not know, which a later release may have written.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from math import inf
from typing import Any, NamedTuple

from cb_core.circuit import policy
from cb_core.circuit.counts import Counts, Window, added
from cb_core.circuit.machine import State
from cb_core.circuit.trip_rules import Tally
from cb_core.events import StateChanged
from cb_core.fleet import codec
from cb_core.fleet.settings import Injection
from cb_core.stores.base import JournalEntry, Report
from cb_core.util.process import new_id
from cb_core.util.text import clean_name, one_line

BREAKER = "breaker"  # The kind of record that lists a breaker, with the policy its code declares.
SETTINGS = "settings"  # The kind that holds what operators set. Workers only put it back.
CIRCUIT = "circuit"  # The kind that holds the fleet's circuit.
RULE = "rule"  # The kind that holds a rule for shedding, under its id.
ORDER = "order"  # The kind that holds an operator's last order to a component.
SHEDDING = "(load shedding)"  # What the journal's entries about rules have as their name.
HEARTBEAT_SECONDS = 5.0  # Between the reports of a healthy breaker.


def keep_for(state: State, rules: policy.Policy) -> float:
    """Return how long a report or a fleet circuit outlives its last write and any cool-down."""
    # Many windows, because a run may be made of failures that are nearly a window apart.
    return max(600.0 if state is State.CLOSED else 3600.0, 10 * rules.window, rules.ramp_up)


def next_timestamp(timestamp: float, now: float) -> float:
    """Return the store's time, or just after the last write if that clock has stepped back."""
    return max(now, timestamp + 0.001)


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
    timestamp: float = 0.0
    removed: bool = False  # Then the record only says that older copies are void.
    stored: Mapping[str, Any] = field(default_factory=dict)  # The JSON that an edit starts from.
    unreadable: tuple[str, ...] = ()  # Tuned fields that were skipped. The mode holds without them.
    injection: Injection | None = None  # It may have ended.

    def injection_at(self, now: float) -> Injection | None:
        return self.injection if self.injection and now < self.injection.until else None

    def mode_at(self, now: float) -> Mode:
        return self.mode if now < self.until else Mode.AUTO

    def mode_under(self, rules: policy.Policy, now: float) -> Mode:
        """Return the mode that calls meet: the operator's switch, or else the policy's."""
        mode = self.mode_at(now)
        return Mode.SHADOW if rules.shadow and mode is Mode.AUTO else mode

    def applies(self, now: float) -> bool:
        return bool(self.tuning or self.injection_at(now)) or self.mode_at(now) is not Mode.AUTO

    @classmethod
    def read(cls, data: str, offset: float) -> "Settings":
        fields = codec.load(data)
        given = _known_fields(fields, "tuning")
        tuning: dict[str, Any] = {}
        for key, value in given.items():
            with suppress(ValueError):
                tuning |= policy.read_fields({key: value})
        return cls(
            mode=Mode(codec.get(fields, "mode", str, "auto")),
            since=codec.number(fields, "since", -math.inf) - offset,
            until=codec.number(fields, "until", math.inf) - offset,
            actor=codec.text(fields, "actor"),
            reason=codec.text(fields, "reason"),
            tuning=tuning,
            unreadable=tuple(key for key in given if key not in tuning),
            reset=codec.text(fields, "reset"),
            timestamp=codec.number(fields, "edition", 0),
            removed=codec.get(fields, "removed", bool, False),
            stored=fields,
            injection=Injection.read(fields, offset) if "inject" in fields else None,
        )


NO_SETTINGS = Settings()


class Origins(NamedTuple):
    """What a worker's code and settings say of a breaker, besides its policy."""

    allows: frozenset[str] = frozenset()  # The guards that some call site opts in to.
    sources: Mapping[str, str] = {}  # For each declared field: "defaults", "code" or "settings".

    def write(self) -> dict[str, Any]:
        fields = {"allows": sorted(self.allows), "sources": self.sources}
        return {key: value for key, value in fields.items() if value}

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Origins":
        sources = codec.get(fields, "sources", dict, {})
        allows = frozenset(codec.texts(fields, "allows"))
        return cls(allows, {key: codec.text(sources, key) for key in sources})


NO_ORIGINS = Origins()


@dataclass(slots=True)
class WorkerReport:
    """One breaker's state and recent calls in one worker."""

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
    tally: Tally | None = None  # None: it takes no part in the fleet's verdict.
    last_closing: float = 0.0  # The fleet's, when the tally began.
    gone: bool = False  # The process has ended, or has been idle for a minute.
    worker: str = ""
    host: str = ""
    service: str = ""
    slots: int = 0  # Bulkhead slots in use.
    origins: Origins = NO_ORIGINS  # With sources only for a name made at run time.
    group: str = ""  # The group of the adapter that made its name.
    began: float = -math.inf  # When `counts` began.
    latency: Mapping[int, int] = field(default_factory=dict)
    is_new: bool = False  # The process had only just begun. One that lives on reports again.
    # The policy's fields that its code and settings give.
    options: Mapping[str, Any] = field(default_factory=dict)
    is_keyed: bool = False  # `group` is the name that `protect` was given with `key`.
    run: int = 0  # Failures since its last success,
    run_began: float = -math.inf  # and when the first of them ended.
    blind_spot: str = ""  # Describes a call site whose work the breaker cannot follow.
    # Adaptive control: the share of calls that it lets through now, and why, if that is not all.
    admitted: float = 1.0
    limit_reason: str = ""
    load: Mapping[str, Any] = field(default_factory=dict)  # Its evidence, as it is stored.
    own_load: Any = None  # The same and more, in the worker that made the report.
    injected: bool = False  # If it is refusing calls, a rehearsal is the cause.

    _MOMENTS = ("at", "since", "retry_at", "last_success", "last_error_at", "began", "run_began")
    _TEXTS = (
        "reason",
        "last_error",
        "reset",
        "host",
        "service",
        "group",
        "blind_spot",
        "limit_reason",
    )

    @staticmethod
    def is_calm(report: Report, or_ever: bool) -> bool:
        """Tell whether it is closed with nothing wrong in its window, faster than `read` can."""
        try:
            fields = codec.load(report.data)
            has_failed = codec.get(fields, "counts", dict, {}).get("failures")
            declared = (codec.get(fields, key, dict, {}) for key in ("options", "policy"))
            is_shadow = any(each.get("shadow") for each in declared)
        except ValueError:
            return False
        has_failed = has_failed or (or_ever and fields.get("last_error"))
        is_unusual = has_failed or is_shadow or fields.keys() & {"blind_spot", "admitted"}
        return fields.get("state") == State.CLOSED and not is_unusual

    def rate(self, now: float, calls: float) -> float:
        """Turn some of its counts into calls a second."""
        # A worker that has more to tell does so within 5 s.
        return calls / max(self.at - self.began, now - self.began - 5, 1)

    def write(self, offset: float, rules: policy.Policy) -> Report:
        data = {key: getattr(self, key) for key in ("state", "gone", "injected", *self._TEXTS)}
        data.update({key: getattr(self, key) + offset for key in self._MOMENTS})
        data.update({"era": self.last_closing, "counts": codec.write_counts(self.counts)})
        data.update(self.origins.write(), slots=self.slots, latency=self.latency, new=self.is_new)
        data.update(run=self.run, keyed=self.is_keyed, options=policy.fields_as_json(self.options))
        data["load"] = self.own_load.write(offset) if self.own_load else self.load
        if self.admitted < 1:
            data["admitted"] = round(float(self.admitted), 4)
        if self.declared is not None:
            data["policy"] = policy.fields_as_json(self.declared)
        if self.tally is not None:
            data["tally"] = write_tally(self.tally, offset)
        expires = max(self.at, self.retry_at) + keep_for(self.state, rules) + offset
        kept = {key: value for key, value in data.items() if value or type(value) is float}
        return Report(self.name, self.worker, codec.dump(kept), expires)

    @classmethod
    def read(cls, report: Report, offset: float) -> "WorkerReport":
        fields = codec.load(report.data)
        plain: dict[str, Any] = {key: codec.text(fields, key) for key in cls._TEXTS}
        plain |= {key: codec.number(fields, key, -math.inf) - offset for key in cls._MOMENTS}
        return cls(
            name=clean_name(report.name),
            worker=one_line(str(report.worker)),
            state=State(codec.get(fields, "state", str, "")),
            counts=codec.read_counts(fields),
            declared=read_policy(fields),
            tally=read_tally(fields, offset) if "tally" in fields else None,
            last_closing=codec.number(fields, "era", 0),
            gone=codec.get(fields, "gone", bool, False),
            injected=codec.get(fields, "injected", bool, False),
            slots=int(codec.number(fields, "slots", 0)),
            is_keyed=codec.get(fields, "keyed", bool, False),
            run=int(codec.number(fields, "run", 0)),
            load=codec.get(fields, "load", dict, {}),
            admitted=min(codec.number(fields, "admitted", 1.0), 1.0),
            origins=Origins.read(fields),
            latency=codec.read_latency(fields),
            is_new=codec.get(fields, "new", bool, False),
            options=read_policy(fields, "options") or {},
            **plain,
        )


Reports = Sequence[WorkerReport]


def read_reports(rows: Iterable[Report], offset: float) -> Iterator[WorkerReport]:
    """Skip damaged ones silently. Reading a status logs them, but each round must not."""
    for row in rows:
        with suppress(ValueError):
            yield WorkerReport.read(row, offset)


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """An operator's action, or a transition, whose action is the new state."""

    name: str
    at: datetime
    action: str
    actor: str  # Empty for a transition.
    reason: str
    details: Mapping[str, Any]
    worker: str

    @property
    def fleet(self) -> bool:
        """Tell whether it is a transition of the fleet's circuit, rather than one worker's."""
        return self.details.get("fleet") is True

    @classmethod
    def read(cls, entry: JournalEntry) -> "HistoryEntry":
        fields = codec.load(entry.data)
        texts = ("action", "actor", "reason", "worker")
        return cls(
            name=clean_name(entry.name, pattern=True),
            at=codec.utc(codec.number({"at": entry.at}, "at", 0)),
            details=codec.get(fields, "details", dict, {}),
            **{key: codec.text(fields, key) for key in texts},
        )


def journal_entry(name: str, at: float, **data: Any) -> JournalEntry:
    """Make the stored form of a `HistoryEntry`."""
    return JournalEntry(new_id(), name, at, bool(data.get("actor")), json.dumps(data))


def transition_entry(change: StateChanged, at: float, worker: str) -> JournalEntry:
    details = {key: getattr(change, key) for key in ("old", "last_error", "shadow", "fleet")}
    details |= {"injected": True} if change.injected else {}
    return journal_entry(
        change.name, at, action=change.new, reason=change.reason, worker=worker, details=details
    )


def read_policy(fields: Mapping[str, Any], key: str = "policy") -> dict[str, Any] | None:
    return policy.read_fields(_known_fields(fields, key)) if key in fields else None


def _known_fields(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {k: v for k, v in codec.get(fields, key, dict, {}).items() if k in policy.FIELDS}


# Records that workers write for each other, and that no circuit depends on.

INCIDENT = "incident"  # The kind of record that holds a breaker's latest incident.
OUTBOX = "outbox"  # The kind that holds the messages for one receiver of notifications.
CACHE_PAUSE = "cache_pause"  # The kind that says until when a cache's pages are not stored.
DOCUMENT_KINDS = (INCIDENT, OUTBOX, CACHE_PAUSE)


class Document(NamedTuple):
    """A view keeps the newest that it has seen, and puts it back if the store loses it."""

    content: Mapping[str, Any] = {}
    timestamp: float = 0.0
    expires: float = 0.0  # On the store's clock, as every time in `content` is.

    def followed_by(self, content: Mapping[str, Any], now: float, keep: float) -> "Document":
        return Document(content, next_timestamp(self.timestamp, now), now + keep)

    def write(self) -> str:
        return codec.dump(self._asdict())

    @classmethod
    def read(cls, data: str) -> "Document":
        fields = codec.load(data)
        times = (codec.number(fields, key, 0) for key in ("timestamp", "expires"))
        return cls(codec.get(fields, "content", dict, {}), *times)


NO_DOCUMENT = Document()


BUCKETS = (12, 5)  # Of the window and the burst. They are few, since every report carries them.
_MOMENTS = ("run_started", "last_success", "last_bad", "quiet_until")


def write_tally(tally: Tally, offset: float) -> dict[str, Any]:
    def moment(local: float) -> float:
        return round(local + offset, 4)

    def buckets(window: Window) -> list[tuple[float, ...]]:
        return [(moment(began), *counts[:3]) for began, counts in window.buckets]

    return {
        "window": buckets(tally.window),
        "burst": buckets(tally.burst),
        "run": tally.run,
        "pause": round(tally.pause, 1),
        "recent": [(moment(started), moment(ended)) for started, ended in tally.recent],
        **{key: moment(getattr(tally, key)) for key in _MOMENTS if getattr(tally, key) > -inf},
    }


def read_tally(report: Mapping[str, Any], offset: float) -> Tally:
    data = codec.get(report, "tally", dict, {})

    def window(key: str) -> Window:
        buckets = tuple(
            (began - offset, Counts(int(calls), int(failures), int(slow)))
            for began, calls, failures, slow in codec.rows(data, key, 4)
        )
        return Window(buckets, added(counts for _, counts in buckets))

    recent = tuple((a - offset, b - offset) for a, b in codec.rows(data, "recent", 2))
    return Tally(
        window("window"),
        window("burst"),
        run=int(codec.number(data, "run", 0)) if recent else 0,
        recent=recent,
        pause=codec.number(data, "pause", 0),
        **{key: codec.number(data, key, -inf) - offset for key in _MOMENTS},
    )
