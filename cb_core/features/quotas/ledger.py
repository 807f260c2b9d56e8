"""One breaker's quota as the store keeps it, and how workers take permits from it.

A limit of 100 a second is 100 *slots*. A slot that is used is free again a period later, so no
period ever sees more than the limit, wherever it begins. A worker *leases* slots as permits, and
says at its next visit when it used each one. A busy worker also leases slots that will be free
within the next half second, which spares it a visit for each call.

Nothing here does I/O. Times are on the store's clock.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import ceil, exp, sqrt
from typing import Annotated, NamedTuple

from cb_core.circuit.rates import Rate
from cb_core.features.quotas import pace as paces
from cb_core.features.quotas.pace import Pace, Signal
from cb_core.fleet import codec
from cb_core.fleet.codec import Count, Number

# In seconds:
HORIZON = 0.5  # How far ahead slots are leased.
MARGIN = 0.025  # A slot rests this much longer than the period, since calls take time to arrive.
LATELY = 10.0  # Over which workers' shares of the demand are measured.
_UNSETTLED = 5.0  # After its end, a lease counts as used, since its holder has probably died.

LEVELS = 3  # Of priority, from low to critical.
_RESERVE = 0.1  # Of the demand of higher priorities, which a lower one must leave free.
_CUSHION = 1.5  # Standard deviations of a busy worker's calls, for which it gets permits at once.
STEPS = 200  # In a period, so that a page stays small whatever the limit.


class Visit(NamedTuple):
    """What one holder brings to the store, and asks of it. A holder has one priority."""

    holder: str
    level: int
    calls: int  # Since its last visit, whether or not they got a permit.
    used: Sequence[float]  # When it used each permit.
    returned: Sequence[float]  # From when each that it gives back could be used.
    kept: int  # Permits that it still has.
    waiting: Sequence[float]  # For each caller without a permit, the latest that it would take.
    per_second: float  # The calls that it expects, if it is busy.
    slack: float  # For how long after its last permit's time it may use them.
    signal: Signal | None = None

    @property
    def expected(self) -> int:
        """The permits that it needs beyond those for waiting callers."""
        calls = self.per_second * HORIZON
        return ceil(calls + _CUSHION * sqrt(calls))


class Grant(NamedTuple):
    permits: list[float]  # From when each can be used, in order.
    use_by: float
    next_free: float  # When one more of this priority could be had, as far as is known.
    is_short: bool  # It is less than was asked for.


@dataclass(slots=True)
class Ledger:
    at: float = 0.0
    # How many calls were made at each time. For `auto`, that is kept only to measure the rate.
    uses: list[tuple[Number, Count]] = field(default_factory=list)
    leases: dict[str, tuple[Number, Count]] = field(default_factory=dict)  # Until when, how many.
    # Counts of calls, which fade: over a period for each priority, and `LATELY` for all.
    demand: tuple[Number, Number, Number] = (0.0, 0.0, 0.0)
    lately: float = 0.0
    pace: Annotated[Pace, codec.nested(Pace)] = Pace()  # noqa: RUF009

    def in_use(self, rate: Rate, now: float) -> int:
        """Count the slots that are not free."""
        since = now - rate.period - MARGIN
        return sum(count for at, count in (*self.uses, *self.leases.values()) if at > since)

    def soonest_turn(self, rate: Rate, ahead: int, unstored: Iterable[float], now: float) -> float:
        """Return a time before which no slot is left for a caller with so many ahead of it."""
        rest, (periods, place) = rate.period + MARGIN, divmod(ahead, rate.calls)
        uses = sorted([*self.uses, *((at, 1) for at in unstored)], reverse=True)
        later = rate.calls - place  # Its slot, and those that are free after it.
        for at, count in uses:
            if (later := later - count) <= 0:
                return max(now, at + rest) + periods * rest
        return now + periods * rest

    def share_used(self, rate: Rate | None, now: float) -> float | None:
        """Return the share of the quota that the last period has used. `auto` may have none."""
        if rate is None:
            return self.pace.share_used(now)
        used = self.in_use(rate, now)
        if rate.period < LATELY:  # Running leases would be much of that, so look before they began.
            end = now - HORIZON
            uses = (*self.uses, *self.leases.values())
            used = max(
                sum(count for at, count in uses if end - rate.period < at <= end),
                sum(count for at, count in self.uses if at > now - rate.period),
            )
        return min(1.0, used / rate.calls)

    def trade(self, visit: Visit, rate: Rate | None, now: float) -> Grant:
        """Settle the holder's lease, and give it a new one. A rate of None is `auto`."""
        self._count_demand(visit, rate.period if rate else 1.0, now)
        return self._trade_slots(visit, rate, now) if rate else self._trade_paced(visit, now)

    def _count_demand(self, visit: Visit, period: float, now: float) -> None:
        passed, self.at = max(0.0, now - self.at), now
        demand = [each * exp(-passed / period) for each in self.demand]
        demand[visit.level] += visit.calls
        low, normal, critical = (round(each, 2) for each in demand)
        self.demand = low, normal, critical
        self.lately = round(self.lately * exp(-passed / LATELY) + visit.calls, 2)

    def _trade_slots(self, visit: Visit, rate: Rate, now: float) -> Grant:
        rest, uses = rate.period + MARGIN, Counter(dict(self.uses))
        self.leases.pop(visit.holder, None)
        for holder, (use_by, count) in list(self.leases.items()):
            if not now - min(rest, _UNSETTLED) < use_by < now + _UNSETTLED:
                del self.leases[holder]
                uses[use_by] += count
        step = 0.001 if rate.calls <= STEPS else rate.period / STEPS
        uses.update(_rounded_up(visit.used, step))
        uses.update(_rounded_up((each - rest for each in visit.returned if each > now), 0.001))
        self.uses = _in_order(uses, now - rest - HORIZON, now + HORIZON + step)

        leased = visit.kept + sum(count for _, count in self.leases.values())
        coming = [(at + rest, count) for at, count in self.uses if at + rest > now]
        free = rate.calls - leased - sum(count for _, count in coming)
        grant, taken = self._grant(visit, rate.calls, rate.period, free, coming, now)
        left = Counter(dict(self.uses)) - Counter(round(each - rest, 4) for each in taken)
        self.uses = sorted(left.items())
        if held := visit.kept + len(grant.permits):
            self.leases[visit.holder] = round(grant.use_by, 4), held
        return grant._replace(next_free=min(grant.next_free, now + rest))

    def _trade_paced(self, visit: Visit, now: float) -> Grant:
        uses = Counter(dict(self.uses)) + Counter(_rounded_up(visit.used, paces.STEP))
        end = self.pace.hit_at if self.pace.is_paused else now
        self.uses, self.leases = _in_order(uses, end - paces.MEASURED, now + HORIZON), {}
        self.pace = pace = self.pace.after(visit.signal, len(visit.used), self.uses, now)
        per_second = pace.per_second(now)
        if per_second is None:  # It is paused, or has no limit.
            return Grant([], now + 2 * HORIZON, max(now, pace.paused_until), False)
        slots = pace.slots(visit.returned, now, now + HORIZON)
        past = bisect_right(slots.times, now)
        coming = [(at, 1) for at in slots.times[past:]]
        grant, taken = self._grant(visit, per_second, 1.0, past, coming, now)
        left = Counter(slots.times[len(grant.permits) - len(taken) :]) - Counter(taken)
        self.pace = pace._replace(unused=_in_steps(left.elements()), issued_until=slots.until)
        return grant._replace(next_free=min(grant.next_free, slots.until + 1 / per_second))

    def _grant(
        self,
        visit: Visit,
        limit: float,
        period: float,
        free: int,
        coming: Iterable[tuple[float, int]],
        now: float,
    ) -> tuple[Grant, list[float]]:
        """Choose among the slots that are free and those that will be. Also return the latter."""
        higher = sum(self.demand[visit.level + 1 :])
        needed = min(higher, limit)
        reserve = min(higher + 0.5, 1 + max(_CUSHION * sqrt(needed), _RESERVE * needed), limit / 2)
        free -= int(reserve)
        times, next_free = _soonest(coming, skip=max(0, -free), until=now + HORIZON)
        fair_share = min(1.0, max(0.0, limit - higher) / max(self.demand[visit.level], 1))
        is_shared = sum(self.demand[visit.level :]) > 1.2 * visit.per_second * period
        for_others = ceil(_CUSHION * sqrt(limit)) if is_shared else 0
        at_once, taken = _choose(visit, max(0, free), for_others, times, fair_share, now)

        permits = [now] * at_once + sorted(taken)
        last = now + HORIZON if visit.per_second else max([now, *taken])
        is_short = visit.kept + len(permits) < len(visit.waiting) + visit.expected
        next_free = now if free > at_once else times[0] if times else next_free
        return Grant(permits, last + visit.slack, next_free, is_short), taken


