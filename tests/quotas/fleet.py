"""Workers that share a store and a fake clock, and dependencies that have quotas."""

import heapq
import random
from bisect import bisect_left
from collections import Counter
from itertools import cycle
from math import ceil, floor

from cb_core import RateLimitedError, Registry, priority
from cb_core.stores import MemoryStore
from cb_core.testing import FakeClock

SKEWED = [0.58, 0.15, 0.1, 0.05, 0.04, 0.03, 0.03, 0.02]


class CountingStore(MemoryStore):
    is_down, trips = False, 0

    def pages(self, partitions, *args, **kwargs):
        self._count(partitions[0] if partitions else "")
        return super().pages(partitions, *args, **kwargs)

    def write_pages(self, pages, expected=None):
        self._count(pages[0].partition if pages else "")
        return super().write_pages(pages, expected)

    def _count(self, partition):
        self.trips += partition == "quotas"
        if self.is_down and partition == "quotas":
            raise ConnectionError("the store is down")


class TooMany(Exception):
    status_code = 429

    def __init__(self, headers):
        self.headers = headers


class FixedWindow:
    def __init__(self, per_second, seconds, tells=True):
        self.most, self.seconds, self.tells, self.seen = (
            per_second * seconds,
            seconds,
            tells,
            Counter(),
        )

    def __call__(self, now):
        self.seen[window := floor(now / self.seconds)] += 1
        if self.seen[window] > self.most:
            wait = ceil((window + 1) * self.seconds - now)
            raise TooMany({"Retry-After": str(wait)} if self.tells else {})


class TokenBucket:
    def __init__(self, per_second, seconds, tells=True):
        self.rate, self.size, self.tells = per_second, max(2, per_second * seconds), tells
        self.tokens, self.at = self.size, None

    def __call__(self, now):
        self.tokens = min(self.size, self.tokens + (now - (self.at or now)) * self.rate)
        self.at = now
        if self.tokens < 1:
            raise TooMany({"Retry-After": "1"} if self.tells else {})
        self.tokens -= 1


class Fleet:
    def __init__(self, limit, workers=8, seed=0, dependency=lambda now: None, **options):
        self.clock, self.chance, self.dependency = FakeClock(), random.Random(seed), dependency
        self.store = CountingStore(self.clock)
        self.registries = [Registry(self.store, clock=self.clock) for _ in range(workers)]
        self.calls = [
            each.protect("api", rate_limit=limit, **options)(self._send) for each in self.registries
        ]
        self.clock.advance(1 + self.chance.random() * 5)
        self._next_round, self._turns = self.clock.monotonic(), cycle(self.registries)

    def _send(self):
        self.sent.append(now := self.clock.monotonic())
        self.dependency(now)

    def _run_rounds(self):
        """In place of each worker's sync thread."""
        while self._next_round < self.clock.monotonic():
            self._next_round += 0.5 / len(self.registries)
            next(self._turns)._worker().sync.hurry()

    def run(self, seconds, rates):
        """`rates` has the calls a second of each worker, or of each worker and priority."""
        rates = (
            rates if isinstance(rates, dict) else {(n, "normal"): r for n, r in enumerate(rates)}
        )
        self.sent, self.served, self.asked, self.throttled = [], Counter(), Counter(), 0
        began = self.clock.monotonic()
        due = sorted((began + self.chance.expovariate(rate), key) for key, rate in rates.items())
        while (first := due[0])[0] < began + seconds:
            at, key = first
            heapq.heapreplace(due, (at + self.chance.expovariate(rates[key]), key))
            self.clock.advance(max(0, at - self.clock.monotonic()))
            self._run_rounds()
            self.asked[key] += 1
            try:
                with priority(key[1]):
                    self.calls[key[0]]()
                self.served[key] += 1
            except RateLimitedError:
                pass
            except TooMany:
                self.throttled += 1
        return self

    def busiest(self, period):
        sent = sorted(self.sent)
        return max(bisect_left(sent, at + period) - n for n, at in enumerate(sent))
