"""A bug in history or alerts is logged with its place, and stops nothing else."""

import pytest

from tests.support.calls import fail, state, succeed

PARTS = [
    "cb_core.features.incidents.Monitor.run",
    "cb_core.features.incidents.Monitor.on_report",
    "cb_core.features.incidents.Monitor.on_transition",
    "cb_core.features.incidents.Monitor.on_record",
    "cb_core.features.history.Sender._pages",
    "cb_core.features.history.Sender._delta",
    "cb_core.features.history.folding.take_turn",
    "cb_core.features.components.Supervisor.run",
]


def bug(*args, **kwargs):
    raise KeyError("a secret")


@pytest.mark.parametrize("part", PARTS)
def test_the_fleet_still_trips_and_recovers(world, monkeypatch, caplog, part):
    monkeypatch.setattr(part, bug)
    workers = world.start_many(2)
    world.in_turn(workers, 16, fails=True)
    world.in_turn(workers, 160)
    assert world.fleet_said() == ["open", "half_open", "closed"]
    assert not any(each.worker.sync.is_cut_off for each in workers)
    logged = [message for message in caplog.messages if f"KeyError at {__file__}:" in message]
    assert 1 <= len(logged) <= 2 * len(workers)  # In a round, and outside one.
    assert "Cannot" not in caplog.text and "a secret" not in caplog.text


@pytest.mark.parametrize("part", PARTS)
def test_no_call_fails_where_rounds_run_on_the_callers_thread(breakers, clock, monkeypatch, part):
    monkeypatch.setattr(part, bug)
    succeed(breakers.get("a"))
    clock.advance(60)
    fail(breakers.get("a"), 5)
    assert state(breakers.get("a")) == "open"
    clock.advance(60)
    succeed(breakers.get("a"), 3)
    assert state(breakers.get("a")) == "closed"


def test_a_bug_in_the_sync_itself_is_logged_with_its_place(world, monkeypatch, caplog):
    monkeypatch.setattr("cb_core.fleet.coordinator.Coordinator.run", bug)
    assert len(world.in_turn(world.start_many(1), 10, fails=True)) == 5
    assert caplog.text.count(f"KeyError at {__file__}:") == 1
