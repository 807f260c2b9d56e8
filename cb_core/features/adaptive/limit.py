"""The rule of adaptive control. It is pure, like the state machine, and judges a step at a time.

1. Replies that are slower than usual are only a suspicion, since the mix of calls changes too.
   Nothing is refused unless they keep getting slower, or many time out.
2. Then it tests: it lets fewer calls run at once. If load is the cause, replies get quicker.
3. While that helps, it holds the latency at an aim: fewer calls above it, and more below it.
4. If it does not help, the limit ends, and the slower replies are accepted. The limit also ends
   once it has nothing to refuse.
"""

from collections.abc import Sequence
from math import exp, sqrt
from typing import NamedTuple

SLOW = 2.0  # Times the usual latency. More is a suspicion.
QUEUED = 5.0  # Times the usual latency. A queue that long keeps the dependency busy, so is the aim.
CHANGE = 1.1  # The least factor that counts as a rise in latency, or by which a limit grows.
RISES = 3  # A change of mix shows as two: in the step that it falls in, and in the next.
CROWD = 10  # Calls at once. Fewer are limited only if they keep timing out.
MANY_TIMEOUTS = 0.25  # As a share of the calls.
CUT = 0.75  # Of the calls that were running, a test allows this share.
DEEP_CUT = 0.5  # The least that a cut leaves once cutting has helped,
DEEPEST_CUT = 0.25  # and while calls time out.
PATIENCE = 4  # So many useless steps in a row end a limit, and half as many a test.
ENOUGH = 20  # Calls for a step. Under a limit they are scarce, and half as many must do.
FEW = 5  # Calls for a step, if they have timed out or have taken long to come.
MEMORY = 120.0  # Seconds over which a change becomes usual.
FORGOTTEN = 60.0  # A limit ends after this long without enough calls to judge.
# The share of a pause that is kept, by the steps in a row that have seen no queue. One such step
# may be chance, but several mean that the dependency has recovered.
PAUSE_KEPT = (1.0, 0.9, 0.6, 0.3)


class Load(NamedTuple):
    """The calls of one step. Each field adds up, over time and over workers.

    Quick failures are left out. They hold nothing up, and are the circuit's to judge.
    """

    good: int = 0
    failed: int = 0
    seconds: float = 0.0  # The durations of both kinds,
    squares: float = 0.0  # their squares,
    failed_seconds: float = 0.0  # and the durations of the failures alone.
    admitted: int = 0  # These two are counted only under a limit.
    refused: int = 0

    @classmethod
    def of(cls, good: Sequence[float], failed: Sequence[float] = ()) -> "Load":
        durations = [*good, *failed]
        squares = sum(each * each for each in durations)
        return cls(len(good), len(failed), sum(durations), squares, sum(failed))

    def plus(self, other: "Load") -> "Load":
        return Load._make(own + more for own, more in zip(self, other, strict=True))

    @property
    def calls(self) -> int:
        return self.good + self.failed

    @property
    def latency(self) -> float:
        """The mean. Under a millisecond, it would be mostly our own process's."""
        return max(self.seconds / max(self.calls, 1), 0.001)

    @property
    def cost(self) -> float:
        """The seconds spent for each good reply. Unlike the latency, no timeout caps it."""
        return self.seconds / max(self.good, 1)

    @property
    def doubt(self) -> float:
        """How far chance may have moved the mean: two standard errors."""
        return 2 * sqrt(max(self.squares / self.calls - self.latency**2, 0) / self.calls)

    @property
    def timeout(self) -> float:
        """How long callers wait, if many of them gave up. Otherwise 0.

        Errors that have nothing to do with waiting take no longer than the successes do.
        """
        if self.failed < max(FEW, MANY_TIMEOUTS * self.calls):
            return 0.0
        waited = self.failed_seconds / self.failed
        by_chance = 1.5 * self.doubt * sqrt(self.good / self.failed)  # Three standard errors.
        return waited if self.is_lost or waited > self.latency + by_chance else 0.0

    @property
    def is_lost(self) -> bool:
        """Tell whether nearly all the calls failed."""
        return self.failed > FEW * self.good


class Limit(NamedTuple):
    """All that is known of a dependency."""

    usual: float = 0.0  # Its latency. 0: not known yet.
    latency: float = 0.0  # In the last step. 0: there was no suspicion, and no limit.
    mark: float = 0.0  # The latency that a rise must pass, or that a cut must get under.
    streak: int = 0  # Rises past the mark, or under a limit the useless steps in a row.
    has_timed_out: bool = False  # In the last step, though no test has begun.

    at_once: float = 0.0  # Calls that each worker may run. 0: there is no limit.
    pause: float = 0.0  # Seconds between a worker's calls, if even one at once is too many.
    aim: float = 0.0  # The latency that the limit holds.
    has_helped: bool = False  # Until it has, the limit is only a test.
    quick_steps: int = 0  # In a row, that have seen no queue.
    admitted: float = 1.0  # The share of the latest calls that got through.

    @property
    def is_refusing(self) -> bool:
        return self.admitted < 1

    @property
    def reason(self) -> str:
        if not self.is_refusing:
            return ""
        if self.quick_steps:
            return "replies are quick again, and it is sending more"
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
        is_forgotten = limit.latency and seconds > FORGOTTEN + QUEUED * limit.latency
        return limit.lifted() if is_forgotten else None
    if not limit.usual:
        return Limit(load.latency)
    limit = _adjust(limit, load) if limit.at_once else _watch(limit, load, seconds, workers)
    # With longer pauses, there would be times when no worker has a call running.
    return limit._replace(pause=min(limit.pause, (workers - 1) * limit.latency))


