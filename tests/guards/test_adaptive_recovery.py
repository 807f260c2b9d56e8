"""An adaptive limit ends once the dependency is well, whatever the traffic looks like by then."""

import random
from contextlib import suppress
from unittest import mock

import pytest

from cb_core import RejectedError
from cb_core.features.adaptive import limit
from tests.fleet.world import simulate
from tests.guards.test_adaptive import burst, fleet_traffic, overloaded_fleet, traffic


@pytest.fixture
def limited(breakers, clock):
    breaker = breakers.get("a", adaptive=True)
    traffic(breaker, clock, 5, 0.05)
    traffic(breaker, clock, 20, 0.05, capacity=20)
    assert breaker.status().admitted < 0.6
    return breaker


def batch(breaker, clock, calls, pause, good=None):
    """Make the calls at once, and return how many ran. Those past `good` have no outcome."""
    permits = []
    for _ in range(calls):
        with suppress(RejectedError):
            permits.append(breaker.acquire())
    clock.advance(0.05)
    for permit in permits:
        permit.success() if good is None or next(good) else permit.ignore()
    clock.advance(pause)
    return len(permits)


def test_calls_that_come_in_bursts_all_get_through_again(limited, clock):
    assert [batch(limited, clock, 50, 0.95) for _ in range(25)][-3:] == [50] * 3


@pytest.mark.parametrize("one_in", [5, 10**6])
def test_it_ends_though_most_calls_have_no_outcome(limited, clock, one_in):
    good = (n % one_in == 0 for n in range(1, 10**6))
    assert sum([batch(limited, clock, 2, 0, good) for _ in range(1600)][-100:]) == 200


def test_a_trickle_is_not_refused_for_the_traffic_that_came_before(limited, clock):
    assert sum(batch(limited, clock, 1, 10) for _ in range(10)) >= 9


def test_the_status_of_an_idle_breaker_shows_no_limit(limited, clock):
    clock.advance(120)
    assert (limited.status().admitted, limited.status().limit_reason) == (1, "")


def test_calls_that_usually_take_no_time_can_be_limited(breakers, clock):
    breaker = breakers.get("a", adaptive=True)
    for _ in range(250):
        breaker.call(int)
        clock.advance(0.02)
    assert traffic(breaker, clock, 15, 0, capacity=20) < 0.7


@pytest.mark.parametrize("latency", [0.15, 0.3, 2.0])
def test_a_dependency_that_comes_back_slower_gets_everything_again(limited, clock, latency):
    traffic(limited, clock, 40, latency)
    assert traffic(limited, clock, 10, latency) == 1
    assert burst(limited) == 50


def test_a_bug_in_the_controller_reaches_no_call_and_ends_the_limit(limited, clock, caplog):
    with mock.patch.object(limit, "_is_enough", side_effect=ZeroDivisionError):
        traffic(limited, clock, 1, 0.05)
    assert burst(limited) == 50
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


@pytest.mark.slow
def test_the_busiest_worker_gets_all_its_calls_through_again():
    with simulate(adaptive=True) as world:
        busy, *quiet = overloaded_fleet(world)
        turns = [each for other in quiet for each in (*[busy] * 24, other)]
        fleet_traffic(world, turns, 15)
        assert (burst(busy.breaker), world.status().admitted) == (50, 1)


@pytest.mark.slow
def test_a_fleet_does_not_take_up_an_old_limit_after_a_pause():
    with simulate(adaptive=True) as world:
        workers = overloaded_fleet(world)
        world.run(200)
        assert fleet_traffic(world, workers, 5) == 1
        assert world.status().admitted == 1


@pytest.mark.slow
@pytest.mark.parametrize("end", ["exit", "kill"])
def test_a_process_per_job_is_not_refused_for_the_fleet_that_came_before(end):
    with simulate(adaptive=True) as world:
        for worker in overloaded_fleet(world):
            worker.exit()
        for _ in range(120):
            job = world.start("jobs")
            assert job.call(seconds=0.05)
            world.run(0.7)
            getattr(job, end)()
        assert world.status().admitted == 1


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["back", "forward", "read_only", "flush", "reset"])
def test_it_ends_whatever_happens_to_the_store(trouble):
    with simulate(adaptive=True) as world:
        workers = overloaded_fleet(world)
        world.store_clock.skew = {"back": -3600, "forward": 3600}.get(trouble, 0)
        world.read_only = trouble == "read_only"
        if trouble == "flush":
            world.flush_store()
        if trouble == "reset":
            workers[0].control.reset("a")
        fleet_traffic(world, workers, 20)
        assert [burst(each.breaker) for each in workers] == [50] * 4


@pytest.mark.slow
def test_workers_limit_themselves_while_the_store_takes_no_writes():
    with simulate(adaptive=True) as world:
        workers = world.start_many(4, hosts=2)
        fleet_traffic(world, workers, 15)
        world.read_only = True
        assert fleet_traffic(world, workers, 30, capacity=20) < 0.8
        fleet_traffic(world, workers, 60)
        assert [burst(each.breaker) for each in workers] == [50] * 4


@pytest.mark.slow
@pytest.mark.parametrize("damage", [{"pause": 1e9}, {"at_once": 1e-320}, {"usual": 1e-320}])
def test_a_damaged_record_is_soon_over(damage):
    with simulate(adaptive=True) as world:
        workers = overloaded_fleet(world)
        for worker in workers:
            state = worker.worker.states["a"]
            stored = state._fleet.limit
            damaged = {**stored, "step": "damaged", "limit": stored["limit"] | damage}
            state.follow(state._fleet._replace(limit=damaged))
        fleet_traffic(world, workers, 80)
        assert [burst(each.breaker) for each in workers] == [50] * 4


@pytest.mark.slow
def test_a_bug_in_the_controller_does_not_stop_the_sync(caplog):
    with simulate(adaptive=True) as world:
        workers = overloaded_fleet(world)
        with mock.patch.object(limit, "_is_enough", side_effect=ZeroDivisionError):
            fleet_traffic(world, workers, 5)
            assert "at_once" not in workers[0].worker.view.circuit("a").limit["limit"]
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


@pytest.mark.slow
def test_the_stores_load_does_not_grow_with_the_number_of_calm_keys():
    with simulate() as world:
        draw, workers = random.Random(0), world.start_many(2)
        work = [
            each.registry.protect("k", key=str, adaptive=True)(lambda key: key) for each in workers
        ]
        for _ in range(600):
            draw.choice(work)(draw.randrange(200))
            world.run(0.05)
        assert world.trips / 30 < 12 * len(workers)
