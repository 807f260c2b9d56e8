"""`adaptive=True` through the public API, in one process and in a fleet."""

import heapq
import math
import random
from collections import deque
from contextlib import suppress
from itertools import cycle
from unittest import mock

import pytest

from benchmarks.goodput import simulation
from benchmarks.goodput.scenes import INCIDENTS, Incident, Scene
from cb_core import LoadShedError, RejectedError, priority
from cb_core.calls import decorator
from cb_core.wsgi import BreakerMiddleware
from tests.fleet.world import simulate
from tests.support.calls import fail, rejection


def traffic(breaker, clock, seconds, latency, capacity=math.inf, levels=("normal",), through=None):
    """Ask for 50 calls a second, and return the share that was let through.

    The dependency begins `capacity` calls a second, and the others wait in its queue. The priority
    of each call that is let through is added to `through`.
    """
    running, through, steps = deque(), [] if through is None else through, round(50 * seconds)
    free_at = -math.inf
    for _, level in zip(range(steps), cycle(levels)):
        with suppress(RejectedError), priority(level):
            permit = breaker.acquire()
            begins = max(free_at, clock.monotonic())
            free_at = begins + 1 / capacity
            running.append((begins + latency, permit))
            through.append(level)
        clock.advance(0.02)
        while running and running[0][0] <= clock.monotonic():
            running.popleft()[1].success()
    for _, permit in running:
        permit.ignore()
    return len(through) / steps


def burst(breaker, calls=50):
    """Start the calls at once, and return how many were let through."""
    permits = []
    for _ in range(calls):
        with suppress(RejectedError):
            permits.append(breaker.acquire())
    for permit in permits:
        permit.ignore()
    return len(permits)


@pytest.fixture
def overloaded(breakers, clock):
    """A breaker whose dependency can serve only 20 of its 50 calls a second."""
    breaker = breakers.get("a", adaptive=True)
    assert traffic(breaker, clock, 5, 0.05) == 1
    traffic(breaker, clock, 20, 0.05, capacity=20)
    return breaker


def test_an_overloaded_dependency_gets_what_it_can_take(overloaded, clock):
    assert traffic(overloaded, clock, 20, 0.05, capacity=20) == pytest.approx(0.4, abs=0.02)
    traffic(overloaded, clock, 5, 0.05)
    assert (burst(overloaded), overloaded.status().admitted) == (50, 1)


def test_it_refuses_with_its_reason_and_the_status_says_how_much(overloaded, breakers):
    with pytest.raises(LoadShedError, match=r"letting \d+% of calls through \(replies take 0\.\d"):
        [overloaded.acquire() for _ in range(50)]
    status = breakers.control.status("a")
    assert status.state == "closed" and status.shed == status.rejections > 0
    assert status.admitted == pytest.approx(0.4, abs=0.15)
    assert status.limit_reason.startswith("replies take 0.")
    assert ", usually 0.06" in status.limit_reason


@pytest.mark.parametrize("switch", ["force_close", "shadow", "reset"])
def test_a_switch_turns_it_off(overloaded, breakers, switch):
    assert burst(overloaded) < 10
    getattr(breakers.control, switch)("a")
    assert burst(overloaded) == 50
    assert (breakers.control.status("a").shadow_rejections > 0) == (switch == "shadow")


def test_in_shadow_mode_it_counts_what_its_test_would_refuse(breakers, clock):
    breaker = breakers.get("a", adaptive=True, shadow=True)
    traffic(breaker, clock, 5, 0.05)
    assert traffic(breaker, clock, 20, 0.05, capacity=20) == 1
    assert breaker.status().shadow_rejections > 0
    assert breakers.control.history("a")[-1].action == "limited"
    assert breakers.control.incidents() == []


def test_an_operator_can_turn_it_on_and_off(overloaded, breakers, clock):
    breakers.control.tune("a", adaptive="off")
    assert traffic(overloaded, clock, 10, 0.05, capacity=20) == 1
    breakers.control.tune("a", adaptive="on")
    assert traffic(overloaded, clock, 5, 0.05) == 1
    assert traffic(overloaded, clock, 10, 0.05, capacity=20) < 0.7


def test_the_lowest_priority_is_refused_first(overloaded, clock):
    through, levels = [], ("low", "normal", "low", "normal", "critical")
    traffic(overloaded, clock, 20, 0.05, capacity=20, levels=levels, through=through)
    assert through.count("critical") == 200
    assert 150 < through.count("normal") < 250
    assert through.count("low") < 20


def test_it_limits_a_route(overloaded, breakers):
    statuses = []

    def app(environ, start_response):
        start_response("200 OK", [])
        return []

    with suppress(LoadShedError):
        running = []
        for _ in range(50):
            running.append(overloaded.acquire())
    protected = BreakerMiddleware(app, breakers, {"/*": "a"})
    protected({"PATH_INFO": "/"}, lambda status, headers: statuses.append(status[:3]))
    assert statuses == ["503"]
    for permit in running:
        permit.ignore()


