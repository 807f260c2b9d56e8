"""Write the fleet's circuits. Only the worker whose write wins journals and announces it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from cb_core.circuit.machine import State, Transition
from cb_core.circuit.policy import Policy
from cb_core.events import StateChanged
from cb_core.fleet import records
from cb_core.fleet.fleet_circuit import FleetCircuit
from cb_core.fleet.records import CIRCUIT, Mode, WorkerReport
from cb_core.fleet.view import View
from cb_core.stores.base import Store, new_mark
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
    store: Store
    view: View
    now: Callable[[], float]
    worker: Callable[[], str]
    policy: Callable[[str], Policy]
    announce: Callable[[StateChanged], None]
    note_open: Callable[[str, float, float], None]  # Tells the history when a circuit was open.

    def __post_init__(self) -> None:
        # Writes whose reply never came, and the timestamp of the record that they would replace.
        self._unconfirmed: PerProcess[dict[str, tuple[float, list[Move]]]] = PerProcess(dict)

    def reports(
        self, names: Sequence[str], *, of_any_closing: bool = False
    ) -> dict[str, list[WorkerReport]]:
        """Return the reports that are evidence about each breaker's present fleet circuit."""
        now, offset = self.now(), self.view.offset
        found: dict[str, list[WorkerReport]] = {name: [] for name in names}
        for report in records.read_reports(self.store.reports(now + offset, names), offset):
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
        at, worker = self.now() + self.view.offset, self.worker()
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
                    if move.transitions:
                        self.note_open(name, move.open_since, move.fleet.written)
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
        keep = records.keep_for(fleet.circuit.state, self.policy(name))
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
        now, fleet = self.now(), move.fleet
        settings = self.view.settings_of(name)
        shadow = settings.mode_under(self.policy(name), now) is Mode.SHADOW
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
