"""Write incidents as they start and end. Only the worker whose write wins sends the event."""

from heapq import nsmallest
from math import inf
from weakref import WeakKeyDictionary

from cb_core.circuit.machine import State
from cb_core.events import IncidentEnded, IncidentStarted
from cb_core.features.history import Recorder
from cb_core.features.history.layout import DAY
from cb_core.features.incidents import archive, record
from cb_core.features.incidents.hurt import RecentlyHurt, joined
from cb_core.features.incidents.record import (
    INCIDENT,
    LEAD_SECONDS,
    NO_CALLS,
    SUPERSEDED,
    Evidence,
    IncidentRecord,
    IncidentRecords,
    Opening,
    key_of,
)
from cb_core.fleet import codec
from cb_core.fleet.bugs import BugTrap
from cb_core.fleet.codec import utc
from cb_core.fleet.records import NO_DOCUMENT
from cb_core.fleet.settings import Mode
from cb_core.fleet.sync import Stage
from cb_core.fleet.view import Content, Key
from cb_core.stores.base import StoreBusyError, describe_store_error
from cb_core.util.logs import Warnings
from cb_core.util.process import new_id
from cb_core.worker.state import BreakerState
from cb_core.worker.wiring import Worker

_KEEP_ONGOING = 30 * DAY
_KEEP_ENDED = 3600.0  # The record. The archive keeps the incident for longer.
_BATCH = 100  # Breakers that one round looks at,
_CALLERS_BATCH = 5  # and one on a caller's thread.
# A process that has no such breaker may have no listener for it either, so it lets others go first.
_BYSTANDER_SECONDS = 5.0
_UNCONFIRMED_KEPT = 1000


def last_success(worker: Worker, name: str) -> float:
    """Return when a call is last known to have succeeded, on the store's clock."""
    with worker.locked():
        state, fleet = worker.states.get(name), worker.view.circuit(name)
        if state:
            state.drain()
    here = state.local.circuit.last_success if state else -inf
    # The fleet's circuit has a time of closing only if a probe closed it.
    return max(here, fleet.circuit.since if fleet.is_closed else -inf) + worker.view.offset


