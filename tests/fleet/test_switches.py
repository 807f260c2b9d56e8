"""Old and new workers agree on a switch, whatever has happened to the store or the host."""

from unittest import mock

import pytest

from cb_core import LoadShedError
from cb_core.stores.base import Record, Revision
from tests.support.calls import rejection

MINUTE = 60


@pytest.fixture
def forced(world):
    """Two workers on one host, which have heard of a forced opening."""
    workers = world.start_many(2)
    world.start("operator").control.force_open("a", actor="ann")
    world.run(1)
    return workers


def stored(world, kind="settings"):
    (record,) = [r for r in world.store.changes(Revision()).records if r.kind == kind]
    return record


def break_the_store(world, fault):
    setattr(world, *{"slow": ("latency", 3), "frozen": ("is_frozen", 1)}.get(fault, (fault, 1)))


every_fault = pytest.mark.parametrize("fault", ["slow", "frozen", "is_stopped"])


@every_fault
def test_a_restarted_worker_refuses_its_first_call(world, forced, fault):
    for process in forced:
        process.kill()
    break_the_store(world, fault)
    world.run(MINUTE)
    assert "forced it open" in rejection(world.start().breaker).reason


@every_fault
def test_an_old_local_copy_refuses_nothing(world, forced, fault):
    for process in forced:
        process.kill()
    break_the_store(world, fault)
    world.run(11 * MINUTE)
    assert world.start().call()


def test_the_local_copy_lasts_while_a_worker_that_heard_the_switch_obeys_it(world, forced):
    world.is_frozen = True
    assert world.in_turn(forced, 60, gap=30) == []
    assert not world.job("web1")


def test_workers_that_know_only_the_local_copy_let_it_grow_old(world, forced):
    for process in forced:
        process.kill()
    world.is_stopped, restarted = True, world.start()
    assert world.in_turn([restarted], 18, gap=30) == []
    world.in_turn([restarted], 4, gap=30)
    assert restarted.call()
    assert world.job("web1")


def test_a_release_and_a_timed_end_reach_the_local_copy(world, forced):
    operator = world.start().control
    for process in forced:
        process.kill()
    operator.release("a")
    world.is_stopped = True
    assert world.job("web1")
    world.is_stopped = False
    operator.force_open("a", duration=20)
    world.is_stopped = True
    assert not world.job("web1")
    world.run(21)
    assert world.job("web1")


def test_the_store_overrules_the_local_copy(world, forced):
    for process in list(world.live):
        process.kill()
    world.is_stopped, restarted = True, world.start()
    assert not restarted.call()
    world.flush_store()
    world.is_stopped = False
    world.run(1)
    assert restarted.call()
    assert world.status().mode == "auto"


def test_an_idle_worker_that_cannot_reach_the_store_learns_from_its_host(world):
    idle, busy = world.start_many(2)
    world.in_turn([busy], 4, gap=30)
    busy.control.force_open("a")
    world.is_frozen = True
    assert not idle.call()


def test_a_rule_binds_a_worker_that_starts_without_the_store(world):
    world.start().control.shed(1)
    world.is_stopped = True
    assert isinstance(rejection(world.start().breaker), LoadShedError)


def test_a_new_host_reads_the_switches_before_ten_thousand_names(world, forced):
    world.store.write([Record("breaker", f"n{n}", "{}") for n in range(10_000)], [])
    world.seconds_per_record = 0.0001
    newcomer = world.start("new host")
    assert not newcomer.call()
    assert len(newcomer.control.statuses()) == 10_001


@pytest.mark.parametrize("loss", ["flush", "restore"])
def test_a_change_made_just_after_the_store_lost_a_switch_stands_beside_it(world, loss):
    workers = world.start_many(2)
    workers[0].control.tune("a", window=30, ramp_up=1)
    lose = world.backup() if loss == "restore" else world.flush_store
    workers[0].control.force_open("a", actor="ann")
    workers[0].control.untune("a", "ramp_up")
    world.run(1)
    lose()
    world.start("operator").control.tune("a", minimum_calls=7)
    assert world.in_turn(workers, 8) == []
    for status in (world.status(), workers[1].breaker.status()):
        assert (status.mode, status.mode_actor) == ("forced_open", "ann")
        assert status.tuned == ("minimum_calls", "window")


@pytest.mark.parametrize(
    ("action", "left"),
    [
        ("release", ("auto", ("window",))),
        ("untune", ("forced_open", ())),
        ("remove", ("auto", ())),
    ],
)
def test_undoing_works_just_after_a_flush(world, forced, action, left):
    forced[0].control.tune("a", window=30)
    world.run(1)
    world.flush_store()
    getattr(world.start("operator").control, action)("a")
    world.run(2)
    for status in (world.status(), forced[1].breaker.status()):
        assert (status.mode, status.tuned) == left


@pytest.mark.parametrize("data", ["{not json", '{"mode": "sideways"}', None])
@pytest.mark.parametrize("is_announced", [True, False], ids=["written", "edited in place"])
def test_a_worker_puts_back_a_damaged_or_deleted_switch(world, forced, data, is_announced):
    damaged = stored(world)._replace(data=data)
    if is_announced:
        world.store.write([damaged], [])
    elif data is None:
        del world.store._records["settings", "a"]
    else:
        world.store._records["settings", "a"] = damaged
    assert world.in_turn(forced, 24) == []
    assert not world.job("new host")
    assert world.status().problem is None


def test_a_worker_puts_back_a_damaged_rule(world):
    world.start().control.shed(1)
    world.store.write([stored(world, "rule")._replace(data="[]")], [])
    world.run(1)
    assert not world.job("new host")


@pytest.mark.parametrize("step", [-3600, 3600])
def test_workers_agree_on_a_timed_switch_after_the_stores_clock_steps(world, workers, step):
    workers[0].control.force_open("a", duration=100)
    world.run(1)
    world.store_clock.skew += step
    world.run(2)
    assert bool(workers[1].call()) == world.job("new host")
    world.in_turn(workers, 10, gap=10)
    assert workers[1].call()
    assert world.job("new host")


def test_a_step_back_of_the_stores_clock_revives_no_rule(world, workers):
    control = workers[0].control
    control.unshed(control.shed(1).id)
    world.run(1)
    world.store_clock.skew -= 3600
    world.run(2)
    assert workers[1].call()
    assert world.job("new host")


def test_a_step_back_does_not_end_a_later_switch_that_came_from_the_local_copy(world):
    idle, busy = world.start_many(2)
    world.in_turn([busy], 7, gap=10)
    world.store_clock.skew -= 600
    world.in_turn([busy], 7, gap=10)
    busy.control.force_open("a", duration=300)
    world.latency = 0.3
    idle.call()
    world.run(3)
    assert world.status().mode == "forced_open"


def test_a_pattern_from_an_idle_process_covers_breakers_declared_meanwhile(world):
    admin = world.start("admin").control
    admin.statuses()
    world.run(120)
    worker = world.start()
    worker.registry.get("another")
    worker.call()
    world.run(3600)
    assert admin.force_open("a*") == ["a", "another"]


def test_a_worker_without_the_store_does_not_take_in_an_unchanged_copy_again(world, forced):
    world.is_stopped = True
    with mock.patch("cb_core.fleet.settings.Settings.read") as read:
        assert world.in_turn(forced, 8, gap=1) == []
    read.assert_not_called()
