"""Keep a dependency that hangs or crawls from holding all of a site's workers.

A call is *overdue* when it has run far longer than its breaker's calls usually do. Each breaker has
a share of the workers, and a new call meets the first of these rules that fits:

1. Overdue calls hold the share. It is refused, unless it is time for a probe.
2. The share has room. It goes ahead.
3. Another call has just returned in time, so the dependency is only busy. It goes ahead.
4. Otherwise it waits, until a call returns or those before it are overdue.

While many of the latest calls have been late, 3 and 4 give way to a refusal.

The share is of the workers that are left. Those in other breakers' overdue calls are not, and nor
are those in overdue calls that a later one has overtaken, such as a probe. Since dependencies may
hang together, the last free worker is never just room in a share.

A route covers many pages, so each view has a share, and a wait for a dependency counts as the
dependency's alone. A database's calls have rules of their own, in `long_queries.py`.
"""

import time
from contextvars import ContextVar
from math import ceil, floor
from typing import TYPE_CHECKING, NamedTuple

from cb_core.circuit.machine import Refusal
from cb_core.guards import Guarded, Wait
from cb_core.util.process import Latch, after_fork

if TYPE_CHECKING:  # Only a process that serves requests loads it.
    from cb_core.guards.overdue import History
    from cb_core.guards.scoreboard import Seat

_HICCUP = 1.0  # A first stall that is over within this many seconds refuses nobody.
_LASTING = 3.0  # After this long, it is trouble that people should hear of.
_FULL_SECONDS = 1.0  # A dependency that has not been calm for this long may have the last worker.
_FLOWING = 0.25  # A call whose data has kept coming for this long is not stuck.

# Waiting holds a worker too. It is worth it only if it would show a hang within so many seconds.
_PATIENCE = 3.0
_LAST_WORKERS_PATIENCE = 15.0

_CUT_FACTOR = 2  # A probe that only reads is cut short after this many times the overdue limit.
_PROBE_PAUSE = 3.0  # Between such probes.
_BRIEF = 2.0  # One that is cut short within this many seconds may take the last worker.
# Any other probe may cost a worker for good. With one worker to spare, it comes after this long.
_COSTLY_PROBE_PAUSE = 20.0


_held: ContextVar["list[Seat] | None"] = ContextVar("breakerboard_seat", default=None)
has_seat = _held.get  # For its truth alone. Every call asks, and this runs no Python code.


class _Serving:
    """The seat of the worker that the current code keeps waiting.

    It goes with the context, since an async view runs on another thread than its worker. A copy of
    the context that outlives its request loses the seat when the next request begins.
    """

    @property
    def seat(self) -> "Seat | None":
        held = _held.get()
        return held[0] if held else None

    def begin(self, seat: "Seat | None") -> None:
        if earlier := _held.get():
            earlier.clear()
        _held.set([seat] if seat else None)


serving = _Serving()
any_seat = False  # Until a thread of this process has one, no call looks for it.


@after_fork
def _leave_the_parents_seat() -> None:
    serving.begin(None)


class Others(NamedTuple):
    """The other workers' calls to one breaker."""

    running: list[float]  # When each began, the oldest first.
    waiting: int  # Since before this one.
    stuck: int  # Overdue, and overtaken since. They are not among the running.
    busy_elsewhere: int  # Workers in other breakers' calls or in transfers,
    overdue_elsewhere: int  # and in overdue ones.


