"""The `shadow` field: nothing is refused until someone says so."""

import pytest

from cb_core import RejectedError
from cb_core.operator import wording
from tests.support.calls import fail, rejection, succeed


def test_it_counts_what_it_would_refuse_until_it_is_tuned_off(breakers, events):
    breaker = breakers.get("a", shadow="On")
    fail(breaker, 8)
    status = breakers.control.status("a")
    assert (status.mode, status.state, status.shadow_rejections) == ("shadow", "open", 3)
    assert wording.mode_author(status) == "by its policy, until shadow is tuned off"
    assert [event.shadow for event in events if hasattr(event, "new")] == [True]
    breakers.control.release("a")
    fail(breaker)
    breakers.control.tune("a", shadow=False)
    assert rejection(breaker).name == "a"


def test_an_operators_switch_wins_for_as_long_as_it_lasts(make_registry, clock):
    breakers = make_registry(defaults={"shadow": True})
    work = breakers.protect("a")(lambda: "ran")
    breakers.control.force_open("a", duration="1m")
    pytest.raises(RejectedError, work)
    clock.advance(61)
    assert work() == "ran"
    assert breakers.get("a").status().mode == "shadow"
    assert breakers._worker().states["a"].fast_path.admits_until > clock.monotonic()


def test_it_covers_breakers_that_are_yet_to_be_made_and_their_guards(make_registry):
    breakers = make_registry(breakers={"new/*": {"shadow": True, "max_concurrent": 1}})
    breaker = breakers.get("new/one")
    permit = breaker.acquire()
    succeed(breaker)
    permit.success()
    assert breaker.status().shadow_rejections == 1


def test_its_time_open_is_no_downtime(breakers, clock):
    fail(breaker := breakers.get("a", shadow=True), 5)
    clock.advance(100)
    succeed(breaker)
    (report,) = breakers.control.report("a")
    assert (report.calls, report.minutes_open) == (6, 0)
