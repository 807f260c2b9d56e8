import re

import pytest
from django.contrib.admin.models import LogEntry
from django.core import checks
from django.test import Client
from flask import Flask

from cb_core.stores.base import Record
from cb_django.models import CircuitBreaker
from cb_flask import CircuitBreakers
from tests.support import pages
from tests.support.calls import Down, eventually, fail, rejection, succeed
from tests.support.stores import FaultyStore

pytestmark = pytest.mark.django_db

LIST = "/admin/cb_django/circuitbreaker/"
PAYMENTS = f"{LIST}payments/change/"


def names(response, prefix=""):
    return [name for name in pages.rows(response) if name.startswith(prefix)]


def said(response):
    return " ".join(map(str, response.context["messages"]))


def mode(breakers, name="payments"):
    return breakers.control.status(name).mode


@pytest.fixture
def mixed(breakers):
    breakers.get("list/a calm")
    fail(breakers.get("list/c open", reset_timeout="1h"), 5, Down("no route"))
    breakers.control.shadow("list/b shadow")


def test_the_index_links_to_a_breaker_that_was_never_called(admin_client):
    assert LIST in admin_client.get("/admin/").text
    assert "payments" in names(admin_client.get(LIST))


def test_the_list_is_worst_first_and_says_what_is_wrong(admin_client, mixed):
    response = admin_client.get(LIST)
    assert names(response, "list/") == ["list/c open", "list/b shadow", "list/a calm"]
    for text in ("5 failures in a row", "Last error: Down", "Shadow"):
        assert text in response.text
    assert re.search(r"in 6\d min", pages.words(response))


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("q=+LIST+Calm", ["list/a calm"]),
        ("q=down", ["list/c open"]),
        ("state=open", ["list/c open"]),
        ("mode=shadow", ["list/b shadow"]),
        ("mode=shadow&state=open", []),
    ],
)
def test_search_and_filters(admin_client, mixed, query, found):
    assert names(admin_client.get(f"{LIST}?{query}"), "list/") == found


def test_a_long_list_has_pages(admin_client, breakers):
    breakers.control.shadow([f"many/{number:03}" for number in range(101)])
    assert names(admin_client.get(f"{LIST}?q=many&p=2")) == ["many/100"]


def test_a_row_switch_is_obeyed_and_audited(admin_client, breakers):
    form = {"row": "force_open:payments", "reason": "maintenance", "duration": " 15 M "}
    response = admin_client.post(f"{LIST}?q=pay", form, follow=True)
    assert (response.redirect_chain[0][0], said(response)) == (
        f"{LIST}?q=pay",
        "Forced open: payments.",
    )
    assert 800 < rejection(breakers.get("payments")).retry_after <= 900
    (entry,) = breakers.control.history("payments")
    assert (entry.action, entry.actor, entry.reason) == ("force_open", "admin", "maintenance")
    assert LogEntry.objects.get().get_admin_url() == PAYMENTS
    assert "maintenance" in admin_client.get(f"{LIST}payments/history/").text


def test_a_bulk_switch_takes_the_ticked_rows(admin_client, breakers, mixed):
    ticked = ["list/a calm", "list/c open"]
    admin_client.post(LIST, {"action": "force_close", "_selected_action": ticked})
    forced = {s.name for s in breakers.control.statuses() if s.mode == "forced_closed"}
    assert forced == set(ticked)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"action": "force_open"}, "Tick the breakers"),
        ({"action": "remove", "_selected_action": "payments"}, "Choose a switch"),
        ({"row": "force_open:payments", "duration": "soon"}, "Invalid duration=soon"),
        ({"row": "force_open:*"}, "kept for patterns"),
    ],
)
def test_a_bad_switch_changes_nothing(admin_client, breakers, form, message):
    assert message in said(admin_client.post(LIST, form))
    assert breakers.control.history() == []


def test_a_switch_needs_a_post_and_a_csrf_token(admin_user, breakers):
    client = Client(enforce_csrf_checks=True)
    client.force_login(admin_user)
    client.get(f"{LIST}?row=force_open:payments")
    client.get(f"{LIST}payments/delete/")
    assert client.post(LIST, {"row": "force_open:payments"}).status_code == 403
    assert client.post(PAYMENTS, {"action": "force_open"}).status_code == 403
    assert breakers.control.history() == []


def test_looking_and_switching_need_their_permissions(client, staff, breakers):
    assert "/login/" in client.post(LIST, {"row": "force_open:payments"}).url
    for url in (LIST, PAYMENTS, f"{LIST}payments/history/"):
        assert staff(url[-8:]).get(url).status_code == 403
    viewer = staff("view")
    assert 'name="row"' not in viewer.get(LIST).text
    assert "Save policy" not in viewer.get(PAYMENTS).text
    for who, url, form in [
        (viewer, LIST, {"row": "force_open:payments"}),
        (viewer, PAYMENTS, {"action": "force_open"}),
        (viewer, PAYMENTS, {"window": "5"}),
        (viewer, f"{LIST}add/", {"name": "new"}),
        (staff("add"), f"{LIST}add/", {"name": "new", "window": "5"}),
        (staff("delete"), f"{LIST}payments/delete/", {}),
    ]:
        assert who.post(url, form).status_code == 403
    assert breakers.control.history() == []
    staff("change").post(PAYMENTS, {"action": "force_open"})
    assert mode(breakers) == "forced_open"


