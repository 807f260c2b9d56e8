"""From the opening of the fleet's circuit to its closing."""

import logging

import pytest

from tests.support.calls import rejection

COOL_DOWN, LEASE = 5, 30


def probes(workers, **call):
    """Have all the workers call at one moment, and return those who got through."""
    return [process for process in workers if process.call(**call)]


def test_a_new_worker_obeys_at_once_and_a_restart_keeps_the_deadline(world, tripped):
    deadline = world.now + rejection(tripped[0].breaker).retry_after
    for process in tripped:
        process.kill()
    world.run(2)
    refusal = rejection(world.start("elsewhere").breaker)
    assert world.now + refusal.retry_after == pytest.approx(deadline, abs=0.01)
    assert refusal.last_error == "marked as a failure"


def test_one_transition_is_one_entry_one_event_and_one_log_line(world, workers, caplog):
    caplog.set_level(logging.INFO, "breakerboard")
    world.trip(workers)
    world.in_turn(workers, 40)
    states = ["open", "half_open", "closed"]
    assert [(event.new, event.fleet) for _, event in world.announced] == [(s, True) for s in states]
    history = reversed(workers[0].control.history("a"))
    assert [(entry.action, entry.fleet) for entry in history] == [(s, True) for s in states]
    assert ["for the fleet" in line for line in caplog.messages] == [True] * 3


def test_own_circuits_that_opened_first_add_nothing_to_the_history(world, workers):
    world.in_turn(workers, 40, fails=True, gap=0)
    world.run(4)
    assert [(e.action, e.fleet) for e in workers[0].control.history("a")] == [("open", True)]
    assert world.fleet_said() == ["open"]


@pytest.mark.parametrize("allowed", [1, 3])
def test_the_whole_fleet_makes_as_many_probes_as_one_worker_may(make_world, allowed):
    world = make_world(half_open_max_calls=allowed)
    workers = world.start_many(8)
    world.trip(workers)
    world.run(COOL_DOWN)
    assert len(probes(workers * 8, seconds=10)) == allowed


def test_successes_in_different_workers_add_up(make_world):
    world = make_world(success_threshold=3)
    workers = world.start_many(8)
    world.trip(workers)
    world.run(COOL_DOWN)
    world.in_turn(workers, 2, gap=1)
    assert world.status().state == "half_open"
    world.in_turn(workers[2:], 1, gap=1)
    assert world.status().state == "closed"


def test_the_lease_of_a_killed_holder_expires(world, tripped):
    world.run(COOL_DOWN)
    (holder,) = probes(tripped, seconds=3600)
    holder.kill()
    assert world.in_turn(world.live, LEASE - 1, gap=1) == []
    world.run(1.1)
    assert len(probes(world.live, seconds=1)) == 1


def test_a_lease_that_no_call_claims_is_handed_back(world, tripped):
    world.run(COOL_DOWN)
    late, *others = tripped
    late.hold(0.4)
    assert not late.call()
    world.run(0.5)
    assert probes(others) == []
    world.run(2)
    assert len(probes(others, seconds=1)) == 1


def test_a_probe_that_was_ignored_frees_its_lease(world, tripped):
    world.run(COOL_DOWN)
    tripped[0].breaker.acquire().ignore()
    world.run(0.6)
    assert len(probes(tripped[1:], seconds=1)) == 1


def test_it_recovers_even_if_every_lease_comes_too_late(world, tripped):
    world.run(COOL_DOWN)
    for _ in range(40):
        tripped[0].hold(0.3)
        tripped[0].call()
        world.run(0.5)
    assert world.fleet_said()[-1] == "closed"


def test_a_site_that_is_never_the_canary_takes_no_lease(world, tripped):
    world.run(COOL_DOWN)
    assert not world.start(probe=False).call()
    assert len(probes(tripped, seconds=1)) == 1


def test_after_a_failed_probe_it_cools_down_again_and_another_host_goes_first(world, tripped):
    world.run(COOL_DOWN)
    (first,) = probes(tripped, fails=True)
    world.run(1)
    assert rejection(tripped[-1].breaker).retry_after == pytest.approx(COOL_DOWN - 1, abs=0.01)
    world.run(COOL_DOWN - 0.9)
    (second,) = probes([first, *tripped], seconds=1)
    assert second.host != first.host


def test_failures_from_before_the_closing_cannot_open_it_again(world, tripped):
    world.in_turn(tripped, 40)
    tripped[0].call(fails=True)
    world.run(5)
    assert world.fleet_said() == ["open", "half_open", "closed"]


def test_a_reset_closes_every_worker_and_is_announced_once(world, tripped):
    world.start("operator").control.reset("a")
    world.run(1)
    assert probes(tripped) == tripped
    world.run(3)
    assert [(event.new, event.fleet) for _, event in world.announced[1:]] == [("closed", True)]
