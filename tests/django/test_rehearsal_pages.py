"""Rehearsals, shadow mode's evidence and suggestions, in the admin and the Flask dashboard."""

from contextlib import suppress

import pytest

from cb_core.control_room.dashboard import PATHS, TABS
from cb_core.features.history import control_room
from cb_core.features.history.suggest import Suggestion
from tests.support.calls import fail, succeed
from tests.support.pages import HOSTILE, words

pytestmark = pytest.mark.django_db

PAGE = "payments/change/"
FAULT = {"inject": "", "error": " http 503 ", "share": "50%", "duration": "5m", "reason": HOSTILE}
allowed = pytest.mark.parametrize("site_settings", [{"ALLOW_INJECTION": True}])


@allowed
def test_injecting_takes_its_own_permission_and_ending_it_does_not(site):
    assert "Rehearse a fault" not in site.operator.get(PAGE).text
    assert site.operator.post(PAGE, FAULT).status_code == 403
    assert site.control.history() == []

    tester = site.visitor("view", "change", "inject")
    assert "Rehearse a fault" in tester.get(PAGE).text
    said = words(tester.post(PAGE, FAULT))
    assert "Began a rehearsal: payments." in said and "HTTP 503 in 50% of calls, for 5m" in said
    assert site.control.status("payments").injection == "HTTP 503 in 50% of calls"

    assert "End the rehearsal" in site.operator.get(PAGE).text
    said = words(site.operator.post(PAGE, {"action": "uninject"}))
    assert "Ended a rehearsal: payments." in said and "Rehearsal on" not in said


def test_without_the_setting_there_is_no_form(site):
    tester = site.visitor("view", "change", "inject")
    assert "Rehearse a fault" not in tester.get(PAGE).text
    assert tester.post(PAGE, FAULT).status_code == 403


@allowed
def test_a_mistake_is_named_and_what_was_typed_is_kept(site):
    response = site.visitor("view", "change", "inject").post(PAGE, {**FAULT, "error": "teapot"})
    assert "expected an HTTP status" in response.text
    assert response.text.count('value="teapot"') == response.text.count('value="5m"') == 1
    assert site.control.history() == []


@allowed
def test_every_page_has_the_banner(site):
    site.control.inject("payments", latency=2, duration="1h", actor="ann", reason=HOSTILE)
    for route in [*(PATHS[tab] for tab in TABS), PAGE]:
        response = site.viewer.get(route)
        assert "Rehearsal on payments: a delay of 2s in 100% of calls, by ann" in words(response)
        assert "<b>x</b>" not in response.text


@allowed
def test_the_report_and_the_page_tell_of_shadow_mode_and_rehearsals(site):
    site.control.shadow("payments")
    fail(site.breakers.get("payments"), 5)
    succeed(site.breakers.get("payments"), 3)
    site.control.inject("search", error="OSError", duration=60)
    with suppress(OSError):
        site.breakers.get("search").call(int)
    for route in (PAGE, "report/"):
        assert "3 would have been refused in shadow mode" in words(site.viewer.get(route))
    assert "1 failed in rehearsals, and spent no budget" in words(site.viewer.get("report/"))


def test_with_little_history_the_page_suggests_nothing(site):
    page = site.operator.get(PAGE).text
    assert "Too little history" in page and 'name="suggested"' not in page


def test_only_the_ticked_suggestions_are_applied(site, monkeypatch):
    fields = {"timeout": 4.0, "slow_call": 1.5, "failure_rate": 0.25}
    made = Suggestion("payments", "From much.", fields, dict.fromkeys(fields, "Why."), ("timeout",))
    monkeypatch.setattr(control_room, "suggest", lambda operator, name: made)
    page = site.operator.get(PAGE).text
    assert 'value="slow_call=1.5s"' in page and 'value="timeout=' not in page
    assert 'name="suggested"' not in site.viewer.get(PAGE).text

    assert "Tick the values" in site.operator.post(PAGE, {"apply": ""}).text
    site.operator.post(PAGE, {"apply": "", "suggested": "slow_call=1.5s"})
    status = site.control.status("payments")
    assert (status.policy.slow_call, set(status.tuned)) == (1.5, {"slow_call"})

    site.control.tune("payments", failure_rate="70%")  # Since the page was drawn.
    refused = site.operator.post(PAGE, {"apply": "", "suggested": "failure_rate=25%"})
    assert "Nothing was changed" in refused.text
    assert site.control.status("payments").policy.failure_rate == 0.7
