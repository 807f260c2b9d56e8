"""Counts of calls over a rolling span of time. Immutable, like the circuit that holds them."""

from collections.abc import Iterable
from operator import add, sub
from typing import NamedTuple


class Counts(NamedTuple):
    calls: int = 0  # Successes and failures; ignored outcomes are in no count.
    failures: int = 0
    slow: int = 0
    refused: int = 0
    shadowed: int = 0  # Calls that shadow mode let through, and would have refused.
    seconds: float = 0.0  # Time spent in `calls`.
    full: int = 0  # Of `refused`, those that found no slot.
    timeouts: int = 0
    retries: int = 0
    fallbacks: int = 0
    shed: int = 0  # Of `refused`, those that a rule shed.
    hidden: int = 0  # Failures and refusals that no caller got: a retry followed, or a replay did.
    # Calls and refusals by priority. The rest were normal.
    low: int = 0
    critical: int = 0
    limited: int = 0  # Of `shed`, those that adaptive control refused.
    injected: int = 0  # Failures and refusals that a rehearsal caused,
    injected_refusals: int = 0  # the refusals among those,
    injected_fallbacks: int = 0  # and the fallbacks that answered meanwhile.
    replayed: int = 0  # Of the successes, those of parked calls, whose callers are counted already.
    refused_inside: int = 0  # Admitted, and then refused by a breaker or component inside the call.

    @property
    def good(self) -> int:
        return self.calls - self.failures

    @property
    def served(self) -> int:
        """The callers that got a good answer from the dependency."""
        return max(0, self.good - self.replayed)

    @property
    def bad(self) -> int:
        """The callers that got no good answer from the dependency."""
        return max(0, self.failures + self.refused + self.refused_inside - self.hidden)

    def plus(self, other: "Counts") -> "Counts":
        return Counts._make(map(add, self, other))

    def minus(self, other: "Counts") -> "Counts":
        return Counts._make(map(sub, self, other))


def added(counts: Iterable[Counts]) -> Counts:
    return Counts._make(map(sum, zip(Counts(), *counts, strict=True)))


class Window(NamedTuple):
    """Buckets of counts, oldest first, each with the time at which it began.

    A bucket leaves whole when its first call does. So no call outstays the span, and some leave
    up to one bucket early.
    """

    buckets: tuple[tuple[float, Counts], ...] = ()
    total: Counts = Counts()

    def at(self, now: float, span: float) -> "Window":
        """Return what is still inside the span."""
        buckets, total = self
        while buckets and now - buckets[0][0] > span:
            total = total.minus(buckets[0][1])
            buckets = buckets[1:]
        if buckets is self.buckets:
            return self
        return Window(buckets, total) if buckets else Window()

    def add(self, counts: Counts, now: float, span: float, most_buckets: int = 60) -> "Window":
        buckets, total = self.at(now, span)
        if buckets and now - buckets[-1][0] < span / most_buckets:
            began, held = buckets[-1]
            buckets = (*buckets[:-1], (began, held.plus(counts)))
        else:
            buckets = (*buckets, (now, counts))
        return Window(buckets, total.plus(counts))
