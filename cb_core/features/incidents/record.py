"""An incident as the store keeps it, and the rules by which it starts and ends.

Times are on the store's clock, and 0 means never.
"""

from contextlib import suppress
from functools import partial
from math import inf
from typing import Annotated, NamedTuple, cast

from cb_core.features.history.layout import listed
from cb_core.features.incidents.hurt import HurtCaller
from cb_core.fleet import codec
from cb_core.fleet.codec import Count, Fields
from cb_core.fleet.records import NO_DOCUMENT, Documents, StoreClock
from cb_core.fleet.view import View
from cb_core.util.text import clean_name

INCIDENT = "incident"  # The kind of record that holds a breaker's latest incident.
OUTBOX = "outbox"  # The kind that holds the messages for one receiver of notifications.

# How an incident ended.
RECOVERED = "recovered"  # Calls are no longer refused, and one has succeeded.
OVERRIDDEN = "overridden"  # An operator let calls through, and none is known to have succeeded.
NO_CALLS = "no_calls"  # No call has succeeded, since none came or none returned.
SUPERSEDED = "superseded"  # It was a rehearsal, and a real outage began.


class IncidentRecord(NamedTuple):
    id: str
    name: str
    started: float
    cause: str
    last_error: str = ""
    parent: str = ""  # For a key's breaker: the name that `protect` was given.
    injected: bool = False
    openings: int = 0
    last_refusing: float = 0.0  # The latest time at which callers are known to have been refused.
    probe_due: float = 0.0  # While a circuit is open: when its cool-down ends.
    is_fleet: bool = False  # That circuit is the fleet's, and not one worker's.
    outcome: str = ""  # If it ends with nothing more happening.
    is_forced: bool = False  # An operator's forced opening is in force.
    is_silent: bool = False  # The policy's `alert` was off when it started.
    is_minor: bool = False  # The breaker's name was made at run time, from a host or a key.
    # Failed, refused and fallbacks: those of its first minute that were the previous incident's.
    counted_before: tuple[Count, ...] = ()
    hurt: Annotated[tuple[HurtCaller, ...], listed(partial(codec.read, HurtCaller))] = ()

    # Once it has ended.
    ended: float = 0.0
    confirmed: float = 0.0  # When a worker saw that the quiet had lasted.
    end_id: str = ""  # Tells a worker whose reply was lost that the write was its own.
    failed: int = 0
    refused: int = 0
    fallbacks: int = 0
    last_minute: tuple[Count, ...] = ()  # The same three, in the minute in which it ended.

    @classmethod
    def read(cls, fields: Fields) -> "IncidentRecord":
        found = codec.read(cls, fields)
        if not (found.id.isascii() and found.id.isalnum() and found.started):
            raise ValueError("it has no id or no start")
        if not {len(found.counted_before), len(found.last_minute)} <= {0, 3}:
            raise ValueError("its counts are of the wrong type")
        return found._replace(name=clean_name(found.name))


def key_of(name: str) -> str:
    """Name a breaker's record, since not every database can hold every name."""
    import hashlib  # It is slow to import, and a worker without incidents does not need it.

    return name if name.isascii() else hashlib.sha256(name.encode()).hexdigest()


class IncidentRecords(Documents):
    """Reads each as it changes. A damaged one is skipped, and the next incident replaces it."""

    def __init__(self, clock: StoreClock) -> None:
        super().__init__(clock, INCIDENT)
        self.latest: dict[str, IncidentRecord] = {}  # By `key_of` its breaker's name.

    def take(self, name: str, data: str | None) -> bool:
        is_taken = super().take(name, data)
        self.latest.pop(name, None)
        with suppress(ValueError):
            incident = IncidentRecord.read(self.get(name, NO_DOCUMENT).content)
            if key_of(incident.name) == name:
                self.latest[name] = incident
        return is_taken

    def ongoing(self) -> set[str]:
        return {each.name for each in list(self.latest.values()) if not each.ended}


def latest_incidents(view: View) -> dict[str, IncidentRecord]:
    with view.locked():
        return dict(cast(IncidentRecords, view.kinds[INCIDENT]).latest)


# The rules. There is no I/O or clock here.

LEAD_SECONDS = 10.0  # The failures that open a circuit come just before its incident starts.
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
    limit_reason: str = ""  # Why adaptive control has refused calls here since the last look.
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
    if opening := evidence.opening:
        earliest = max(now - _JUST_NOW_SECONDS, previous.ended if previous else -inf)
        if opening.since > earliest and opening.since >= evidence.switched:
            return min(opening.since, now), opening.reason
        if opening.probe_due > now:  # It opened in shadow mode, or before a pause in the calls.
            return now, opening.reason
    return (now, evidence.limit_reason) if evidence.limit_reason else None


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
    if evidence.limit_reason and now > incident.last_refusing + _STEP_SECONDS:
        incident = incident._replace(last_refusing=now, outcome=NO_CALLS)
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