def _is_enough(limit: Limit, load: Load, seconds: float) -> bool:
    """Tell whether the step has had enough calls, and enough time for a change to show."""
    if load.timeout:
        return True
    if not limit.at_once:
        return load.calls >= ENOUGH and seconds >= load.latency / 2
    # The quick replies come back first, so a test that was judged early would seem to help.
    wait = max(load.latency, limit.usual) if limit.has_helped else 2 * limit.latency
    if load.latency > limit.aim:
        wait += limit.pause  # The last cut shows only once the workers have taken their pauses.
    return seconds >= wait and load.calls >= (ENOUGH / 2 if seconds < 4 * wait else FEW)


def _watch(limit: Limit, load: Load, seconds: float, workers: int) -> Limit:
    """There is no limit. Learn what is usual, and begin a test if a queue seems to be growing."""
    usual, latency, running = limit.usual, load.latency, load.seconds / seconds
    if not load.timeout:
        usual *= (latency / usual) ** (1 - exp(-seconds / MEMORY))
    if not limit.is_slow(latency):
        return Limit(usual)

    mark, rises = limit.mark, limit.streak
    has_risen = latency - load.doubt > CHANGE * mark
    if has_risen:
        mark, rises = latency + load.doubt, rises + 1
    is_growing = has_risen and rises >= RISES and latency > QUEUED * usual
    if running >= CROWD:
        must_test = is_growing or load.timeout > 0
    else:  # One long call can make a few others time out, and that passes by itself.
        must_test = load.timeout > 0 and limit.has_timed_out and running > 1
    if not must_test:
        return Limit(usual, latency, mark, rises, has_timed_out=load.timeout > 0)
    at_once, aim = max(running / workers, 1), _aim(usual, load) or QUEUED * usual
    return _cut(Limit(usual, latency, load.cost - load.doubt, at_once=at_once, aim=aim), load)


def _adjust(limit: Limit, load: Load) -> Limit:
    """There is a limit. Move it toward the aim."""
    admitted = load.admitted / (load.admitted + load.refused) if load.refused else 1.0
    if limit.is_refusing:  # One step is a small sample, and may refuse nothing by chance.
        admitted = (admitted + limit.admitted) / 2
    aim = _aim(limit.usual, load) or limit.aim
    limit = limit._replace(latency=load.latency, aim=aim, admitted=admitted)
    is_too_much = limit.latency > limit.aim or load.timeout
    return _tighten(limit, load) if is_too_much else _loosen(limit, load)


def _aim(usual: float, load: Load) -> float:
    """Return half of the callers' timeout, within reason, or 0 if it has not shown itself."""
    return min(load.timeout / 2, 2 * QUEUED * usual)


def _tighten(limit: Limit, load: Load) -> Limit:
    """Replies are slower than the aim, or time out. Cut again, unless cutting does not help."""
    limit = limit._replace(quick_steps=0)
    # With no mark, this is the first cut since the aim was met. And while nearly all calls time
    # out, the latency cannot show a gain, but refusing loses little.
    if not limit.mark or load.is_lost:
        limit = limit._replace(mark=load.cost, streak=0)
    elif load.refused and load.cost + load.doubt < limit.mark:
        limit = limit._replace(has_helped=True, streak=0)
    elif limit.has_helped:
        limit = limit._replace(streak=limit.streak + 1)
    else:  # The queue was still growing when the test began, so it may be longer than it seemed.
        mark = max(limit.mark, load.cost)
        limit = limit._replace(mark=mark, streak=limit.streak + 1)
    if limit.streak >= (PATIENCE if limit.has_helped else PATIENCE / 2):
        # Slower replies than these stay suspect, in case the test was wrong. But timeouts that
        # come at any load must not start one test after another.
        return Limit(usual=limit.latency if load.timeout else limit.latency / SLOW)
    return _cut(limit, load)


def _cut(limit: Limit, load: Load) -> Limit:
    """Send a little less, or far less where that is known to help or to lose little."""
    factor = min(CUT, max(load.good / load.calls, DEEPEST_CUT)) if load.timeout else CUT
    if limit.has_helped and not limit.streak:
        factor = min(factor, max(limit.aim / limit.latency, DEEP_CUT))
    # The wait in a queue would fall by the whole factor. Half of that fall will do as evidence.
    return _scaled(limit._replace(mark=limit.mark * sqrt(factor)), factor)


def _loosen(limit: Limit, load: Load) -> Limit:
    """Replies are as quick as the aim. Send more, or end a limit that refuses nothing."""
    limit = limit._replace(
        mark=0.0,
        has_helped=True,
        streak=0 if load.refused else limit.streak + 1,
        quick_steps=0 if limit.is_slow(limit.latency) else limit.quick_steps + 1,
    )
    if not load.refused:
        return limit if limit.streak < PATIENCE else limit.lifted()
    kept = PAUSE_KEPT[min(limit.quick_steps, len(PAUSE_KEPT) - 1)]
    limit = limit._replace(pause=limit.pause * kept)
    return _scaled(limit, max(sqrt(limit.aim / limit.latency), CHANGE))


def _scaled(limit: Limit, factor: float) -> Limit:
    """Let `factor` times as many calls run, and so wait in the dependency's queue.

    A worker cannot run less than one call. From there on, it pauses between its calls for the time
    that is to come off their latency.
    """
    at_once = limit.at_once * factor
    if at_once >= 1 and not limit.pause:
        return limit._replace(at_once=at_once)
    return limit._replace(at_once=1.0, pause=max(limit.pause + (1 - at_once) * limit.latency, 0))
