"""Take turns at folding the workers' reports, and open the fleet's circuit on a verdict.

A worker with bad news asks for a breaker's turn. Turns are spaced, so the store's load grows with
the number of workers and not with its square. A verdict is reached twice: first on the reports as
they are, which may be 5 s old, and again when every worker has had time to send a fresh one.

A turn only spreads the work. A judge that is slow may lose it and still write what it found, or
an overloaded fleet would fold the same reports for ever. A judge may also end before the answers
come, as a forked job does. Then whoever has the next turn reads them.
"""

from collections.abc import Callable, Mapping, Sequence
from math import inf, sqrt
from typing import NamedTuple

from cb_core.circuit import machine
from cb_core.fleet import verdict
from cb_core.fleet.circuit_writer import CircuitWriter, Move
from cb_core.fleet.fleet_circuit import TICK, FleetCircuit
from cb_core.fleet.records import WorkerReport
from cb_core.stores.base import new_mark
from cb_core.util.process import PerProcess, chance

# In sync intervals after an ask:
ANSWERED = 1.25  # every worker that is calling, known or new, has had a round;
_OVERDUE = 2.0  # those that have not answered are taken for dead;
_ABANDONED = 3.0  # another worker may take the turn.

_AGAIN_SECONDS = 5.0  # Between turns, for a worker whose own circuit is open.
_BATCH = 20  # Breakers that one worker folds in a round,
_BATCH_REPORTS = 1000  # and about how many reports, unless one breaker has more.
_ATTEMPTS = 3  # At writing one breaker's move, in a round.

# What a judge found, as a move from the fleet's circuit, whatever turns were taken meanwhile.
Finding = Callable[[FleetCircuit], Move | None]


class _Ask(NamedTuple):
    at: float
    basis: FleetCircuit  # As the ask left it.


class _Process:
    def __init__(self) -> None:
        self.news: dict[str, float] = {}  # When bad news that no turn has seen was published.
        self.noted: dict[str, tuple[object, ...]] = {}
        self.asking: dict[str, _Ask] = {}


