"""Statuses, previews, the history and the commands agree with what calls really meet."""

import json
from contextlib import suppress

import pytest

from cb_core import STOP, RejectedError, park, priority
from cb_core.control_room import cli, monitoring
from cb_core.control_room.dashboard.overview import Health, triage
from cb_core.features.components.control_room import summary
from cb_core.features.shedding.operations import DEFAULT_TERMS, preview
from cb_core.features.shedding.rules import read_terms
from cb_core.operator import wording
from cb_core.operator.context import Operator
from tests.fleet.world import simulate
from tests.guards.test_adaptive import overloaded_fleet, traffic
from tests.support.calls import succeed
from tests.support.mail import Resource
from tests.support.stores import FaultyStore


@pytest.fixture
def run(breakers, capsys):
    def run(*words, on=breakers):
        assert cli.main(words, on) == 0
        return "".join(capsys.readouterr())

    return run


def share_through(breaker, levels, calls=300):
    through = 0
    for level in levels * calls:
        with suppress(RejectedError), priority(level):
            through += breaker.call(lambda: 1)
    return through / (calls * len(levels))


def hits(breakers, /, **terms):
    given = read_terms({**DEFAULT_TERMS, "share": 1, **terms})
    return {hit.name for hit in preview(Operator.of(breakers), given).hits}


# The share of calls that gets through.


def test_a_rule_and_adaptive_control_multiply(breakers, clock, run):
    breaker = breakers.get("a", adaptive=True)
    traffic(breaker, clock, 5, 0.05)
    rule = breakers.control.shed("40%")
    traffic(breaker, clock, 40, 0.05, capacity=15)
    through = traffic(breaker, clock, 10, 0.05, capacity=15)
    (status,) = json.loads(monitoring.status(breakers).content)["breakers"]
    assert through < 0.5 and status["admitted"] == pytest.approx(through, rel=0.15)
    causes = f"rule {rule.id} sheds 40% of low and normal calls; a limit refuses"
    assert status["limit_reason"].startswith(causes)
    assert causes in run("list") and causes in run("show", "a")


@pytest.mark.parametrize("switch", ["release", "force_close"])
def test_a_rule_for_every_call_lets_none_through(breakers, run, switch):
    succeed(breakers.get("a"))
    getattr(breakers.control, switch)("a")
    rule = breakers.control.shed("100%", duration=60)
    assert f"Letting 0% through: rule {rule.id} sheds 100%" in run("show", "a")
    breakers.control.unshed(rule.id)
    assert "Calls go through" in run("show", "a")


@pytest.mark.parametrize(
    "rules",
    [
        [{"share": 0.5, "priorities": "low"}],
        [{"share": 0.9, "priorities": "low"}, {"share": 0.2}],
        [{"share": 1, "services": "another"}],
        [{"share": 1, "slower_than": "1s"}],
        [{"share": 1, "breakers": "b"}],
    ],
    ids=str,
)
def test_the_share_follows_each_term_of_the_rules(breakers, rules):
    for terms in rules:
        breakers.control.shed(**terms)
    through = share_through(breakers.get("a"), ["low", "low", "normal", "critical"])
    assert breakers.control.status("a").admitted == pytest.approx(through, abs=0.01)


@pytest.mark.parametrize(("share", "left"), [("10%", "90%"), ("100%", "0%")])
def test_a_rule_makes_a_breaker_broken_only_if_nothing_gets_through(breakers, share, left):
    succeed(breakers.get("a"))
    breakers.control.shed(share)
    health = Health.of(breakers.control.status("a"))
    assert (health.label, health.is_broken) == (f"Limited to {left}", left == "0%")


def test_a_rule_for_a_name_is_shown_on_its_keys(breakers):
    breakers.protect("shards", key=lambda region: region)(lambda region: None)("eu")
    assert "shards/eu" in hits(breakers, breakers="shards")
    breakers.control.shed(1, breakers="shards")
    notable = triage(Operator.of(breakers), with_errors=False).notable
    assert {status.name: status.admitted for status in notable}["shards/eu"] == 0


