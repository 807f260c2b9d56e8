"""An incident's outcome, duration and counts are true."""

import pytest

from tests.guards.test_adaptive import traffic
from tests.incidents.test_incidents import outage
from tests.incidents.test_notify import trip


def test_a_release_soon_after_a_recovery_does_not_lengthen_it(world, workers):
    world.trip(workers)
    world.run(5)
    world.in_turn(workers, 8)
    world.run(20)
    workers[0].control.shadow("a")
    workers[0].control.release("a")
    world.run(40)
    assert world.incidents[1].outcome == "recovered"
    assert world.incidents[1].duration < 10


def test_two_outages_in_one_minute_count_their_own_calls(breakers, clock):
    clock.advance(60 - clock.time() % 60 + 11)
    events = []
    breakers.subscribe(lambda event: hasattr(event, "refused") and events.append(event))
    for _ in range(2):
        outage(breakers, clock)
        clock.advance(31)
        breakers.control.statuses()
    incidents = breakers.control.incidents()
    breakers.close()
    counts = [(each.failed, each.refused, each.fallbacks) for each in (*incidents, *events)]
    assert counts == [(5, 7, 3)] * 4


@pytest.mark.parametrize(("calls", "outcome"), [(0, "overridden"), (1, "recovered")])
def test_a_reset_is_a_recovery_only_if_a_call_succeeds(world, workers, calls, outcome):
    world.trip(workers)
    workers[0].control.reset("a")
    world.run(2)
    world.in_turn(workers, calls)
    world.run(40)
    assert world.incidents[1].outcome == outcome


def test_workers_that_are_all_stuck_are_no_recovery(breakers, clock):
    breaker = breakers.get("a", adaptive=True)
    traffic(breaker, clock, 5, 0.05)
    traffic(breaker, clock, 20, 0.05, capacity=20)
    breakers.control.statuses()
    clock.advance(60)  # No call returns, so none is made or refused.
    assert breakers.control.incidents()[0].ended is None
    traffic(breaker, clock, 60, 0.05)
    (incident,) = breakers.control.incidents()
    assert incident.outcome == "recovered"


def test_the_last_forced_opening_is_part_of_it(breakers, clock):
    trip(breakers)
    breakers.control.statuses()
    breakers.control.reset("payments")
    breakers.control.force_open("payments", duration=100)
    breakers.control.statuses()
    clock.advance(110)
    breakers.get("payments").call(int)
    clock.advance(30)
    (incident,) = breakers.control.incidents()
    assert (incident.outcome, incident.duration) == ("recovered", pytest.approx(100, abs=1))
