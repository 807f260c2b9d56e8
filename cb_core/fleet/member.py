"""Keep a breaker's circuit in this worker in step with the fleet's. Used under the lock.

While the fleet's circuit is not closed, the worker's is a copy of it. So a call checks one circuit
only, and a worker that loses the store already holds the state that it must carry on from.
"""

from dataclasses import dataclass, field
from math import inf

from cb_core.circuit import machine
from cb_core.circuit.machine import Circuit, State, Ticket
from cb_core.circuit.policy import Policy
from cb_core.circuit.tally import NO_TALLY, Outcome, Tally
from cb_core.fleet.fleet_circuit import NO_FLEET, TICK, FleetCircuit
from cb_core.fleet.tally import BUCKETS


@dataclass(slots=True, eq=False, repr=False)
class Member:
    fleet: FleetCircuit = NO_FLEET
    following: bool = False  # The worker's circuit is a copy, and its probes are the fleet's.
    last_closing: float = 0.0
    tally: Tally = NO_TALLY  # This worker's evidence for the fleet.
    probes: dict[Ticket, tuple[str, int]] = field(default_factory=dict)  # Transition id and lease.
    _began: float = inf  # When the tally did.
    _floor: int = 0  # The generation in which it did. Calls admitted earlier are left out.

    def count(self, ticket: Ticket, outcome: Outcome, policy: Policy) -> None:
        if outcome.counts.calls and ticket.generation >= self._floor and not self.following:
            self.tally = self.tally.add(outcome, policy, BUCKETS)
            self._began = min(self._began, outcome.ended)

    def start_afresh(self, own: Circuit) -> None:
        """Forget the evidence, now that the worker's circuit has closed or been replaced."""
        self.tally, self._began, self._floor = NO_TALLY, inf, own.generation
        self.following = self.following and own.state is not State.CLOSED

    def follow(self, own: Circuit, fleet: FleetCircuit, policy: Policy) -> Circuit:
        """Take the fleet's circuit, and return what the worker's own becomes."""
        known, self.fleet = self.fleet, fleet
        if not fleet.is_closed:
            if fleet.transition_id != known.transition_id:
                self.following = True
                return self._copy(own, policy)
            if self.following and own.good_probes < fleet.circuit.good_probes:
                return own._replace(good_probes=fleet.circuit.good_probes)
            return own

        was_following, self.following = self.following, False
        if fleet.last_closing <= self.last_closing:
            return own  # It never opened, or its record is gone: this worker decides.
        self.last_closing = fleet.last_closing
        if was_following or self._began < fleet.circuit.since - TICK:
            return self._copy(own, policy)
        if own.state is State.CLOSED and own.since < fleet.circuit.since - TICK:
            return machine.closed_since(own, fleet.circuit, policy)  # Running calls still count.
        return own

    def _copy(self, own: Circuit, policy: Policy) -> Circuit:
        copy = machine.copy_of(own, self.fleet.circuit, policy)
        self.probes.clear()
        self.start_afresh(copy)
        return copy
