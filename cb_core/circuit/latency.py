"""Durations in fixed buckets, which add up across workers and across time."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import inf

Histogram = Mapping[int, int]  # A bucket's number, and the calls in it.

PER_DECADE = 20  # So a bucket's middle is within 6% of all that it holds.
EDGES = [10 ** (step / PER_DECADE - 4) for step in range(7 * PER_DECADE + 1)]  # 0.1 ms to 1,000 s
# From a batch this long, one in so many is looked at, which keeps a busy breaker's calls cheap.
# They are primes, so as not to fall in with a pattern in the calls.
_STRIDES = ((1000, 53), (256, 11))

_bucket = partial(bisect_left, EDGES)


def histogram(durations: Sequence[float]) -> Histogram:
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


def add(total: dict[int, int], more: Histogram) -> None:
    for bucket, count in more.items():
        total[bucket] = total.get(bucket, 0) + count


def merged(histograms: Iterable[Histogram]) -> dict[int, int]:
    total: dict[int, int] = {}
    for more in histograms:
        add(total, more)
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
        add(self._present, more)

    def all(self) -> dict[int, int]:
        return merged((self._before, self._present))
