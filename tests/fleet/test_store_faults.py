"""What a fleet does when its store is cut off, read-only, emptied, restored or wrong."""

import logging
import time

import pytest

from cb_core import Mode, StoreError
from cb_core.stores.base import Record, Revision, StoreBusyError
from cb_core.util.process import Latch
from tests.support.calls import eventually, rejection, succeed


@pytest.fixture
def store_log(caplog):
    caplog.set_level(logging.INFO, "breakerboard")
    return lambda: [line.split()[:2] for line in caplog.messages if line.startswith("Can")]


def test_a_worker_that_is_cut_off_keeps_the_fleets_state_and_probes_alone(world, tripped):
    alone = tripped[0]
    alone.is_cut = True
    assert world.in_turn([alone], 3, gap=1) == []
    world.run(2)
    assert len(world.in_turn([alone], 3)) == 3
    assert world.status().state == "half_open"
    alone.is_cut = False
    world.run(2)
    assert world.status().state == "closed"


def test_an_outage_of_the_store_is_one_log_line_each_way(world, store_log):
    worker = world.start()
    for worker.is_cut in (False, True, False):
        assert len(world.in_turn([worker], 40)) == 40
    assert store_log() == [["Cannot", "read"], ["Can", "read"]]


@pytest.mark.parametrize("method", ["publish", "write_pages"])
@pytest.mark.parametrize("stays_down", [0, 10])
def test_a_store_that_freezes_in_a_write_is_one_log_line_each_way(
    world, store_log, method, stays_down
):
    def time_out(*arguments):
        delattr(world.store, method)
        world.sleep(3)
        world.is_stopped = bool(stays_down)
        world.at(world.now + stays_down, lambda: setattr(world, "is_stopped", False))
        raise TimeoutError("no reply")

    (worker,) = world.start_many(1)
    world.in_turn([worker], 40)
    setattr(world.store, method, time_out)
    assert len(world.in_turn([worker], 240)) == 240
    assert store_log() == [["Cannot", "read"], ["Can", "read"]]
    assert worker.control.report("a")[0].calls == 281


def test_a_history_write_to_a_read_only_store_is_no_fault_of_its_own(world, store_log):
    def refuse(*arguments):
        del world.store.write_pages
        world.read_only = True
        raise ConnectionError("refused")

    (worker,) = world.start_many(1)
    world.store.write_pages = refuse
    world.in_turn([worker], 80)
    world.read_only = False
    world.in_turn([worker], 160)
    assert store_log() == [["Cannot", "write"], ["Can", "write"]]


def test_with_a_read_only_store_each_worker_trips_and_recovers_alone(world, store_log):
    (worker,) = world.start_many(1)
    world.read_only = True
    assert len(world.in_turn([worker], 10, fails=True)) == 5
    with pytest.raises(StoreError, match="refused"):
        worker.control.force_open("a")
    world.run(5)
    assert len(world.in_turn([worker], 10)) == 10
    world.read_only = False
    world.run(5)
    assert store_log() == [["Cannot", "write"], ["Can", "write"]]
    assert [e.action for e in worker.control.history("a")] == ["closed", "half_open", "open"]


def test_a_store_that_turns_read_only_does_not_hold_the_fleet_open(world, tripped):
    world.read_only = True
    world.in_turn(tripped, 60)
    assert len(world.in_turn(tripped, 8)) == 8


def test_an_open_circuit_survives_a_flush_with_its_deadline(world, tripped):
    deadline = world.now + rejection(tripped[0].breaker).retry_after
    world.flush_store()
    world.run(1)
    assert world.now + world.status().retry_after == pytest.approx(deadline, abs=0.01)
    assert world.fleet_said() == ["open"]


def test_a_restored_store_does_not_open_what_has_since_closed(world, tripped):
    restore = world.backup()
    world.in_turn(tripped, 40)
    restore()
    assert len(world.in_turn(tripped, 16)) == 16
    assert world.status().state == "closed"


@pytest.mark.parametrize("undo", ["release", "remove"])
def test_a_restored_store_does_not_bring_back_a_switch(world, workers, undo):
    workers[0].control.force_open("a")
    restore = world.backup()
    world.run(1)
    getattr(workers[0].control, undo)("a")
    restore()  # Before any other worker has heard.
    world.run(2)
    assert len(world.in_turn(workers, 8)) == 8


