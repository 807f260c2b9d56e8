"""The trip rules: given the evidence, should a closed circuit open, and why?"""

from math import ceil, log
from typing import NamedTuple

from cb_core.circuit.policy import Policy
from cb_core.circuit.window import Counts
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
