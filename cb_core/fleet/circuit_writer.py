"""Write the fleet's circuits. Only the worker whose write wins journals and announces it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from cb_core.circuit.machine import State, Transition
from cb_core.circuit.policy import Policy, running_policy
from cb_core.events import StateChanged
from cb_core.fleet import policies, records, reports
from cb_core.fleet.circuits import FleetCircuit
from cb_core.fleet.records import CIRCUIT, OPEN
from cb_core.fleet.reports import Identity, LiveBreaker, WorkerReport
from cb_core.fleet.settings import Mode
from cb_core.fleet.view import View
from cb_core.stores.base import new_mark
from cb_core.util.process import PerProcess

_WRITES_KEPT = 8
_CLOCK_SLACK = 5.0  # A report from further in the future was written before a clock jumped back.


class Move(NamedTuple):
    """A change to one breaker's fleet circuit: the new record, and its transitions."""

    fleet: FleetCircuit
    transitions: Sequence[Transition] = ()
    done: Callable[[], object] = bool  # Called once the write is known to have landed.
    open_since: float = inf  # If the circuit was not closed before it.


@dataclass(eq=False, repr=False)
class CircuitWriter:
    view: View
    identity: Identity
    breakers: Mapping[str, LiveBreaker]
    defaults: Mapping[str, object]  # This worker's, for a breaker that no service declares.
    announce: Callable[[StateChanged], None]
    note_interval: Callable[[str, str, float, float], None]  # A name, a kind, a start and an end.

    def __post_init__(self) -> None:
        self.store, self.now = self.view.store, self.view.clock.now
        # Writes whose reply never came, and the timestamp of the record that they would replace.
        self._unconfirmed: PerProcess[dict[str, tuple[float, list[Move]]]] = PerProcess(dict)

    def policy(self, name: str) -> Policy:
        """Return the policy of the latest declaration in any worker, as the operator tuned it."""
        breaker, services = self.breakers.get(name), self.view.policies.get(name, {})
        fields = policies.combined(services).fields
        if breaker and (not services or fields == breaker.declared.fields):
            return breaker.policy
        tuning = self.view.settings_of(name).tuning
        return running_policy({**(fields if services else self.defaults), **tuning})

    def is_shadow(self, name: str) -> bool:
        return self.view.settings_of(name).mode_under(self.policy(name), self.now()) is Mode.SHADOW

    def reports(
        self, names: Sequence[str], *, of_any_closing: bool = False
    ) -> dict[str, list[WorkerReport]]:
        """Return the reports that are evidence about each breaker's present fleet circuit."""
        now, offset = self.now(), self.view.offset
        found: dict[str, list[WorkerReport]] = {name: [] for name in names}
        for report in reports.read_reports(self.store.reports(now + offset, names), offset):
            fleet = self.view.circuit(report.name)
            is_current = report.reset == fleet.reset and (
                of_any_closing or report.last_closing >= fleet.last_closing
            )
            if is_current and report.tally is not None and report.at <= now + _CLOCK_SLACK:
                found.get(report.name, []).append(report)
        return found

    def write(self, moves: Mapping[str, Move]) -> bool:
        """Make all the moves, or none if another worker got to one of the circuits first."""
        if not moves:
            return True
        self.confirm_writes()
        stamped = {name: self._stamped(name, move) for name, move in moves.items()}
        at, worker = self.view.clock.time(), self.identity.worker
        entries = [
            records.transition_entry(change, at, worker)
            for name, move in stamped.items()
            for change in self._changes(name, move)
        ]
        unconfirmed = self._unconfirmed.get()
        for name, move in stamped.items():
            _, earlier = unconfirmed.get(name, (0, []))
            moves_so_far = [*earlier[-_WRITES_KEPT:], move]
            unconfirmed[name] = (self.view.circuit(name).timestamp, moves_so_far)
        self.view.write({(CIRCUIT, name): move.fleet for name, move in stamped.items()}, entries)
        self.confirm_writes()
        return all(self._has_landed(name, move) for name, move in stamped.items())

    def confirm_writes(self) -> None:
        """Learn from the view which writes landed. One may still land until the record changes."""
        unconfirmed = self._unconfirmed.get()
        for name, (timestamp, moves) in list(unconfirmed.items()):
            if self.view.circuit(name).timestamp == timestamp:
                continue
            del unconfirmed[name]
            for move in moves:
                if self._has_landed(name, move):
                    move.done()
                    if move.transitions and not self.policy(name).shadow:
                        self.note_interval(name, OPEN, move.open_since, move.fleet.written)
                    for change in self._changes(name, move):
                        self.announce(change)

    def _has_landed(self, name: str, move: Move) -> bool:
        return move.fleet.writes[-1] in self.view.circuit(name).writes

    def _stamped(self, name: str, move: Move) -> Move:
        fleet, now = move.fleet, self.now()
        timestamp = records.next_timestamp(fleet.timestamp, now + self.view.offset)
        if move.transitions and move.transitions[-1].new is not State.HALF_OPEN:
            last_closing = timestamp if fleet.is_closed else fleet.last_closing
            fleet = fleet._replace(transition_id=new_mark(), last_closing=last_closing)
        keep = reports.keep_for(fleet.circuit.state, self.policy(name))
        fleet = fleet._replace(
            timestamp=timestamp,
            writes=(*fleet.writes[1 - _WRITES_KEPT :], new_mark()),
            written=now,
            # Never sooner than before, so that a closing outlives every copy of the opening.
            expires=max(max(now, fleet.circuit.retry_at) + keep, fleet.expires),
        )
        before = self.view.circuit(name)
        return move._replace(
            fleet=fleet, open_since=inf if before.is_closed else before.circuit.since
        )

    def _changes(self, name: str, move: Move) -> list[StateChanged]:
        now, fleet, shadow = self.now(), move.fleet, self.is_shadow(name)
        wait = max(0.0, fleet.circuit.retry_at - now)
        return [
            StateChanged(
                name,
                *transition,
                wait if transition.new is State.OPEN else None,
                fleet.last_error or None,
                shadow,
                fleet=True,
            )
            for transition in move.transitions
        ]
