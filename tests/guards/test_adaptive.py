"""`adaptive=True` through the public API, in one process and in a fleet."""

import heapq
import math
import random
from contextlib import suppress
from unittest import mock

import pytest

from benchmarks.goodput import simulation
from benchmarks.goodput.scenes import INCIDENTS, Scene
from cb_core import LoadShedError, RejectedError, priority
from cb_core.calls import decorator
from cb_core.wsgi import BreakerMiddleware
from tests.fleet.world import simulate
from tests.support.calls import fail, rejection


def traffic(breaker, clock, seconds, latency, level="normal"):
    """Ask for 50 calls a second, and return the share that was let through."""
    running, through, steps = [], 0, round(50 * seconds)
    for _ in range(steps):
        with suppress(RejectedError), priority(level):
            running.append((clock.monotonic() + latency, breaker.acquire()))
            through += 1
        clock.advance(0.02)
        while running and running[0][0] <= clock.monotonic():
            running.pop(0)[1].success()
    for _, permit in running:
        permit.ignore()
    return through / steps


@pytest.fixture
def slow(breakers, clock):
    """A breaker whose dependency has become 40 times slower."""

    def slow(**options):
        breaker = breakers.get("a", adaptive=True, **options)
        assert traffic(breaker, clock, 5, 0.05) == 1
        traffic(breaker, clock, 20, 2.0)
        return breaker

    return slow


def test_it_refuses_with_its_reason_and_the_status_says_how_much(slow, breakers, clock):
    breaker = slow()
    with pytest.raises(LoadShedError, match=r"letting \d+% of calls through \(replies take 2 s"):
        for _ in range(50):
            breaker.acquire().ignore()
    status = breakers.control.status("a")
    assert status.state == "closed" and status.admitted < 0.2 and status.shed == status.rejections
    assert status.limit_reason == "replies take 2 s, usually 0.06 s"
    traffic(breaker, clock, 5, 0.05)
    assert (traffic(breaker, clock, 1, 0.05), breakers.control.status("a").admitted) == (1, 1)


@pytest.mark.parametrize("switch", ["force_close", "shadow", "reset"])
def test_a_switch_turns_it_off(slow, breakers, clock, switch):
    breaker = slow()
    getattr(breakers.control, switch)("a")
    assert traffic(breaker, clock, 1, 2.0) == 1
    assert (breakers.control.status("a").shadow_rejections > 0) == (switch == "shadow")


def test_an_operator_can_turn_it_on_and_off(slow, breakers, clock):
    breaker = slow()
    breakers.control.tune("a", adaptive="off")
    assert traffic(breaker, clock, 5, 2.0) == 1
    breakers.control.tune("a", adaptive="on")
    assert traffic(breaker, clock, 5, 0.05) == 1 > traffic(breaker, clock, 10, 2.0)


def test_critical_calls_get_what_room_there_is(slow, clock):
    breaker, through = slow(), {"low": 0, "critical": 0}
    for _ in range(500):
        for level in ("low", "low", "low", "critical"):
            with suppress(RejectedError), priority(level):
                breaker.acquire().ignore()
                through[level] += 1
            clock.advance(0.005)
    assert through["critical"] > 10 > through["low"]


def test_it_limits_a_route(slow, breakers):
    slow()
    statuses = []

    def app(environ, start_response):
        start_response("200 OK", [])
        return []

    for _ in range(20):
        protected = BreakerMiddleware(app, breakers, {"/*": "a"})
        protected({"PATH_INFO": "/"}, lambda status, headers: statuses.append(status[:3]))
    assert statuses.count("503") > 15


def test_a_dead_dependency_opens_it_and_a_share_of_errors_does_not(breakers, clock):
    breaker, draw = breakers.get("a", adaptive=True), random.Random(0)
    for _ in range(300):
        with breaker as permit:
            clock.advance(0.5)
            permit.failure() if draw.random() < 0.55 else permit.success()
    assert breaker.status().policy.failure_rate is None
    fail(other := breakers.get("b", adaptive=True), 5)
    assert other.status().state == "open"


def test_while_nothing_is_wrong_it_stays_on_the_fast_path(breakers, clock):
    work = breakers.protect("a", adaptive=True)(lambda: clock.advance(0.01))
    with mock.patch.object(decorator, "Call", wraps=decorator.Call) as general_path:
        for _ in range(2000):
            work()
    assert general_path.call_count <= 21  # It is renewed once a second.
    assert breakers._worker().states["a"].limiter.limit.usual.is_known


