"""Read incidents, and try out the receivers of notifications."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from cb_core.errors import ConfigError
from cb_core.features.history.layout import KEEP
from cb_core.features.history.operations import catch_up
from cb_core.features.incidents import Monitor, archive, messages
from cb_core.features.incidents.archive import Series
from cb_core.features.incidents.hurt import HurtCaller, as_words
from cb_core.features.incidents.record import IncidentRecord, latest_incidents
from cb_core.fleet.codec import utc
from cb_core.fleet.records import HistoryEntry
from cb_core.operator import wording
from cb_core.operator.context import Duration, Names, Operator, matching, read_patterns
from cb_core.operator.journal import is_about
from cb_core.util import values

_AUDIT_ENTRIES = 10_000  # The newest, which are searched for what operators did.


@dataclass(frozen=True, slots=True)
class Incident:
    """A time in which one breaker refused callers, however often its circuit reopened."""

    id: str
    name: str
    started: datetime
    ended: datetime | None  # None: it is still going on.
    duration: float  # Seconds, so far.
    cause: str
    last_error: str | None  # When it started.
    injected: bool  # An operator was rehearsing a fault when it started.
    outcome: str | None  # "recovered", "overridden" or "no_calls", once it has ended.
    openings: int
    # In the whole minutes that it touches, or the whole hours if it lasted over 2 hours.
    failed: int
    refused: int
    fallbacks: int  # Calls that a fallback answered.
    # What operators did meanwhile, oldest first. A rehearsal's begin with its `inject`.
    actions: tuple[HistoryEntry, ...]
    hurt: tuple[HurtCaller, ...] = ()  # The views, tasks and commands, worst first.

    def as_text(self) -> str:
        """Describe it in plain text, for a post-mortem."""
        end = wording.timestamp(self.ended) if self.ended else "not yet"
        facts = {
            "Started": wording.timestamp(self.started),
            "Ended": f"{end}. {messages.OUTCOMES.get(self.outcome or '', '')}".strip(),
            "Duration": wording.span(self.duration) + ("" if self.ended else " so far"),
            "Cause": self.cause,
            "Last error": self.last_error,
            "Injected": "yes, an operator was rehearsing a fault" if self.injected else None,
            "Times the circuit opened": str(self.openings),
            "Calls failed": f"{self.failed:,}",
            "Calls refused": f"{self.refused:,}",
            "Calls saved by fallbacks": f"{self.fallbacks:,}",
            "Pages and jobs hurt": as_words(self.hurt),
        }
        lines = [f"Incident {self.id}: {self.name}"]
        lines += [f"{label}: {value}" for label, value in facts.items() if value]
        lines.append("What operators did:" + ("" if self.actions else " nothing"))
        for entry in self.actions:
            what = f"{wording.ACTIONS.get(entry.action, entry.action)} by {entry.actor}"
            parts = filter(None, (what, wording.details(entry), entry.reason))
            lines.append(f"- {wording.timestamp(entry.at)}: {'; '.join(parts)}")
        return "\n".join(lines)


class Charted(NamedTuple):
    incident: Incident
    series: Series


def incidents(
    operator: Operator, name: Names = "*", *, period: Duration = "30d", limit: int | str = 100
) -> list[Incident]:
    """Return those that are going on, and then those of the period, the newest first."""
    return [each.incident for each in _incidents(operator, name, period, limit)]


def send_test_notification(operator: Operator) -> dict[str, str | None]:
    """Send a message to each receiver now. Return what went wrong with each, or None."""
    receivers = Monitor.of(operator.worker).receivers
    if receivers is None:
        raise ConfigError(
            "There is nobody to notify. Set NOTIFY, or give the Registry notify=[URL]."
        )
    message = messages.for_a_test(receivers.dashboard_url)
    problems = {}
    for receiver in receivers.all:
        failure = receiver.send(message).failure
        if receiver.is_pager and not failure:  # Leave no alert open.
            failure = receiver.send(message._replace(level="success")).failure
        problems[receiver.label] = failure.problem if failure else None
    return problems


def by_id(operator: Operator, id: str) -> Charted | None:
    return next(iter(_incidents(operator, "*", KEEP, 1, id.strip().lower())), None)


def _incidents(
    operator: Operator, name: Names, period: Duration, limit: int | str, id: str | None = None
) -> list[Charted]:
    worker, patterns = operator.worker, read_patterns(name)
    seconds = values.read("period", period, values.duration)
    most = values.read("limit", limit, values.count)
    catch_up(operator)

    def read() -> list[Charted]:
        store, now = worker.store, worker.store_time()
        kept = {each.incident.id: each for each in archive.archived(store, now)}
        records = {key: each.incident for key, each in kept.items()}
        records |= {each.id: each for each in latest_incidents(worker.view).values()}
        names = set(matching(patterns, {record.name for record in records.values()}))
        wanted = [
            record
            for record in records.values()
            if record.name in names
            and id in (None, record.id)
            and (record.ended or now) >= now - seconds
        ]
        wanted.sort(key=lambda record: (bool(record.ended), -record.started, record.name))
        wanted = wanted[:most]
        if not wanted:
            return []
        series = {
            record.id: kept[record.id].series
            for record in wanted
            if record.ended
            and record.id in kept
            and not _history_is_better(kept[record.id], records.values(), now)
        }
        series |= archive.from_history(store, [r for r in wanted if r.id not in series], now)
        audit = []
        for stored in reversed(store.journal(None, _AUDIT_ENTRIES, True)):
            with suppress(ValueError):
                audit.append(HistoryEntry.read(stored))
        return [Charted(_public(r, series[r.id], audit, now), series[r.id]) for r in wanted]

    found = worker.sync.run(read, briefly=True)
    return [Charted(operator.permitted(incident), series) for incident, series in found]


def _history_is_better(
    kept: archive.Archived, others: Iterable[IncidentRecord], now: float
) -> bool:
    """It also has the calls that were reported late, until it mixes them with later ones."""
    incident, tier = kept.incident, kept.series.period.tier
    return tier == archive.period_around(incident, now).tier and not any(
        other.name == incident.name and archive.share_a_step(incident, other.started, tier)
        for other in others
    )


def _public(
    record: IncidentRecord, series: Series, audit: list[HistoryEntry], now: float
) -> Incident:
    counts = series.during(record, now)
    return Incident(
        id=record.id,
        name=record.name,
        started=utc(record.started),
        ended=utc(record.ended) if record.ended else None,
        duration=max(0.0, (record.ended or now) - record.started),
        cause=record.cause,
        last_error=record.last_error or None,
        injected=record.injected,
        outcome=record.outcome if record.ended else None,
        openings=record.openings,
        failed=counts.failed,
        refused=counts.refused,
        fallbacks=counts.fallbacks,
        hurt=record.hurt,
        actions=_actions(record, audit, now),
    )


def _actions(
    record: IncidentRecord, audit: list[HistoryEntry], now: float
) -> tuple[HistoryEntry, ...]:
    started, until = utc(record.started), utc(record.confirmed or now)
    about = [each for each in audit if is_about(each, record.name) or each.name == record.parent]
    injections = [each for each in about if each.action == "inject" and each.at < started]
    meanwhile = [each for each in about if started <= each.at <= until]
    return (*injections[-1:], *meanwhile) if record.injected else tuple(meanwhile)
