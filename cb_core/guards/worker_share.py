"""Keep a dependency that hangs or crawls from holding all of a site's workers.

A call is *overdue* when it has run far longer than its breaker's calls usually do. Each breaker has
a share of the workers, and a new call meets the first of these rules that fits:

1. Overdue calls hold the share. It is refused, unless it is time for a probe.
2. The share has room. It goes ahead.
3. Another call has just returned in time, so the dependency is only busy. It goes ahead.
4. Otherwise it waits, until a call returns or those before it are overdue.

The share is of the workers that are left. Those in other breakers' overdue calls are not, and nor
are those that are still stuck after a successful probe. Since dependencies may hang together, the
last free worker is never just room in a share.

A route covers many pages, so each view has a share, and a wait for a dependency counts as the
dependency's alone.
"""

import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from cb_core.circuit.machine import Refusal
from cb_core.guards import Guarded, Wait
from cb_core.util.process import Latch, after_fork

if TYPE_CHECKING:  # Only a process that serves requests loads it.
    from cb_core.guards.scoreboard import History, Seat

OVERDUE_FACTOR = 2.5  # Times the 99th percentile,
LEAST_OVERDUE = 0.5  # but at least so many seconds,
UNKNOWN_OVERDUE = 2.5  # and so many until there have been
KNOWN_AFTER = 10  # this many successes.
_HICCUP = 1.0  # A first stall that is over within this many seconds refuses nobody.
_LASTING = 3.0  # After this long, it is trouble that people should hear of.
_FULL_SECONDS = 1.0  # A dependency that has not been calm for this long may have the last worker.
_RESUME_LEARNING = 60.0  # Seconds after a refusal. Or a slowdown would soon count as usual.

# Waiting holds a worker too. It is worth it only if it would show a hang within so many seconds.
_PATIENCE = 3.0
_LAST_WORKERS_PATIENCE = 15.0

_PROBE_PAUSE = 3.0  # Between probes that can be cut short.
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


class _Others(NamedTuple):
    """The other workers' calls to one breaker."""

    running: list[float]  # When each began, the oldest first.
    waiting: int  # Since before this one.
    stuck: int  # From before a successful probe. They are not among the running.
    busy_elsewhere: int  # Workers in other breakers' calls,
    overdue_elsewhere: int  # and in overdue ones.