def test_a_preview_of_idle_breakers_goes_by_their_code(make_registry, clock):
    store = FaultyStore(clock)
    shop, batch, operator = (make_registry(store, service=s) for s in ("shop", "batch", "admin"))
    shop.protect("tips", priority="low")(lambda: None)
    shop.protect("payments", priority="critical")(lambda: None)
    batch.get("export")
    for service in (shop, batch):
        service.control.statuses()
    assert hits(operator, priorities="low") == {"tips"}
    assert hits(operator, priorities="normal") == {"export"}
    assert hits(operator, priorities="critical") == {"payments"}
    assert hits(operator, services="shop") == {"tips"}
    assert hits(operator, services="batch") == {"export"}


# Policy and mode.


@pytest.mark.parametrize(("declared", "tuned"), [(False, "on"), (True, "off")])
def test_failure_rate_follows_a_tuned_adaptive(breakers, run, declared, tuned):
    breakers.get("a", adaptive=declared)
    was, now = ("off", "50%") if declared else ("50%", "off")
    assert f"failure_rate was {was}, now {now}" in run("tune", "a", f"adaptive={tuned}")
    assert wording.untuned_value(breakers.control.status("a"), "failure_rate")[0] == now
    run("tune", "a", "failure_rate=10%")
    assert f"tuned; declared {now}" in run("show", "a").partition("failure_rate")[2].split("\n")[0]


def test_tuning_shadow_off_says_when_a_switch_keeps_it_on(breakers, run):
    breakers.get("a", shadow=True)
    assert "still" not in run("tune", "a", "shadow=off")
    breakers.control.shadow("a", actor="ann")
    assert "a is still in the mode Shadow, by ann" in run("tune", "a", "shadow=off")


# Workers.


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_restarted_workers_are_not_counted(end):
    with simulate(reset_timeout=300, max_reset_timeout=300) as world:
        old = world.start_many(4)
        world.trip(old)
        for process in old:
            getattr(process, end)()
        world.run(61 if end == "kill" else 2)
        assert wording.workers(world.status()) == ""
        world.in_turn(world.start_many(4), 8)
        status = world.status()
        assert (wording.workers(status), len(status.workers)) == ("in 4 of 4 workers", 4)


# Components.


@pytest.mark.parametrize("by", ["an operator", "a failure"])
def test_the_descendants_of_a_stopped_component_are_stopped(breakers, run, by):
    broker = Resource(breakers, "broker", on={OSError: STOP})
    channel = Resource(breakers, "channel", parent=broker.component, on={OSError: STOP})
    consumer = Resource(breakers, "consumer", parent=channel.component, on={OSError: STOP})
    consumer.get()
    breakers.control.stop("broker") if by == "an operator" else broker.fail(OSError())
    (status,) = breakers.control.components("consumer")
    why = "it needs broker, which is stopped"
    assert (status.state, summary(status)) == ("stopped", why)
    assert f"consumer cannot run yet: {why}" in run("restart", "consumer")
    with pytest.raises(RejectedError):
        consumer.get()
    assert "cannot" not in run("restart", "broker")
    consumer.get()
    assert {status.state for status in breakers.control.components()} == {"running"}


# Replays.


def test_a_replay_says_why_it_passed_over_a_flagged_call(make_registry, clock, run):
    store = FaultyStore(clock)
    old, new = make_registry(store), make_registry(store)
    old.control.force_open("mail")
    old.protect("mail", fallback=park(name="send"))(lambda to: None)("ann")
    old.control.release("mail")
    for _ in range(2):
        assert "is flagged. It cannot be replayed" in run("replay", on=new)


# The history.


def test_the_history_has_the_start_and_end_of_a_workers_own_limit(breakers, clock, run):
    breaker = breakers.get("a", adaptive=True)
    traffic(breaker, clock, 5, 0.05)
    traffic(breaker, clock, 25, 0.05, capacity=20)
    traffic(breaker, clock, 10, 0.05)
    ended, began = breakers.control.history("a")
    assert (began.action, ended.action) == ("limited", "unlimited")
    assert (ended.at - began.at).total_seconds() > 15
    assert "replies take " in run("history")


def test_and_those_of_the_fleets_limit_once():
    with simulate(adaptive=True) as world:
        workers = overloaded_fleet(world)
        world.in_turn(workers, 600, gap=0.05, seconds=0.05)
        entries = [(entry.action, entry.fleet) for entry in workers[0].control.history("a")]
        assert entries == [("unlimited", True), ("limited", True)]
