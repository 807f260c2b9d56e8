"""The recent calls that trip rules judge: rolling windows, and the present run of failures.

A closed circuit has a tally. Each worker keeps a second one for the fleet, because a circuit
forgets its calls when it opens.
"""

from math import inf
from typing import NamedTuple

from cb_core.circuit import trip_rules
from cb_core.circuit.policy import Policy
from cb_core.circuit.window import Counts, Window

RECENT = 20  # Failures of the present run whose times are kept.


class Outcome(NamedTuple):
    """One failure, a batch of calls that ends with a success, or (no counts) an ignored call."""

    counts: Counts
    started: float
    ended: float
    retry_after: float = 0.0  # How long the dependency asked to be left alone.
    jitter_draw: float = 0.0  # A random number in [0, 1), for the cool-down's jitter.
    demand: float = 0.0  # The fleet's calls a second, refused ones included, where that is known.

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
        burst = self.burst.add(counts, now, trip_rules.burst_span(policy), buckets[1])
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
