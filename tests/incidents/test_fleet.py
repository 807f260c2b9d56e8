"""Incidents and their messages in a simulated fleet."""

import pytest

from cb_core.features.incidents import Monitor
from cb_core.features.incidents.record import INCIDENT, OUTBOX
from cb_core.stores.base import Revision
from cb_core.worker.state import BreakerState
from tests.calls.test_rehearsals_and_outages import allow_injection, call_in_turn
from tests.incidents.conftest import Inbox, kinds

TOLD = ["Incident started: a", "Incident ended: a"]


def recover(world, workers):
    world.run(5)
    world.in_turn(workers, 8)
    assert world.fleet_said()[-1] == "closed"


def test_it_ends_half_a_minute_after_the_closing_without_a_further_call(world, workers):
    world.trip(workers)
    recover(world, workers)
    world.run(26)
    assert kinds(world.incidents) == ["Started"]
    world.run(10)
    started, ended = world.incidents
    assert (ended.id, ended.outcome, ended.failed) == (started.id, "recovered", 16)
    assert (started.cause, started.injected) == ("16 failures in a row", False)
    assert world.inbox.titles == TOLD
    assert world.inbox.messages[0].body == (
        "a began refusing calls at 2027-01-15 08:00:02 UTC: 16 failures in a row. "
        "Last error: marked as a failure"
    )


def test_one_sick_worker_starts_none(world, workers):
    world.in_turn(workers, 240, gap=0.05, fails=lambda _, process: process is workers[0])
    assert (workers[0].state != "closed", world.incidents) == (True, [])


@pytest.mark.parametrize("by", ["policy", "operator"])
def test_shadow_mode_starts_none(make_world, by):
    world = make_world(shadow=by == "policy")
    workers = world.start_many(2)
    if by == "operator":
        workers[0].control.shadow("a")
        world.run(1)
    world.trip(workers * 4)
    assert world.incidents == []
    workers[0].control.tune("a", shadow=False)
    workers[0].control.release("a")
    world.in_turn(workers, 30, fails=True)
    assert kinds(world.incidents) == ["Started"]


def test_forcing_it_closed_ends_it_without_claiming_a_recovery(world, workers):
    world.trip(workers)
    workers[0].control.force_close("a", actor="ops", reason="take the risk")
    world.run(32)
    (incident,) = workers[1].control.incidents()
    assert incident.outcome == world.incidents[1].outcome == "overridden"
    assert [(each.action, each.actor) for each in incident.actions] == [("force_close", "ops")]


@pytest.mark.parametrize("shadow", [False, True])
def test_adaptive_control_starts_one_and_silence_is_no_recovery(make_world, monkeypatch, shadow):
    world, report = make_world(shadow=shadow), BreakerState.report
    workers = world.start_many(2)

    def limiting(state):
        made = report(state)
        made.admitted, made.limit_reason = 0.4, "latency rises with load"
        return made

    monkeypatch.setattr(BreakerState, "report", limiting)
    world.in_turn(workers, 45, gap=1)
    assert [each.cause for each in world.incidents] == ["latency rises with load"] * (not shadow)
    for _ in range(8):
        workers[0].control.statuses()  # A dashboard that is left open makes no call.
        world.run(5)
    assert kinds(world.incidents) == ([] if shadow else ["Started"])  # Workers may be stuck.
    world.run(300)
    assert [each.outcome for each in world.incidents[1:]] == ([] if shadow else ["no_calls"])
    assert [each.level for each in world.inbox.messages[1:]] == ([] if shadow else ["warning"])


