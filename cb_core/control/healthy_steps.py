"""Split a breaker's history into the steps in which it was healthy and those of its incidents."""

from collections.abc import Callable, Iterable, Sequence
from math import inf
from statistics import median
from typing import NamedTuple

from cb_core.circuit import latency
from cb_core.circuit.window import Counts, added

_STEP_CALLS = 100  # Quiet steps are joined until they hold this many.
# A step stands out if its bad calls are this many times the usual, and too many to be chance.
_FACTOR, _LEAST_BAD, _LEAST_SHARE = 3, 5, 0.005
# Slowness is no incident if it fills this share of the time, or has now lasted this long.
_USUAL_SHARE, _NEW_NORMAL_SECONDS = 0.2, 3600


class Step(NamedTuple):
    """The calls of a minute, an hour or a day, or of several of those."""

    seconds: float
    counts: Counts
    latency: latency.Histogram

    @classmethod
    def total(cls, steps: Sequence["Step"]) -> "Step":
        durations = latency.merged(step.latency for step in steps)
        return cls(sum(s.seconds for s in steps), added(s.counts for s in steps), durations)

    @property
    def failure_share(self) -> float:
        return self.counts.failures / (self.counts.calls or 1)

    def share_over(self, seconds: float) -> float:
        """Return the share of the calls that took longer, or may have."""
        over = sum(count for bucket, count in self.latency.items() if _end(bucket) > seconds)
        return over / (sum(self.latency.values()) or 1)

    def within(self, share: float) -> float:
        """Return a time within which this share of the calls ended."""
        middle = latency.quantile(self.latency, share) or 0.0
        return float(middle * 10 ** (0.5 / latency.PER_DECADE))


def split(history: Iterable[Step]) -> tuple[list[Step], list[Step]]:
    """Take steps, oldest first. Return the healthy ones, and the rest."""
    steps = _joined(history)
    if not steps:
        return [], []
    limit = _FACTOR * median(step.within(0.99) for step in steps)
    failing = _standing_out(steps, lambda step: step.failure_share)
    slow = _standing_out(steps, lambda step: step.share_over(limit)) - failing
    times = [
        step.seconds * step.share_over(limit) * (number in slow)
        for number, step in enumerate(steps)
    ]
    last_healthy = max(set(range(len(steps))) - slow - failing, default=-1)
    is_usual = sum(times) > _USUAL_SHARE * sum(step.seconds for step in steps)
    # Or a dependency that has become slower for good would get a timeout that no call meets.
    is_lasting = sum(steps[n].seconds for n in slow if n > last_healthy) >= _NEW_NORMAL_SECONDS
    troubled = failing if is_usual or is_lasting else failing | slow
    healthy = [step for number, step in enumerate(steps) if number not in troubled]
    return healthy, [steps[number] for number in sorted(troubled)]


def _joined(history: Iterable[Step]) -> list[Step]:
    steps: list[Step] = []
    for step in history:
        if step.counts.calls and steps and steps[-1].counts.calls < _STEP_CALLS:
            steps[-1] = Step.total([steps[-1], step])
        elif step.counts.calls:
            steps.append(step)
    return steps


def _standing_out(steps: Sequence[Step], bad_share: Callable[[Step], float]) -> set[int]:
    shares = list(map(bad_share, steps))
    usual = median(shares)
    return {
        number
        for number, (step, share) in enumerate(zip(steps, shares, strict=True))
        if share >= max(_LEAST_SHARE, _FACTOR * usual + _LEAST_BAD / step.counts.calls)
    }


def _end(bucket: int) -> float:
    return latency.EDGES[bucket] if bucket < len(latency.EDGES) else inf