class Claim:
    """One call's cell on the scoreboard. The call waits until `start`."""

    is_probe = is_lasting = False
    cut_after: float | None = None  # A probe's time limit.

    def __init__(self, seat: "Seat", cell: int, history: "History", is_route: bool) -> None:
        self._seat, self._cell, self._history, self._is_route = seat, cell, history, is_route
        self._since = seat.times[cell] = -time.monotonic()
        self._limit = seat.board.cells.limits[cell] = _overdue_after(history)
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
        board, history = self._seat.board, self._history
        ahead = len(board.cells_with(history.key)) - 1
        allowed = _allowed(board.workers, share) if ahead else 1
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
        history, now, limit = self._history, time.monotonic(), self._limit
        running, waiting, stuck, busy_elsewhere, overdue_elsewhere = others = self._others(now)
        workers, ahead = self._seat.board.workers - stuck, len(running) + waiting
        allowed = _allowed(workers - overdue_elsewhere, share)
        overdue = sum(now - began > limit for began in running)
        is_last = ahead + busy_elsewhere >= workers - 1
        is_answering = history.on_time_at > -self._since - history.usual / 4
        wait = Wait(Latch(), min(max(history.usual / 20, 0.001), 0.05))

        if overdue >= allowed or (stuck and workers <= 1):
            is_a_hiccup = not stuck and history.late_at <= history.on_time_at
            if is_a_hiccup and now - running[0] < _HICCUP:
                return wait
            self._consider_probing(others, workers - overdue_elsewhere, now, may_be_cut)
            return None if self.is_probe else self._refusal(others, now)
        if ahead < allowed:
            if (
                running
                and is_last
                and not is_answering
                and max(limit, now - running[0]) < _PATIENCE
            ):
                return wait
            return None
        if len(running) < allowed:
            return wait  # For those who came first.
        if max(history.on_time_at, now - limit - _HICCUP) < history.refused_at:
            return self._refusal(others, now)  # Nothing has improved since the last refusal.
        if is_last and (stuck or overdue):
            return wait
        if is_answering and (not is_last or now - history.calm_at > _FULL_SECONDS):
            return None
        known_in = running[allowed - 1] + limit - now
        return None if known_in > (_LAST_WORKERS_PATIENCE if is_last else _PATIENCE) else wait

    def _others(self, now: float) -> _Others:
        board, times, running, waiting, stuck = self._seat.board, self._seat.times, [], 0, 0
        cells = board.cells_with(self._history.key)
        for cell in cells:
            began = times[cell]
            is_overdue = now - abs(began) > self._limit
            if cell == self._cell or (is_overdue and not board.is_running(cell)):
                continue
            if self._is_route and board.has_inner_guard(cell):
                continue
            if began < 0:
                waiting += began > self._since
            elif is_overdue and began < self._history.healed_at:
                stuck += 1
            else:
                running.append(began)
        elsewhere = board.busy_rows(apart_from=cells)
        late = [cell for cell in elsewhere if 0 < times[cell] < now - board.cells.limits[cell]]
        overdue = sum(map(board.is_running, late))
        return _Others(
            sorted(running), waiting, stuck, len(elsewhere) - len(late) + overdue, overdue
        )

    def _consider_probing(
        self, others: _Others, workers: int, now: float, may_be_cut: bool
    ) -> None:
        running, spare = others.running, workers - len(others.running) - 1
        if may_be_cut:
            limit = 2 * self._limit
            quiet_for = now - max([self._history.late_at, *running])
            is_due = (spare > 0 or limit <= _BRIEF) and quiet_for > max(_PROBE_PAUSE, limit)
            self.cut_after = limit if is_due and not others.waiting else None
        else:  # Each pause is at least as long as all those before it.
            is_due = spare > 0 and now - running[-1] > max(
                _PROBE_PAUSE, _COSTLY_PROBE_PAUSE / spare, running[-1] - running[0]
            )
        self.is_probe = is_due and not others.waiting

    def _refusal(self, others: _Others, now: float) -> Refusal:
        history, held = self._history, len(others.running) + others.stuck
        history.refused_at = now
        since = min([history.on_time_at or now, *others.running])
        self.is_lasting = bool(others.stuck) or now - since > _LASTING
        workers = self._seat.board.workers
        return Refusal(f"its overdue calls hold {held} of {workers} workers", kind="full")

    def outcome(self, permit: Guarded) -> None:
        self.end(succeeded=permit.succeeded)

    def end(self, *, succeeded: bool = False) -> None:
        seat, history, since = self._seat, self._history, self._since
        if seat.times[self._cell] != since or not seat.keys[self._cell]:
            return  # It has ended before, or its request has.
        seat.keys[self._cell] = 0
        if since < 0:
            return
        now = time.monotonic()
        if now - since > self._limit:
            history.late_at = now
        else:
            history.on_time_at = now
            if self.is_probe:
                history.healed_at = since
        if succeeded:
            _learn(history, now - since, now)

    __del__ = end


def _overdue_after(history: "History") -> float:
    least = LEAST_OVERDUE if history.successes >= KNOWN_AFTER else UNKNOWN_OVERDUE
    return max(least, OVERDUE_FACTOR * float(history.usual))


def _allowed(workers: int, share: float) -> int:
    return max(1, int(workers * share + 1e-9))


def _learn(history: "History", took: float, now: float) -> None:
    """Follow the 99th percentile: it is steady when one call in a hundred takes longer.

    It begins at the slowest of the first calls, which are often slow only because they are first.
    So it falls faster until there have been many.
    """
    history.successes += 1
    if history.successes <= KNOWN_AFTER:
        history.usual = max(history.usual, took)
    elif took <= history.usual:
        history.usual = max(took, history.usual * (1 - max(0.002, 2 / history.successes)))
    elif not history.refused_at or now - history.refused_at > _RESUME_LEARNING:
        history.usual = max(history.usual, LEAST_OVERDUE / 100) * 1.2
