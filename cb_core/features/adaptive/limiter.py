"""Adaptive control in a worker: refuse the calls past the limit, and gather the evidence.

A worker obeys the fleet's limit. It applies the rule to its own calls only while nobody keeps that
limit up, as when the store is not shared or is down.
"""

from collections.abc import Callable
from math import inf

from cb_core.circuit.machine import Refusal
from cb_core.features.adaptive.fleet import FleetLimit, write_load
from cb_core.features.adaptive.limit import QUEUED, Limit, Load, decide
from cb_core.fleet.circuits import FleetCircuit
from cb_core.fleet.records import StoreClock
from cb_core.fleet.reports import WorkerReport
from cb_core.guards import Guarded
from cb_core.util.logs import log_bug
from cb_core.worker.ambient import Priority
from cb_core.worker.in_flight import InFlight
from cb_core.worker.meter import Batch

# How much of the limit a call may fill, so that the lowest priority is refused first.
_ROOM_FOR: dict[str, float] = {Priority.LOW: 0.5, Priority.NORMAL: 1.0, Priority.CRITICAL: 2.0}
_SHORTEST_STEP = 0.5  # Seconds, for a worker that decides alone.
_RECENT_CALLS = 4  # If about so many are slow on average, a worker asks the fleet to look.


class Limiter:
    """One breaker's, in one worker. Used under the lock."""

    def __init__(self, clock: StoreClock, is_cut_off: Callable[[], bool]) -> None:
        self._clock, self._is_cut_off = clock, is_cut_off
        self.limit = Limit()
        self._fleet = FleetLimit()
        self._load, self._step_began = Load(), clock.now()
        # A call is evidence only if it started under the present limit, and was no probe.
        self._changed_at, self._opened_at = -inf, inf
        self._good_from = -inf  # The same for successes, which may have to start later still.
        self._recent = 0.0  # The latency of the last few calls.
        self._last_ended = -inf

    @property
    def is_limiting(self) -> bool:
        return self.limit.at_once > 0

    @property
    def is_suspicious(self) -> bool:
        return self.limit.is_slow(self._recent)

    @property
    def is_alert(self) -> bool:
        """Tell whether the fleet should hear of each call soon."""
        return self.is_limiting or self.is_suspicious or self._fleet.is_urgent

    @property
    def slow(self) -> float:
        """A success that takes longer should be counted at once."""
        return QUEUED * self.limit.usual or inf

    def admit(self, permit: Guarded, in_flight: InFlight) -> Refusal | None:
        self._decide_if_alone(permit.started)
        if not self.is_limiting or self._has_room(permit, in_flight):
            self._load = self._load._replace(admitted=self._load.admitted + 1)
            return None
        self._load = self._load._replace(refused=self._load.refused + 1)
        limit, reason = self.limit, "it is trying whether fewer calls get quicker replies"
        if limit.reason:
            share = max(limit.admitted, 0.01)
            reason = f"it is letting {share:.0%} of calls through ({limit.reason})"
        return Refusal(reason, kind="limited")

    def _has_room(self, permit: Guarded, in_flight: InFlight) -> bool:
        limit, now, room = self.limit, permit.started, _ROOM_FOR[permit.priority]
        if now < self._last_ended + limit.pause / room:
            return False
        # A call that has waited far longer than the others is stuck, and is in no queue.
        stuck_after = QUEUED * max(limit.latency, limit.aim)
        others = in_flight.awaiting_since(now - stuck_after) - 1
        return others < limit.at_once * room

    def count(self, batch: Batch) -> None:
        durations, failures, _, now = batch
        split = len(durations) - failures
        good = [took for took in durations[:split] if now - took >= self._good_from]
        failed = [
            took
            for took in durations[split:]
            if self._changed_at <= now - took <= self._opened_at and self.limit.is_slow(took)
        ]
        load = Load.of(good, failed)
        self._load, self._last_ended = self._load.plus(load), now
        self._recent += min(load.calls / _RECENT_CALLS, 1) * (load.latency - self._recent)
        self._decide_if_alone(now)

    def circuit_moved(self, now: float, *, is_open: bool) -> None:
        """The queue drains while the circuit is open, so the next successes prove nothing."""
        self._opened_at = min(self._opened_at, now) if is_open else inf
        self._good_from = inf if is_open else now + self.limit.aim

    def follow(self, circuit: FleetCircuit) -> None:
        known, now = self._fleet, self._clock.now()
        self._fleet = fleet = FleetLimit.read(circuit.limit, self._clock.offset)
        if fleet.step != known.step and fleet.limit.usual:
            self._begin_step(fleet.limit if fleet.is_kept_up(now) else fleet.limit.lifted(), now)

    def add_to(self, report: WorkerReport) -> None:
        self._decide_if_alone(report.at)
        report.admitted, report.limit_reason = self.limit.admitted, self.limit.reason
        report.load = write_load(self._load, self._fleet.step)

    def _decide_if_alone(self, now: float) -> None:
        seconds = now - self._step_began
        if seconds < _SHORTEST_STEP or (self._fleet.is_kept_up(now) and not self._is_cut_off()):
            return
        try:
            decided = decide(self.limit, self._load, seconds)
        except Exception as error:
            decided = Limit()
            log_bug("No call is limited until it has learned afresh: adaptive control", error)
        if decided is not None:
            self._begin_step(decided, now)

    def _begin_step(self, limit: Limit, now: float) -> None:
        # The steps of a test share their calls, or each would see only the quick ones.
        if limit.at_once and (limit.has_helped or not self.is_limiting):
            self._changed_at, self._good_from = now, max(self._good_from, now)
        self.limit, self._load, self._step_began = limit, Load(), now
