"""What is counted of calls: their outcomes over a rolling window, and their durations."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import inf
from operator import add, sub
from typing import NamedTuple


class Counts(NamedTuple):
    calls: int = 0  # Successes and failures; ignored outcomes are in no count.
    failures: int = 0
    slow: int = 0
    refused: int = 0
    shadowed: int = 0  # Calls that shadow mode let through, and would have refused.
    seconds: float = 0.0  # Time spent in `calls`.
    full: int = 0  # Of `refused`, those that found no slot.
    timeouts: int = 0
    retries: int = 0
    fallbacks: int = 0
    shed: int = 0  # Of `refused`, those that a rule shed.
    hidden: int = 0  # Failures and refusals that no caller got: a retry followed, or a replay did.
    # Calls and refusals by priority. The rest were normal.
    low: int = 0
    critical: int = 0
    limited: int = 0  # Of `shed`, those that adaptive control refused.
    injected: int = 0  # Failures and refusals that a rehearsal caused,
    injected_refusals: int = 0  # the refusals among those,
    injected_fallbacks: int = 0  # and the fallbacks that answered meanwhile.
    replayed: int = 0  # Of the successes, those of parked calls, whose callers are counted already.
    refused_inside: int = 0  # Admitted, and then refused by a breaker or component inside the call.
    throttled: int = 0  # Answered with a 429 that is no failure,
    throttled_calls: int = 0  # and those of them that are in `calls`. A raised one is ignored.
    over_quota: int = 0  # Of `refused`, those that `rate_limit` refused.

    @property
    def attempts(self) -> int:
        return self.calls + self.refused + self.throttled - self.throttled_calls

    @property
    def good(self) -> int:
        return max(0, self.calls - self.failures - self.throttled_calls)

    @property
    def served(self) -> int:
        """The callers that got a good answer from the dependency."""
        return max(0, self.good - self.replayed)

    @property
    def bad(self) -> int:
        """The callers that got no good answer from the dependency."""
        refused = self.refused + self.refused_inside + self.throttled
        return max(0, self.failures + refused - self.hidden)

    def plus(self, other: "Counts") -> "Counts":
        return Counts._make(map(add, self, other))

    def minus(self, other: "Counts") -> "Counts":
        return Counts._make(map(sub, self, other))


def added(counts: Iterable[Counts]) -> Counts:
    return Counts._make(map(sum, zip(Counts(), *counts, strict=True)))


class Window(NamedTuple):
    """Buckets of counts, oldest first, each with the time at which it began. It is immutable.

    A bucket leaves whole when its first call does. So no call outstays the span, and some leave
    up to one bucket early.
    """

    buckets: tuple[tuple[float, Counts], ...] = ()
    total: Counts = Counts()

    def at(self, now: float, span: float) -> "Window":
        """Return what is still inside the span."""
        buckets, total = self
        while buckets and now - buckets[0][0] > span:
            total = total.minus(buckets[0][1])
            buckets = buckets[1:]
        if buckets is self.buckets:
            return self
        return Window(buckets, total) if buckets else Window()

    def add(self, counts: Counts, now: float, span: float, most_buckets: int = 60) -> "Window":
        buckets, total = self.at(now, span)
        if buckets and now - buckets[-1][0] < span / most_buckets:
            began, held = buckets[-1]
            buckets = (*buckets[:-1], (began, held.plus(counts)))
        else:
            buckets = (*buckets, (now, counts))
        return Window(buckets, total.plus(counts))


# Durations in fixed buckets, which add up across workers and across time.

Histogram = Mapping[int, int]  # A bucket's number, and the calls in it.

PER_DECADE = 20  # So a bucket's middle is within 6% of all that it holds.
EDGES = [10 ** (step / PER_DECADE - 4) for step in range(7 * PER_DECADE + 1)]  # 0.1 ms to 1,000 s
# From a batch this long, one in so many is looked at, which keeps a busy breaker's calls cheap.
# They are primes, so as not to fall in with a pattern in the calls.
_STRIDES = ((1000, 53), (256, 11))

_bucket = partial(bisect_left, EDGES)


def histogram_of(durations: Sequence[float]) -> Histogram:
    if len(durations) == 1:
        return {_bucket(durations[0]): 1}
    for least, stride in _STRIDES:
        if len(durations) >= least:
            sample = Counter(map(_bucket, durations[stride // 2 :: stride]))
            scaled = {bucket: count * stride for bucket, count in sample.items()}
            # The fullest bucket takes the rounding, so that every call is counted once.
            scaled[max(sample, key=sample.__getitem__)] += len(durations) - sum(scaled.values())
            return scaled
    return Counter(map(_bucket, durations))


def add_histogram(total: dict[int, int], more: Histogram) -> None:
    for bucket, count in more.items():
        total[bucket] = total.get(bucket, 0) + count


def merged_histograms(histograms: Iterable[Histogram]) -> dict[int, int]:
    total: dict[int, int] = {}
    for more in histograms:
        add_histogram(total, more)
    return total


def quantile(counts: Histogram, share: float) -> float | None:
    left = share * sum(counts.values())
    for bucket in sorted(counts):
        left -= counts[bucket]
        if left <= 0:
            return float(10 ** ((bucket - 0.5) / PER_DECADE - 4))
    return None


class Recent:
    """The last two periods that had calls. So a breaker whose calls are shed keeps its latency."""

    __slots__ = ("_before", "_ends", "_present")

    def __init__(self) -> None:
        self._before: dict[int, int] = {}
        self._present: dict[int, int] = {}
        self._ends = -inf

    def add(self, more: Histogram, now: float, period: float) -> None:
        if now >= self._ends:
            self._before, self._present, self._ends = self._present, {}, now + period
        add_histogram(self._present, more)

    def all(self) -> dict[int, int]:
        return merged_histograms((self._before, self._present))
