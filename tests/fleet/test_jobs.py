"""Fleets of processes that make a call or two, and end without warning."""

import pytest

from cb_core.features.history.layout import DELTAS

COOL_DOWN = 5


def jobs(world, count, gap=0.2, fails=lambda n: False, **options):
    """Run jobs one after another, and return how many were let through."""
    ran = 0
    for n in range(count):
        ran += world.job(fails=fails(n), lingers=2 * fails(n), **options)
        world.run(gap)
    return ran


@pytest.mark.parametrize("latency", [0, 0.01])
def test_the_first_good_probe_closes_the_circuit(world, tripped, latency):
    world.run(COOL_DOWN)
    world.latency = latency
    assert jobs(world, 20) == 20
    assert world.fleet_said() == ["open", "half_open", "closed"]
    assert len(world.in_turn(tripped, 8)) == 8


def test_jobs_recover_on_a_store_too_slow_to_grant_their_lease_in_time(world, tripped):
    world.run(COOL_DOWN)
    for process in tripped:
        process.kill()
    world.latency, world.connecting = 0.04, 0.14
    assert jobs(world, 20) == 20
    assert world.status().state == "closed"


def test_a_failed_probe_reopens_it_and_frees_the_lease(world, tripped):
    world.run(COOL_DOWN)
    assert world.job(fails=True)
    assert world.status().retry_after == pytest.approx(COOL_DOWN, abs=0.1)
    world.run(COOL_DOWN + 3)  # Other hosts have the first claim.
    assert world.job()


def test_failures_that_outlive_successes_do_not_open_it(world):
    assert jobs(world, 200, fails=lambda n: n % 10 == 0) == 200
    assert world.fleet_said() == []
    status = world.status()
    assert (status.calls, status.failures) == (200, 20)


@pytest.mark.parametrize("gap", [0.05, 1, 30])
def test_an_outage_opens_it_though_no_coordinator_lives_to_hear_the_answers(make_world, gap):
    world = make_world(reset_timeout="1h")
    began = world.now
    while world.job(fails=True):
        assert world.now - began < 3 + 8 * gap
        world.run(gap)
    assert world.fleet_said() == ["open"]


def test_an_abandoned_ask_does_not_vouch_for_later_failures(make_world):
    world = make_world(failure_threshold=5, failure_rate=None)
    healthy = world.start("jobs")

    def fail(times):
        for _ in range(times):
            world.job(fails=True)
            world.run(0.15)

    world.in_turn([healthy], 3)
    world.run(10)
    fail(6)  # The last asks for fresh reports, and ends.
    healthy.call()
    assert world.fleet_said() == []
    for _ in range(5):
        fail(4)
        healthy.call()  # A heartbeat would tell of it only later.
    assert world.fleet_said() == []


def test_the_history_has_every_job_and_every_refusal(world):
    jobs(world, 10, fails=lambda n: n == 0)
    operator = world.start().control
    operator.force_open("a")
    jobs(world, 5)
    (row,) = operator.report("a", period="1h")
    assert (row.calls, row.failed) == (15, 1 + 5)


@pytest.mark.slow
def test_the_store_does_not_grow_with_the_number_of_jobs(world):
    assert jobs(world, 1500, gap=0.1, fails=lambda n: n % 10 == 0) == 1500
    assert len(world.store.reports(world.store_clock.time())) < 200
    assert len(world.store.pages([DELTAS])) < 300
    status = world.status()
    assert status.calls == pytest.approx(600, rel=0.1)
    assert status.error_share == pytest.approx(0.1, abs=0.01)
    assert jobs(world, 40, gap=0.1, fails=lambda n: True) < 30


def test_only_a_new_workers_first_calls_wait_for_the_store(world):
    worker, world.latency = world.start(), 0.01
    world.in_turn([worker], 3)
    began = world.now
    assert all(worker.call(fails=n == 5) for n in range(10))
    assert world.now == began


def test_a_store_that_freezes_during_a_first_call_delays_one_call(world):
    worker = world.start()
    permit, world.is_frozen, began = worker.breaker.acquire(), True, world.now
    permit.success()
    assert len(world.in_turn([worker], 20, gap=0.1)) == 20
    assert 0 < world.now - began - 20 * 0.1 <= 0.25


@pytest.mark.parametrize("latency", [0.11, 0.15])
def test_jobs_close_it_on_a_store_that_is_only_just_quick_enough(world, tripped, latency):
    for process in tripped:
        process.kill()
    world.run(COOL_DOWN)
    world.latency = latency
    assert jobs(world, 20) == 20
    assert world.status().state == "closed"


def test_jobs_that_cannot_connect_in_time_give_no_biased_evidence(world):
    world.connecting = 0.26
    assert jobs(world, 100, fails=lambda n: n % 10 == 0) == 100
    assert world.fleet_said() == []