def test_the_policy_form_saves_only_what_was_edited(admin_client, breakers):
    breakers.control.tune("payments", ramp_up=9, hung_after=9, slow_call=9)
    # Another operator has tuned slow_call since this page was drawn.
    form = {"window": " 2M ", "initial-ramp_up": "9s", "initial-hung_after": "9s"}
    admin_client.post(PAYMENTS, {**form, "hung_after": "9s", "failure_rate": "OFF"})
    status = breakers.control.status("payments")
    assert status.tuned == ("failure_rate", "hung_after", "slow_call", "window")
    assert (status.policy.window, status.policy.failure_rate) == (120, None)


def test_one_bad_field_saves_no_field(admin_client, breakers):
    response = admin_client.post(PAYMENTS, {"window": "2m", "jitter": "0,5"})
    assert "a comma is ambiguous" in said(response)
    assert 'value="2m"' in response.text
    assert breakers.control.history() == []


def test_a_breaker_is_added_ahead_of_its_first_call_and_removed(admin_client, breakers):
    form = {"name": " API.example.com:443 ", "failure_threshold": "1"}
    page = admin_client.post(f"{LIST}add/", form, follow=True)
    assert "already listed" in admin_client.post(f"{LIST}add/", form).text
    assert breakers.control.status("api.example.com:443").policy.failure_threshold == 1
    admin_client.post(pages.link(page, "Remove this breaker"))
    assert breakers.control.status("api.example.com:443") is None


@pytest.mark.parametrize("name", ["<b>x</b>", "a/b/change/", "50% ?#_2f", '"é"', "..", "."])
def test_any_name_has_a_page_and_stays_text(admin_client, breakers, name):
    breakers.control.force_open(name, reason="<i>why</i>", actor="<u>who</u>")
    listed = admin_client.get(LIST)
    url = pages.rows(listed)[name]
    assert not re.search(r"/\.+/", url), "a browser would resolve the dots"
    page = admin_client.get(url)
    assert page.context["title"] == name
    for response in (listed, page, admin_client.get(pages.link(page, "Earlier history"))):
        assert not re.search("<b>x|<i>why|<u>who", response.text)


def test_an_unknown_name_leads_back_to_the_list(admin_client):
    assert "no breaker named" in said(admin_client.get(f"{LIST}nope/change/", follow=True))


def test_a_store_that_is_down_is_explained(admin_client, settings):
    store = FaultyStore()
    settings.CIRCUIT_BREAKERS = {"TEST_STORE": store}
    store.write_error = OSError("read-only")
    assert "was not confirmed" in said(admin_client.post(LIST, {"row": "force_open:payments"}))
    assert not LogEntry.objects.exists()
    store.read_error = OSError("refused")
    response = admin_client.get(LIST)
    assert "This view is stale" in response.text
    assert "payments" in names(response)
    assert "This view is stale" in admin_client.get(PAYMENTS).text


def test_a_store_that_has_never_answered_is_explained(admin_client, settings):
    store = FaultyStore()
    store.read_error = OSError("refused")
    settings.CIRCUIT_BREAKERS = {"TEST_STORE": store}
    assert "nothing can be seen or switched here" in admin_client.get(LIST).text


def test_a_damaged_record_is_shown_beside_the_others(admin_client, settings):
    store = FaultyStore()
    store.write([Record("settings", "broken", "{")], [])
    settings.CIRCUIT_BREAKERS = {"TEST_STORE": store}
    response = admin_client.get(LIST)
    assert "record is damaged" in response.text
    assert {"broken", "payments"} <= set(names(response))


def test_the_admin_switches_a_flask_service_on_the_same_redis(admin_client, settings, redis_url):
    settings.CIRCUIT_BREAKERS = {"TEST_STORE": redis_url, "SERVICE": "shop"}
    app = Flask(__name__)
    given = {"STORE": redis_url, "SERVICE": "billing", "MAX_STORE_WAIT": 30}
    app.config.update({f"CIRCUIT_BREAKERS_{key}": value for key, value in given.items()})
    service = CircuitBreakers(app)
    app.get("/")(service.protect("only in flask")(lambda: "ok"))
    assert app.test_client().get("/").status_code == 200
    service.close()

    assert "billing" in admin_client.get(f"{LIST}only in flask/change/").text
    admin_client.post(LIST, {"row": "force_open:only in flask"})
    eventually(lambda: app.test_client().get("/").status_code == 503)
    service.close()
    assert not CircuitBreaker.objects.exists()


def test_workers_that_disagree_with_the_fleet_are_shown(admin_client, settings, make_registry):
    store = FaultyStore()
    settings.CIRCUIT_BREAKERS = {"TEST_STORE": store}
    healthy, sick = (make_registry(store, host=host) for host in ("web1", "web2"))
    succeed(healthy.get("payments"))
    healthy.close()
    fail(sick.get("payments"), 5)
    sick.close()
    assert "open in 1 of 2 workers, on web2" in admin_client.get(LIST).text
    assert admin_client.get(PAYMENTS).text.lower().count("disagrees") == 1


def test_sqlite_under_kubernetes_is_flagged(admin_client, settings, tmp_path, monkeypatch):
    settings.CIRCUIT_BREAKERS = {"TEST_STORE": f"sqlite:///{tmp_path}/breakers.db"}
    assert not [found for found in checks.run_checks() if found.id == "cb_django.W005"]
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set in every pod")
    assert "shared only inside one pod" in admin_client.get(LIST).text
    assert [found for found in checks.run_checks() if found.id == "cb_django.W005"]
