"""The pages take what their own hints suggest, and need no time zone."""

import pytest

from cb_core.operator.request import LIVE_HEADER

pytestmark = pytest.mark.django_db


def test_all_in_a_rules_boxes_sheds_everything(site):
    site.breakers.get("search").call(int)
    form = {"share": "40%", "breakers": "All", "services": "all", "priorities": "normal"}
    assert "No breaker matches" not in site.operator.post("shedding/", form).text
    site.operator.post("shedding/", {**form, "save": "1"})
    (rule,) = site.breakers.control.rules()
    assert (rule.breakers, rule.services) == (("*",), ("*",))


def test_all_in_the_reports_box_lists_everything(site):
    site.breakers.get("search").call(int)
    assert "search" in site.operator.get("report/?name=all&format=csv").text


def test_the_admin_works_in_the_systems_time_zone(settings, breakers, admin_client):
    """Only our part of each page: Django's own admin/base.html needs a TIME_ZONE."""
    settings.USE_TZ, settings.TIME_ZONE = False, None
    breakers.control.force_open("payments", actor="ann")
    for page in ("", "payments/change/"):
        url = f"/admin/cb_django/circuitbreaker/{page}"
        assert "ann" in admin_client.get(url, headers={LIVE_HEADER: "1"}).text
