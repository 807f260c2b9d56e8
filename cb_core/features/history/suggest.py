"""Propose a breaker's thresholds from its history. Each leaves room above its healthy calls."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from statistics import median
from typing import NamedTuple

from cb_core.circuit.counts import (
    EDGES,
    PER_DECADE,
    Counts,
    Histogram,
    added,
    merged_histograms,
    quantile,
)
from cb_core.circuit.declaration import TIMEOUT
from cb_core.circuit.policy import Policy
from cb_core.features.history.layout import DAYS, HOURS, MINUTES
from cb_core.features.history.operations import catch_up, series
from cb_core.operator import wording
from cb_core.operator.context import Operator
from cb_core.operator.switches import may_tune
from cb_core.util.text import clean_name
from cb_core.util.values import show_duration, show_share
from cb_core.worker.status import Status

_STEP_CALLS = 100  # Quiet steps are joined until they hold this many.
# A step stands out if its bad calls are this many times the usual, and too many to be chance.
_FACTOR, _LEAST_BAD, _LEAST_SHARE = 3, 5, 0.005
# Slowness is no incident if it fills this share of the time, or has now lasted this long.
_USUAL_SHARE, _NEW_NORMAL_SECONDS = 0.2, 3600

_DAYS = 30
_LEAST_CALLS, _LEAST_SECONDS = 1000, 600  # With fewer calls there is no 99.9th percentile.
_TIMES = [round(n * 10**power, 3) for power in range(-2, 4) for n in (1, 1.5, 2, 3, 4, 5, 6, 8)]
# Below these, a pause of our own, or a few requests at once, would be taken for trouble.
_LEAST_SLOW_CALL, _LEAST_TIMEOUT, _LEAST_SLOTS = 0.1, 0.5, 10
_RATES = (0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9)
_BY_CHANCE = 1e-4  # How often a window of healthy calls may reach the failure rate.

Proposal = tuple[float, str]  # A value and its reason.


class Step(NamedTuple):
    """The calls of a minute, an hour or a day, or of several of those."""

    seconds: float
    counts: Counts
    latency: Histogram

    @classmethod
    def total(cls, steps: Sequence["Step"]) -> "Step":
        durations = merged_histograms(step.latency for step in steps)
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
        middle = quantile(self.latency, share) or 0.0
        return float(middle * 10 ** (0.5 / PER_DECADE))


def split(history: Iterable[Step]) -> tuple[list[Step], list[Step]]:
    """Take steps, oldest first. Return the healthy ones, and those of incidents."""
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
    return EDGES[bucket] if bucket < len(EDGES) else inf


@dataclass(frozen=True, slots=True)
class Suggestion:
    name: str
    summary: str  # What it rests on, or why nothing is proposed.
    fields: Mapping[str, float] = field(default_factory=dict)  # As `Policy` holds them.
    reasons: Mapping[str, str] = field(default_factory=dict)  # One for each of `fields`.
    needs_code: tuple[str, ...] = ()  # Of `fields`, those that `tune` would refuse.


def suggest(operator: Operator, name: str) -> Suggestion:
    """Propose `timeout`, `slow_call`, `failure_rate` and `max_concurrent`, with reasons."""
    name = clean_name(name)
    catch_up(operator)
    healthy, troubled = split(_steps(operator, name))
    good, bad = Step.total(healthy), Step.total(troubled)
    if good.counts.calls < _LEAST_CALLS or good.seconds < _LEAST_SECONDS:
        return Suggestion(
            name,
            f"Too little history to suggest anything: {good.counts.calls:,} calls in "
            f"{good.seconds / 60:,.0f} healthy min. It takes {_LEAST_CALLS:,} in "
            f"{_LEAST_SECONDS // 60} min, so let it run for longer.",
        )
    statuses, reports = operator.survey(name)
    status = next(iter(statuses), None)
    policy = status.policy if status else Policy(**operator.worker.context.defaults.policy)
    slow_call = _slow_call(healthy, troubled, policy)
    proposals = {
        TIMEOUT: _timeout(good, bad, slow_call[0]),
        "slow_call": slow_call,
        "failure_rate": _failure_rate(healthy, troubled, policy),
        "max_concurrent": _max_concurrent(healthy, troubled, policy, status),
    }
    made = {key: proposal for key, proposal in proposals.items() if proposal}
    reasons = {key: reason for key, (_, reason) in made.items()}
    needs_code = () if may_tune(operator.worker, name, reports[name], TIMEOUT) else (TIMEOUT,)
    if needs_code:
        reasons[TIMEOUT] += " It cannot be tuned until a call site has timeout= in its code."
    summary = f"From {good.counts.calls:,} calls in healthy times"
    summary += f" and {bad.counts.calls:,} around incidents." if bad.counts.calls else "."
    if "failure_rate" not in made:
        summary += " So many calls fail even then that no failure_rate is safe."
    fields = {key: value for key, (value, _) in made.items()}
    return Suggestion(name, summary, fields, reasons, needs_code)


def _steps(operator: Operator, name: str) -> list[Step]:
    """Read each stretch of time once, in the finest steps that are still kept of it."""
    now = operator.worker.store_time()
    hour = HOURS.number(now - MINUTES.step * MINUTES.steps_kept) + 1
    day = DAYS.number(now - HOURS.step * HOURS.steps_kept) + 1
    numbers = {
        DAYS: range(DAYS.number(now) - _DAYS, day),
        HOURS: range(HOURS.number(day * DAYS.step), hour),
        MINUTES: range(MINUTES.number(hour * HOURS.step), MINUTES.number(now) + 1),
    }
    lengths = {tier.partition(n): tier.step for tier, own in numbers.items() for n in own}
    totals = series(operator, name, list(lengths))
    return [
        Step(seconds, each.counts, each.latency)
        for seconds, each in zip(lengths.values(), totals, strict=True)
        if not each.counts.injected  # A rehearsal says nothing of the dependency.
    ]


def _times_from(least: float) -> list[float]:
    return [float(each) for each in _TIMES if each >= least]


def _timeout(good: Step, bad: Step, slow_call: float) -> Proposal:
    slowest = good.within(0.999)
    seconds = _times_from(max(2 * slowest, 1.5 * slow_call, _LEAST_TIMEOUT))[0]
    reason = (
        f"99.9% of healthy calls ended within {wording.span(slowest)}. "
        f"This would have cut short {wording.percent(good.share_over(seconds), 2)} of them"
    )
    cut = round(bad.share_over(seconds) * bad.counts.calls)
    return seconds, reason + (f", and {cut:,} calls in incidents." if cut else ".")


def _slow_call(healthy: Sequence[Step], troubled: Sequence[Step], policy: Policy) -> Proposal:
    usual, rate = Step.total(healthy).within(0.99), policy.slow_call_rate or 0.5
    times = _times_from(max(1.5 * usual, _LEAST_SLOW_CALL))
    # Its slowest hours must stay far from the share that opens the circuit, too.
    safe = (t for t in times if all(step.share_over(t) < rate / 4 for step in healthy))
    seconds = next(safe, times[0])
    reason = f"99% of healthy calls ended within {wording.span(usual)}. "
    if policy.slow_call_rate:
        reason += f"The circuit opens when {show_share(rate)} take over {show_duration(seconds)}."
    else:
        reason += "It opens the circuit only once slow_call_rate is set."
    worst = max((step.share_over(seconds) for step in troubled), default=0)
    if worst >= rate / 4:
        reason += f" In incidents, up to {wording.percent(worst, 0)} took that long."
    return seconds, reason


def _failure_rate(
    healthy: Sequence[Step], troubled: Sequence[Step], policy: Policy
) -> Proposal | None:
    usual, calls = Step.total(healthy).failure_share, policy.minimum_calls
    # The rule is first judged on `minimum_calls`, where chance counts for most.
    safe = (r for r in _RATES if r >= 2 * usual and _chance(r, usual, calls) < _BY_CHANCE)
    if (rate := next(safe, None)) is None:
        return None
    reason = (
        f"{wording.percent(usual, 2)} of calls fail in healthy times. Chance alone hardly ever "
        f"makes that {show_share(rate)}, even among {calls} calls."
    )
    worst = max((step.failure_share for step in troubled), default=0)
    if worst >= rate:
        reason += f" In incidents, up to {wording.percent(worst, 0)} failed."
    return rate, reason


def _chance(rate: float, usual: float, calls: int) -> float:
    """Return how likely it is that at least this share of the calls fail, by the binomial law."""
    calls = min(calls, 500)  # More would overflow, and only lower the answer.
    return sum(
        math.comb(calls, failed) * usual**failed * (1 - usual) ** (calls - failed)
        for failed in range(math.ceil(rate * calls - 1e-9), calls + 1)
    )


def _max_concurrent(
    healthy: Sequence[Step], troubled: Sequence[Step], policy: Policy, status: Status | None
) -> Proposal:
    peak, share = max(map(_at_once, healthy)), _busiest_share(status, policy)
    # Twice the load, plus four standard deviations for calls that arrive at random.
    load = 2 * peak * share
    slots = max(_LEAST_SLOTS, math.ceil(load + 4 * math.sqrt(load) + 4))
    reason = f"At its busiest healthy time, {wording.rate(peak)} calls ran at once on average"
    if share < 1:
        reason += f", and one {policy.bulkhead} now makes {wording.percent(share, 0)} of the calls"
    worst = max(map(_at_once, troubled), default=0)
    reason += f". In incidents, up to {wording.rate(worst)} ran." if worst * share > slots else "."
    return slots, f"{reason} An average hides calls that start together, so try it in shadow mode."


def _at_once(step: Step) -> float:
    """By Little's law. Calls that found no slot would have run too."""
    counts = step.counts
    return max(counts.seconds, 0) / step.seconds * (1 + counts.full / counts.calls)


def _busiest_share(status: Status | None, policy: Policy) -> float:
    """Return the share of the calls that the busiest bulkhead gets. If that is unknown, all."""
    rates: Counter[str] = Counter()
    for worker in status.workers if status else ():
        owner = worker.host if policy.bulkhead == "host" else worker.worker
        rates[owner] += round(1000 * worker.calls_per_second)
    return max(rates.values()) / rates.total() if rates.total() else 1.0
