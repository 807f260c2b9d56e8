"""The fleet's probes: a call asks for a lease, the sync wins it, and the outcome goes back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cb_core.circuit import machine
from cb_core.circuit.counts import Counts
from cb_core.circuit.machine import Admission, State, Transition
from cb_core.circuit.trip_rules import Outcome
from cb_core.fleet import verdict
from cb_core.fleet.circuit_writer import CircuitWriter, Move
from cb_core.fleet.circuits import EVERYONE, FleetCircuit
from cb_core.fleet.reports import Reports
from cb_core.fleet.sync import Link
from cb_core.util.process import PerProcess

NO_LEASE = -1  # For a probe that a worker makes alone. Only its success counts for the fleet.

# The lease may always come too late: SQLite's lock is held by the caller's own transaction, or
# `max_store_wait` is 0. After this many in a row, a call probes without one.
_UNCLAIMED = 3
_ATTEMPTS = 3  # At writing, in one round.
_UNUSED = Outcome(Counts(), 0.0, 0.0)


class _Result(NamedTuple):
    transition_id: str
    lease: int
    outcome: Outcome
    error: str = ""


class _ProcessState:
    def __init__(self) -> None:
        self.wanted: set[str] = set()
        self.spent: dict[str, set[tuple[str, int]]] = {}  # Leases claimed or handed back.
        self.results: dict[str, list[_Result]] = {}  # Not yet in the store.


@dataclass(eq=False, repr=False)
class Probes:
    writer: CircuitWriter
    link: Callable[[], Link]

    def __post_init__(self) -> None:
        self._view, self._own = self.writer.view, self.writer.identity
        self._claim_within = 2 * self._view.clock.interval
        self._process = PerProcess(_ProcessState)

    # For calls. `claim` and `finish` need the lock.

    def want(self, name: str) -> bool:
        """Ask for a lease if a call may need one, and tell whether it should wait for a round."""
        is_fresh = self.link().is_fresh
        if is_fresh and self._view.circuit(name).is_closed:
            return False
        with self._view.locked():
            if self.link().is_cut_off or (is_fresh and not self._is_free(name)):
                return False
            self._process.get().wanted.add(name)
            return True

    def claim(self, name: str) -> int | None:
        """Return a lease's number, `NO_LEASE` if the call must probe alone, or None."""
        process, link, fleet = self._process.get(), self.link(), self._view.circuit(name)
        for lease, granted in self._unspent(name, fleet):
            if self.writer.now() < granted + self._claim_within:
                process.spent.setdefault(name, set()).add((fleet.transition_id, lease))
                return lease
        is_always_late = fleet.unclaimed >= _UNCLAIMED and name in process.wanted
        # A new process may end before a late lease comes, and so may every one after it.
        is_late = name in process.wanted and link.is_down and link.has_first_calls(name)
        is_alone = is_always_late or link.is_cut_off or (is_late and self._is_free(name))
        return NO_LEASE if is_alone else None

    def finish(self, name: str, opening: str, lease: int, outcome: Outcome, error: str) -> None:
        """Keep a probe's outcome for the store. `opening` is the circuit's `transition_id`."""
        if lease != NO_LEASE or (outcome.counts.calls and not outcome.counts.failures):
            result = _Result(opening, lease, outcome, error)
            self._process.get().results.setdefault(name, []).append(result)

    def _unspent(self, name: str, fleet: FleetCircuit) -> list[tuple[int, float]]:
        spent, worker = self._process.get().spent.get(name, ()), self._own.worker
        return [
            (lease, granted)
            for lease, (holder, granted) in fleet.holders.items()
            if holder == worker and (fleet.transition_id, lease) not in spent
        ]

    def _is_free(self, name: str) -> bool:
        """Tell whether this worker could take a lease, and has use for it."""
        fleet, now = self._view.circuit(name), self.writer.now()
        if machine.state_at(fleet.circuit, now) is not State.HALF_OPEN:
            return False
        is_excluded = fleet.excluded in (EVERYONE, self._own.host, self._own.worker)
        if (is_excluded and now < fleet.excluded_until) or self._unspent(name, fleet):
            return False
        *_, answer = machine.admit(fleet.circuit, self.writer.policy(name), now)
        breaker = self.writer.breakers.get(name)
        return isinstance(answer, Admission) and (breaker is None or breaker.would_probe())

    # On the sync thread.

    def serve(self, *, leaving: bool = False) -> None:
        """Write outcomes, take the leases that calls wait for, and hand back those unclaimed."""
        process = self._process.get()
        self.writer.confirm_writes()
        for _ in range(_ATTEMPTS):
            with self._view.locked():
                self._hand_back(process, leaving)
                results = {name: list(kept) for name, kept in process.results.items()}
                wanted = set(process.wanted)
            failed = [
                name
                for name, kept in results.items()
                if any(r.outcome.counts.failures or r.outcome.counts.slow for r in kept)
            ]
            reports = self.writer.reports(failed) if failed else {}
            moves = {
                name: self._settle(process, name, kept, reports.get(name, []))
                for name, kept in results.items()
            }
            if not self.writer.write({name: move for name, move in moves.items() if move}):
                continue
            with self._view.locked():
                leases = {name: self._lease(name) for name in wanted if self._is_free(name)}
            if self.writer.write(leases):
                with self._view.locked():
                    process.wanted -= wanted
                if not (leases and leaving):
                    return

    def _hand_back(self, process: _ProcessState, leaving: bool) -> None:
        now = self.writer.now()
        for name in list(process.spent):
            if self._view.circuit(name).transition_id not in dict(process.spent[name]):
                del process.spent[name]
        for name in self._view.tripped_names():
            fleet = self._view.circuit(name)
            for lease, granted in self._unspent(name, fleet):
                if leaving or now >= granted + self._claim_within:
                    process.spent.setdefault(name, set()).add((fleet.transition_id, lease))
                    unused = _Result(fleet.transition_id, lease, _UNUSED)
                    process.results.setdefault(name, []).append(unused)

    def _lease(self, name: str) -> Move:
        fleet, now = self._view.circuit(name), self.writer.now()
        after, transition, _ = machine.admit(fleet.circuit, self.writer.policy(name), now)
        holders = {**fleet.holders, after.probes_issued: (self._own.worker, now)}
        fleet = fleet._replace(circuit=after, holders=holders)
        return Move(fleet, [transition] if transition else [])

    def _settle(
        self, process: _ProcessState, name: str, results: list[_Result], reports: Reports
    ) -> Move | None:
        def done() -> None:
            with self._view.locked():
                del process.results[name][: len(results)]
                if not process.results[name]:
                    del process.results[name]

        known = fleet = self._view.circuit(name)
        transition: Transition | None = None
        for transition_id, lease, outcome, error in results:
            if transition or fleet.is_closed or transition_id != fleet.transition_id:
                continue
            unclaimed = fleet.unclaimed + 1 if outcome is _UNUSED else 0
            admission, policy = Admission(fleet.circuit.generation, lease), self.writer.policy(name)
            outcome = outcome._replace(demand=verdict.demand(reports, policy, self.writer.now()))
            after, transition = machine.settle(fleet.circuit, admission, outcome, policy)
            fleet = fleet._replace(circuit=after, unclaimed=unclaimed)
            if transition and transition.new is State.OPEN:
                fleet = self._excluding_self(fleet, reports, policy.window, outcome.ended)
                fleet = fleet._replace(last_error=error or fleet.last_error)
        if fleet is known:
            done()
            return None
        return Move(fleet, [transition] if transition else [], done)

    def _excluding_self(
        self, fleet: FleetCircuit, reports: Reports, window: float, now: float
    ) -> FleetCircuit:
        """Leave the next probe to another host or worker that is calling: the fault may be here."""
        worker, retry_at = self._own.worker, fleet.circuit.retry_at
        others = {
            report.host
            for report in reports
            if report.worker != worker and not report.gone and now - report.at <= window
        }
        return fleet._replace(
            excluded=self._own.host if others - {self._own.host} else worker if others else "",
            excluded_until=retry_at + max(self._claim_within, (retry_at - now) / 5),
        )
