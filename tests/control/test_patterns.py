"""A switch or a tuning of a pattern also covers the names that come later."""

import pytest

from cb_core import ConfigError, RejectedError
from cb_core.testing import isolated
from tests.support.calls import rejection, succeed
from tests.support.http import Canned, names


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/breakers.db"


def test_a_new_host_is_refused_also_by_a_new_worker(make_registry, mount, store):
    control = make_registry(store).control
    session = mount(on=make_registry(store), group="webhooks", inner=Canned())
    session.get("http://a.invalid/")
    assert control.force_open("Webhooks/*", reason="a leak") in ([], ["webhooks/a.invalid:80"])
    worker = make_registry(store)
    with pytest.raises(RejectedError, match="a leak"):
        mount(on=worker, group="webhooks", inner=Canned()).get("http://new.invalid/")
    status = worker.control.status("webhooks/new.invalid:80")
    assert (status.mode, status.mode_reason) == ("forced_open", "a leak")
    assert [entry.action for entry in worker.control.history(status.name)] == ["force_open"]
    succeed(worker.get("payments"))
    assert not any("*" in name for name in names(worker))


def test_it_may_come_before_any_name_and_its_release_frees_them_all(breakers):
    assert breakers.control.force_open("shards/*") == []
    rejection(shard := breakers.get("shards/1"))
    assert breakers.control.release("shards/*") == ["shards/1"]
    succeed(shard)
    succeed(breakers.get("shards/2"))


@pytest.mark.parametrize("undo", ["release", "remove"])
def test_a_wider_pattern_undoes_a_narrower_one(breakers, undo):
    breakers.control.force_open("shards/eu/*")
    getattr(breakers.control, undo)("*")
    succeed(breakers.get("shards/eu/1"))
    assert "shards/eu/*" not in str(breakers.control.statuses())


def test_it_ends_on_time(breakers, clock):
    breakers.control.force_open("shards/*", duration="1m")
    rejection(breakers.get("shards/1"))
    clock.advance(61)
    succeed(breakers.get("shards/1"))
    succeed(breakers.get("shards/2"))


def test_one_name_can_be_excepted_and_keeps_the_rest(breakers):
    control = breakers.control
    control.force_open("shards/*")
    control.tune("shards/*", failure_threshold=9, window="2m")
    one, two = breakers.get("shards/1"), breakers.get("shards/2")
    control.untune("shards/1", "window")
    assert (one.status().mode, one.status().tuned) == ("forced_open", ("failure_threshold",))
    control.release("shards/1")
    succeed(one)
    rejection(two)
    assert two.status().tuned == ("failure_threshold", "window")


def test_of_overlapping_patterns_the_later_change_wins(breakers, clock):
    control = breakers.control
    for change in (
        lambda: control.force_open("*/eu"),
        lambda: control.force_close("shards/*"),
        lambda: control.tune("*/eu", window="2m"),
    ):
        change()
        clock.advance(1)
    status = breakers.get("shards/eu").status()
    assert (status.mode, status.policy.window) == ("forced_closed", 120)


def test_a_running_worker_obeys_for_a_name_that_it_has_not_reported(make_registry, clock, store):
    worker = make_registry(store)
    worker.control.statuses()
    breaker = worker.get("shards/1")
    make_registry(store).control.force_open("shards/*")
    clock.advance(2)
    rejection(breaker)


@pytest.mark.parametrize("action", ["release", "reset", "untune", "remove"])
def test_there_is_nothing_to_undo_where_nothing_matches(breakers, action):
    with pytest.raises(ConfigError, match="No breaker matches"):
        getattr(breakers.control, action)("shards/*")


def test_a_test_undoes_its_pattern_and_no_other_switch(make_registry, store):
    breakers = make_registry(store)
    breakers.control.force_close("shards/1")
    with isolated():
        breakers.control.force_open("shards/*")
    assert breakers.control.status("shards/1").mode == "forced_closed"
    succeed(breakers.get("shards/2"))


@pytest.mark.parametrize(
    ("lasting", "timed"), [("a/eu/1", "a/*"), ("a/*", "a/eu/*"), ("a/*", "a/eu/1")]
)
def test_a_timed_switch_gives_way_to_one_that_outlasts_it(breakers, clock, lasting, timed):
    known = breakers.get("a/eu/1")
    breakers.control.force_open(lasting)
    breakers.control.force_close(timed, duration="1m")
    succeed(known)
    clock.advance(61)
    rejection(known)
    assert breakers.control.status("a/eu/1").mode == "forced_open"
    if lasting == "a/*":
        rejection(breakers.get("a/eu/new"))


def test_an_old_pattern_hides_neither_a_switchs_end_nor_the_time_of_a_change(breakers, clock):
    control = breakers.control
    control.add("a")
    control.remove("*")
    clock.advance(1)
    control.force_open("a", duration=5)
    clock.advance(10)
    assert control.status("a").since == control.history("a")[0].at
    view = breakers._worker().view
    assert view.settings_of("a").timestamp == view.settings["a"].timestamp
