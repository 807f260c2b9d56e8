"""The pages that the admin and the Flask dashboard share, tried in both."""

import csv
import io
import json

import pytest

from cb_core.control_room.dashboard import PATHS
from cb_core.features.history import control_room
from tests.django.conftest import TOKEN
from tests.support import pages
from tests.support.calls import Down, fail, succeed
from tests.support.pages import HOSTILE, hidden, words

pytestmark = pytest.mark.django_db

ROUTES = [path.replace("<path:object_id>", "payments") for path in PATHS.values()]
# Whatever page it is sent to, this would change something.
EVERYTHING = {"row": "force_open:payments", "action": "force_open", "name": "new", "share": "1"}
EVERYTHING |= {"priorities": "low", "save": ""}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_is_closed_to_strangers_and_its_writes_to_viewers_and_forgers(site, route):
    for response in (site.nobody.get(route), site.nobody.post(route, EVERYTHING, token=False)):
        assert response.status_code in (302, 403) or "Log in" in response.text
        assert "bb-tabs" not in response.text
    is_for_changing = route.endswith(("add/", "delete/"))
    assert site.viewer.get(route).status_code == (403 if is_for_changing else 200)
    assert site.viewer.post(route, EVERYTHING).status_code == 403
    assert site.operator.get(route).status_code == 200
    assert site.operator.post(route, EVERYTHING, token=False).status_code == 403
    forged = {**EVERYTHING, site.operator.field: "é" * 32}
    assert site.operator.post(route, forged, token=False).status_code == 403
    site.operator.get(route + "?row=force_open:payments&action=force_open&share=1&save=")
    assert site.control.history() == []


@pytest.mark.parametrize("route", ["/breakers/status.json", "/breakers/metrics"])
def test_the_monitors_views_need_the_token_or_a_viewer(site, route):
    def status(visitor, header=""):
        return visitor.client.get(route, headers={"Authorization": header}).status_code

    site.control.force_open("site")  # No route closes them, or the pages.
    refused = ["", "Bearer", "Bearer é", f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}"]
    assert [status(site.nobody, header) for header in refused] == [403] * 5
    assert (status(site.nobody, f"bearer {TOKEN}"), status(site.viewer)) == (200, 200)
    assert site.viewer.get().status_code == 200


def test_the_json_status_has_the_breakers_and_the_rules(site):
    rule = site.control.shed(0.4)
    status = json.loads(site.viewer.client.get("/breakers/status.json").text)
    assert ([each["id"] for each in status["rules"]], status["stale"]) == ([rule.id], False)
    assert {each["name"]: each["state"] for each in status["breakers"]}["payments"] == "closed"


def test_a_viewer_is_offered_no_button(site):
    site.control.shed(0.4)
    site.control.force_open("payments")
    for route in ("", "shedding/", "payments/change/"):
        page = site.viewer.get(route)
        assert "40% of low and normal calls" in page.text
        assert not any(
            f'name="{name}"' in page.text for name in ("row", "action", "unshed", "save")
        )


def test_a_rule_is_previewed_made_changed_and_ended(site):
    succeed(site.breakers.get("payments"), 10)
    form = {"share": " 40 % ", "breakers": "PAY*, nope", "priorities": ["normal"], "duration": "1h"}
    page = words(site.operator.post("shedding/", {**form, "preview": ""}))
    assert "1 breaker. It would refuse about" in page
    assert "No breaker matches 'nope'" in page
    assert site.control.rules() == []

    page = words(site.operator.post("shedding/", {**form, "save": "", "reason": "slow"}))
    (rule,) = site.control.rules()
    assert f"Shedding 40% of normal calls to pay*, nope (rule {rule.id}), for 60 min." in page
    assert (rule.actor, rule.reason) == ("u-view-change-add-delete", "slow")
    assert 'value="pay*, nope"' in site.operator.get(f"shedding/?rule={rule.id}").text
    site.operator.post(
        f"shedding/?rule={rule.id}", {**form, "share": "1", "duration": "", "save": ""}
    )
    (rule,) = site.control.rules()
    assert (rule.share, round(rule.ends_in, -2)) == (1, 3600)

    assert "No longer shedding" in site.operator.post("", {"unshed": rule.id}).text
    assert "has ended" in site.operator.post(f"shedding/?rule={rule.id}", {**form, "save": ""}).text
    assert site.control.rules() == []


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"share": "40"}, "write 40% or 0.4"),
        ({"share": ""}, "Give the share"),
        ({"priorities": []}, "Tick a priority"),
        ({"slower_than": "slow"}, "Invalid slower_than"),
        ({"duration": "0,5"}, "comma is ambiguous"),
    ],
)
def test_a_wrong_rule_is_explained_and_keeps_what_was_typed(site, form, message):
    typed = {"share": "40%", "priorities": ["low"], "reason": "typed", "save": "", **form}
    page = site.operator.post("shedding/", typed)
    assert (message in page.text, 'value="typed"' in page.text) == (True, True)
    assert site.control.rules() == []


