"""The rule of adaptive control. It is pure, like the state machine, and judges a step at a time.

1. Replies that are slower than usual are only a suspicion, since the mix of calls changes too.
   Nothing is refused unless they keep getting slower, or many time out.
2. Then it tests: it lets fewer calls run at once. If load is the cause, replies get quicker.
3. While that helps, it holds the latency at an aim: fewer calls above it, and more below it.
4. If it does not help, the limit ends, and the new latency is the usual one. The limit also ends
   once it has nothing to refuse.
"""

from collections.abc import Sequence
from math import exp, inf, sqrt
from typing import NamedTuple

SLOW = 2.0  # Times the usual latency. More is a suspicion, and a failure this slow is a timeout.
QUEUED = 4.0  # Times the usual latency. A queue that long keeps the dependency busy, so is the aim.
MANY_TIMEOUTS = 0.25  # As a share of the calls.
CROWD = 10  # Calls at once. Fewer are limited only if they time out.
RISES = 3  # A change of mix shows as two: in the step that it falls in, and in the next.
CUT = 0.75  # Of the calls that were running, a test allows this share.
CHANGE = 1.1  # Two latencies that differ by a smaller factor count as the same.
PATIENCE = 4  # Steps in a row that do not help, or that refuse nothing, end a limit.
ENOUGH = 20  # Calls for a step. A quarter of them will do when they take long to come.
MEMORY = 120.0  # Seconds over which a change becomes usual, or a limit without calls is forgotten.


class Load(NamedTuple):
    """The calls of one step. Each field adds up, over time and over workers.

    Quick failures are left out. They hold nothing up, and are the circuit's to judge.
    """

    good: int = 0
    timeouts: int = 0
    seconds: float = 0.0  # The durations of both kinds,
    squares: float = 0.0  # their squares,
    lost_seconds: float = 0.0  # and those of the timeouts alone.
    admitted: int = 0  # These two are counted only under a limit.
    refused: int = 0

    @classmethod
    def of(cls, good: Sequence[float], timeouts: Sequence[float] = ()) -> "Load":
        durations = [*good, *timeouts]
        squares = sum(each * each for each in durations)
        return cls(len(good), len(timeouts), sum(durations), squares, sum(timeouts))

    def plus(self, other: "Load") -> "Load":
        return Load._make(own + more for own, more in zip(self, other, strict=True))

    @property
    def calls(self) -> int:
        return self.good + self.timeouts

    @property
    def latency(self) -> float:
        """The mean. Under a millisecond, it would be mostly our own process's."""
        return max(self.seconds / max(self.calls, 1), 0.001)

    @property
    def doubt(self) -> float:
        """How far chance may have moved the mean: two standard errors."""
        return 2 * sqrt(max(self.squares / self.calls - self.latency**2, 0) / self.calls)

    @property
    def times_out(self) -> bool:
        return self.timeouts > MANY_TIMEOUTS * self.calls


class Limit(NamedTuple):
    """All that is known of a dependency."""

    usual: float = 0.0  # Its latency. 0: not known yet.
    latency: float = 0.0  # In the last step.
    mark: float = 0.0  # The latency to beat: the highest so far, or under a limit the lowest.
    streak: int = 0  # Rises past the mark, or under a limit the steps that were of no use.
    at_once: float = 0.0  # Calls that each worker may run. 0: there is no limit.
    pause: float = 0.0  # Seconds between a worker's calls, if even one at once is too many.
    aim: float = 0.0  # The latency that the limit holds.
    has_helped: bool = False  # Until it has, the limit is only a test.
    admitted: float = 1.0  # The share of the last step's calls that got through.

    @property
    def is_refusing(self) -> bool:
        return self.admitted < 1

    @property
    def reason(self) -> str:
        if not self.is_refusing:
            return ""
        return f"replies take {_seconds(self.latency)} s, usually {_seconds(self.usual)} s"

    def is_slow(self, latency: float) -> bool:
        return 0 < SLOW * self.usual < latency

    def lifted(self) -> "Limit":
        return Limit(self.usual)


def _seconds(value: float) -> str:
    return f"{value:.2g}" if value < 10 else f"{value:.0f}"


