"""The availability report's arithmetic. The manual says in words how each figure is computed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from cb_core.circuit.counts import Counts
from cb_core.errors import ConfigError
from cb_core.features.history import layout
from cb_core.features.history.layout import DAYS, TIERS, Interval, IntervalsByKind, Tier
from cb_core.fleet import records
from cb_core.fleet.codec import utc


class Period(NamedTuple):
    """Whole steps of one tier. The last may still be running."""

    tier: Tier
    numbers: range

    @classmethod
    def ending(cls, until: float | None, seconds: float, now: float) -> "Period":
        """Choose the finest steps that are still kept for all of it."""
        for tier in TIERS:
            last = tier.number(now)
            if until is not None:
                last = min(last, math.ceil(until / tier.step) - 1)
            first = last + 1 - math.ceil(seconds / tier.step - 1e-9)
            if first >= tier.number(now) - tier.steps_kept:
                return cls(tier, range(first, last + 1))
        raise ConfigError(
            f"The history is kept for {DAYS.steps_kept} days, so choose a later start."
        )

    @property
    def partitions(self) -> list[str]:
        return list(map(self.tier.partition, self.numbers))

    @property
    def since(self) -> float:
        return self.numbers.start * self.tier.step

    @property
    def until(self) -> float:
        return self.numbers.stop * self.tier.step


@dataclass(frozen=True, slots=True)
class Availability:
    """One breaker over one period. A share is None if there were no calls."""

    name: str
    since: datetime
    until: datetime
    calls: int  # As callers made them: a call, its retries and its replays are one.
    failed: int
    shed: int  # Of `failed`.
    availability: float | None
    availability_with_fallbacks: float | None
    objective: float
    budget_left: float | None  # A share of the error budget. Below 0, it is overspent.
    minutes_open: float
    minutes_forced_open: float  # Of `minutes_open`.
    minutes_allowed: float
    incidents: int
    mean_time_to_recover: float | None  # Seconds.
    is_complete: bool  # False: it opened so often that the earliest times are no longer kept.
    shadow_rejections: int = 0  # Of `calls`, those that shadow mode would have refused.
    injected: int = 0  # Failures and refusals that rehearsals caused. They are not in `calls`.
    throttled: int = 0  # Attempts that got a 429. A call that ended with one is in `failed`.


def assess(
    name: str, period: Period, objective: float, counts: Counts, times: IntervalsByKind, now: float
) -> Availability:
    """`times` must include the intervals that are still going on, as ending at `now`."""
    since, until = period.since, period.until
    passing = layout.join_intervals(times[records.PASSING])
    forced = layout.join_intervals(times[records.FORCED])
    outages = [
        (interval, parts)
        for interval in layout.join_intervals(times[records.OPEN])
        if _seconds_within(parts := _without(interval, passing), since, until)
    ]
    refusing = [*forced, *(part for _, parts in outages for part in parts)]
    recoveries = [
        _seconds_within(parts, -math.inf, math.inf)
        for (_, end), parts in outages
        if end <= until and end < now
    ]
    injected = min(counts.injected, counts.bad)
    failed = counts.bad - injected
    calls = counts.served + failed
    answered = counts.served + min(counts.fallbacks - counts.injected_fallbacks, failed)
    return Availability(
        name=name,
        since=utc(since),
        until=utc(until),
        calls=calls,
        failed=failed,
        shed=min(counts.shed, failed),
        availability=counts.served / calls if calls else None,
        availability_with_fallbacks=answered / calls if calls else None,
        objective=objective,
        budget_left=round(1 - failed / calls / (1 - objective), 9) if calls else None,
        minutes_open=_seconds_within(refusing, since, until) / 60,
        minutes_forced_open=_seconds_within(forced, since, until) / 60,
        minutes_allowed=round((1 - objective) * (until - since) / 60, 9),
        incidents=len(outages),
        mean_time_to_recover=sum(recoveries) / len(recoveries) if recoveries else None,
        is_complete=not any(
            len(each) >= layout.MOST_INTERVALS and min(each)[0] > since for each in times.values()
        ),
        shadow_rejections=counts.shadowed,
        injected=injected,
        throttled=counts.throttled,
    )


def _without(interval: Interval, holes: Sequence[Interval]) -> list[Interval]:
    """Cut the holes, which must be joined, out of an interval."""
    (start, end), parts = interval, []
    for hole_start, hole_end in holes:
        if hole_start < end and hole_end > start:
            parts.append((start, hole_start))
            start = hole_end
    return layout.join_intervals([*parts, (start, end)])


def _seconds_within(spans: Iterable[Interval], since: float, until: float) -> float:
    joined = layout.join_intervals(spans)
    return sum(max(0.0, min(end, until) - max(start, since)) for start, end in joined)