class Tracker:
    """Runs in the rounds of one process's sync.

    However many incidents there are, a round looks at one batch: first the breakers with news, then
    the incidents that are due to end, and then the others in turn.
    """

    def __init__(self, worker: Worker, records: IncidentRecords, hurt: RecentlyHurt) -> None:
        self._worker, self._records, self._hurt = worker, records, hurt
        self.watched: dict[str, float] = {}  # When each is due, the one seen longest ago first.
        self._activity = WeakKeyDictionary[BreakerState, int]()  # As of the last look.
        self._unconfirmed: dict[str, bool] = {}  # Ids of starts and ends that may have landed.
        self._switches_seen = 0
        self._warnings, self._trap = Warnings(), BugTrap("keeping an incident's history")

    def watch(self, name: str) -> None:
        self.watched.setdefault(name, -inf)

    def run(self, news: set[str], stage: Stage) -> float:
        """Empty the set of names with news. Return when to run again, on the store's clock."""
        worker, watched, now = self._worker, self.watched, self._worker.store_time()
        with worker.locked():
            if self._switches_seen != worker.view.settings.changes:  # It may concern any of them.
                self._switches_seen = worker.view.settings.changes
                news.update(watched)
            watched.update(dict.fromkeys(sorted(news), -inf))
            news.clear()
        batch = _BATCH if worker.store.blocking or stage > Stage.ROUTINE else _CALLERS_BATCH
        changed, due = [], {}
        for name in (names := nsmallest(batch, watched, key=lambda name: min(watched[name], now))):
            self._announce(name)
            known = self._records.latest.get(key_of(name))
            incident, known_at = self._look(name, known, now)
            if incident and incident != known:
                changed.append(incident)
            if incident and not incident.ended:
                due[name] = known_at
        if changed and not self._write(changed, now):
            return now
        for name in names:
            del watched[name]
        watched.update(due)
        return min(watched.values(), default=inf)

    def _look(
        self, name: str, known: IncidentRecord | None, now: float
    ) -> tuple[IncidentRecord | None, float]:
        """Return the incident that was going on or has begun, and when its end will be known."""
        state = self._worker.states.get(name)
        evidence = self._evidence(name, state, known.parent if known else "")
        ongoing = known if known and not known.ended else None
        incident = ongoing or (state and _new(state, evidence, known, now))
        if not incident:
            return None, inf
        is_rehearsal = incident.injected and not incident.is_fleet
        incident = self._with_hurt(record.advanced(incident, evidence, now))
        ended, known_at = record.ending(incident, evidence)
        if is_rehearsal and evidence.opening and not evidence.injected:
            incident, ended, known_at = incident._replace(outcome=SUPERSEDED), now, now
        known_at += 0 if state else _BYSTANDER_SECONDS
        if ongoing and now >= known_at:
            ended = max(ended, incident.started)
            incident = incident._replace(ended=ended, confirmed=now, end_id=new_id()[:12])
        return incident, known_at

    def _with_hurt(self, incident: IncidentRecord) -> IncidentRecord:
        worker = self._worker
        with worker.locked():
            worker.ledger.hand_over()
            here = self._hurt.by(
                incident.name, incident.started - LEAD_SECONDS - worker.view.offset
            )
        return incident._replace(hurt=joined([*incident.hurt, *here])) if here else incident

    def _evidence(self, name: str, state: BreakerState | None, parent: str) -> Evidence:
        worker, offset = self._worker, self._worker.view.offset
        with worker.locked():
            fleet = worker.view.circuit(name)
            settings = worker.table.settings(name, state.parent if state else parent)
        mode, circuit = settings.mode_at(worker.now()), fleet.circuit
        is_tuned_to_shadow = mode is Mode.AUTO and bool(settings.tuning.get("shadow"))
        closed = circuit.since + offset if circuit.since > -inf else settings.timestamp
        evidence = Evidence(
            fleet_closed=closed if fleet.is_closed else None,
            switched=settings.timestamp,
            is_overridden=mode in (Mode.FORCED_CLOSED, Mode.SHADOW) or is_tuned_to_shadow,
            succeeded=last_success(worker, name),
            forced_until=settings.until + offset if settings.mode is Mode.FORCED_OPEN else -inf,
        )
        if state is None:
            return evidence

        own, is_enforced, opening, limit_reason = state.report(), state.mode is Mode.AUTO, None, ""
        before, self._activity[state] = self._activity.get(state, 0), state.activity()
        if is_enforced and worker.store.shared and state.policy.shared and not fleet.is_closed:
            times = (circuit.since + offset, circuit.retry_at + offset, fleet.written + offset)
            opening = Opening(*times, circuit.reason, is_fleet=True)
        elif is_enforced and own.state is not State.CLOSED and own.tally is None:
            seen = min(own.at, own.retry_at)
            times = (own.since + offset, own.retry_at + offset, seen + offset)
            opening = Opening(*times, own.reason, is_fleet=False)
        # A limit refuses nobody while there are no calls, or while the circuit is open.
        has_calls = own.state is State.CLOSED and self._activity[state] != before
        if is_enforced and has_calls and own.admitted < 1:
            limit_reason = own.limit_reason or "adaptive control is refusing calls"
        return evidence._replace(
            opening=opening,
            own_closed=own.since + offset if own.state is State.CLOSED else -inf,
            limit_reason=limit_reason,
            injected=own.injected and not (opening and opening.is_fleet),
            last_error=("" if fleet.is_closed else fleet.last_error) or own.last_error,
        )

    def _write(self, changed: list[IncidentRecord], now: float) -> bool:
        ended = self._archive([incident for incident in changed if incident.ended], now)
        data: dict[Key, Content] = {}
        for incident in (ended.get(each.id, each) for each in changed):
            known = self._records.latest.get(key := key_of(incident.name))
            if incident.ended or not known or known.id != incident.id:
                self._unconfirmed[incident.end_id or incident.id] = True
            keep = incident.ended + _KEEP_ENDED - now if incident.ended else _KEEP_ONGOING
            before = self._records.get(key, NO_DOCUMENT)
            data[INCIDENT, key] = before.followed_by(codec.write(incident), now, keep)
            self.watched[incident.name] = -inf  # If the reply is lost, it is looked at first.
        self._unconfirmed = dict.fromkeys(list(self._unconfirmed)[-_UNCONFIRMED_KEPT:], True)
        is_written = self._worker.view.write(data)
        for incident in changed:
            self._announce(incident.name)
        return is_written

    def _archive(self, ended: list[IncidentRecord], now: float) -> dict[str, IncidentRecord]:
        """Return them with their counts. They end even if the history cannot be written."""
        if not ended:
            return {}
        store, recorder = self._worker.store, Recorder.of(self._worker)
        try:
            recorder.send()
            recorder.fold()
            return archive.keep(store, ended, now)
        except StoreBusyError:
            raise
        except Exception as error:
            # If the whole store is down, this raises, and a later round ends them.
            self._worker.view.pull()
            if not self._trap.log_if_bug(error):
                why = describe_store_error(error)
                self._warnings.once(why, f"Cannot keep an incident's history in {store}: {why}.")
            return {}

    def _announce(self, name: str) -> None:
        """Send the events of this process's writes that have landed, even without a reply."""
        incident, listeners = self._records.latest.get(key_of(name)), self._worker.listeners
        if incident is None:
            return
        last_error = incident.last_error or None
        facts = (incident.name, incident.id, utc(incident.started), incident.cause, last_error)
        if self._unconfirmed.pop(incident.id, False):
            started = IncidentStarted(*facts, injected=incident.injected)
            # With a memory store, a start follows its opening on the caller's thread.
            if not (listeners.hold(started) or listeners.is_empty):
                self._worker.announcer.put(started)
        if self._unconfirmed.pop(incident.end_id, False) and not listeners.is_empty:
            end = (utc(incident.ended), incident.ended - incident.started, incident.outcome)
            calls = (incident.failed, incident.refused, incident.fallbacks)
            ended = IncidentEnded(*facts, *end, *calls, injected=incident.injected)
            self._worker.announcer.put(ended)


def _new(
    state: BreakerState, evidence: Evidence, previous: IncidentRecord | None, now: float
) -> IncidentRecord | None:
    if not (found := record.beginning(evidence, previous, now)):
        return None
    started, cause = found
    is_alike = previous is not None and previous.injected == evidence.injected
    follows = previous is not None and is_alike and archive.share_a_step(previous, started)
    return IncidentRecord(
        new_id()[:12],
        state.name,
        started,
        cause,
        evidence.last_error,
        state.parent,
        injected=evidence.injected,
        last_refusing=started,
        outcome=NO_CALLS,
        is_silent=not state.policy.alert,
        is_minor=state.made_at_run_time,
        counted_before=previous.last_minute if previous and follows else (),
    )