def _choose(
    visit: Visit, free: int, for_others: int, coming: list[float], fair_share: float, now: float
) -> tuple[int, list[float]]:
    """Return how many free slots the holder gets, and the slots that it takes out of `coming`.

    Only a waiting caller gets the last `for_others` free ones. A slot does nothing while it lies in
    a worker, so each expected call gets the last one that will be free by then. If those are
    scarce, the holder gets them for only its fair share of its calls.
    """
    at_once, taken = 0, []
    for latest in sorted(visit.waiting)[visit.kept :]:
        if at_once < free:
            at_once += 1
        elif coming and coming[0] <= latest:
            taken.append(coming.pop(0))
    credit, cushion = 0.5, visit.expected - visit.per_second * HORIZON
    for number in range(max(0, visit.kept - len(visit.waiting)), visit.expected):
        credit += fair_share * (number >= cushion)
        ready = bisect_right(coming, now + (number + 1 - cushion) / visit.per_second)
        if ready and credit >= 1:
            taken.append(coming.pop(ready - 1))
            credit -= 1
        elif at_once < free - for_others:
            at_once += 1
            credit = max(0.0, credit - 1)
    return at_once, taken


def _soonest(
    coming: Iterable[tuple[float, int]], *, skip: int, until: float
) -> tuple[list[float], float]:
    """List each slot's time up to `until`, without the first `skip`. Also return the next time."""
    times: list[float] = []
    for at, count in coming:
        skip, count = max(0, skip - count), count - skip
        if count > 0 and at > until:
            return times, at
        times += [at] * count
    return times, float("inf")


def _rounded_up(times: Iterable[float], step: float) -> Iterable[float]:
    return (round(ceil(each / step) * step, 4) for each in times)


def _in_steps(times: Iterable[float]) -> tuple[tuple[float, int], ...]:
    return tuple(sorted(Counter(_rounded_up(times, 0.005)).items()))


def _in_order(uses: Counter[float], since: float, latest: float) -> list[tuple[float, int]]:
    """A use can lie far ahead only if the store's clock has stepped back."""
    kept: Counter[float] = Counter()
    for at, count in uses.items():
        if at > since:
            kept[round(min(at, latest), 4)] += count
    return sorted(kept.items())