@pytest.mark.parametrize(
    ("route", "form"),
    [
        ("", {"row": "release:payments"}),
        ("payments/change/", {"action": "shadow"}),
        ("payments/delete/", {}),
    ],
)
def test_a_switch_does_not_overwrite_one_made_since_the_page_was_drawn(site, route, form):
    seen = hidden(site.operator.get(route), "seen")
    site.control.force_open("payments", actor="bob")
    page = site.operator.post(route, {**form, "seen": seen})
    assert "Since you looked, bob has switched payments to forced open. Nothing was" in words(page)
    assert site.control.status("payments").mode == "forced_open"
    if "delete" not in route:  # Only a removal would undo it.
        site.control.tune("payments", window=9)
    site.operator.post(route, {**form, "seen": hidden(page, "seen")})
    assert site.control.status("payments").mode != "forced_open"


def test_nor_one_made_while_the_page_was_being_drawn(site, monkeypatch):
    real = control_room.failures

    def overtaken(*arguments):
        site.control.force_open("payments")
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(control_room, "failures", overtaken)
        seen = hidden(site.operator.get("payments/change/"), "seen")
    site.operator.post("payments/change/", {"action": "force_close", "seen": seen})
    assert site.control.status("payments").mode == "forced_open"


def test_nor_does_a_policy_or_a_rule(site):
    rule = site.control.shed(0.1)
    seen = hidden(site.operator.get(f"shedding/?rule={rule.id}"), "seen")
    site.control.tune("payments", window=9)
    site.control.reshed(rule.id, share=0.2, actor="bob")

    page = site.operator.post("payments/change/", {"window": "2m", "initial-window": ""})
    assert "Someone has tuned window to 9s since you looked" in page.text
    assert (hidden(page, "initial-window"), hidden(page, "window")) == ("9s", "2m")
    form, path = {"share": "0.9", "priorities": "low", "seen": seen}, f"shedding/?rule={rule.id}"
    assert hidden(site.operator.post(path, form), "seen") == seen
    assert "bob has changed the rule" in site.operator.post(path, {**form, "save": ""}).text
    assert (site.control.rules()[0].share, site.control.status("payments").policy.window) == (
        0.2,
        9,
    )


def test_changing_a_rule_leaves_the_terms_that_were_not_edited(site):
    rule = site.control.shed(0.1, breakers="a")
    site.control.reshed(rule.id, breakers=["a", "eu,b"])
    form = {"share": "25%", "breakers": "a", "initial-breakers": "a", "priorities": "low"}
    site.operator.post(f"shedding/?rule={rule.id}", {**form, "save": ""})
    assert [(each.share, each.breakers) for each in site.control.rules()] == [(0.25, ("a", "eu,b"))]


def test_a_policy_value_says_where_it_came_from_and_has_a_way_back(site):
    site.breakers.get("sourced", ramp_up=7)
    site.control.tune("sourced", ramp_up=9)
    page = words(site.operator.get("sourced/change/"))
    assert "ramp_up 7s from code Back to 7s" in page
    assert "window 1m built in" in page
    site.operator.post(
        "sourced/change/", {"undo": "ramp_up", "ramp_up": "9s", "initial-ramp_up": "9s"}
    )
    assert site.control.status("sourced").tuned == ()