def decide(limit: Limit, load: Load, seconds: float, workers: int = 1) -> Limit | None:
    """Judge the calls of the last `seconds`, or return None if the step must go on."""
    if not _is_enough(limit, load, seconds):
        is_forgotten = limit.at_once and seconds > MEMORY / 2 + QUEUED * limit.latency
        return limit.lifted() if is_forgotten else None
    if not limit.usual:
        return Limit(load.latency)
    if limit.at_once:
        return _adjust(limit, load)
    return _watch(limit, load, seconds, workers)


def _is_enough(limit: Limit, load: Load, seconds: float) -> bool:
    """A change takes one latency to show."""
    is_urgent = limit.at_once or load.times_out
    needed = ENOUGH / 4 if is_urgent and seconds > 2 * load.latency else ENOUGH
    return load.calls >= needed and (load.times_out or seconds >= load.latency + limit.pause)


def _watch(limit: Limit, load: Load, seconds: float, workers: int) -> Limit:
    """There is no limit. Learn what is usual, and begin a test if a queue seems to be growing."""
    latency, running = load.latency, load.seconds / seconds
    usual = limit.usual
    if not load.times_out:
        usual *= (latency / usual) ** (1 - exp(-seconds / MEMORY))
    if not limit.is_slow(latency):
        return Limit(usual)

    mark, rises = limit.mark, limit.streak
    if latency - load.doubt > CHANGE * mark:
        mark, rises = latency + load.doubt, rises + 1
    is_growing = rises >= RISES and rises > limit.streak and latency > QUEUED * usual
    if (is_growing and running >= CROWD) or (load.times_out and running > 1):
        at_once, aim = max(running / workers, 1), _aim(QUEUED * usual, load)
        test = Limit(usual, latency, latency, at_once=at_once, aim=aim)
        return _scaled(test, _cut(test, load))
    return Limit(usual, latency, mark, rises)


def _adjust(limit: Limit, load: Load) -> Limit:
    """There is a limit. Move it toward the aim, or end it if it is of no use."""
    admitted = load.admitted / (load.admitted + load.refused) if load.refused else 1.0
    had_a_queue = limit.is_slow(limit.latency)
    limit = limit._replace(latency=load.latency, aim=_aim(limit.aim, load), admitted=admitted)
    if limit.latency > limit.aim:
        return _tighten(limit, load)
    limit = limit._replace(mark=100 * limit.aim, has_helped=True)
    if not limit.is_refusing:
        streak = limit.streak + 1
        return limit._replace(streak=streak) if streak < PATIENCE else limit.lifted()
    if not (had_a_queue or limit.is_slow(limit.latency)):
        limit = limit._replace(pause=limit.pause / 2)
    return _scaled(limit._replace(streak=0), max(sqrt(limit.aim / limit.latency), CHANGE))


def _tighten(limit: Limit, load: Load) -> Limit:
    # While most calls time out, the latency cannot show a gain, and refusing loses little.
    if limit.latency * CHANGE < limit.mark or load.timeouts > load.good:
        limit = limit._replace(mark=limit.latency, streak=0, has_helped=True)
    elif limit.streak + 1 < (PATIENCE if limit.has_helped else PATIENCE / 2):
        limit = limit._replace(streak=limit.streak + 1)
    else:
        return Limit(limit.latency)
    return _scaled(limit, _cut(limit, load))


def _scaled(limit: Limit, factor: float) -> Limit:
    """Let `factor` times as many calls run, and so wait in the dependency's queue.

    A worker cannot run less than one call. From there on, it pauses between its calls for the time
    that is to come off their latency.
    """
    at_once = limit.at_once * factor
    if at_once >= 1 and not limit.pause:
        return limit._replace(at_once=at_once)
    return limit._replace(at_once=1, pause=max(limit.pause + (1 - at_once) * limit.latency, 0))


def _cut(limit: Limit, load: Load) -> float:
    """A test cuts a little. The more calls time out, the less a deep cut can lose."""
    if load.times_out:
        return min(max(load.good / load.calls, 1 / 4), 1 / 2)
    return min(max(limit.aim / limit.latency, 1 / 2), CUT) if limit.has_helped else CUT


def _aim(aim: float, load: Load) -> float:
    """Stay well under the callers' timeout, once it has shown itself."""
    return min(aim, load.lost_seconds / load.timeouts / 2) if load.times_out else aim