def test_settings_are_put_back_once_audited_and_with_their_end(world, workers):
    workers[0].control.force_open("a", duration=100, actor="ann")
    world.run(1)
    world.flush_store()
    world.run(2)
    status = world.status()
    assert (status.mode, status.mode_actor) == (Mode.FORCED_OPEN, "ann")
    assert status.mode_ends_in == pytest.approx(97, abs=0.01)
    assert [entry.action for entry in workers[0].control.history("a")] == ["restore"]


def test_a_lost_reply_neither_loses_nor_repeats_an_announcement(world, workers):
    write = world.store.write

    def lose_the_reply(records, entries):
        revision = write(records, entries)
        if revision and entries:
            raise TimeoutError("the reply was lost")
        return revision

    world.store.write = lose_the_reply
    world.in_turn(workers, 16, fails=True)
    world.in_turn(workers, 80)
    assert world.fleet_said() == ["open", "half_open", "closed"]
    assert len(workers[0].control.history("a")) == 3


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_jump_of_the_stores_clock_leaves_a_cool_down_its_length(world, tripped, jump):
    world.store_clock.skew = jump
    assert world.in_turn(tripped, 12) == []
    world.in_turn(tripped, 16)
    assert len(world.in_turn(tripped, 8)) == 8


def test_a_damaged_circuit_is_reported_and_the_next_trip_replaces_it(world):
    world.store.write([Record("circuit", "a", '{"state": "open"}')], [])
    workers = world.start_many(8)
    assert "circuit record is damaged" in world.status().problem
    world.trip(workers)
    assert (world.status().state, world.status().problem) == ("open", None)


def test_what_dead_workers_left_is_removed(world, tripped):
    for process in tripped:
        process.kill()
    world.run(2 * 3600)
    world.start().registry.get("another").call(int)
    world.run(1)
    assert [report.name for report in world.store.reports(0)] == ["another"]
    assert {record.kind for record in world.store.changes(Revision()).records} == {"breaker"}


def test_a_status_says_when_it_is_stale(world, tripped, monkeypatch):
    worker = tripped[0]
    assert not worker.control.status("a").stale
    worker.is_cut = True
    world.run(3)

    def refuse(*args, **kwargs):
        raise StoreError("refused")

    monkeypatch.setattr(worker.worker.sync, "run", refuse)
    for status in (worker.control.status("a"), worker.breaker.status()):
        assert (status.stale, status.state, status.view_age) == (True, "open", pytest.approx(3))


@pytest.mark.parametrize("minutes", [11, 70])
def test_a_worker_that_slept_through_the_recovery_does_not_bring_the_outage_back(
    world, tripped, minutes
):
    sleeper, *others = tripped
    world.in_turn(others[:1], 1, gap=3, fails=True)
    world.run(61)  # Its sync stops while the circuit is open.
    world.in_turn(others, 14)
    assert world.fleet_said()[-1] == "closed"
    world.run(minutes * 60)
    world.in_turn([world.start()], 4)  # It prunes.
    said = world.fleet_said()
    assert len(world.in_turn([sleeper, *others], 32)) == 32
    assert world.fleet_said() == said


def test_a_sleeper_does_not_put_back_an_outage_after_a_flush(world, tripped):
    sleeper, *others = tripped
    world.run(120)
    world.in_turn(others, 14)
    for process in others:
        process.kill()
    world.flush_store()
    assert len(world.in_turn([sleeper, world.start()], 8)) == 8
    assert world.status().state == "closed"


def test_jobs_wait_out_one_cool_down_after_the_stores_clock_steps_back(world, tripped):
    for process in tripped:
        process.kill()
    world.store_clock.skew -= 3600
    assert not world.job()
    world.run(6)
    assert world.job()


def test_no_call_waits_for_a_file_that_the_sync_has_long_found_locked(
    make_registry, tmp_path, clock, monkeypatch
):
    breakers = make_registry(f"sqlite:///{tmp_path}/store.db", sync_interval=30)
    succeed(breakers.get("a"), 5)
    worker, tries = breakers._worker(), []

    def locked(*args, **kwargs):
        tries.append(time.monotonic())
        raise StoreBusyError("it is locked")

    with monkeypatch.context() as patch:
        patch.setattr(worker.view, "pull", locked)
        patch.setattr(worker.sync.link(), "max_wait", 0.05)
        clock.advance(61)
        worker.sync.hurry()
        eventually(lambda: tries and tries[-1] - tries[0] > 0.05)
        patch.setattr(Latch, "wait", lambda *_: pytest.fail("the call waited"))
        succeed(breakers.get("a"))