class Claim:
    """One call's cell on the scoreboard. The call waits until `start`."""

    is_lasting = False  # Its refusal comes from trouble that people should hear of.
    cut_after: float | None = None  # A probe's time limit.
    _first_data_at: float | None = None

    def __init__(self, seat: "Seat", cell: int, history: "History", is_route: bool) -> None:
        self._seat, self._cell, self.history, self._is_route = seat, cell, history, is_route
        self._since = seat.times[cell] = -time.monotonic()
        self.overdue_after = seat.board.cells.limits[cell] = history.overdue_after
        seat.keys[cell] = history.key  # Before it looks at others, so that of two one sees both.

    @classmethod
    def make(
        cls, seat: "Seat", name: str, *, is_route: bool = False, enforces: bool = True
    ) -> "Claim | None":
        """Return None if this worker already waits for the breaker, or for too many."""
        history = seat.board.history_of(f"{name}\n{seat.view}" if is_route else name)
        own = seat.keys[seat.first : seat.end]
        if history.key in own or 0 not in own:
            return None
        cell = seat.first + own.index(0)
        seat.board.cells.enforces[cell] = enforces
        return cls(seat, cell, history, is_route)

    def start_if_calm(self, share: float) -> bool:
        """The quick way through rule 2."""
        board, history = self._seat.board, self.history
        ahead = len(board.cells_with(history.key)) - 1
        allowed = workers_allowed(board.workers, share) if ahead else 1
        if ahead and len(board.busy_rows()) > allowed:
            return False
        now = self.start()
        if ahead < allowed / 2:
            history.calm_at = now
        return True

    def start(self) -> float:
        self._since = self._seat.times[self._cell] = now = time.monotonic()
        return now

    def decide(self, share: float, *, may_be_cut: bool) -> Refusal | Wait | None:
        """Apply the rules. None means that the call may start."""
        history, now, limit = self.history, time.monotonic(), self.overdue_after
        running, waiting, stuck, busy_elsewhere, overdue_elsewhere = others = self.others(
            now, limit
        )
        workers, ahead = self._seat.board.workers - stuck, len(running) + waiting
        allowed = workers_allowed(self._seat.board.workers, share, stuck + overdue_elsewhere)
        overdue = sum(now - began > limit for began in running)
        is_last = ahead + busy_elsewhere >= workers - 1
        is_answering = history.on_time_at > -self._since - history.usual / 4
        wait = Wait(Latch(), min(max(history.usual / 20, 0.001), 0.05))

        if overdue >= allowed or (stuck and workers <= 1):
            is_a_hiccup = history.late_at <= history.on_time_at and not history.has_slowed
            if is_a_hiccup and running and now - running[0] < _HICCUP:
                return wait
            if not self._may_probe(others, workers - overdue_elsewhere, now, may_be_cut):
                return self.refusal(others, now)
            self.cut_after = _CUT_FACTOR * limit if may_be_cut else None
            return None
        if history.has_slowed and (ahead >= allowed or (running and is_last)):
            return self.refusal(others, now)
        if ahead < allowed:
            is_unproven = running and is_last and not is_answering
            return wait if is_unproven and max(limit, now - running[0]) < _PATIENCE else None
        if len(running) < allowed:
            return wait  # For those who came first.
        if max(history.on_time_at, now - limit - _HICCUP) < history.refused_at:
            return self.refusal(others, now)  # Nothing has improved since the last refusal.
        if is_last and (stuck or overdue):
            return wait
        # Its own wait does not count, unless a call has returned meanwhile.
        busy_for = max(self.waiting_since, history.on_time_at) - history.calm_at
        if is_answering and (not is_last or busy_for > _FULL_SECONDS):
            return None
        known_in = running[allowed - 1] + limit - now
        return None if known_in > (_LAST_WORKERS_PATIENCE if is_last else _PATIENCE) else wait

    @property
    def workers(self) -> int:
        return self._seat.board.workers

    @property
    def waiting_since(self) -> float:
        return -self._since

    def note_statement(self, checksum: int) -> None:
        self._seat.board.cells.statements[self._cell] = checksum

    def starts_of(self, statement: int) -> list[float]:
        """Return when the other workers that are running this statement began."""
        board, times = self._seat.board, self._seat.times
        return [
            times[cell]
            for cell in board.cells_with(self.history.key)
            if times[cell] > 0 and board.cells.statements[cell] == statement
            if board.is_running(cell)
        ]

    def others(self, now: float, overdue_after: float) -> Others:
        board, times, running, waiting, stuck = self._seat.board, self._seat.times, [], 0, 0
        cells = [c for c in board.cells_with(self.history.key) if not board.is_flowing(c, now)]
        for cell in cells:
            began = times[cell]
            is_overdue = now - abs(began) > overdue_after
            if cell == self._cell or (is_overdue and not board.is_running(cell)):
                continue
            if self._is_route and board.has_inner_guard(cell):
                continue
            if began < 0:
                waiting += began > self._since
            elif began + overdue_after < self.history.answered_since:
                stuck += 1
            else:
                running.append(began)
        elsewhere = board.busy_rows(apart_from=cells)
        late = [cell for cell in elsewhere if 0 < times[cell] < now - board.cells.limits[cell]]
        late = [cell for cell in late if not board.is_flowing(cell, now)]
        overdue = sum(map(board.is_running, late))
        return Others(
            sorted(running), waiting, stuck, len(elsewhere) - len(late) + overdue, overdue
        )

    def _may_probe(self, others: Others, workers: int, now: float, may_be_cut: bool) -> bool:
        running, spare = others.running, workers - len(others.running) - 1
        if others.waiting:
            return False
        if may_be_cut:
            limit = _CUT_FACTOR * self.overdue_after
            quiet_for = now - max([self.history.late_at, *running])
            return (spare > 0 or limit <= _BRIEF) and quiet_for > max(_PROBE_PAUSE, limit)
        # Each pause is at least as long as all those before it.
        return spare > 0 and now - running[-1] > max(
            _PROBE_PAUSE, _COSTLY_PROBE_PAUSE / spare, running[-1] - running[0]
        )

    def refusal(self, others: Others, now: float) -> Refusal:
        history, held = self.history, len(others.running) + others.stuck
        history.refused_at = now
        since = min([history.on_time_at or now, *others.running])
        self.is_lasting = now - since > _LASTING
        workers = self._seat.board.workers
        return Refusal(f"its overdue calls hold {held} of {workers} workers", kind="full")

    def note_data(self) -> None:
        """Note that a part of the answer has come."""
        now = time.monotonic()
        self._first_data_at = self._first_data_at or now
        if now - self._first_data_at > _FLOWING and self._has_its_cell():
            self._seat.board.cells.heard[self._cell] = now

    def leave(self) -> bool:
        """Give up its cell while it waits for something else. Tell whether it had it."""
        if had_it := self._has_its_cell():
            self._seat.keys[self._cell] = 0
        return had_it

    def come_back(self) -> None:
        self.start()
        self._seat.keys[self._cell] = self.history.key

    def outcome(self, permit: Guarded) -> None:
        self.end(succeeded=permit.succeeded)

    def end(self, *, succeeded: bool = False) -> None:
        if not self._has_its_cell():
            return
        seat, since, now = self._seat, self._since, time.monotonic()
        # A transfer takes as long as it is large, so it is judged by its start.
        is_a_transfer = self._first_data_at and seat.board.is_flowing(self._cell, now)
        took = ((is_a_transfer and self._first_data_at) or now) - since
        seat.keys[self._cell] = 0
        if since > 0:
            self.history.note_end(since, took, now, succeeded=succeeded)
            # Calls that then start together each see the others, so none of them finds it calm.
            is_stale = now - self.history.calm_at > _FULL_SECONDS / 4
            if is_stale and not seat.board.cells_with(self.history.key):
                self.history.calm_at = now

    __del__ = end

    def _has_its_cell(self) -> bool:
        """It has not once it has ended, or its request has."""
        return bool(self._seat.keys[self._cell] and self._seat.times[self._cell] == self._since)


def workers_allowed(workers: int, share: float, lost: int = 0) -> int:
    return max(1, min(floor(workers * share + 1e-9), ceil((workers - lost) * share - 1e-9)))
