"""What adaptive control sees of the calls in a stretch of time, and what it knows as usual.

Latency is a geometric mean, which a heavy tail or a second mode moves little.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import exp, log, sqrt
from typing import NamedTuple

ENOUGH_TO_KNOW = 20  # Successes, before anything is usual.
_MEMORY = 600.0  # Seconds over which a harmless change becomes usual.
_SHORTEST = 0.001  # Below this, a duration is mostly our own process's.
_SAMPLE = 64  # Of a long batch, about so many durations are looked at.


class Usual(NamedTuple):
    calls: float = 0.0  # That it rests on. Old ones fade.
    latency: float = 0.0
    spread: float = 0.0  # The standard deviation of the durations' logarithms.
    mean: float = 0.0  # The plain mean, which says how long workers are held.
    longest: float = 0.0
    errors: float = 0.0  # As a share of the calls.
    rate: float = 0.0  # Calls a second.

    @property
    def is_known(self) -> bool:
        return self.calls >= ENOUGH_TO_KNOW and self.latency > 0


@dataclass(slots=True)
class Load:
    """Every field but `longest` adds up, over time and over workers."""

    offered: float = 0  # Calls that were asked for, admitted or not,
    low: float = 0
    critical: float = 0
    on_a_loop: float = 0  # and those of them that hold no worker while they wait.
    crowded: float = 0  # Refused because too many were running.
    good: float = 0
    failed: float = 0
    late: float = 0  # Failures that were slow. Quick ones say nothing of latency.
    logs: float = 0.0  # Of the durations of good and late calls,
    squares: float = 0.0
    held: float = 0.0  # and their sum.
    longest: float = 0.0

    @property
    def timed(self) -> float:
        return self.good + self.late

    @property
    def latency(self) -> float:
        return exp(min(self.logs / self.timed, 20)) if self.timed else 0.0

    @property
    def error_share(self) -> float:
        return self.failed / (self.good + self.failed or 1)

    @property
    def late_share(self) -> float:
        return self.late / (self.timed or 1)

    def add(self, other: "Load", weight: float = 1.0) -> None:
        longest = max(self.longest, other.longest)
        for name in FIELDS:
            setattr(self, name, getattr(self, name) + weight * getattr(other, name))
        self.longest = longest

    def count(self, good: Sequence[float], late: Sequence[float], quick_failures: int) -> None:
        self.good += len(good)
        self.late += len(late)
        self.failed += len(late) + quick_failures
        if durations := [*good, *late]:
            sample = durations[:: len(durations) // _SAMPLE | 1]
            logs, weight = (
                [log(max(each, _SHORTEST)) for each in sample],
                len(durations) / len(sample),
            )
            self.logs += weight * sum(logs)
            self.squares += weight * sum(each * each for each in logs)
            self.held += sum(durations)
            self.longest = max(self.longest, *durations)

    def is_slower(self, latency: float, times: float, usual: Usual, sureness: float) -> bool:
        """Tell whether it is that many times slower, by `sureness` standard errors."""
        if not self.timed:
            return False
        doubt = sureness * max(usual.spread, 0.1) / sqrt(self.timed)
        return log(self.latency / latency) > log(times) + doubt

    def fails_more(self, share: float, sureness: float) -> bool:
        calls = self.good + self.failed
        return bool(calls) and self.error_share > share + sureness * sqrt(
            share * (1 - share) / calls
        )


FIELDS = [field.name for field in fields(Load)]


def learned(usual: Usual, load: Load, seconds: float) -> Usual:
    """Take in a stretch of calls that did no harm."""
    if not load.timed:
        return usual
    # Time without calls forgets nothing, and what is much quicker than usual shows an old incident.
    kept = max(usual.calls * exp(-seconds / _MEMORY), min(usual.calls, 5 * ENOUGH_TO_KNOW))
    if load.timed >= ENOUGH_TO_KNOW and load.latency < usual.latency / 4:
        kept = min(kept, load.timed)
    weight = load.timed / (kept + load.timed)

    def toward(old: float, new: float) -> float:
        return old + weight * (new - old)

    before = log(usual.latency or 1)
    centre = toward(before, load.logs / load.timed)
    square = toward(usual.spread**2 + before**2, load.squares / load.timed)
    rate = load.offered / seconds
    return Usual(
        calls=kept + load.timed,
        latency=exp(centre),
        spread=sqrt(max(square - centre**2, 0)),
        mean=toward(usual.mean, max(load.held / load.timed, _SHORTEST)),
        longest=max(usual.longest * exp(-seconds / (12 * _MEMORY)), load.longest),
        errors=toward(usual.errors, load.error_share),
        rate=usual.rate + max(weight, 1 - exp(-seconds / 30)) * (rate - usual.rate),
    )
