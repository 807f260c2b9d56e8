"""The trip rules: given the evidence, should a closed circuit open, and why?"""

from math import ceil, inf, log
from typing import NamedTuple

from cb_core.circuit.counts import Counts, Window
from cb_core.circuit.policy import Policy
from cb_core.util.values import show_duration

AUTO_RUN = 5  # Failures in a row that `auto` asks for,
AUTO_SECONDS = 1.0  # and how long they must last on a busy breaker.
_CHANCE = 1e-5  # With `adaptive`, it asks for a run that is this unlikely at the recent errors.
BUSY_CALLS = 20  # A breaker is busy when its window saw this many calls besides the run.

# A minute of healthy calls hides a brownout for most of the next minute. So shares are also
# judged on the last few seconds, once those hold enough calls to rule out chance.
BURST_SECONDS = 10.0
BURST_FACTOR = 5


class Evidence(NamedTuple):
    run: int  # Failures in a row.
    run_seconds: float
    busy: bool
    window: Counts
    burst: Counts


def burst_span(policy: Policy) -> float:
    return min(BURST_SECONDS, policy.window)


def reason_to_open(evidence: Evidence, policy: Policy) -> str | None:
    return (
        _run(evidence, policy)
        or _budget(evidence.window, policy)
        or _shares(evidence.window, policy.minimum_calls, policy.window, policy)
        or _shares(evidence.burst, BURST_FACTOR * policy.minimum_calls, burst_span(policy), policy)
    )


def could_add_up(evidence: Evidence, policy: Policy) -> bool:
    """Tell whether a rule would hold if enough other workers had seen the same."""
    many = max(policy.failure_budget or 0, BURST_FACTOR * policy.minimum_calls, AUTO_RUN)
    if isinstance(policy.failure_threshold, int):
        many = max(many, policy.failure_threshold)
    window, burst = (Counts._make(n * many for n in c) for c in (evidence.window, evidence.burst))
    scaled = evidence._replace(run=evidence.run * many, window=window, burst=burst)
    return reason_to_open(scaled, policy) is not None


def _run(evidence: Evidence, policy: Policy) -> str | None:
    threshold = policy.failure_threshold
    if threshold == "auto":
        if evidence.busy and evidence.run_seconds < AUTO_SECONDS:
            return None
        threshold = _run_beyond_chance(evidence) if policy.adaptive else AUTO_RUN
    if threshold is None or evidence.run < threshold:
        return None
    return f"{evidence.run} failures in a row" if evidence.run > 1 else "a call failed"


def _run_beyond_chance(evidence: Evidence) -> int:
    """An adaptive breaker stays closed through many errors, among which runs are common."""
    shares = (
        (counts.failures - evidence.run) / max(counts.calls - evidence.run, 1)
        for counts in (evidence.window, evidence.burst)
    )
    return ceil(log(_CHANCE) / log(min(max(*shares, 0.1), 0.8)) - 1e-9)


def _budget(counts: Counts, policy: Policy) -> str | None:
    if policy.failure_budget is None or counts.failures < policy.failure_budget:
        return None
    return (
        f"the budget of {policy.failure_budget} failures in {show_duration(policy.window)} is spent"
    )


def _shares(counts: Counts, minimum: int, span: float, policy: Policy) -> str | None:
    if counts.calls < minimum:
        return None
    if policy.failure_rate and counts.failures / counts.calls >= policy.failure_rate:
        return f"{counts.failures} of {counts.calls} calls failed in {show_duration(span)}"
    slow_rate = policy.slow_call_rate
    if policy.slow_call and slow_rate and counts.slow / counts.calls >= slow_rate:
        return (
            f"{counts.slow} of {counts.calls} calls in {show_duration(span)} "
            f"took over {show_duration(policy.slow_call)}"
        )
    return None


# The recent calls that trip rules judge: rolling windows, and the present run of failures.
# A closed circuit has a tally. Each worker keeps a second one for the fleet, because a circuit
# forgets its calls when it opens.

RECENT = 20  # Failures of the present run whose times are kept.


class Outcome(NamedTuple):
    """One failure, a batch of calls that ends with a success, or (no counts) an ignored call."""

    counts: Counts
    started: float
    ended: float
    retry_after: float = 0.0  # How long the dependency asked to be left alone.
    jitter_draw: float = 0.0  # A random number in [0, 1), for the cool-down's jitter.
    demand: float = 0.0  # The fleet's calls a second, refused ones included, where that is known.
    is_running: bool = False  # It is stuck. That is evidence, but it is traffic only when it ends.

    @property
    def is_failure(self) -> bool:
        return self.counts.failures == self.counts.calls > 0


class Tally(NamedTuple):
    window: Window = Window()
    burst: Window = Window()  # The last few seconds of the window.
    run: int = 0  # Failures in a row.
    run_started: float = -inf
    recent: tuple[tuple[float, float], ...] = ()  # When the run's last failures started and ended.
    last_success: float = -inf
    last_bad: float = -inf  # The last failure or slow call.
    quiet_until: float = -inf  # From a failing dependency's Retry-After.
    pause: float = 0.0  # About the longest recent gap between two calls.

    @property
    def last_call(self) -> float:
        return max(self.last_success, self.last_bad)

    def add(self, outcome: Outcome, policy: Policy, buckets: tuple[int, int] = (60, 10)) -> "Tally":
        """Count an outcome. `buckets` says how finely the window and the burst are divided."""
        counts, now = outcome.counts, outcome.ended
        window = self.window.add(counts, now, policy.window, buckets[0])
        burst = self.burst.add(counts, now, burst_span(policy), buckets[1])
        gap = now - self.last_call
        if counts.calls > 1 and outcome.started < now:  # A batch that was spread over that time.
            gap = max(
                outcome.started - self.last_call, (now - outcome.started) / (counts.calls - 1)
            )
        pause = max(gap, self.pause / 2) if gap <= policy.window else 0.0
        if not outcome.is_failure:
            last_bad = now if counts.slow or counts.failures else self.last_bad
            return Tally(window, burst, last_success=now, last_bad=last_bad, pause=pause)
        continues = self.run and outcome.started - self.recent[-1][1] <= policy.window
        return Tally(
            window,
            burst,
            run=self.run + 1 if continues else 1,
            run_started=self.run_started if continues else outcome.started,
            recent=(*(self.recent[1 - RECENT :] if continues else ()), (outcome.started, now)),
            last_success=self.last_success,
            last_bad=now,
            quiet_until=max(self.quiet_until, now + outcome.retry_after),
            pause=pause,
        )


NO_TALLY = Tally()
