"""What `control` tells operators is so now."""

from datetime import timedelta

import pytest

from cb_core import RESTART, park, priority
from cb_core.features.components import Supervisor
from cb_core.features.shedding.operations import DEFAULT_TERMS, preview
from cb_core.features.shedding.rules import read_terms
from cb_core.operator import wording
from cb_core.operator.context import Operator
from tests.support.calls import fail, succeed
from tests.support.mail import Mail, Resource
from tests.support.stores import FaultyStore


def actions(breakers, name=None, **options):
    return [entry.action for entry in breakers.control.history(name, **options)]


@pytest.mark.parametrize("is_timed", [True, False])
def test_a_breaker_is_closed_since_its_forced_opening_ended(breakers, clock, is_timed):
    fail(breaker := breakers.get("a"), 5)
    breakers.control.reset("a")
    clock.advance(100)
    breakers.control.force_open("a", duration=60 if is_timed else None)
    began = breakers.control.status("a").since
    clock.advance(60)
    if not is_timed:
        breakers.control.release("a")
    clock.advance(30)
    succeed(breaker)
    assert breakers.control.status("a").since == began + timedelta(seconds=60)


def test_the_end_of_a_timed_switch_is_in_the_history(breakers, clock):
    breakers.control.force_open("a", duration=60)
    clock.advance(59)
    assert actions(breakers, "a") == ["force_open"]
    clock.advance(30)
    breakers.control.shadow("a", duration=10)
    clock.advance(5)
    breakers.control.release("a")  # So the shadow mode never runs out.
    clock.advance(60)
    assert actions(breakers, "a") == ["release", "shadow", "expire", "force_open"]
    *_, ended, began = breakers.control.history("a")
    assert ended.at - began.at == timedelta(seconds=60)
    assert "expire" not in actions(breakers, "a", operators_only=True)


def test_and_that_of_a_timed_rule(breakers, clock):
    runs_out, ended, endless = (breakers.control.shed(0.1, duration=60) for _ in range(3))
    clock.advance(1)
    breakers.control.reshed(runs_out.id, share=0.2)
    breakers.control.unshed(ended.id)
    breakers.control.reshed(endless.id, duration="off")
    clock.advance(100)
    (entry,) = [entry for entry in breakers.control.history("a") if entry.action == "expire"]
    assert (entry.details["rule"], entry.details["share"]) == (runs_out.id, 0.2)


def test_a_preview_lists_only_breakers_with_calls_of_those_priorities(breakers):
    breakers.get("idle")
    succeed(breakers.get("plain"))
    with priority("low"):
        succeed(breakers.get("batch"))

    def hits(priorities):
        terms = read_terms({**DEFAULT_TERMS, "share": 1, "priorities": priorities})
        return {hit.name for hit in preview(Operator.of(breakers), terms).hits}

    assert (hits("low"), hits("normal"), hits("critical")) == ({"batch"}, {"plain", "idle"}, set())


def test_a_requeued_call_starts_afresh_and_tells_its_next_try(breakers, clock):
    mail = Mail(breakers, park(max_attempts=3))
    mail.park("bad")
    mail.bad = {"bad"}
    while mail.queue("waiting"):
        clock.advance(10)
        mail.send("good")
        breakers.control.replay()
    assert breakers.control.parked()[0].next_try is None
    breakers.control.requeue()
    (call,) = breakers.control.parked()
    assert (call.attempts, call.next_try) == (0, None)
    breakers.control.replay()
    (call,) = breakers.control.parked()
    assert (call.attempts, call.next_try - call.errors[-1][0]) == (1, timedelta(seconds=1))


@pytest.mark.parametrize("is_killed", [True, False])
def test_a_worker_that_has_ended_no_longer_speaks_for_a_component(make_registry, clock, is_killed):
    store = FaultyStore(clock)
    old, new = (make_registry(store, host=host) for host in ("old", "new"))
    Resource(old, on={OSError: RESTART}).fail(OSError("lost"))
    assert old.control.components()[0].state == "restarting"
    if is_killed:
        Supervisor.of(old._worker()).run = lambda stage: None
        clock.advance(16)
    else:
        old.close()
    Resource(new, on={OSError: RESTART}).get()
    (status,) = new.control.components()
    assert (status.state, [each.worker[:3] for each in status.workers]) == ("running", ["new"])


@pytest.mark.parametrize(
    ("seconds", "close", "whole"),
    [
        (0, "0 s", "0 s"),
        (0.00005, "<0.1 ms", "1 s"),
        (0.1234, "120 ms", "1 s"),
        (0.999, "1 s", "1 s"),
        (4.32, "4.3 s", "5 s"),
        (90.2, "90 s", "91 s"),
        (1296, "21.6 min", "22 min"),
        (9000, "2.5 h", "2 h"),
        (3 * 86400, "3 days", "3 days"),
    ],
)
def test_a_length_of_time_is_rounded_for_reading(seconds, close, whole):
    assert (wording.span(seconds), wording.span(seconds, whole=True)) == (close, whole)
