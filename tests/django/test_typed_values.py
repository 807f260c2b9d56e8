"""One table of values as people type them, through each of the four ways in."""

import ast
import re
from contextlib import closing, suppress
from html import unescape
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from flask import Flask

from cb_core import ConfigError
from cb_flask import CircuitBreakers

DURATION = "expected a duration such as 30, 500ms, 2m, 1h or 7d"
COMMA = "a comma is ambiguous; write decimals with a point"


class Refused(str):
    """The cause that the message must name."""


# Python reads the text in settings.py, and JSON in Flask's environment, so the types differ.
TABLE = [
    ("window", "30", 30),
    ("window", "30 S", 30),
    ("window", "2m", 120),
    ("window", "1.5", 1.5),
    ("window", "030", 30),
    ("window", "30\N{NO-BREAK SPACE}s ", 30),
    ("window", "1,5m", Refused(COMMA)),
    ("window", "1:30", Refused(DURATION)),
    ("window", "50%", Refused(DURATION)),
    ("window", "off", Refused(DURATION)),
    ("window", "true", Refused(DURATION)),
    ("window", "NaN", Refused(DURATION)),
    ("window", "1e999", Refused(DURATION)),
    ("window", "0", Refused("it must be more than 0")),
    ("slow_call", "null", None),
    ("hung_after", "off", None),
    ("hung_after", "None", None),
    ("hung_after", "false", Refused(DURATION)),
    ("failure_rate", "50%", 0.5),
    ("failure_rate", "12.5 %", 0.125),
    ("failure_rate", "0.25", 0.25),
    ("failure_rate", "1", 1),
    ("failure_rate", "50", Refused("write 50% or 0.5")),
    ("failure_rate", "0,5", Refused(COMMA)),
    ("failure_rate", "12,5%", Refused(COMMA)),
    ("failure_rate", "1/2", Refused("expected a share such as 0.5 or 50%")),
    ("objective", "99.9", Refused("write 99.9% or 0.999")),
    ("minimum_calls", "30", 30),
    ("minimum_calls", "1e3", 1000),
    ("minimum_calls", "1,000", Refused(COMMA)),
    ("minimum_calls", "30 S", Refused("expected a whole number")),
    ("failure_statuses", "429", {429}),
    ("failure_statuses", "[429, 503]", {429, 503}),
    ("failure_statuses", "502\N{EN DASH}504", {502, 503, 504}),
    ("failure_statuses", "50x", Refused("expected HTTP statuses")),
    ("shared", "false", False),
    ("shared", "0", False),
    ("shared", "OFF", False),
    ("shared", "null", Refused("expected true or false")),
    ("bulkhead", "Host", "host"),
    ("bulkhead", "4", Refused("max_concurrent gives the number of slots")),
]


@pytest.fixture
def django_settings(breakers, settings):
    def enter(field, text):
        value = text
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text)
        if isinstance(value, tuple):  # Inside a dict, 0,5 without quotes is no Python.
            value = text
        settings.CIRCUIT_BREAKERS = {"BREAKERS": {"payments": {field: value}}}
        return breakers.control.status("payments")

    return enter


@pytest.fixture
def flask_environment(monkeypatch):
    def enter(field, text):
        monkeypatch.setenv("FLASK_CIRCUIT_BREAKERS_STORE", "memory://")
        monkeypatch.setenv(f"FLASK_CIRCUIT_BREAKERS_BREAKERS__PAYMENTS__{field.upper()}", text)
        app = Flask("shop")
        app.config.from_prefixed_env()
        with closing(CircuitBreakers(app)) as breakers:
            return breakers.get("payments").status()

    return enter


@pytest.fixture
def admin_form(breakers, admin_client):
    def enter(field, text):
        page = admin_client.post("/admin/cb_django/circuitbreaker/payments/change/", {field: text})
        if alert := re.search('"bb-alert">(Invalid .*?)<', page.text):
            assert breakers.control.history() == []
            raise ConfigError(unescape(alert[1]))
        return breakers.control.status("payments")

    return enter


@pytest.fixture
def command_line(breakers):
    def enter(field, text):
        call_command("breakers", "tune", "payments", f"{field}={text}", stdout=StringIO())
        return breakers.control.status("payments")

    return enter


@pytest.fixture(params=["django_settings", "flask_environment", "admin_form", "command_line"])
def enter(request, db):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("field", "text", "expected"), TABLE)
def test_a_typed_value_is_read_or_its_fault_is_named(enter, field, text, expected):
    if isinstance(expected, Refused):
        with pytest.raises((ConfigError, CommandError), match=f"^Invalid {field}=") as caught:
            enter(field, text)
        assert expected in str(caught.value)
    else:
        status = enter(field, text)
        assert getattr(status.policy, field) == expected
        assert field in (*status.tuned, *status.sources), "it must not be just the default"


@pytest.mark.parametrize("way", ["django_settings", "flask_environment"])
def test_a_number_in_quotes_is_a_number_where_quotes_are_syntax(request, way):
    assert request.getfixturevalue(way)("window", '"30"').policy.window == 30


@pytest.mark.django_db
@pytest.mark.parametrize("way", ["admin_form", "command_line"])
def test_elsewhere_the_message_shows_the_quotes(request, way):
    with pytest.raises((ConfigError, CommandError), match=f'window="30": {DURATION}'):
        request.getfixturevalue(way)("window", '"30"')
