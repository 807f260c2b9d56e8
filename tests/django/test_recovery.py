"""The pages of parked calls and components, and what Django and Flask each add to them."""

import asyncio
from io import StringIO

import flask
import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import transaction

from cb_core import RESTART, ComponentUnavailableError, ConfigError, park
from cb_django.models import ParkedCall
from cb_flask import CircuitBreakers
from tests.django.conftest import TOKEN
from tests.support.mail import Mail, Resource
from tests.support.pages import HOSTILE, hidden, words

pytestmark = pytest.mark.django_db


@pytest.fixture
def mail(site):
    return Mail(site.breakers, park(max_attempts=1))


def test_the_backlog_is_shown_and_the_arguments_and_errors_need_their_own_permission(site, mail):
    (receipt,) = mail.park(HOSTILE, api_key="hunter2")
    viewer, page = site.viewer, f"parked/?call={receipt.id}"
    assert "mail: 1 waiting; the oldest was parked" in words(viewer.get())
    assert receipt.id in viewer.get("parked/").text
    for visitor in (viewer, site.visitor("view", "change", "delete")):
        text = words(visitor.get(page)) + visitor.get("parked/").text
        assert ("forced it open" in text, "1+1" in text) == (False, False)
    shown = site.visitor("view", "arguments").get(page)
    assert f"to={HOSTILE!r}" in words(shown)
    assert "forced it open" in shown.text
    assert ("<b>x" in shown.text, "hunter2" in shown.text) == (False, False)
    assert "not parked any more" in words(viewer.get("parked/?call=" + "0" * 32))
    assert (
        viewer.get("parked/?call=x").status_code == viewer.get("parked/?state=x").status_code == 302
    )


def test_replay_requeue_and_discard_from_the_page(site, mail):
    _, bad, worse = mail.park("ann", "bad", "worse")
    mail.bad, operator = {"bad", "worse"}, site.visitor("view", "change", "delete")

    def press(**form):
        return words(operator.post("parked/", {"reason": "by hand", **form}))

    assert "Delivered 1 parked call, 2 failed, 2 now dead; 0 left." in press(row="replay:mail")
    assert "Tick some calls" in press(action="requeue")
    assert "Requeued 1 parked call." in press(action="requeue", _selected_action=bad.id)
    question = operator.post("parked/", {"row": "discard:mail"})
    assert "This deletes the 1 parked call below" in words(question)
    confirmed = {"action": "discard", "listed": hidden(question, "listed")}
    assert mail.queue("dead") == ["worse"]
    assert "Discarded 1 parked call." in press(**confirmed)
    assert f"{worse.id[:8]} is not parked" in press(**confirmed)
    assert mail.queue() == ["bad"]
    entries = site.control.history("mail", operators_only=True)[:3]
    assert [(e.action, e.actor, e.reason) for e in entries] == [
        (action, "u-view-change-delete", "by hand") for action in ("discard", "requeue", "replay")
    ]


def test_a_viewer_can_do_none_of_it(site, mail):
    mail.park("ann")
    db, viewer = Resource(site.breakers, on={}), site.viewer
    for page, row in [
        ("parked/", "replay:mail"),
        ("parked/", "discard:mail"),
        ("components/", "stop:db"),
    ]:
        assert viewer.post(page, {"row": row}).status_code == 403
    assert (mail.queue(), db.get()) == (["ann"], "db1")


def test_in_the_admin_discarding_needs_the_permission_to_delete(breakers, staff):
    (receipt,) = Mail(breakers).park("ann")
    form = {"action": "discard", "listed": f"waiting:{receipt.id}"}
    assert staff("change").post("/admin/cb_django/circuitbreaker/parked/", form).status_code == 403


def test_a_component_is_stopped_and_restarted_from_the_page(site):
    db = Resource(site.breakers, HOSTILE, on={OSError: RESTART})
    Resource(site.breakers, "cursor", on={}, parent=db.component)
    operator, name = site.visitor("view", "change"), db.component.name
    db.fail(OSError("lost"))
    page = operator.get("components/")
    assert "Restarting1 restarting" in words(page)
    assert (f"child of {name}" in words(page), "<b>x" in page.text) == (True, False)

    stale = {"seen": hidden(page, "seen")}
    assert "Stopped:" in words(operator.post("components/", {"row": f"stop:{name}", **stale}))
    pytest.raises(ComponentUnavailableError, db.get)
    assert f"The component {name}, by u-view-change" in words(operator.get())
    assert "Since you looked" in words(
        operator.post("components/", {"row": f"restart:{name}", **stale})
    )
    operator.post("components/", {"row": f"restart:{name}"})
    assert db.get() == f"{HOSTILE}2"


def test_the_backlog_is_in_the_metrics(site, mail):
    mail.park("ann", "bob")
    text = site.nobody.client.get(
        "/breakers/metrics", headers={"Authorization": f"Bearer {TOKEN}"}
    ).text
    assert 'breakerboard_parked_calls{breaker="mail",state="waiting"} 2.0' in text


def test_django_parks_in_the_callers_transaction_also_from_a_coroutine(breakers):
    sent = []

    @breakers.protect("mail", fallback=park)
    async def send(to):
        await asyncio.sleep(0)
        sent.append(to)

    breakers.control.force_open("mail")
    async_to_sync(send)("kept")
    with transaction.atomic():
        async_to_sync(send)("rolled back")
        assert ParkedCall.objects.count() == 2
        transaction.set_rollback(True)
    breakers.control.release("mail")
    call_command("breakers", "replay", stdout=(out := StringIO()))
    assert (sent, out.getvalue()) == (["kept"], "Delivered 1 parked call; 0 left.\n")


def test_a_projects_tests_stay_out_of_its_real_park_store(breakers, settings, tmp_path):
    settings.CIRCUIT_BREAKERS = {"PARK_STORE": f"sqlite:///{tmp_path}/real.db"}
    mail = Mail(breakers)
    mail.park("ann")
    assert (mail.queue(), list(tmp_path.iterdir())) == (["ann"], [])


def test_flask_replays_each_call_in_an_app_context_of_its_own(tmp_path):
    breakers, seen = CircuitBreakers(), []

    @breakers.protect("mail", fallback=park)
    def send():
        seen.append((flask.current_app.name, flask.g.get("used")))
        flask.g.used = True

    app = flask.Flask("shop", instance_path=str(tmp_path))
    app.config.update(CIRCUIT_BREAKERS_PARK_STORE=f"sqlite:///{tmp_path}/parked.db")
    breakers.init_app(app)
    breakers.control.force_open("mail")
    send(), send()
    breakers.control.release("mail")
    output = app.test_cli_runner().invoke(args=["breakers", "replay"]).output
    breakers.close()
    assert ("Delivered 2" in output, seen) == (True, [("shop", None)] * 2)
    assert (tmp_path / "parked.db").exists()


def test_a_replay_refuses_to_run_where_a_rollback_would_repeat_its_calls(breakers):
    mail = Mail(breakers)
    mail.park("ann")
    with transaction.atomic(), pytest.raises(ConfigError, match="outside atomic"):
        breakers.control.replay()
    assert breakers.control.replay().delivered == 1
