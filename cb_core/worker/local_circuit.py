"""One breaker's circuit in this process, kept in step with the fleet's. Used under the lock.

While the fleet's circuit is not closed, the worker's is a copy of it. So a call checks one circuit
only, and a worker that loses the store already holds the state that it must carry on from.
"""

from math import inf

from cb_core.circuit import machine
from cb_core.circuit.counts import Counts
from cb_core.circuit.machine import Admission, Circuit, Refusal, State, Transition
from cb_core.circuit.policy import Policy
from cb_core.circuit.trip_rules import NO_TALLY, Outcome
from cb_core.fleet.circuits import NO_FLEET, TICK, FleetCircuit
from cb_core.fleet.probes import NO_LEASE, Probes
from cb_core.fleet.reports import BUCKETS


class LocalCircuit:
    def __init__(self, name: str, probes: Probes | None) -> None:
        self._name = name
        self._probes = probes  # None: the store is not shared, so there is no fleet.
        self.circuit = Circuit()
        self.fleet = NO_FLEET
        self.is_following = False  # The circuit is a copy, and its probes are the fleet's.
        self.last_closing = 0.0  # The fleet's.
        self.tally = NO_TALLY  # This worker's evidence for the fleet.
        self.run = 0  # Failures since the last success. The circuit forgets them as it opens.
        self.run_began = self._run_ended = -inf
        self._leases: dict[Admission, tuple[str, int]] = {}  # Each probe's opening and lease.
        self._tally_began = inf
        self._tally_generation = 0  # Calls that were admitted in an earlier one are left out.

    @property
    def is_closed(self) -> bool:
        return self.circuit.state is State.CLOSED

    def admit(
        self, policy: Policy, now: float, *, may_probe: bool
    ) -> tuple[Transition | None, Admission | Refusal]:
        after, transition, answer = machine.admit(self.circuit, policy, now, may_probe=may_probe)
        if self.is_following and self._probes:
            transition = None  # The fleet announces its own.
            if isinstance(answer, Admission):
                if lease := self._probes.claim(self._name):
                    self._leases[answer] = (self.fleet.transition_id, lease)
                else:
                    after, _, answer = machine.admit(self.circuit, policy, now, may_probe=False)
        self.circuit = after
        return transition, answer

    def observe(self, counts: Counts, policy: Policy, now: float) -> None:
        self.circuit = machine.observe(self.circuit, counts, policy, now)

    def settle(
        self, admission: Admission, outcome: Outcome, policy: Policy, error: str, *, is_fair: bool
    ) -> Transition | None:
        """Take in how calls ended. Unless that `is_fair`, it is no evidence for the fleet."""
        self._count_run(outcome, policy)
        after, transition = machine.settle(self.circuit, admission, outcome, policy)
        self._become(after)
        if self._probes is None:
            return transition
        is_current = admission.generation >= self._tally_generation and not self.is_following
        if is_fair and is_current and outcome.counts.calls:
            self.tally = self.tally.add(outcome, policy, BUCKETS)
            self._tally_began = min(self._tally_began, outcome.ended)
        if transition and transition.new is State.CLOSED:
            self._start_tally()
        if held := self._leases.pop(admission, None):
            self._probes.finish(self._name, *held, outcome, error)
            return transition if held[1] == NO_LEASE else None
        return transition

    def follow(self, fleet: FleetCircuit, policy: Policy) -> None:
        known, self.fleet, own = self.fleet, fleet, self.circuit
        if not fleet.is_closed:
            if fleet.transition_id != known.transition_id:
                self.is_following = True
                self._copy_fleet(policy)
            elif self.is_following and own.good_probes < fleet.circuit.good_probes:
                self.circuit = own._replace(good_probes=fleet.circuit.good_probes)
            return

        was_following, self.is_following = self.is_following, False
        if fleet.last_closing <= self.last_closing:
            return  # It never opened, or its record is gone: this worker decides.
        self.last_closing = fleet.last_closing
        if was_following or self._tally_began < fleet.circuit.since - TICK:
            self._copy_fleet(policy)
        elif self.is_closed and own.since < fleet.circuit.since - TICK:
            self.circuit = machine.closed_since(own, fleet.circuit, policy)  # Running calls count.

    def reset(self, now: float) -> Transition | None:
        after, transition = machine.reset(self.circuit, now)
        # The operator's process announces the fleet's closing.
        transition = None if self.is_following else transition
        self._become(after)
        self._start_tally()
        return transition

    def forget_evidence(self, policy: Policy) -> None:
        if self.is_closed:
            self._become(machine.copy_of(self.circuit, self.circuit, policy))
        self._start_tally()

    def forget_calls(self) -> None:
        """In a forked child: the parent's probes do not run here, and it has told the fleet."""
        self.circuit = machine.without_calls(self.circuit)
        self._leases.clear()
        self._start_tally()

    def _copy_fleet(self, policy: Policy) -> None:
        self._become(machine.copy_of(self.circuit, self.fleet.circuit, policy))
        self._leases.clear()
        self._start_tally()

    def _become(self, circuit: Circuit) -> None:
        if circuit.state is State.CLOSED and circuit.generation != self.circuit.generation:
            self.run = 0
        self.circuit = circuit

    def _start_tally(self) -> None:
        self.tally, self._tally_began = NO_TALLY, inf
        self._tally_generation = self.circuit.generation
        self.is_following = self.is_following and not self.is_closed

    def _count_run(self, outcome: Outcome, policy: Policy) -> None:
        if outcome.is_failure:
            is_stale = outcome.started - self._run_ended > policy.window
            if not self.run or (is_stale and self.is_closed):
                self.run, self.run_began = 0, outcome.ended
            self.run, self._run_ended = self.run + 1, outcome.ended
        elif outcome.counts.calls:
            self.run = 0