@pytest.mark.slow
def test_a_healthy_day_with_bursts_and_pauses_refuses_almost_nothing(breakers, clock):
    breaker, draw = breakers.get("a", adaptive=True), random.Random(1)
    running, calls, refused, now = [], 0, 0, 0.0
    while now < 86400:
        daily = 1 + 0.9 * math.sin(now / 86400 * 2 * math.pi)
        is_burst, is_pause = now % 1800 < 20, now % 7200 > 6900
        arrival = now + (300 if is_pause else draw.expovariate(daily * (30 if is_burst else 1.2)))
        while running and running[0][0] <= arrival:
            ends, _, permit = heapq.heappop(running)
            clock.advance(ends - now)
            now = ends
            permit.failure() if draw.random() < 0.005 else permit.success()
        clock.advance(arrival - now)
        now, calls = arrival, calls + 1
        try:
            latency = 0.1 * (1 + daily / 4) * (1.5 if is_burst else 1) * draw.lognormvariate(0, 1)
            heapq.heappush(running, (now + latency, calls, breaker.acquire()))
        except RejectedError:
            refused += 1
    assert calls > 100_000 and refused / calls < 0.0001


# The cool-down.


@pytest.mark.parametrize(
    ("options", "rate", "expected"),
    [
        ({}, 50, [5, 3.5, 3.5, 3.5]),
        ({}, 0.5, [5, 10, 20, 40]),
        ({"reset_timeout": 5}, 50, [5, 10, 20, 40]),
        ({"backoff": 3}, 50, [5, 15, 45, 60]),
    ],
)
def test_a_busy_breaker_probes_often_unless_its_cool_down_is_set(
    breakers, clock, options, rate, expected
):
    breaker, waits = breakers.get("a", failure_threshold=1, **options), []
    for _ in range(round(60 * rate)):
        breaker.call(clock.advance, 1 / rate)
    for _ in expected:
        fail(breaker)
        waits.append(round(wait := breaker.status().retry_after, 6))
        for _ in range(int(wait * rate)):
            rejection(breaker)
            clock.advance(1 / rate - 1e-6)
        clock.advance(breaker.status().retry_after + 1e-6)
    assert waits == expected


# In a fleet.


def slow_fleet(world):
    workers = world.start_many(4, hosts=2)
    world.in_turn(workers, 600, gap=0.05, seconds=0.05)
    world.in_turn(workers, 300, gap=0.05, seconds=2.0)
    return workers


def test_workers_share_one_limit_and_a_new_one_inherits_it():
    with simulate(adaptive=True) as world:
        workers = slow_fleet(world)
        newcomer = world.start("web3")
        through = world.in_turn([*workers, newcomer], 200, gap=0.05, seconds=2.0)
        assert through.count(newcomer) < 15 and len(through) < 50
        assert world.status().limit_reason.startswith("replies take 2 s, usually 0.0")


def test_it_goes_on_when_the_store_is_down_or_its_keeper_dies():
    with simulate(adaptive=True) as world:
        workers = slow_fleet(world)
        keeper = workers[0].worker.view.circuit("a").limit["keeper"]
        (dead,) = (each for each in workers if each.worker.identity.worker == keeper)
        dead.kill()
        world.in_turn(world.live, 200, gap=0.05, seconds=2.0)
        assert world.live[0].worker.view.circuit("a").limit["keeper"] != keeper
        world.is_stopped = True
        assert len(world.in_turn(world.live, 200, gap=0.05, seconds=2.0)) < 60
        world.in_turn(world.live, 400, gap=0.05, seconds=0.05)
        assert len(world.in_turn(world.live, 50, gap=0.05, seconds=0.05)) == 50


def test_one_slow_worker_does_not_limit_the_others():
    with simulate(adaptive=True) as world:
        sick, *healthy = world.start_many(6, hosts=3)
        world.in_turn([sick, *healthy], 900, gap=0.04, seconds=0.05)
        through = 0
        for _ in range(100):
            sick.call(seconds=2.0)
            through += len(world.in_turn(healthy, 5, gap=0.04, seconds=0.05))
        assert through == 500


@pytest.mark.slow
@pytest.mark.parametrize(
    ("incident", "processes"), [*((name, 1) for name in INCIDENTS), ("capacity", 8), ("slow", 8)]
)
def test_the_goodput_of_a_small_scene(incident, processes):
    result = simulation.run(
        Scene(processes, 20, 0.15 / processes**0.5, "even", 60), INCIDENTS[incident], "adaptive"
    )
    assert result.score >= INCIDENTS[incident].must
