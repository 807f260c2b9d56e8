"""Eight simulated workers, and a dependency that comes and goes for two minutes."""

import pytest

from tests.incidents.conftest import kinds

pytestmark = pytest.mark.slow

TOLD = ["Incident started: a", "Incident ended: a"]


def flap(world):
    """It is down for 8 s and up for 12 s, six times. Then it stays up."""
    for fails, seconds in [(True, 8), (False, 12)] * 6 + [(False, 70)]:
        for _ in range(seconds * 10):
            world.draw.choice(world.live).call(fails)
            world.run(0.1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("faults", [0, 0.1])
@pytest.mark.parametrize("shared", [True, False])
def test_there_is_one_start_and_one_end(make_world, seed, faults, shared):
    world = make_world(seed=seed, shared=shared)
    world.start_many(8, hosts=2)
    world.lost_replies = world.races = faults
    flap(world)
    assert [event.new for _, event in world.announced].count("closed") >= 3
    assert kinds(world.incidents) == ["Started", "Ended"]
    assert world.inbox.titles == TOLD
    assert 100 < world.incidents[1].duration < 160


def test_neither_is_lost_when_its_sender_is_killed(world):
    world.start_many(8, hosts=2)
    send, killed = world.inbox.send, []

    def die_at_each_first_try(message, skip):
        if message.title not in killed:
            killed.append(message.title)
            world.current_thread().owner.kill()
        return send(message, skip)

    world.inbox.send = die_at_each_first_try
    flap(world)
    assert (killed, len(world.live)) == (TOLD, 6)
    assert world.inbox.titles == TOLD
    assert kinds(world.incidents) == ["Started", "Ended"]


def test_a_call_a_minute_to_a_dead_dependency_is_one_incident(world, workers):
    world.trip(workers)
    world.in_turn(workers, 15, gap=60, fails=True)
    assert kinds(world.incidents) == ["Started"]


def test_it_ends_when_calls_stop_while_it_is_open_and_says_so(world, workers):
    world.trip(workers)
    world.run(200)
    trips = world.trips
    world.run(60)
    assert world.trips == trips  # Every worker is idle,
    assert len(world.threads) == len(workers)  # and has only its alarm.
    world.run(70)
    assert [event.outcome for event in world.incidents[1:]] == ["no_calls"]
    assert world.inbox.titles == TOLD
    assert "may still be down" in world.inbox.messages[1].body
    world.run(100)
    trips = world.trips
    world.run(3600)
    assert (world.trips, world.threads) == (trips, {})

    world.in_turn(workers, 2, fails=True)
    assert kinds(world.incidents) == ["Started", "Ended", "Started"]


def test_idle_workers_retry_for_six_hours(world, caplog):
    world.inbox.problem = "it answered with status 500"
    world.start().control.force_open("a")
    world.run(6.2 * 3600)
    assert 70 < len(world.inbox.senders) < 90
    delayed, dropped = caplog.messages
    assert "will be retried" in delayed
    assert "1 dropped after 6 hours" in dropped
    assert not world.threads


def test_it_lasts_while_an_operator_keeps_it_open(world, workers):
    world.trip(workers)
    workers[0].control.force_open("a")
    world.run(900)
    assert kinds(world.incidents) == ["Started"]
    workers[0].control.release("a")
    world.in_turn(workers, 40, gap=1)
    assert world.incidents[1].duration > 900
