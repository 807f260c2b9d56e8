"""Decide when the fleet's circuit opens. Workers take turns as each breaker's coordinator.

A worker that has reported failures takes a turn and pools all the reports. Turns are spaced, so the
store's load grows with the number of workers and not with its square. Reports may be 5 s old, so a
coordinator that finds a verdict *polls*: it asks every worker for a fresh one, and decides again.

A turn is not a lock. A slow coordinator may lose it and still write what it found, or an overloaded
fleet would never decide. If one ends during its poll, as a forked job does, the next finishes it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf, sqrt
from typing import NamedTuple

from cb_core.circuit import machine
from cb_core.fleet import verdict
from cb_core.fleet.circuit_writer import CircuitWriter, Move
from cb_core.fleet.circuits import TICK, FleetCircuit
from cb_core.fleet.reports import Reports, WorkerReport
from cb_core.fleet.sync import Link
from cb_core.stores.base import new_mark
from cb_core.util.process import PerProcess, chance

# In sync intervals after a poll begins:
ANSWERED = 1.25  # every worker that is calling, known or new, has had a round;
_OVERDUE = 2.0  # those that have not answered are taken for dead;
_ABANDONED = 3.0  # another worker may take the turn.

_AGAIN_SECONDS = 5.0  # Between turns, for a worker whose circuit is open.
_BATCH = 20  # Breakers that one worker decides on in a round,
_BATCH_REPORTS = 1000  # and about how many reports, unless one breaker has more.
_ATTEMPTS = 3  # At writing one breaker's move, in a round.

# A coordinator's result. It takes the latest record, so it can be applied again after a conflict.
Finding = Callable[[FleetCircuit], Move | None]


class _Poll(NamedTuple):
    at: float
    basis: FleetCircuit  # The record when the poll began.


class _ProcessState:
    def __init__(self) -> None:
        self.unseen: dict[str, float] = {}  # When failures that no turn has seen were reported.
        self.noted: dict[str, tuple[object, ...]] = {}  # A summary of the last such report.
        self.polls: dict[str, _Poll] = {}


@dataclass(eq=False, repr=False)
class Coordinator:
    """Runs on the sync thread."""

    writer: CircuitWriter
    link: Callable[[], Link]

    def __post_init__(self) -> None:
        self._view, self.interval = self.writer.view, self.writer.view.clock.interval
        self._process = PerProcess(_ProcessState)

    @property
    def is_polling(self) -> bool:
        return bool(self._process.get().polls)

    def note(self, report: WorkerReport) -> None:
        """Plan a turn, if a report that this worker has published could open the circuit."""
        process, name, now = self._process.get(), report.name, self.writer.now()
        if report.tally is None or not verdict.could_matter(report, self.writer.policy(name), now):
            process.noted.pop(name, None)
            return
        tally = report.tally
        # An open worker has few new failures, but those that outvoted it may have stopped calling.
        period = 0 if report.state is machine.State.CLOSED else now // _AGAIN_SECONDS
        summary = (tally.last_bad, tally.run, tally.window.total, report.gone, period)
        if process.noted.get(name) != summary:  # Or answering one poll would lead to the next.
            process.noted[name], process.unseen[name] = summary, now

    def forget(self, name: str) -> None:
        self._process.get().noted.pop(name, None)

    def run(self, *, leaving: bool, last: bool) -> None:
        """A worker that is leaving does not wait for its turn, and at `last` not for answers."""
        process = self._process.get()
        if not process.unseen and not process.polls:
            return
        polled = self._due_polls(process, last)
        turns = {} if last else self._take_turns(process, leaving)
        if polled or turns:
            bases = {name: self._view.circuit(name) for name in [*polled, *turns]}
            reports = self.writer.reports(list(bases))
            found = {name: self._end_poll(process, name, reports[name], last) for name in polled}
            for name, polled_at in turns.items():
                inherited = self._take_over_poll(name, reports[name], polled_at)
                found[name] = inherited or self._start_poll(process, name, reports[name])
            for name in self._write(found, bases):
                if name in turns:
                    del process.unseen[name]
        if last:
            process.polls.clear()
        for poll in process.polls.values():
            for wait in (ANSWERED, _OVERDUE):
                self.link().wake_at(poll.at + wait * self.interval)

    def _write(self, found: Mapping[str, Finding], bases: Mapping[str, FleetCircuit]) -> list[str]:
        """Return the breakers that are dealt with. One contested circuit holds up no other."""

        def attempt(*names: str) -> bool:
            fleets = {name: self._view.circuit(name) for name in names}
            moves = {n: found[n](f) for n, f in fleets.items() if _still_closed(f, bases[n])}
            return self.writer.write({name: move for name, move in moves.items() if move})

        if attempt(*found):
            return list(found)
        return [name for name in found if any(attempt(name) for _ in range(_ATTEMPTS))]

    def _due_polls(self, process: _ProcessState, last: bool) -> list[str]:
        now, due = self.writer.now(), []
        for name, poll in sorted(process.polls.items()):
            if not _still_closed(self._view.circuit(name), poll.basis):
                del process.polls[name]
            elif last or now - poll.at >= (ANSWERED - TICK) * self.interval:
                due.append(name)
        return due

    def _take_turns(self, process: _ProcessState, leaving: bool) -> dict[str, float]:
        """Return the names won, each with the time of a poll that was left undecided."""
        now, worker = self.writer.now(), self.writer.identity.worker
        moves: dict[str, Move] = {}
        unfinished: dict[str, float] = {}
        size = 0
        # In random order, so that workers with the same failures share the work.
        for name in chance.sample(sorted(process.unseen), len(process.unseen)):
            fleet = self._view.circuit(name)
            is_seen = fleet.coordinator != worker and fleet.turn_at > process.unseen[name] + TICK
            is_polled = now < fleet.polled_at + ANSWERED * self.interval
            is_free = now >= fleet.next_turn or (leaving and not is_polled)
            if is_seen or not fleet.is_closed:
                del process.unseen[name]
            elif is_free and name not in process.polls:
                size += fleet.pool
                if moves and not leaving and (len(moves) >= _BATCH or size > _BATCH_REPORTS):
                    break
                spacing = self.interval * max(0.2, sqrt(fleet.pool) / 10)
                turn = fleet._replace(coordinator=worker, turn_at=now, next_turn=now + spacing)
                moves[name], unfinished[name] = Move(turn._replace(polled_at=-inf)), fleet.polled_at
        return unfinished if self.writer.write(moves) else {}

    def _verdict(
        self, name: str, fleet: FleetCircuit, reports: Reports, polled_at: float, until: float = inf
    ) -> verdict.FleetVerdict | None:
        poll_seconds = ANSWERED * self.interval if polled_at == inf else 0  # Still to come.
        return verdict.decide(
            reports,
            self.writer.policy(name),
            self.writer.now(),
            hold_until=fleet.circuit.hold_until - poll_seconds,
            polled_at=polled_at,
            run_until=until,
            jitter_draw=chance.random(),
        )

    def _take_over_poll(self, name: str, reports: Reports, polled_at: float) -> Finding | None:
        """Open the circuit if the answers to another worker's poll call for it."""
        age = self.writer.now() - polled_at
        if not _OVERDUE * self.interval <= age <= self.writer.policy(name).window:
            return None
        found = self._verdict(name, self._view.circuit(name), reports, polled_at, polled_at + TICK)
        return found and (lambda fleet: self._opening(name, fleet, found))

    def _opening(self, name: str, fleet: FleetCircuit, found: verdict.FleetVerdict) -> Move:
        policy = self.writer.policy(name)
        opened, transition = machine.trip(fleet.circuit, found.reason, found.outcome, policy)
        fleet = fleet._replace(
            circuit=opened, last_error=found.last_error, unclaimed=0, excluded="", polled_at=-inf
        )
        return Move(fleet, [transition])

    def _start_poll(self, process: _ProcessState, name: str, reports: Reports) -> Finding:
        basis = self._view.circuit(name)
        holds = self._verdict(name, basis, reports, inf)

        def finding(known: FleetCircuit) -> Move | None:
            fleet, now = known._replace(pool=len(reports)), self.writer.now()
            if holds and known.poll_id == basis.poll_id:  # Or another worker has polled meanwhile.
                next_turn = now + _ABANDONED * self.interval
                fleet = fleet._replace(poll_id=new_mark(), polled_at=now, next_turn=next_turn)
                return Move(fleet, done=lambda: process.polls.update({name: _Poll(now, fleet)}))
            # The size sets the spacing, which is the same for all small pools.
            sizes = max(known.pool, 4), max(fleet.pool, 4)
            return Move(fleet) if max(sizes) > 2 * min(sizes) else None

        return finding

    def _end_poll(self, process: _ProcessState, name: str, reports: Reports, last: bool) -> Finding:
        poll, now, policy = process.polls[name], self.writer.now(), self.writer.policy(name)
        found = self._verdict(name, poll.basis, reports, poll.at)
        may_wait = not last and now - poll.at < (_OVERDUE - TICK) * self.interval
        waits = may_wait and verdict.awaited(reports, policy, poll.at - TICK)

        def end() -> None:
            process.polls.pop(name, None)

        def finding(fleet: FleetCircuit) -> Move | None:
            if found is None:
                end()
                decided = fleet._replace(next_turn=now, polled_at=-inf)
                return Move(decided) if fleet.poll_id == poll.basis.poll_id else None
            if waits or not _still_closed(fleet, poll.basis):
                return None
            return self._opening(name, fleet, found)._replace(done=end)

        return finding


def _still_closed(fleet: FleetCircuit, basis: FleetCircuit) -> bool:
    """Tell whether evidence about `basis` still applies to `fleet`."""
    return (
        fleet.is_closed and fleet.last_closing == basis.last_closing and fleet.reset == basis.reset
    )
