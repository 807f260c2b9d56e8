"""The settings dict, the system checks, the signals and the command."""

import asyncio
import json
from io import StringIO

import pytest
from django.core.checks import run_checks
from django.core.management import CommandError, call_command
from django.db import connections
from django.test import override_settings

from cb_core import ConfigError, Registry, StateChanged
from cb_django import signals
from tests.support.calls import Down, boom, fail, rejection


def checks(deploy=False):
    return {m.id: m.msg for m in run_checks(tags=["breakers"], include_deployment_checks=deploy)}


def command(*words):
    out = StringIO()
    call_command("breakers", *words, stdout=out, stderr=StringIO())
    return out.getvalue()


def test_settings_are_layered_around_the_code(breakers, settings):
    settings.CIRCUIT_BREAKERS = {
        "defaults": {"window": "2m", "minimum_calls": "7", "ignore": "builtins.KeyError"},
        "BREAKERS": {" Layered ": {"failure_rate": "25%"}},
        "STORE": "",
    }
    breaker = breakers.get("layered", minimum_calls=9, failure_rate=0.9)
    fail(breaker, error=KeyError())
    status = breaker.status()
    policy = status.policy
    assert (policy.window, policy.minimum_calls, policy.failure_rate) == (120, 9, 0.25)
    assert status.failures == 0


def test_no_settings_raise_no_complaint(settings):
    del settings.CIRCUIT_BREAKERS
    assert checks(deploy=True) == {}


@pytest.mark.parametrize(
    ("given", "number", "text"),
    [
        ([], "E001", "must be a dict"),
        ({"STOR": "x"}, "E001", "did you mean STORE"),
        ({"BREAKERS": {"a": {"window": -1}}}, "E002", "Invalid window=-1"),
        ({"STORE": "mongo://user:hunter2@db/x"}, "E003", "Invalid store"),
        ({"DATABASE": "defualt"}, "E004", "did you mean 'default'"),
        ({"STORE": "memory://"}, "W004", "only one process"),
    ],
)
def test_checks_are_numbered(settings, given, number, text):
    settings.CIRCUIT_BREAKERS = given
    ((found, message),) = checks(deploy=True).items()
    assert (found, text in message) == (f"cb_django.{number}", True)
    assert "hunter2" not in message


def test_checks_know_the_database(monkeypatch):
    connection = connections["default"]
    options = {"init_command": "PRAGMA journal_mode = WAL;"}
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)
    assert list(checks()) == ["cb_django.W002"]
    options["transaction_mode"] = "IMMEDIATE"
    assert list(checks()) == []
    monkeypatch.setattr(connection, "vendor", "oracle")
    assert list(checks()) == ["cb_django.W001"]


def test_a_missing_middleware_is_a_deployment_warning(settings):
    settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    assert (list(checks()), list(checks(deploy=True))) == ([], ["cb_django.W003"])


@pytest.mark.django_db
def test_a_bad_value_gets_the_same_words_everywhere(settings, admin_client):
    with pytest.raises(ConfigError) as caught:
        Registry().get("a", failure_rate=50)
    words = str(caught.value)
    with pytest.raises(CommandError) as refused:
        command("tune", "payments", "failure_rate=50")
    assert str(refused.value) == words
    url = "/admin/cb_django/circuitbreaker/payments/change/"
    assert f'"bb-alert">{words}<' in admin_client.post(url, {"failure_rate": "50"}).text
    settings.CIRCUIT_BREAKERS = {"DEFAULTS": {"failure_rate": 50}}
    assert checks()["cb_django.E002"].startswith(words)


@pytest.mark.django_db
def test_the_migrations_match_the_models():
    call_command("makemigrations", "cb_django", "--check", "--dry-run", stdout=(out := StringIO()))
    assert "No changes" in out.getvalue()


def test_every_event_is_a_signal_and_a_broken_receiver_hurts_no_call(breakers, caplog):
    seen = []

    def broken(**kwargs):
        raise RuntimeError("a bug in a receiver")

    def receive(sender, event, **kwargs):
        seen.append((sender, event))

    for name in signals.__all__:
        getattr(signals, name).connect(broken)
        getattr(signals, name).connect(receive)
    call = breakers.protect("signalled", failure_threshold=1, fallback=lambda _: "spare")(boom)
    try:
        with pytest.raises(Down):
            call()
        assert call() == "spare"
        breakers.control.shadow("signalled")
    finally:
        for name in signals.__all__:
            getattr(signals, name).disconnect(broken)
            getattr(signals, name).disconnect(receive)
    kinds = ["CallFailed", "StateChanged", "IncidentStarted"]
    kinds += ["CallRejected", "FallbackUsed", "SettingsChanged"]
    assert [sender.__name__ for sender, _ in seen] == kinds
    assert dict(seen)[StateChanged].new == "open"
    assert "raised RuntimeError at" in caplog.text
    assert "Traceback" not in caplog.text, "it would show the dependency's error unscrubbed"


def test_an_async_receiver_hears_of_sync_and_async_calls(breakers):
    seen = []

    async def receive(event, **kwargs):
        seen.append(event.name)

    async def main():
        fail(breakers.get("async"))
        await asyncio.sleep(0)

    signals.call_failed.connect(receive)
    fail(breakers.get("sync"))
    asyncio.run(main())
    signals.call_failed.disconnect(receive)
    assert seen == ["sync", "async"]


def test_the_command_switches_and_is_audited(breakers):
    command("force-open", "Payments", "--reason", "drill", "--duration", "2m", "--no-color")
    assert "drill" in str(rejection(breakers.get("payments")))
    assert json.loads(command("show", "payments", "--json"))["mode"] == "forced_open"
    assert "command line" in breakers.control.history("payments")[0].actor


def test_overriding_the_setting_with_itself_makes_fresh_breakers(breakers, settings):
    settings.CIRCUIT_BREAKERS = {"DEFAULTS": {"failure_threshold": 2}}
    for _ in range(2):
        with override_settings(CIRCUIT_BREAKERS=settings.CIRCUIT_BREAKERS):
            status = breakers.get("fresh").status()
            assert (status.state, status.policy.failure_threshold) == ("closed", 2)
            breakers.control.force_open("fresh")
