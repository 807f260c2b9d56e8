"""Shapes for the pages' SVG. They are drawn here, so they need no script and no inline style."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from cb_core.circuit.counts import Counts, added, quantile
from cb_core.features.history.availability import Period
from cb_core.features.history.layout import (
    SPARK_MINUTES,
    SPARKS,
    Spark,
    Totals,
    read_page,
    read_spark,
)
from cb_core.operator.context import Operator

SPARK_HEIGHT = 20


def sparks(operator: Operator, names: Sequence[str]) -> dict[str, Spark]:
    return {page.name: read_page(page, read_spark) for page in operator.pages([SPARKS], names)}


def sparkline(spark: Spark, minute: int) -> tuple[str, str, str]:
    """Return the paths of the good and the bad calls, and what they show in words."""
    first = minute - SPARK_MINUTES + 1
    shown = [
        (at - first, good, max(0, bad))
        for at, (good, bad) in spark.items()
        if first <= at <= minute
    ]
    scale = SPARK_HEIGHT / max([1, *(good + bad for _, good, bad in shown)])
    all_calls = [
        f"M{x} 0v{int((good + bad) * scale) or 1}" for x, good, bad in shown if good or bad
    ]
    bad_calls = [f"M{x} 0v{max(2, int(bad * scale))}" for x, _, bad in shown if bad]
    good, bad = sum(each[1] for each in shown), sum(each[2] for each in shown)
    words = f"Last {SPARK_MINUTES} minutes: {good:,} good calls, {bad:,} failed or refused"
    return "".join(all_calls), "".join(bad_calls), words


class Step(NamedTuple):
    start: datetime
    counts: Counts
    bars: list[tuple[str, float, float]]  # Each outcome's kind, bottom and height, of 100.
    p50: float | None
    p99: float | None


class Charts(NamedTuple):
    steps: list[Step]
    unit: str
    total: Counts
    most_calls: int
    slowest: float
    lines: dict[str, str]  # The path of each percentile.


def charts(period: Period, series: Sequence[Totals]) -> Charts:
    # To its caller, a call that was refused further in was refused like any other.
    counts = [
        each._replace(
            calls=each.good + each.failures,
            throttled_calls=0,
            refused=each.refused + each.refused_inside + each.throttled,
        )
        for each in (totals.counts for totals in series)
    ]
    most = max(each.calls + each.refused for each in counts)
    steps = [
        Step(
            datetime.fromtimestamp(number * period.tier.step, UTC),
            each,
            _bars(each, most),
            quantile(totals.latency, 0.5),
            quantile(totals.latency, 0.99),
        )
        for number, totals, each in zip(period.numbers, series, counts, strict=True)
    ]
    slowest = max(step.p99 or 0 for step in steps)
    lines = {key: _line([getattr(step, key) for step in steps], slowest) for key in ("p99", "p50")}
    total = added(step.counts for step in steps)
    return Charts(steps, period.tier.unit, total, most, slowest, lines)


def _bars(counts: Counts, most: int) -> list[tuple[str, float, float]]:
    bars, bottom = [], 0.0
    outcomes = {"failed": counts.failures, "refused": counts.refused, "good": counts.good}
    for kind, count in outcomes.items():
        if count > 0:
            height = max(1.0, round(100 * count / most, 1))  # One failure must not be invisible.
            bars.append((kind, round(bottom, 1), height))
            bottom += height
    return bars


def _line(points: Sequence[float | None], most: float) -> str:
    """Break the line where there were no calls, and draw a lone point as a dot."""
    parts = []
    for x, point in enumerate(points):
        if point is not None:
            is_joined = x > 0 and points[x - 1] is not None
            place = f"{x + 0.5} {100 * point / most:.1f}"
            parts.append(f"L{place}" if is_joined else f"M{place}h0.01")
    return "".join(parts)
