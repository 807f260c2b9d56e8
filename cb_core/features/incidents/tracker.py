"""Write incidents as they start and end. Only the worker whose write wins sends the event."""

import hashlib
from collections.abc import Collection, Mapping
from math import inf

from cb_core.circuit.machine import State
from cb_core.events import IncidentEnded, IncidentStarted
from cb_core.features.history.layout import DAY
from cb_core.features.incidents import archive, record
from cb_core.features.incidents.context import INCIDENT, IncidentContext, OwnCircuit
from cb_core.features.incidents.record import (
    NO_CALLS,
    SUPERSEDED,
    Evidence,
    IncidentRecord,
    Opening,
    latest_incidents,
)
from cb_core.fleet.bugs import is_store_fault
from cb_core.fleet.codec import utc
from cb_core.fleet.records import NO_DOCUMENT
from cb_core.fleet.settings import Mode
from cb_core.fleet.view import Content, Key
from cb_core.stores.base import StoreBusyError, describe_store_error
from cb_core.util.logs import Warnings, log_bug
from cb_core.util.process import new_id

_KEEP_ONGOING = 30 * DAY
_KEEP_ENDED = 3600.0  # The record. The archive keeps the incident for longer.
_BATCH = 100  # Incidents that one round writes.
# A process that has no such breaker may have no listener for it either, so it lets others go first.
_BYSTANDER_SECONDS = 5.0
_UNCONFIRMED_KEPT = 1000


