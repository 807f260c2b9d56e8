"""How a replayer holds back from a dependency that fails, or that asks it to slow down.

A failed replay does not count against the circuit, since its payload may be at fault. So in an
outage that only the replayer has seen the circuit stays closed, and the replayer must pause itself.
"""

from dataclasses import dataclass
from math import inf

from cb_core.circuit.policy import Policy

MOST_IN_A_ROW = 5  # Failures, or requests to slow down, after which a replayer pauses.
_LONGEST_RETRY_AFTER = 3600.0
_LONGEST_GUESS = 60.0  # For a 429 that has no Retry-After.
_LEAST_GAP, _LONGEST_GAP = 0.02, 10.0
_SPEED_UP = 0.99  # Each delivery shrinks the gap to this share.


@dataclass(slots=True, eq=False, repr=False)
class Backoff:
    """One process's record of one breaker's replays. `now` is by the monotonic clock."""

    # After failures: a pause, which any successful call ends.
    failures: int = 0  # In a row, since the last pause.
    pauses: int = 0  # In a row.
    paused_until: float = -inf
    reason: str = ""
    failed_at: float = -inf  # By the breakers' store's clock, as workers' successes are.

    # After requests to slow down: a wait, and then a gap between calls.
    throttles: int = 0  # In a row.
    has_slowed: bool = False  # Since the last delivery.
    gap: float = 0.0
    ready_at: float = -inf

    def started(self, now: float) -> None:
        self.ready_at = now + self.gap

    def wait(self, now: float, seconds: float) -> None:
        self.ready_at = now + min(seconds, _LONGEST_RETRY_AFTER)

    def delivered(self) -> None:
        self.forget_failures()
        self.throttles, self.has_slowed = 0, False
        self.gap = self.gap * _SPEED_UP if self.gap > _LEAST_GAP / 2 else 0.0

    def forget_failures(self) -> None:
        self.failures, self.pauses, self.paused_until = 0, 0, -inf

    def failed(self, now: float, policy: Policy, *, was_probe: bool) -> None:
        """Pause for as long as a circuit would cool down, if this failure calls for it."""
        self.failures += 1
        if not was_probe and self.failures < MOST_IN_A_ROW:
            return
        grown = policy.reset_timeout * policy.backoff ** min(self.pauses, 100)
        seconds = min(grown, policy.longest_cool_down)
        what = "a replay failed as the probe" if was_probe else f"{self.failures} replays failed"
        self.reason = f"{what}, so replays pause for {seconds:g} s"
        self.failures, self.pauses, self.paused_until = 0, self.pauses + 1, now + seconds

    def throttled(self, retry_after: float) -> float:
        """Count a 429 or a Retry-After, and return the seconds to wait."""
        guess = min(2.0 ** min(self.throttles, 20), _LONGEST_GUESS)
        self.throttles += 1
        return min(retry_after or guess, _LONGEST_RETRY_AFTER)

    def slow_down(self, rate: float | None) -> None:
        if not self.has_slowed:  # A repeated request says nothing more about the rate.
            slower = 2 * max(self.gap, 1 / rate if rate else 0, _LEAST_GAP)
            self.gap, self.has_slowed = min(slower, _LONGEST_GAP), True
