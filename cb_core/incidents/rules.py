"""When an incident starts and ends. There is no I/O or clock here, and times are the store's."""

from math import inf
from typing import NamedTuple

from cb_core.incidents.record import NO_CALLS, OVERRIDDEN, RECOVERED, IncidentRecord

QUIET_SECONDS = 30.0  # Without a refusal for this long, an incident ends.
# An open circuit closes only when a call probes it. Without one for this long, the incident ends
# all the same. It is long, so that a call a minute to a dead dependency makes only one.
UNPROBED_SECONDS = 300.0
_STEP_SECONDS = 5.0  # A time that has moved by less than this is not worth a write.
_JUST_NOW_SECONDS = 60.0
_TICK = 0.01  # Times that have been through the store are not exact.


class Opening(NamedTuple):
    """A circuit that is not closed, and whose refusals reach callers."""

    since: float
    probe_due: float
    seen: float
    reason: str
    is_fleet: bool


class Evidence(NamedTuple):
    """What one worker knows of a breaker."""

    opening: Opening | None = None
    fleet_closed: float | None = None  # When the fleet's circuit closed. None: it is not closed.
    own_closed: float = -inf  # When this worker's did, if it takes no part in the fleet's.
    limited: float = -inf  # When adaptive control last refused calls here.
    limit_reason: str = ""
    injected: bool = False  # A rehearsal is why this worker refuses calls.
    last_error: str = ""
    switched: float = -inf  # When an operator last changed its settings.
    succeeded: float = -inf  # When a call is last known to have succeeded.
    is_overridden: bool = False  # An operator lets every call through.
    forced_until: float = -inf  # The end of an operator's forced opening.


def beginning(
    evidence: Evidence, previous: IncidentRecord | None, now: float
) -> tuple[float, str] | None:
    """Return the start and the cause of a new incident, if callers are being refused."""
    if now < evidence.forced_until:
        return None
    earliest = max(now - _JUST_NOW_SECONDS, previous.ended if previous else -inf)
    if opening := evidence.opening:
        if opening.since > earliest and opening.since >= evidence.switched:
            return min(opening.since, now), opening.reason
        if opening.probe_due > now:  # It opened in shadow mode, or before a pause in the calls.
            return now, opening.reason
    if evidence.limited > max(earliest + _STEP_SECONDS, now - QUIET_SECONDS):
        return evidence.limited, evidence.limit_reason or "adaptive control is refusing calls"
    return None


def advanced(incident: IncidentRecord, evidence: Evidence, now: float) -> IncidentRecord:
    """Add what a worker knows to an incident that has not ended."""
    if incident.last_refusing > now + _STEP_SECONDS:  # The store's clock has stepped back.
        incident = incident._replace(last_refusing=now, probe_due=min(incident.probe_due, now))
    if incident.probe_due:
        incident = _after_closing(incident, evidence, now)
    opening = evidence.opening
    # One whose cool-down ended before another's closing refuses nobody: its next call is a probe.
    if opening and opening.probe_due > max(incident.last_refusing, now - UNPROBED_SECONDS):
        if not incident.probe_due:
            openings = incident.openings + (opening.since >= incident.last_refusing)
            incident = incident._replace(openings=max(1, openings), is_fleet=opening.is_fleet)
        if opening.probe_due > incident.probe_due + _STEP_SECONDS:
            incident = incident._replace(
                probe_due=opening.probe_due,
                last_refusing=max(incident.last_refusing, opening.seen),
                outcome=NO_CALLS,
            )
    if evidence.limited > incident.last_refusing + _STEP_SECONDS:
        incident = incident._replace(last_refusing=evidence.limited, outcome=NO_CALLS)
    incident = _after_forcing(incident, evidence, now)
    return incident if incident.probe_due else _with_outcome(incident, evidence)


def _after_closing(incident: IncidentRecord, evidence: Evidence, now: float) -> IncidentRecord:
    if incident.is_fleet and evidence.fleet_closed is not None:
        closed = evidence.fleet_closed
    elif not incident.is_fleet and evidence.own_closed > incident.last_refusing - 0.001:
        closed = evidence.own_closed  # A worker whose own is still open will say so again.
    elif evidence.is_overridden:
        closed = evidence.switched
    else:
        return incident
    if evidence.succeeded > max(closed - _TICK, incident.started):
        outcome = RECOVERED
    else:  # An operator's switch or reset, or the store forgot a circuit that nobody called.
        outcome = OVERRIDDEN if evidence.switched > incident.started - _TICK else NO_CALLS
    closed = min(max(closed, incident.last_refusing), now)
    return incident._replace(probe_due=0.0, last_refusing=closed, outcome=outcome)


def _after_forcing(incident: IncidentRecord, evidence: Evidence, now: float) -> IncidentRecord:
    """A forced opening is part of the incident. A release that ends none changes nothing."""
    is_forced = now < evidence.forced_until
    if incident.is_forced and not is_forced:
        lifted = min(max(evidence.forced_until, evidence.switched), now)
        incident = incident._replace(
            last_refusing=max(incident.last_refusing, lifted),
            outcome=incident.outcome if incident.probe_due else OVERRIDDEN,
        )
    return incident._replace(is_forced=is_forced)


def _with_outcome(incident: IncidentRecord, evidence: Evidence) -> IncidentRecord:
    """Once nothing is refused, only a success makes a recovery: stuck workers refuse nothing."""
    # Adaptive control may have gone on refusing for one step after the time that is written.
    margin = _STEP_SECONDS if incident.outcome == NO_CALLS else -_TICK
    if evidence.succeeded > incident.last_refusing + margin:
        return incident._replace(outcome=RECOVERED)
    if evidence.is_overridden and incident.outcome == NO_CALLS:
        return incident._replace(outcome=OVERRIDDEN)
    return incident


def ending(incident: IncidentRecord, evidence: Evidence) -> tuple[float, float]:
    """Return when it ends if nothing more happens, and when that will be known."""
    forced_until = evidence.forced_until if incident.is_forced else -inf
    last = max(incident.last_refusing, incident.probe_due, forced_until)
    return last, last + (UNPROBED_SECONDS if incident.outcome == NO_CALLS else QUIET_SECONDS)
