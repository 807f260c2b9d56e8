"""What the overview and its map make of shadow policies, adaptive control and components."""

import re
from dataclasses import replace

import pytest

from cb_core import STOP
from cb_core.operator import wording
from cb_core.worker import status as statuses
from tests.support import pages
from tests.support.calls import fail, succeed
from tests.support.mail import Resource
from tests.support.pages import words

pytestmark = pytest.mark.django_db


def test_a_breaker_in_shadow_by_its_policy_is_enforced_not_released(site):
    site.breakers.get("trial", shadow=True)
    assert re.findall(r'value="(\w+):trial"', site.operator.get().text) == ["enforce"]
    detail = site.operator.get("trial/change/").text
    assert ('value="enforce"' in detail, 'value="release"' in detail) == (True, False)
    page = site.operator.post("", {"row": "enforce:trial", "reason": "it has proved itself"})
    assert "Enforced: trial." in page.text
    assert site.control.status("trial").mode == "auto"
    assert wording.details(site.control.history("trial")[0]) == "shadow=off"


def test_a_transition_says_nothing_of_shadow_unless_it_was_in_it(site):
    fail(site.breakers.get("plain"), 5)
    assert "shadow" not in wording.details(site.control.history("plain")[0])


def test_a_breaker_that_adaptive_control_limits_is_broken(site, monkeypatch):
    combine, why = statuses._combined, "replies take 1.9 s, usually 0.1 s"

    def limited(*arguments):
        status = combine(*arguments)
        return replace(status, admitted=0.4, limit_reason=why) if status.name == "slow" else status

    monkeypatch.setattr(statuses, "_combined", limited)
    succeed(site.breakers.get("slow"))
    fail(site.breakers.get("a few errors"))
    site.control.tune("slow", window="2m")
    page = site.viewer.get()
    assert re.search(r"1 of \d+ broken slow", words(page))
    assert next(iter(pages.rows(page))) == "slow"
    assert f"Letting 40% through: {why}." in words(page)
    assert re.search(r'class="bb-map-half_open" aria-label="slow on the map"', page.text)
    assert re.search(r"Limited to 40%: [\d.]+/s from default", words(page))


def test_a_components_workers_past_five_are_counted(site, store, make_registry):
    for number in range(7):
        worker = make_registry(store, host=f"web{number}", clock=None)
        Resource(worker, on={OSError: STOP}).fail(OSError("lost"))
        worker.control.components()
    page = words(site.viewer.get("components/"))
    assert (page.count("it stopped after a failure"), "and 2 more" in page) == (5, True)


def test_a_switched_pattern_is_shown_and_can_be_released(site):
    site.control.force_open("webhooks/*", actor="ada")
    assert "webhooks/* and its later names, by ada" in pages.words(site.viewer.get())
    site.operator.post("", {"row": "release:webhooks/*"})
    assert "webhooks/* and" not in pages.words(site.viewer.get())
    assert site.breakers.get("webhooks/a").call(str) == ""