@pytest.mark.parametrize("latency", [0.15, 2.0, 10.0])
def test_calls_that_are_slower_at_any_load_are_never_refused(breakers, clock, latency):
    breaker = breakers.get("a", adaptive=True)
    traffic(breaker, clock, 5, 0.003)
    assert traffic(breaker, clock, 40, latency) == 1
    assert breakers.control.history("a") == breakers.control.incidents() == []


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
    assert breakers._worker().states["a"].limiter.limit.usual == pytest.approx(0.01)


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
        ({}, 0.5, [5, 5, 5, 5]),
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


def fleet_traffic(world, workers, seconds, capacity=math.inf):
    """Ask for 50 calls a second of 0.05 s, and return the share that was let through."""
    free_at, through, steps = -math.inf, 0, round(50 * seconds)
    for _, worker in zip(range(steps), cycle(workers)):
        begins = max(free_at, world.now)
        if worker.call(seconds=begins + 0.05 - world.now):
            free_at, through = begins + 1 / capacity, through + 1
        world.run(0.02)
    return through / steps


def overloaded_fleet(world):
    workers = world.start_many(4, hosts=2)
    assert fleet_traffic(world, workers, 15) == 1
    assert fleet_traffic(world, workers, 20, capacity=20) < 0.7
    return workers


def test_workers_share_one_limit_and_a_new_one_inherits_it():
    with simulate(adaptive=True) as world:
        workers = overloaded_fleet(world)
        assert fleet_traffic(world, workers, 10, capacity=20) == pytest.approx(0.4, abs=0.05)
        status = world.status()
        assert status.admitted < 0.7 and status.limit_reason.startswith("replies ")
        newcomer = world.start("web3")
        newcomer.call()
        assert burst(newcomer.breaker) < 10


def test_it_goes_on_when_the_store_is_down_or_its_keeper_dies():
    with simulate(adaptive=True) as world:
        workers = overloaded_fleet(world)
        keeper = workers[0].worker.view.circuit("a").limit["keeper"]
        (dead,) = (each for each in workers if each.worker.identity.worker == keeper)
        dead.kill()
        assert fleet_traffic(world, world.live, 10, capacity=20) < 0.5
        assert world.live[0].worker.view.circuit("a").limit["keeper"] != keeper
        world.is_stopped = True
        assert fleet_traffic(world, world.live, 10, capacity=20) < 0.5
        fleet_traffic(world, world.live, 15)
        assert burst(world.live[0].breaker) == 50


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["starved", "ever slower", "times out"])
def test_one_workers_starved_event_loop_is_not_blamed_on_the_dependency(trouble):
    with simulate(adaptive=True) as world:
        sick, *healthy = workers = world.start_many(4)
        fleet_traffic(world, workers, 25)
        through, began = 0, world.now
        for _ in range(400):
            seconds = {
                "starved": 0.9 - world.now % 0.3,  # A call waits for three blocks of 0.3 s.
                "ever slower": (world.now - began) / 3,
                "times out": 2.0,
            }[trouble]
            through += bool(sick.call(trouble == "times out" and through % 5 > 0, seconds))
            through += len(world.in_turn(healthy, 3, gap=0.025, seconds=0.05))
        control = healthy[0].control
        assert [entry for entry in control.history("a") if entry.action == "limited"] == []
        assert control.incidents() == [] and control.status("a").shed == 0
        assert through == 1600 or trouble == "times out"  # Its own circuit may open.


def health_checks_first(since, draw):
    return 0.02 if since < 0 else 1


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1, 20])
@pytest.mark.parametrize(("processes", "threads"), [(4, 1), (16, 1), (2, 8)])
def test_real_calls_after_health_checks_are_not_refused(rate, processes, threads):
    scene = Scene(processes, rate, 0.15, "even", 40, threads)
    result = simulation.run(scene, Incident("A new mix", mix=health_checks_first), "adaptive")
    assert result.refused == 0 and result.reached > 95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "most_refused"),
    [
        ({"mix": health_checks_first, "volume": lambda since: 0.1 if since < 0 else 1}, 0),
        ({"mix": health_checks_first, "errors": 0.3}, 1),
        ({"mix": lambda since, _: 1 if since > 0 and since % 10 < 5 else 0.02}, 0),
        # This looks just like a growing queue, so it costs a test.
        ({"mix": lambda since, draw: 1 if draw.random() < since / 20 else 0.02}, 3),
    ],
    ids=["with more calls", "with errors", "back and forth", "gradually"],
)
def test_a_busy_dependency_whose_calls_get_slower_is_hardly_limited(change, most_refused):
    scene = Scene(1, 100, 0.3, "heavy", 40)
    assert simulation.run(scene, Incident("", **change), "adaptive").refused <= most_refused


@pytest.mark.slow
@pytest.mark.parametrize(
    ("incident", "processes"), [*((name, 1) for name in INCIDENTS), ("capacity", 8)]
)
def test_the_goodput_of_a_small_scene(incident, processes):
    scene = Scene(processes, 20, 0.15 / processes**0.5, "even", 60)
    ours, none = (simulation.run(scene, INCIDENTS[incident], who) for who in ("adaptive", "none"))
    assert ours.score >= max(INCIDENTS[incident].must, none.score - 3)
