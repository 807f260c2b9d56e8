"""Seeded traffic through a real registry with default settings, on the fake clock.

SIMULATED_SECONDS=3600 runs the noise for a whole hour.
"""

import heapq
import os
import random
from itertools import count

import pytest

from cb_core import Registry, RejectedError, StateChanged
from cb_core.testing import FakeClock

pytestmark = pytest.mark.slow

NOISE_SECONDS = float(os.environ.get("SIMULATED_SECONDS", 0))
HEALTHY = 60


def seconds_to_open(seed, rate, errors, seconds):
    """Run a healthy minute, then `errors(t)` as the share that fails. None if it never opens.

    Calls arrive at random and overlap. A success takes 50 ms on average, a failure 5 ms.
    """
    draw, clock, opened = random.Random(seed), FakeClock(), []
    registry = Registry(clock=clock)
    registry.subscribe(lambda e: isinstance(e, StateChanged) and opened.append(clock.monotonic()))
    breaker, running, order, now = registry.get("a"), [], count(), 0.0

    def move_to(moment):
        clock.advance(max(0.0, moment - clock.monotonic()))

    while now < HEALTHY + seconds and not opened:
        now += draw.expovariate(rate)
        while running and running[0][0] <= now:
            ends, _, settle = heapq.heappop(running)
            move_to(ends)
            settle()
        move_to(now)
        try:
            permit = breaker.acquire()
        except RejectedError:
            break
        fails = now >= HEALTHY and draw.random() < errors(now - HEALTHY)
        ends = now + draw.expovariate(200 if fails else 20)
        heapq.heappush(running, (ends, next(order), permit.failure if fails else permit.success))
    return opened[0] - HEALTHY if opened else None


@pytest.mark.parametrize("share", [0.01, 0.1, 0.2, 0.3])
@pytest.mark.parametrize(("rate", "seconds"), [(50, 600), (1000, 70)])
def test_scattered_errors_do_not_open_it(rate, seconds, share):
    assert (
        seconds_to_open(f"{rate} {share}", rate, lambda _: share, NOISE_SECONDS or seconds) is None
    )


SEEDED_RATES = [*((seed, 50) for seed in range(10)), *((seed, 1000) for seed in range(2))]


@pytest.mark.parametrize(("seed", "rate"), SEEDED_RATES)
def test_a_blip_does_not_open_it(seed, rate):
    assert seconds_to_open(seed, rate, lambda t: t < 0.4, 12) is None


@pytest.mark.parametrize(("seed", "rate"), SEEDED_RATES)
def test_an_outage_opens_it_in_about_a_second(seed, rate):
    assert 0.9 < seconds_to_open(seed, rate, lambda _: 1, 5) <= 1.5


@pytest.mark.parametrize(("seed", "rate"), SEEDED_RATES)
def test_a_brownout_opens_it_within_ten_seconds(seed, rate):
    assert 0 < seconds_to_open(seed, rate, lambda _: 0.7, 15) <= 10


def test_at_one_call_in_ten_seconds_the_fifth_failure_opens_it(clock):
    breaker, states = Registry(clock=clock).get("a"), []
    for outcome in ["success"] * 6 + ["failure"] * 5:
        clock.advance(10)
        getattr(breaker.acquire(), outcome)()
        states.append(breaker.status().state)
    assert states == ["closed"] * 10 + ["open"]