class Coordinator:
    """Runs on the sync thread."""

    def __init__(
        self, ledger: CircuitWriter, interval: float, wake_at: Callable[[float], None]
    ) -> None:
        self._ledger = ledger
        self._view = ledger.view
        self._interval = interval
        self._wake_at = wake_at
        self._process = PerProcess(_Process)

    @property
    def is_asking(self) -> bool:
        return bool(self._process.get().asking)

    def note(self, report: WorkerReport) -> None:
        """Hear of a report that this worker has published."""
        process, name, now = self._process.get(), report.name, self._ledger.now()
        if report.tally is None or not verdict.could_matter(report, self._ledger.policy(name), now):
            process.noted.pop(name, None)
            return
        tally = report.tally
        # Such a worker has few new failures, but the workers that outvoted it may have gone quiet.
        period = 0 if report.state is machine.State.CLOSED else now // _AGAIN_SECONDS
        gist = (tally.last_bad, tally.run, tally.window.total, report.gone, period)
        if process.noted.get(name) != gist:  # Or answering an ask would lead to the next.
            process.noted[name], process.news[name] = gist, now

    def forget(self, name: str) -> None:
        self._process.get().noted.pop(name, None)

    def run(self, *, leaving: bool, last: bool) -> None:
        """A worker that is leaving does not wait for its turn, and at `last` not for answers."""
        process = self._process.get()
        if not process.news and not process.asking:
            return
        asked = self._asks_to_decide(process, last)
        turns = {} if last else self._take_turns(process, leaving)
        if asked or turns:
            bases = {name: self._view.circuit(name) for name in [*asked, *turns]}
            reports = self._ledger.reports(list(bases))
            found = {name: self._decide(process, name, reports[name], last) for name in asked}
            for name, asked_at in turns.items():
                inherited = self._finish_ask(name, reports[name], asked_at)
                found[name] = inherited or self._consider(process, name, reports[name])
            for name in self._write(found, bases):
                if name in turns:
                    del process.news[name]
        if last:
            process.asking.clear()
        for ask in process.asking.values():
            for wait in (ANSWERED, _OVERDUE):
                self._wake_at(ask.at + wait * self._interval)

    def _write(self, found: Mapping[str, Finding], bases: Mapping[str, FleetCircuit]) -> list[str]:
        """Return the breakers that are dealt with. One contested circuit holds up no other."""

        def attempt(*names: str) -> bool:
            fleets = {name: self._view.circuit(name) for name in names}
            moves = {n: found[n](f) for n, f in fleets.items() if _still_closed(f, bases[n])}
            return self._ledger.write({name: move for name, move in moves.items() if move})

        if attempt(*found):
            return list(found)
        return [name for name in found if any(attempt(name) for _ in range(_ATTEMPTS))]

    def _asks_to_decide(self, process: _Process, last: bool) -> list[str]:
        now, due = self._ledger.now(), []
        for name, ask in sorted(process.asking.items()):
            if not _still_closed(self._view.circuit(name), ask.basis):
                del process.asking[name]
            elif last or now - ask.at >= (ANSWERED - TICK) * self._interval:
                due.append(name)
        return due

    def _take_turns(self, process: _Process, leaving: bool) -> dict[str, float]:
        """Return the names won, each with the time of an ask that was left undecided."""
        now, worker = self._ledger.now(), self._ledger.worker()
        moves: dict[str, Move] = {}
        asks: dict[str, float] = {}
        size = 0
        # In random order, so that workers with the same news share the work.
        for name in chance.sample(sorted(process.news), len(process.news)):
            fleet = self._view.circuit(name)
            is_seen = fleet.judge != worker and fleet.judged_at > process.news[name] + TICK
            is_asked = now < fleet.asked_at + ANSWERED * self._interval
            is_free = now >= fleet.next_turn or (leaving and not is_asked)
            if is_seen or not fleet.is_closed:
                del process.news[name]
            elif is_free and name not in process.asking:
                size += fleet.pool
                if moves and not leaving and (len(moves) >= _BATCH or size > _BATCH_REPORTS):
                    break
                spacing = self._interval * max(0.2, sqrt(fleet.pool) / 10)
                turn = fleet._replace(judge=worker, judged_at=now, next_turn=now + spacing)
                moves[name], asks[name] = Move(turn._replace(asked_at=-inf)), fleet.asked_at
        return asks if self._ledger.write(moves) else {}

    def _verdict(
        self,
        name: str,
        fleet: FleetCircuit,
        reports: Sequence[WorkerReport],
        asked_at: float,
        run_until: float = inf,
    ) -> verdict.Verdict | None:
        return verdict.judge(
            reports,
            self._ledger.policy(name),
            self._ledger.now(),
            hold_until=fleet.circuit.hold_until
            - (ANSWERED * self._interval if asked_at == inf else 0),
            asked_at=asked_at,
            run_until=run_until,
            jitter_draw=chance.random(),
        )

    def _finish_ask(
        self, name: str, reports: Sequence[WorkerReport], asked_at: float
    ) -> Finding | None:
        """Open the circuit if the answers to another judge's ask call for it."""
        age = self._ledger.now() - asked_at
        if not _OVERDUE * self._interval <= age <= self._ledger.policy(name).window:
            return None
        found = self._verdict(name, self._view.circuit(name), reports, asked_at, asked_at + TICK)
        return found and (lambda fleet: self._opening(name, fleet, found))

    def _opening(self, name: str, fleet: FleetCircuit, found: verdict.Verdict) -> Move:
        policy = self._ledger.policy(name)
        opened, transition = machine.trip(fleet.circuit, found.reason, found.outcome, policy)
        fleet = fleet._replace(
            circuit=opened, last_error=found.last_error, unclaimed=0, yielder="", asked_at=-inf
        )
        return Move(fleet, [transition])

    def _consider(self, process: _Process, name: str, reports: Sequence[WorkerReport]) -> Finding:
        basis = self._view.circuit(name)
        holds = self._verdict(name, basis, reports, inf)

        def finding(known: FleetCircuit) -> Move | None:
            fleet, now = known._replace(pool=len(reports)), self._ledger.now()
            if holds and known.ask == basis.ask:  # Or another judge has asked meanwhile.
                next_turn = now + _ABANDONED * self._interval
                fleet = fleet._replace(ask=new_mark(), asked_at=now, next_turn=next_turn)
                return Move(fleet, done=lambda: process.asking.update({name: _Ask(now, fleet)}))
            # The size sets the spacing, which is the same for all small pools.
            sizes = max(known.pool, 4), max(fleet.pool, 4)
            return Move(fleet) if max(sizes) > 2 * min(sizes) else None

        return finding

    def _decide(
        self, process: _Process, name: str, reports: Sequence[WorkerReport], last: bool
    ) -> Finding:
        ask, now, policy = process.asking[name], self._ledger.now(), self._ledger.policy(name)
        found = self._verdict(name, ask.basis, reports, ask.at)
        may_wait = not last and now - ask.at < (_OVERDUE - TICK) * self._interval
        waits = may_wait and verdict.awaited(reports, policy, ask.at - TICK)

        def end() -> None:
            process.asking.pop(name, None)

        def finding(fleet: FleetCircuit) -> Move | None:
            if found is None:
                end()
                decided = fleet._replace(next_turn=now, asked_at=-inf)
                return Move(decided) if fleet.ask == ask.basis.ask else None
            if waits or not _still_closed(fleet, ask.basis):
                return None
            return self._opening(name, fleet, found)._replace(done=end)

        return finding


def _still_closed(fleet: FleetCircuit, basis: FleetCircuit) -> bool:
    """Tell whether evidence about `basis` still bears on `fleet`."""
    return fleet.is_closed and (fleet.era, fleet.reset) == (basis.era, basis.reset)
