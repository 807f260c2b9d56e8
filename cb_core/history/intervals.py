"""Stretches of time, such as those for which a circuit was open."""

from collections.abc import Iterable, Sequence

Interval = tuple[float, float]

OPEN = "open"  # The circuit was not closed.
FORCED = "forced"  # An operator had forced it open.
PASSING = "passing"  # It was forced closed or in shadow mode, so nothing was refused.
KINDS = (OPEN, FORCED, PASSING)
MOST = 500  # Of each kind, for each breaker.


def joined(spans: Iterable[Interval]) -> list[Interval]:
    """Join those that overlap, so that reporting an interval twice does no harm."""
    result: list[Interval] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        elif end > start:
            result.append((start, end))
    return result


def without(interval: Interval, holes: Sequence[Interval]) -> list[Interval]:
    """Cut the holes, which must be joined, out of an interval."""
    (start, end), parts = interval, []
    for hole_start, hole_end in holes:
        if hole_start < end and hole_end > start:
            parts.append((start, hole_start))
            start = hole_end
    return joined([*parts, (start, end)])


def seconds(spans: Iterable[Interval], since: float, until: float) -> float:
    return sum(max(0.0, min(end, until) - max(start, since)) for start, end in joined(spans))
