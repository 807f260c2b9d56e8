"""Adaptive control: how much traffic the dependency can take. It is pure, like the state machine.

Trouble is a latency far above the usual, or mostly errors. The answer is to send less, and see:

- If a queue drains, the rate of good replies was its capacity. Hold just below that, and try
  more in growing steps until nothing is refused.
- If latency stays, load was not the cause. Refuse only what would tie up too many workers.
- If errors fall, it is a quota: send a little more than succeeds. If they stay, refuse nothing.

Latency is a geometric mean, which a heavy tail or a second mode moves little.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from math import exp, inf, log, sqrt
from typing import Annotated, NamedTuple

from cb_core.fleet.codec import Form, nested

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
            logs = [log(max(each, _SHORTEST)) for each in sample]
            weight = len(durations) / len(sample)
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
        if not (calls := self.good + self.failed):
            return False
        return self.error_share > share + sureness * sqrt(share * (1 - share) / calls)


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


SLOW = 4.0  # Times the usual latency. Less never starts a limit.
_QUEUED = 3.0  # The same, once there is one.
_BELOW_CAPACITY = 0.92
_ROOM = 2.0  # Times the calls that run at once at capacity.
_FIRST_STEP = 0.03
_QUOTA_MARGIN = 1.6  # Times the calls that succeed.
_LEAST_RATE = 0.01
_BUSY = 10.0  # Calls a second. With fewer, errors are left to the circuit.
_ERRORS_REST = 60.0  # Seconds for which errors are left alone, once sending less has not helped.
_MANY_TIMES = 10.0  # Calls that are slower than this many times the usual tie up workers.
_LONGEST_WAIT = 10.0  # Seconds, for the effect of a change on a slow dependency.
_LASTING = 900.0  # Seconds after which slowness without errors begins to become usual.
FORGOTTEN = 60.0  # A limit ends after this long without calls, or without enough to judge.


_AS_A_NUMBER = Form(float, lambda number, _: bool(number), lambda flag, _: int(flag))


class Cause(StrEnum):
    NONE = ""
    LATENCY = "latency"
    ERRORS = "errors"


class Limit(NamedTuple):
    usual: Annotated[Usual, nested(Usual)] = Usual()
    cause: Cause = Cause.NONE
    rate: float = 0.0  # Calls a second that are let through,
    offered: float = 0.0  # of so many,
    low: float = 0.0  # of which these shares have those priorities.
    critical: float = 0.0
    capacity: float = 0.0  # The best guess at what it can take.
    step: float = 0.0  # By which the rate grows next. It is 0 while a queue drains.
    base: float = 0.0  # The latency without a queue, if that is more than usual.
    latency: float = 0.0  # As last judged.
    stalls: float = 0  # For how long sending less has not helped, in latencies or decisions.
    worst: float = 0.0  # The latency or the share of errors that explains the limit.
    age: float = 0.0  # Seconds since the trouble began.
    free_for: float = 0.0  # Seconds for which nothing has had to be refused.
    steady_for: float = 0.0  # Seconds since a queue last had to be drained.
    rest: float = 0.0  # Seconds until errors may start a limit again.
    # It rests on a few calls, so the first good ones end it.
    is_tentative: Annotated[bool, _AS_A_NUMBER] = False
    crowded: float = 0.0  # The share of calls that were refused because too many were running.
    extra_room: float = 0.0  # Calls that may run on top, since bursts of them have made no queue.

    @property
    def running(self) -> float:
        """How many calls may run at once. It keeps a queue short until the next decision.

        It binds only a worker that runs many calls. For the others there is the rate.
        """
        if self.cause is not Cause.LATENCY:
            return inf
        at_capacity = self.capacity * self.usual.mean * max(1, self.base / self.usual.latency)
        return 3 + _ROOM * at_capacity + self.extra_room

    @property
    def admitted(self) -> float:
        return max(0.0, self.share - self.crowded)

    @property
    def share(self) -> float:
        return min(1.0, self.rate / self.offered) if self.cause and self.offered else 1.0

    def share_for(self, priority: str) -> float:
        """Critical calls fill the share first, and low ones last."""
        normal = 1 - self.low - self.critical
        ahead, own = {
            "critical": (0.0, self.critical),
            "normal": (self.critical, normal),
            "low": (self.critical + normal, self.low),
        }[priority]
        return 1.0 if self.share == 1 else min(1.0, max(0.0, self.share - ahead) / max(own, 1e-9))

    @property
    def reason(self) -> str:
        if self.admitted == 1:
            return ""
        if self.cause is Cause.ERRORS:
            return f"{self.worst:.0%} of calls failed with more, usually {self.usual.errors:.0%}"
        verb = "take" if self.latency >= self.worst else "took"
        return f"replies {verb} {_seconds(self.worst)} s, usually {_seconds(self.usual.latency)} s"


def _seconds(value: float) -> str:
    return f"{value:.2g}" if value < 10 else f"{value:.0f}"


def looks_wrong(limit: Limit, load: Load, sureness: float) -> bool:
    """Tell whether the calls are worse than usual, if not yet enough for a limit."""
    usual = limit.usual
    return usual.is_known and (
        load.is_slower(usual.latency, 2, usual, sureness)
        or (not limit.rest and load.fails_more(0.5, sureness))
    )


def decide(limit: Limit, load: Load, seconds: float, workers: int = 1) -> Limit | None:
    """Judge the calls of the last `seconds`, or return None if they are too few to tell."""
    if not limit.cause:
        return _begin(limit, load, seconds)
    if not load.offered and seconds > FORGOTTEN:
        return Limit(limit.usual)
    limit = limit._replace(rate=max(limit.rate, _LEAST_RATE))
    if not _is_enough(limit, load, seconds):
        return Limit(limit.usual) if seconds > FORGOTTEN + 3 * limit.latency else None
    # So many workers can build a long queue before the next decision reaches them.
    is_large_fleet = workers > 2 * limit.running
    limit = with_demand(limit, load, seconds, 150 if is_large_fleet else 50)
    limit = limit._replace(age=limit.age + seconds)
    if limit.cause is Cause.ERRORS and not _is_congested(limit.usual, load):
        return _follow_quota(limit, load, seconds)
    if _has_queue(limit, load, _QUEUED, 5, sureness=0.7) or load.late_share > 0.5:
        limit = _drain(limit._replace(cause=Cause.LATENCY, is_tentative=False), load, seconds)
    else:
        limit = _grow(limit, load, seconds, is_large_fleet)
    limit = _accept(limit, load, seconds) if limit.base else limit
    is_slow_at_any_load = limit.base or limit.stalls
    return _spare_workers(limit, load, workers) if is_slow_at_any_load else limit


def with_demand(limit: Limit, load: Load, seconds: float, calls: int = 50) -> Limit:
    """Keep the rate, and follow the traffic, as a mean over about so many `calls`."""
    if not load.offered:
        return limit
    weight = min(1.0, max(load.offered / calls, seconds / 30))
    offered = limit.offered + weight * (load.offered / seconds - limit.offered)
    if not limit.step:  # Workers that are stuck in a queue ask for less than their users do.
        offered = max(offered, limit.offered)
    low, critical, crowded = (n / load.offered for n in (load.low, load.critical, load.crowded))
    return limit._replace(offered=offered, low=low, critical=critical, crowded=crowded)


def during_outage(limit: Limit) -> Limit:
    """While the circuit is open, get ready for the traffic that follows a good probe."""
    if limit.cause is Cause.LATENCY and not limit.step:
        capacity = 0.8 * limit.capacity  # The last guess has ended in an outage.
        return limit._replace(rate=capacity, capacity=capacity, step=2 * _FIRST_STEP, stalls=0)
    return Limit(limit.usual) if limit.cause is Cause.ERRORS else limit


def _is_congested(usual: Usual, load: Load) -> bool:
    is_unheard_of = load.latency > 1.5 * usual.longest
    is_slow = load.is_slower(usual.latency, SLOW, usual, 0 if is_unheard_of else 3)
    # A few slow replies may be a tail that has not shown itself yet. But a sync worker that waited
    # for five timeouts would be held for five times as long.
    has_hung = load.late and is_unheard_of and load.latency > 8 * usual.latency
    is_slow = is_slow and bool(load.timed >= 5 or has_hung)
    times_out = load.late >= 5 and load.late_share > 0.6 and load.fails_more(usual.errors, 3)
    return is_slow or times_out


def _begin(limit: Limit, load: Load, seconds: float) -> Limit | None:
    usual, good = limit.usual, load.good / seconds
    offered = max(usual.rate, load.offered / seconds if load.offered >= 20 else 0)
    overlap = offered * load.latency >= 1  # Or no call waits for another, and few workers wait.
    if usual.is_known and overlap and _is_congested(usual, load):
        begun = Limit(usual, Cause.LATENCY, offered, offered, step=inf)
        return _drain(begun, load, seconds)._replace(is_tentative=load.timed < 5)
    is_quota = load.good >= 5 and load.fails_more(max(0.5, usual.errors), 3) and offered >= _BUSY
    if usual.is_known and is_quota and not limit.rest:
        rate = _QUOTA_MARGIN * max(good, offered / 4)
        return Limit(usual, Cause.ERRORS, rate, offered, step=1, worst=load.error_share)
    if looks_wrong(limit, load, 0) and seconds < 5 + 3 * load.latency:
        return None
    # Up to `SLOW` times, a change that lasts becomes usual. More is never learned unjudged.
    is_harmless = not (usual.is_known and load.is_slower(usual.latency, SLOW, usual, 0))
    if is_harmless and load.error_share < 0.9:
        usual = learned(usual, load, seconds)
    return Limit(usual, rest=max(0.0, limit.rest - seconds))


def _is_enough(limit: Limit, load: Load, seconds: float) -> bool:
    """A change shows after one latency, and a mean needs more calls the more they vary."""
    calls = load.good + load.failed
    if limit.cause is Cause.ERRORS:
        return calls >= 20 and seconds >= 0.9
    usual = limit.usual
    is_quick = load.good >= 3 and not load.is_slower(usual.latency, 2, usual, 0)
    if is_quick and (limit.base or not limit.step) and seconds > 2 * usual.mean:
        return True
    needed = 3 if not limit.step or load.late else 4 + 6 * usual.spread**2
    wait = max(2 * usual.mean, min(limit.base if limit.step else limit.latency, _LONGEST_WAIT))
    return seconds >= wait and (calls >= needed or (calls > 0 and seconds > 3 + wait))


def _has_queue(limit: Limit, load: Load, times: float, calls: float, sureness: float) -> bool:
    """A small dependency needs a few waiting calls to stay busy, so those are allowed on top."""
    usual = limit.usual
    base = limit.base or usual.latency
    waiting = min(calls / limit.capacity, 1.2 * calls * usual.mean) if limit.capacity else 0
    return load.is_slower(base, times + waiting / base, usual, sureness)


def _drain(limit: Limit, load: Load, seconds: float) -> Limit:
    """There is a queue, so good replies come as fast as the dependency can give them."""
    good, latency, is_new = load.good / seconds, load.latency, limit.step > 0
    base, capacity = limit.base or limit.usual.latency, limit.capacity
    if load.late_share > 0.3:  # Much of its work is for callers who have left, so `good` is low.
        if is_new:
            proven = capacity if capacity < limit.rate else 0.7 * limit.rate
            capacity = max(good, proven or 0.3 * limit.rate)
        rate = good / 2
    else:
        is_telling = is_new or not 0.6 < good / limit.rate < 1.1  # Or it only shows what was sent.
        weight = load.good / (load.good + 10) * is_telling if capacity else 1.0
        capacity += weight * (min(good, limit.rate if is_new else inf) - capacity)
        # What replies show is one latency old, so cut deeply only once.
        excess = (latency - base) / (2 * max(seconds, latency)) if is_new else 0
        rate = capacity * min(0.8, 1 - excess)
    # With less coming in than it can serve, a queue is gone after a few times its wait.
    wait = min(latency, _LONGEST_WAIT)
    stalls = 0 if is_new or load.late else limit.stalls + min(1.5, seconds / wait)
    least = min(1 / max(latency, 0.5), limit.offered / 4)
    limit = limit._replace(
        rate=max(rate, least), capacity=max(capacity, least), step=0, latency=latency, worst=latency
    )
    limit = limit._replace(extra_room=0, steady_for=0)
    if stalls >= 4:
        return limit._replace(base=latency, rate=limit.capacity, step=1, stalls=0)
    return limit._replace(stalls=stalls)


def _grow(limit: Limit, load: Load, seconds: float, is_large_fleet: bool) -> Limit:
    usual, latency = limit.usual, load.latency
    if not load.timed or limit.is_tentative:  # Quick failures alone are the circuit's to judge.
        return Limit(usual)
    if limit.base and latency < _QUEUED * usual.latency:
        return Limit(usual)  # The slowness has passed.
    limit = limit._replace(steady_for=limit.steady_for + seconds)
    if limit.steady_for > max(FORGOTTEN, 30 * latency) and not limit.base:
        # It may only be a little slower than it was. A real overload soon shows itself again.
        return Limit(usual)
    pull = 0.2 if latency > limit.base else 0.4  # It follows a fall sooner than a rise.
    base = limit.base and limit.base * (latency / limit.base) ** pull
    limit = limit._replace(latency=latency, stalls=0, base=base)
    if not limit.step:
        return limit._replace(rate=_BELOW_CAPACITY * limit.capacity, step=_FIRST_STEP)
    is_filling = _has_queue(limit, load, 1.5, 1.5, sureness=0.7)
    good, weight = load.good / seconds, load.good / (load.good + 15)
    if is_filling:
        capacity = limit.capacity + weight * (good - limit.capacity)
        must_shrink = is_large_fleet and _has_queue(limit, load, 2, 2.5, sureness=0)
        rate = min(limit.rate * 1.03, (0.85 if must_shrink else 1.1) * capacity)
        limit = limit._replace(rate=rate, capacity=capacity, step=_FIRST_STEP, extra_room=0)
    else:
        # The fewer the calls, the less harm a step does, and the longer the next one takes.
        step = max(limit.step, min(0.3, 1.5 / load.timed, seconds / 10))
        capacity = limit.capacity + min(1, 2 * weight) * max(0, good - limit.capacity)
        rate = (1 + step) * min(limit.rate, 1.3 * max(capacity, good))
        # Crowded out though replies are as quick as ever, or the rate has room for all: the calls
        # come in bursts, or mostly from one worker.
        is_quick = not load.is_slower(base or usual.latency, 1.2, usual, 1)
        is_bursty = load.crowded and (is_quick or limit.rate > limit.offered)
        room = limit.extra_room + (step * limit.running if is_bursty else 0)
        limit = limit._replace(
            rate=rate, capacity=capacity, step=min(1.0, 2 * step), extra_room=room
        )
    # It ends once everything has gone through for a while, and no queue has formed.
    is_free = limit.rate > 1.3 * limit.offered and not (load.crowded or limit.base or is_filling)
    free_for = limit.free_for + seconds if is_free else 0.0
    has_ended = free_for > max(1.5, 6 * usual.mean)
    return Limit(usual) if has_ended else limit._replace(free_for=free_for)


def _accept(limit: Limit, load: Load, seconds: float) -> Limit:
    """It is slow at any load. If that lasts and nothing fails, it becomes usual."""
    usual = limit.usual
    if limit.age > _LASTING and load.error_share <= usual.errors + 0.01:
        usual = learned(usual, load, seconds)._replace(rate=usual.rate)
    return Limit(usual) if limit.base < _QUEUED * usual.latency else limit._replace(usual=usual)


def _spare_workers(limit: Limit, load: Load, workers: int) -> Limit:
    """The slower it is, the fewer workers may wait for it."""
    usual = limit.usual
    latency = limit.base or limit.latency
    times, usually_held = latency / usual.latency, usual.rate * usual.mean
    if times <= _MANY_TIMES or load.on_a_loop > load.offered / 2:
        return limit
    held = usually_held * max(2.5, _MANY_TIMES**2 / times)
    if workers > max(3, 2 * usually_held):  # They seem to run one call at a time.
        held = max(workers / 4, min(held, workers / 3))
    rate = min(limit.rate, max(held, 1) / (times * usual.mean))
    return limit._replace(rate=rate, latency=max(limit.latency, latency), worst=latency)


def _follow_quota(limit: Limit, load: Load, seconds: float) -> Limit:
    usual, rate = limit.usual, _QUOTA_MARGIN * load.good / seconds
    stalls = limit.stalls + 1 if load.error_share > max(0.45, limit.worst - 0.1) else 0
    if stalls >= 2:
        return Limit(usual, rest=_ERRORS_REST)
    if not load.fails_more(usual.errors + 0.05, 0):
        rate = max(rate, 2 * limit.rate)
    if rate > 1.5 * limit.offered:
        return Limit(usual)
    return limit._replace(rate=max(rate, limit.rate / 2), stalls=stalls)