def test_a_rehearsal_is_marked(world, workers):
    allow_injection(*workers[:4])
    call_in_turn(world, workers, 4)
    workers[0].control.inject("a", error="OSError", duration="1h")
    call_in_turn(world, workers, 12)
    world.run(4)
    assert world.incidents[0].injected
    (incident,) = workers[0].control.incidents()
    assert "rehearsing" in incident.as_text()
    assert [entry.action for entry in incident.actions] == ["inject"]  # Which came before it.
    assert "Incident started (injected fault): a" in world.inbox.titles

    call_in_turn(world, workers, 60, fails=True)
    assert kinds(world.incidents) == ["Started", "Ended", "Started"]
    assert [each.injected for each in world.incidents] == [True, True, False]
    assert "Incident started: a" in world.inbox.titles
    assert workers[0].control.incidents()[0].actions == ()


def test_fifty_breakers_that_open_together_make_one_message(world):
    workers = world.start_many(2)
    for process in workers:
        for number in range(50):
            for _ in range(5):
                process.registry.get(f"b{number:02}").acquire().failure()
    world.run(12)
    assert len(world.incidents) == 50
    assert world.inbox.titles == ["50 incidents started: b00, b01, b02 and 47 more"]
    assert all(f"b{number:02}" in world.inbox.messages[0].body for number in range(50))


def test_a_switch_in_a_process_without_receivers_is_told_once_by_the_others(world, workers):
    operator = world.start("laptop", inboxes=[])
    operator.control.force_open(["a", "b"], duration="15m", actor="ops", reason="maintenance")
    operator.exit()
    world.run(5)
    world.start().call()
    world.run(5)
    assert [message.body for message in world.inbox.messages] == [
        "ops forced open a, b for 15m at 2027-01-15 08:00:02 UTC. Reason: maintenance"
    ]
    assert world.incidents == []


def test_a_receiver_that_is_down_or_slow_holds_up_no_other_and_no_switch(world):
    down, slow = Inbox(world, "2"), Inbox(world, "3")
    down.problem, slow.seconds = "it cannot be reached", 25
    workers = [world.start(inboxes=[down, slow, world.inbox]) for _ in range(2)]
    world.trip(workers * 4)
    world.run(5)
    assert (world.inbox.titles, slow.titles, down.titles) == (TOLD[:1], [], [])
    workers[0].control.force_close("a")
    world.run(0.6)
    assert workers[1].call()
    down.problem = None
    world.run(25)
    assert slow.titles == TOLD[:1]  # Its lease was renewed, so nobody else sent it.
    assert down.titles == world.inbox.titles == [TOLD[0], "Switched by an operator: a"]


@pytest.mark.parametrize("fault", ["flushed", "damaged"])
def test_a_store_that_loses_the_records_causes_no_second_start(world, workers, fault):
    world.trip(workers)
    world.run(4)
    if fault == "flushed":
        world.flush_store()
    else:
        records = world.store.select([INCIDENT, OUTBOX], []).records
        world.store.write([record._replace(data="[") for record in records], [])
    recover(world, workers)
    world.run(36)
    assert (kinds(world.incidents), world.inbox.titles) == (["Started", "Ended"], TOLD)


def test_it_ends_even_if_the_history_cannot_be_written(world, workers, monkeypatch):
    world.trip(workers)
    recover(world, workers)
    monkeypatch.setattr(world.store, "write_pages", lambda *_: 1 / 0)
    world.run(32)
    assert kinds(world.incidents) == ["Started", "Ended"]
    assert not workers[0].worker.sync.is_cut_off


def test_a_healthy_fleet_writes_nothing_for_incidents(world, workers):
    world.in_turn(workers, 20)
    assert {record.kind for record in world.store.changes(Revision()).records} == {"breaker"}
    assert all(Monitor.of(each.worker)._tracker.peek() is None for each in workers)


def test_a_worker_without_calls_does_not_prolong_it_when_circuits_are_not_shared(make_world):
    world = make_world(shared=False)
    busy, idle = world.start(), world.start()
    world.in_turn([busy, idle], 10, gap=0.01, fails=True)
    world.run(6)
    world.in_turn([busy], 34, gap=1)
    assert (idle.state, world.incidents[1].outcome) == ("half_open", "recovered")
