"""Apprise, and a real webhook on loopback."""

import logging
import pickle
import sys

import flask
import pytest
from django.core import checks

import cb_django
import cb_django.signals
import cb_flask.signals
from cb_core import ConfigError, Registry
from cb_django import conf
from cb_flask import CircuitBreakers
from tests.incidents.conftest import SECRET
from tests.incidents.test_incidents import outage

WRONG = [f"nosuch://{SECRET}", f"slack://{SECRET}/", f"https://hooks.example/{SECRET}", SECRET]


def trip(breakers, name="payments"):
    for _ in range(5):
        breakers.get(name).acquire().failure()


def test_the_messages_say_what_broke_and_link_to_it(make_registry, clock, webhook):
    breakers = make_registry(notify=[webhook.notify], dashboard_url=" https://shop.example/cb ")
    outage(breakers, clock)
    clock.advance(31)
    breakers.close()
    assert [(each["type"], each["title"]) for each in webhook.bodies] == [
        ("failure", "Incident started: payments"),
        ("warning", "Switched by an operator: payments"),
        ("success", "Incident ended: payments"),
    ]
    start, _, end = (each["message"] for each in webhook.bodies)
    assert "5 failures in a row. Last error: ConnectionError" in start
    assert "5 failed, 7 refused, 3 answered by a fallback" in end
    (incident,) = breakers.control.incidents()
    assert start.endswith(f"\nhttps://shop.example/cb/incidents/?id={incident.id}")


def test_names_and_reasons_mention_nobody(make_registry, webhook):
    breakers = make_registry(notify=webhook.notify)
    text = "<!channel> &lt;!here&gt; <@u1> @everyone [pay](http://x.example) <b>"
    trip(breakers, text)
    breakers.control.force_open("mail", reason=text)
    breakers.close()
    assert len(webhook.bodies) == 2
    for each in webhook.bodies:
        shown = each["title"] + each["message"]
        assert "!channel" in shown
        assert not any(sign in shown for sign in ("<", ">", "&lt;", "&gt;", "@everyone", "]("))


def test_no_log_store_or_pickle_has_the_url(make_registry, webhook, caplog, tmp_path):
    caplog.set_level(1)
    caplog.set_level(1, "apprise")
    webhook.statuses = [503]
    breakers = make_registry(f"sqlite:///{tmp_path}/b.db", notify=[webhook.notify])
    breakers.control.force_open("payments")
    breakers.close()
    assert "URL 1 (json): they are delayed and will be retried, since it answered" in caplog.text
    assert {record.name for record in caplog.records} <= {"breakerboard"}
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("b.db*"))
    assert b"forced open payments" in stored
    pickled = pickle.dumps(Registry(notify=[webhook.notify])._recipe())
    assert SECRET.encode() not in stored + pickled + caplog.text.encode()
    logging.getLogger("urllib3.connectionpool").warning("the project's own")
    assert "the project's own" in caplog.text


def test_a_test_message_reaches_each_receiver_and_outgoing_lets_it_pass(make_registry, webhook):
    breakers = make_registry(notify=f" {webhook.notify}, {webhook.notify}/2 {webhook.notify}")
    webhook.statuses = [200, 404]
    breakers.control.force_open("all")
    with breakers.instrument({"*": "all"}):
        results = breakers.control.send_test_notification()
    assert results == {"URL 1 (json)": None, "URL 2 (json)": "it answered with status 404"}
    assert [each["title"] for each in webhook.bodies] == ["Test from Breakerboard"]
    breakers.close()


@pytest.mark.parametrize("url", WRONG)
def test_a_wrong_url_is_named_by_its_place_alone(url, webhook, caplog, settings):
    caplog.set_level(1)
    with pytest.raises(ConfigError, match="URL number 2") as raised:
        Registry(notify=[webhook.notify, url])
    settings.CIRCUIT_BREAKERS = {"NOTIFY": [url]}
    (found,) = checks.run_checks(tags=["breakers"])
    assert found.id == "cb_django.E002"
    assert SECRET not in f"{raised.value} {found} {caplog.text}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"notify": {"a": SECRET}}, "a list of Apprise URLs"),
        ({"notify": [SECRET.encode()]}, "each as text"),
        ({"dashboard_url": "shop.example"}, "such as https://"),
        ({"dashboard_url": f"https://ops:{SECRET}@shop.example"}, "no password"),
    ],
)
def test_other_mistakes(arguments, message):
    with pytest.raises(ConfigError, match=message) as raised:
        Registry(**arguments)
    assert SECRET not in str(raised.value)


def test_without_apprise_or_receivers_it_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(ConfigError, match=r"breakerboard\[notify]"):
        Registry(notify=[WRONG[0]])
    with pytest.raises(ConfigError, match="Set NOTIFY"):
        Registry(notify=["", None]).control.send_test_notification()


def test_in_django_a_wrong_url_fails_no_call_and_tests_notify_nobody(settings, webhook):
    settings.CIRCUIT_BREAKERS = {"NOTIFY": [WRONG[0]], "STORE": "memory://"}
    breakers = Registry(**conf.registry_arguments(testing=False))
    assert breakers.get("a").call(int) == 0
    problems = breakers.control.send_test_notification()
    assert problems == {"URL 1 (nosuch)": "Apprise cannot use the URL"}

    settings.CIRCUIT_BREAKERS = {"NOTIFY": [webhook.notify]}
    trip(cb_django.breakers)
    cb_django.breakers.close()
    assert webhook.hits == 0


def test_the_signals_are_sent_in_django_and_flask():
    heard = []

    def hear(sender, event, **_):
        heard.append(event.name)

    cb_django.signals.incident_started.connect(hear)
    trip(cb_django.breakers, "in django")
    cb_django.breakers.close()
    cb_django.signals.incident_started.disconnect(hear)
    breakers = CircuitBreakers(app := flask.Flask("shop"))
    with cb_flask.signals.incident_started.connected_to(hear), app.app_context():
        trip(breakers, "in flask")
        breakers.close()
    assert heard == ["in django", "in flask"]
