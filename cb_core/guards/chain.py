"""One breaker's guards in one process, in the order in which an attempt meets them."""

from math import inf

from cb_core.circuit.policy import Policy
from cb_core.features.shedding import Shedder
from cb_core.guards.bulkhead import Bulkhead, HostSlots
from cb_core.guards.pool import Pool
from cb_core.util.process import Locked, chance

# Whether a failed attempt is made again, and after how long.

LONGEST_PAUSE = 10.0  # Or `retry_delay`, if that is more. A worker is held meanwhile.
FLOOR = 10  # Retries that the budget allows however few the calls, or `retries` if that is more.
PERIOD = 5.0  # The budget counts this period and the one before.


class RetryBudget:
    """Keeps retries to a share of the recent calls, so that they cannot multiply an outage."""

    def __init__(self, locked: Locked) -> None:
        self._locked = locked
        self._ends = -inf
        self._calls = self._calls_before = self._retries = self._retries_before = 0

    def count_call(self, now: float) -> None:
        """Count a call. Without the lock, since a lost count only makes the budget stricter."""
        if now >= self._ends:
            self._roll(now)
        self._calls += 1

    def spend(self, policy: Policy, now: float) -> bool:
        with self._locked():
            self._roll(now)
            share = inf if policy.retry_budget is None else policy.retry_budget
            allowed = share * max(1, self._calls + self._calls_before)
            if self._retries + self._retries_before + 1 > max(allowed, FLOOR, policy.retries):
                return False
            self._retries += 1
            return True

    def _roll(self, now: float) -> None:
        with self._locked():
            if now < self._ends:
                return
            follows = now < self._ends + PERIOD
            self._calls_before = self._calls * follows
            self._retries_before = self._retries * follows
            self._ends, self._calls, self._retries = now + PERIOD, 0, 0


def retry_pause(policy: Policy, retries_made: int, asked: float) -> float | None:
    """Return the time before the next attempt, or None if the server asked for too long a one."""
    longest = max(LONGEST_PAUSE, policy.retry_delay)
    if asked > longest:
        return None
    backoff = min(policy.retry_delay * 2.0**retries_made, longest)
    # On top of Retry-After, or every caller who was told the same would come back together.
    return asked + backoff * chance.uniform(0.5, 1)


# One breaker's guards in one process, in the order in which an attempt meets them.


class Guards:
    def __init__(self, name: str, shedder: Shedder, host_slots: HostSlots, locked: Locked) -> None:
        self.shedder = shedder
        self.pool = Pool(name, locked)
        self.bulkhead = Bulkhead(host_slots, locked)
        self.budget = RetryBudget(locked)
        self.before_circuit = (shedder,)  # Asked while an operator has a rule.
        self.after_circuit = (self.pool, self.bulkhead)  # Asked if `Policy.has_guards`.