class Tracker:
    """Runs in the rounds of one process's sync."""

    def __init__(self, context: IncidentContext) -> None:
        self._context = context
        self._view = context.view
        self._unconfirmed: dict[str, None] = {}  # Ids of starts and ends that may have landed.
        self._warnings = Warnings()
        self._incidents: dict[str, IncidentRecord] = {}
        self._read_at = -1

    @property
    def incidents(self) -> Mapping[str, IncidentRecord]:
        """Each breaker's latest."""
        if self._read_at != self._context.incidents.changes:
            self._read_at = self._context.incidents.changes
            self._incidents = latest_incidents(self._view)
        return self._incidents

    def run(self, troubled: Collection[str], own: Mapping[str, OwnCircuit]) -> float | None:
        """Return when the next incident may end, or None if there is more to write at once."""
        self._announce()
        now, due = self._context.store_time(), inf
        changed: list[IncidentRecord] = []
        ongoing = [name for name, incident in self.incidents.items() if not incident.ended]
        for name in sorted({*troubled, *ongoing}):
            known = self.incidents.get(name)
            evidence = self._evidence(name, known.parent if known else "", own.get(name))
            incident = known if known and not known.ended else self._new(name, evidence, known, now)
            if incident is None:
                continue
            is_rehearsal = incident.injected and not incident.is_fleet
            incident = record.advanced(incident, evidence, now)
            ended, known_at = record.ending(incident, evidence)
            if is_rehearsal and evidence.opening and not evidence.injected:
                incident, ended, known_at = incident._replace(outcome=SUPERSEDED), now, now
            known_at += 0 if name in self._context.breakers else _BYSTANDER_SECONDS
            if now >= known_at and known and incident.id == known.id:
                ended = max(ended, incident.started)
                incident = incident._replace(ended=ended, confirmed=now, end_id=new_id()[:12])
            else:
                due = min(due, known_at)
            if incident != known:
                changed.append(incident)
        is_written = not changed or self._write(changed[:_BATCH], now)
        return due if is_written and len(changed) <= _BATCH else None

    def _evidence(self, name: str, parent: str, own: OwnCircuit | None) -> Evidence:
        context, offset = self._context, self._view.offset
        with self._view.locked():
            breaker, fleet = context.breakers.get(name), self._view.circuit(name)
            settings = context.settings(name, breaker.parent if breaker else parent)
            is_refusing = breaker is not None and breaker.mode is Mode.AUTO
            is_in_fleet = context.store.shared and (breaker is None or breaker.policy.shared)
        mode, circuit = settings.mode_at(context.now()), fleet.circuit
        is_tuned_to_shadow = mode is Mode.AUTO and bool(settings.tuning.get("shadow"))
        evidence = Evidence(
            last_error=fleet.last_error if not fleet.is_closed else "",
            switched=settings.timestamp,
            is_overridden=mode in (Mode.FORCED_CLOSED, Mode.SHADOW) or is_tuned_to_shadow,
            succeeded=context.last_success(name),
            forced_until=settings.until + offset if settings.mode is Mode.FORCED_OPEN else -inf,
        )
        if fleet.is_closed:
            closed = circuit.since + offset if circuit.since > -inf else settings.timestamp
            evidence = evidence._replace(fleet_closed=closed)
        elif is_refusing and is_in_fleet:
            times = (circuit.since + offset, circuit.retry_at + offset, fleet.written + offset)
            evidence = evidence._replace(opening=Opening(*times, circuit.reason, is_fleet=True))
        if own is None:
            return evidence

        report = own.report
        evidence = evidence._replace(last_error=evidence.last_error or report.last_error)
        evidence = evidence._replace(injected=report.injected and evidence.opening is None)
        if is_refusing:
            evidence = evidence._replace(limited=own.limited + offset, limit_reason=own.reason)
        if report.state is State.CLOSED:
            return evidence._replace(own_closed=report.since + offset)
        if is_refusing and report.tally is None and evidence.opening is None:
            times = (report.since + offset, report.retry_at + offset, report.at + offset)
            return evidence._replace(opening=Opening(*times, report.reason, is_fleet=False))
        return evidence

    def _new(
        self, name: str, evidence: Evidence, previous: IncidentRecord | None, now: float
    ) -> IncidentRecord | None:
        found, breaker = record.beginning(evidence, previous, now), self._context.breakers.get(name)
        if not (found and breaker):
            return None
        started, cause = found
        is_alike = previous is not None and previous.injected == evidence.injected
        follows = previous is not None and is_alike and archive.share_a_step(previous, started)
        return IncidentRecord(
            new_id()[:12],
            name,
            started,
            cause,
            evidence.last_error,
            breaker.parent,
            injected=evidence.injected,
            last_refusing=started,
            outcome=NO_CALLS,
            is_silent=not breaker.policy.alert,
            is_minor=breaker.made_at_run_time,
            counted_before=previous.last_minute if previous and follows else (),
        )

    def _write(self, changed: list[IncidentRecord], now: float) -> bool:
        ended = self._archive([incident for incident in changed if incident.ended], now)
        data: dict[Key, Content] = {}
        for incident in (ended.get(each.id, each) for each in changed):
            known, key = self.incidents.get(incident.name), _key(incident.name)
            if incident.ended or not known or known.id != incident.id:
                self._unconfirmed[incident.end_id or incident.id] = None
            keep = incident.ended + _KEEP_ENDED - now if incident.ended else _KEEP_ONGOING
            before = self._context.incidents.get(key[1], NO_DOCUMENT)
            data[key] = before.followed_by(incident._asdict(), now, keep)
        self._unconfirmed = dict.fromkeys(list(self._unconfirmed)[-_UNCONFIRMED_KEPT:])
        is_written = self._view.write(data)
        self._announce()
        return is_written

    def _archive(self, ended: list[IncidentRecord], now: float) -> dict[str, IncidentRecord]:
        """Count their calls, and keep them. They end even if the history cannot be written."""
        if not ended:
            return {}
        store, recorder = self._context.store, self._context.recorder
        try:
            recorder.send()
            recorder.fold()
            series, counted = archive.from_history(store, ended, now), {}
            for incident in ended:
                calls = series[incident.id].during(incident, now)
                last_minute = series[incident.id].last_minute(incident)
                counted[incident.id] = incident._replace(**calls._asdict(), last_minute=last_minute)
            store.write_pages([archive.Archived(counted[id], series[id]).page() for id in counted])
        except StoreBusyError:
            raise
        except Exception as error:
            self._view.pull()  # If the whole store is down, this raises, and a later round ends it.
            if not is_store_fault(error):
                log_bug("A bug in Breakerboard: keeping an incident's history", error)
                return {}
            why = describe_store_error(error)
            self._warnings.once(why, f"Cannot keep an incident's history in {store}: {why}.")
            return {}
        return counted

    def _announce(self) -> None:
        """Send the events of this process's writes that have landed, even without a reply."""
        for incident in self.incidents.values() if self._unconfirmed else ():
            facts = (incident.name, incident.id, utc(incident.started), incident.cause)
            last_error, injected = incident.last_error or None, incident.injected
            if incident.id in self._unconfirmed:
                del self._unconfirmed[incident.id]
                self._context.announce(IncidentStarted(*facts, last_error, injected=injected))
            if incident.end_id in self._unconfirmed:
                del self._unconfirmed[incident.end_id]
                end = (utc(incident.ended), incident.ended - incident.started, incident.outcome)
                calls = (incident.failed, incident.refused, incident.fallbacks)
                self._context.announce(
                    IncidentEnded(*facts, last_error, *end, *calls, injected=injected)
                )


def _key(name: str) -> Key:
    """Not every database can hold every name."""
    return INCIDENT, name if name.isascii() else hashlib.sha256(name.encode()).hexdigest()