def test_a_guard_that_no_call_site_allows_is_refused(site):
    assert "none of its call sites" in site.operator.post("payments/change/", {"retries": "2"}).text


def test_the_pages_tell_of_an_incident_and_its_text_stays_text(site):
    breaker = site.breakers.get(HOSTILE, reset_timeout="1h")
    succeed(breaker, 5)
    fail(breaker, 5, Down(HOSTILE))
    site.control.shed(0.4, breakers=HOSTILE, services=HOSTILE, actor=HOSTILE, reason=HOSTILE)
    detail = pages.rows(site.viewer.get())[HOSTILE].removeprefix(site.viewer.base)
    for route, expected in {
        "": "next probe in",
        detail: "5 succeeded 0 refused 5 failed",
        f"{detail}?range=30d": "10 per day",
        "shedding/": "Began shedding",
        "failures/": "tests.support.calls:",
        "report/": "10 50% 50% 99.95% none; 1,000 times spent",
    }.items():
        page = site.operator.get(route)
        assert expected in words(page)
        assert (HOSTILE in words(page), "<b>x" in page.text) == (True, False)
    assert "from default" in words(site.viewer.get())

    (row,) = json.loads(site.viewer.get("report/?format=json&name=%3D*").text)
    saved = site.viewer.get("report/?format=csv&name=%3D*").text.removeprefix("\ufeff")
    (cells,) = csv.DictReader(io.StringIO(saved))
    assert (row["name"], cells["name"], cells["availability"]) == (HOSTILE, f"'{HOSTILE}", "0.5")


def test_a_wrong_period_or_pattern_is_explained(site):
    assert "Invalid period=soon" in site.viewer.get("report/?period=soon").text
    assert "kept for 92 days" in site.viewer.get("report/?period=200d").text
    assert "No breaker matches nope*" in site.viewer.get("report/?name=nope*").text
    assert site.viewer.get("report/?until=never&format=csv").status_code == 400
    assert site.viewer.get("?p=" + "9" * 5000).status_code == 200


def test_while_the_store_is_down_every_page_says_so_and_no_switch_claims_to_work(site, store):
    rule = site.control.shed(0.4)
    store.read_error = store.write_error = OSError("refused")
    for route in ("", "payments/change/", "shedding/", "failures/", "report/"):
        assert (
            "store is not answering" in (page := site.viewer.get(route).text) or "refused" in page
        )
    assert site.viewer.get("report/?format=json").status_code == 503
    for route, form in [
        ("", {"row": "force_open:payments"}),
        ("", {"unshed": rule.id}),
        ("payments/change/", {"window": "2m"}),
        ("shedding/", {"share": "1", "priorities": "low", "save": ""}),
    ]:
        page = site.operator.post(route, form).text
        assert ("was not confirmed" in page, "success" in page.replace("success_", "")) == (
            True,
            False,
        )
    store.read_error = store.write_error = None
    assert len(site.control.history()) == 1


def test_without_the_history_the_switches_still_work(site, store):
    store.history_error = OSError("no such table")
    assert "payments" in pages.rows(site.viewer.get())
    page = site.operator.post("payments/change/", {"action": "force_open"})
    assert ("Forced open: payments." in page.text, "no such table" in page.text) == (True, True)


def test_the_overview_asks_the_store_no_more_for_many_breakers(site, store, monkeypatch):
    asked = []
    for method in ("reports", "pages", "journal"):
        real = getattr(store, method)
        monkeypatch.setattr(
            store, method, lambda *a, real=real, **k: asked.append(a) or real(*a, **k)
        )
    site.control.shadow([f"many/{number}" for number in range(300)])
    assert len(pages.rows(site.viewer.get("?all=1"))) > 300
    assert len(asked) == 3


def test_the_tabs_are_labelled_and_in_order(site):
    tabs = "Overview Incidents Exposure Load shedding Parked calls Components Failures Availability"
    assert tabs in words(site.viewer.get())
