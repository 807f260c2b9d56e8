"""A form takes effect once, keeps what was typed, and is checked against what its page showed."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from html import unescape

import flask
import pytest

from cb_core.control_room import dashboard
from cb_core.features.shedding import operations
from cb_flask import CircuitBreakers
from tests.support.calls import eventually
from tests.support.pages import hidden, words

pytestmark = pytest.mark.django_db

RULE = {"share": "40%", "priorities": "low", "save": "", "submission": "a token"}


def test_a_form_that_is_sent_twice_gets_the_first_answer(site):
    first, second = (words(site.operator.post("shedding/", RULE)) for _ in range(2))
    (rule,) = site.control.rules()
    assert [page.count(f"(rule {rule.id})") for page in (first, second)] == [1, 1]
    site.operator.post("shedding/", {**RULE, "share": "50%"})  # After the Back button.
    assert len(site.control.rules()) == 2


def test_an_old_answer_is_not_passed_off_as_news(site, monkeypatch):
    form = {"row": "force_open:payments", "submission": "a token"}
    site.operator.post("", form)
    site.control.release("payments")
    monkeypatch.setattr(dashboard, "FRESH_SECONDS", -1)
    page = words(site.operator.post("", form))
    assert ("already sent" in page, "Forced open: payments" in page) == (True, False)
    assert site.control.status("payments").mode == "auto"


def test_a_refused_form_may_be_sent_again_and_needs_no_history(site, store):
    form = {"row": "force_open:payments", "submission": "a token"}
    assert "Since you" not in site.operator.post("", {**form, "row": "shadow:payments"}).text
    assert "Since you looked" in site.operator.post("", {**form, "seen": "0"}).text
    assert "Forced open: payments." in site.operator.post("", form).text
    store.history_error = OSError("no such table")
    assert "Released" in site.operator.post("", {**form, "row": "release:payments"}).text


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_copy_waits_for_the_one_in_progress(store, monkeypatch, is_stuck):
    app = flask.Flask(__name__)
    app.config.update(CIRCUIT_BREAKERS_STORE=store, SECRET_KEY="for tests only")
    breakers = CircuitBreakers(app)
    app.register_blueprint(breakers.dashboard(bool))
    began, go, shed = threading.Event(), threading.Event(), operations.shed

    def slow_shed(*args, **kwargs):
        began.set()
        assert go.wait(30)
        return shed(*args, **kwargs)

    def send():
        client = app.test_client()
        token = hidden(client.get("/breakers/"), "breakerboard_csrf")
        form = {**RULE, "breakerboard_csrf": token}
        return client.post("/breakers/shedding/", data=form, follow_redirects=True).text

    monkeypatch.setattr(operations, "shed", slow_shed)
    monkeypatch.setattr(dashboard.clock, "sleep", lambda *_: go.set())
    monkeypatch.setattr(dashboard, "WAIT_SECONDS", 0 if is_stuck else 30)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(send)
        eventually(began.is_set)
        answer = send()
        go.set()
    assert ("its result is not known" if is_stuck else "Shedding 40%") in answer
    assert len(breakers.control.rules()) == 1
    breakers.close()


def test_a_tick_stays_as_old_as_it_was_through_a_refusal_for_something_else(site):
    form = {"action": "shadow", "_selected_action": "payments"}
    seen = hidden(site.operator.get(), "seen")
    site.control.force_open("payments", actor="bob")
    page = site.operator.post("", {**form, "seen": seen, "duration": "soon"})
    assert '"shadow" title="Count what would be refused, but refuse nothing." selected' in page.text
    again = {"seen": hidden(page, "seen")}
    assert "bob has switched payments" in site.operator.post("", {**form, **again}).text


def test_a_duration_is_left_out_where_it_does_not_fit(site):
    page = words(site.operator.post("", {"row": "reset:payments", "duration": "5m"}))
    assert ("Reset: payments." in page, "takes no duration" in page) == (True, True)


def test_a_form_outlasts_a_store_that_is_down(site, store):
    site.control.statuses()
    store.read_error = store.write_error = OSError("refused")
    page = site.operator.post("shedding/", {**RULE, "reason": 'too "slow"'})
    store.read_error = store.write_error = None
    kept = re.findall(r'name="(\w+)" value="(.*?)"', page.text)
    site.operator.post("shedding/", {key: unescape(value) for key, value in kept})
    assert [(rule.share, rule.reason) for rule in site.control.rules()] == [(0.4, 'too "slow"')]
