"""Options, names and texts as people really give them."""

import dataclasses
from datetime import timedelta
from http import HTTPStatus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cb_core import ConfigError, Policy, Registry
from cb_core.circuit import policy
from cb_core.util.text import matches, scrub
from tests.support.calls import Down, fail


@pytest.mark.parametrize(
    ("field", "typed", "clean"),
    [
        *[("window", typed, 30) for typed in (30, "30", " 30 S ", "30sec", "0.5m", "30000 ms")],
        *[("window", typed, 5400) for typed in ("1h30m", "1 hour 30 min", timedelta(hours=1.5))],
        *[("failure_rate", typed, 0.07) for typed in (0.07, ".07", "7%", " 7 % ")],
        *[("failure_rate", typed, None) for typed in (None, "OFF", "None")],
        *[("failure_threshold", typed, 3) for typed in (3, 3.0, " 3 ")],
        ("failure_threshold", " Auto", "auto"),
        ("ramp_up", "off", 0),
        ("jitter", "0%", 0),
        ("failure_statuses", 503, {503}),
        ("failure_statuses", "429;502 - 504", {429, 502, 503, 504}),
        ("failure_statuses", "[429, 503]", {429, 503}),
        ("failure_statuses", [HTTPStatus(429), range(500, 502), "5XX"], {429, *range(500, 600)}),
        ("failure_statuses", None, set()),
    ],
)
def test_typed_values_give_the_clean_result(breakers, field, typed, clean):
    status = breakers.get("a", **{f" {field.upper()}": typed}).status()
    assert getattr(status.policy, field) == clean


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"failure_treshold": 3},
            "Unknown option failure_treshold=3; did you mean failure_threshold?",
        ),
        ({"falback": 1}, "did you mean fallback?"),
        ({"failure_rate": 50}, "Invalid failure_rate=50: a share is at most 1; write 50% or 0.5."),
        ({"failure_rate": "0,5"}, "failure_rate=0,5: a comma is ambiguous"),
        ({"failure_rate": 0}, "above 0"),
        ({"failure_rate": "150%"}, "at most 100%"),
        ({"failure_threshold": 0}, "failure_threshold=0: it must be from 1"),
        ({"failure_threshold": 2.5}, "a whole number"),
        ({"failure_threshold": True}, "a whole number"),
        ({"window": "-1"}, "window=-1: it must be more than 0"),
        ({"window": "-1m"}, "expected a duration"),
        ({"window": "1h 30"}, "expected a duration"),
        ({"window": "5 parsecs"}, "expected a duration"),
        ({"window": ""}, "window='': expected a duration"),
        ({"window": None}, "expected a duration"),
        ({"window": float("nan")}, "expected a duration"),
        ({"window": 10**400}, "expected a duration"),
        ({"window": "400d"}, "at most 365d"),
        ({"window": "1" * 10**6}, "longer than 500 characters"),
        ({"window": 1, "WINDOW": 2}, "given twice"),
        ({"backoff": 0.5}, "from 1 to 100"),
        ({"failure_statuses": "599-500"}, "HTTP statuses"),
        ({"failure_statuses": [99]}, "HTTP statuses"),
        ({"failures": "no.such.Error"}, "cannot import 'no.such.Error'"),
        ({"failures": int}, "exception types"),
        ({"ignore": Down()}, "Invalid ignore="),
        ({"fallback": []}, "expected a function"),
        ({"fallback": {"Down": print}}, "expected a function"),
        ({"probe": "maybe"}, "true or false"),
    ],
)
def test_a_bad_option_is_refused_when_declared_and_nothing_is_kept(breakers, options, message):
    with pytest.raises(ConfigError) as caught:
        breakers.protect("a", **options)
    assert message in str(caught.value)
    assert breakers.control.statuses() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"store": "sqlite://host/a.db"}, "Invalid store=sqlite://..."),
        ({"store": "mongo://user:hunter2@db/x"}, "Invalid store=mongo://..."),
        ({"defaults": {"windw": 1}}, "did you mean window? (in the defaults)"),
        ({"defaults": "window=1"}, "must be a dict"),
        ({"breakers": {"a": {"fallback": print}}}, "fallback belongs in code"),
        ({"breakers": {"a": {}, " A": {}}}, "given twice"),
        ({"sync_interval": 0}, "Invalid sync_interval=0"),
        ({"max_breakers": "many"}, "Invalid max_breakers=many"),
    ],
)
def test_a_bad_registry_is_refused(arguments, message):
    with pytest.raises(ConfigError) as caught:
        Registry(**arguments)
    assert message in str(caught.value)


def test_every_field_can_be_typed_as_it_is_shown():
    defaults = dataclasses.asdict(Policy())
    shown = {name: policy.show_field(name, value) for name, value in defaults.items()}
    assert policy.read_fields(shown) == defaults
    assert list(policy.FIELDS) == list(defaults)


@given(st.sampled_from(list(policy.FIELDS)), st.text("0123456789.,-+e% smhdx", max_size=10))
def test_any_text_is_refused_or_survives_the_store(field, text):
    try:
        fields = policy.read_fields({field: text})
    except ConfigError as error:
        assert field in str(error)
    else:
        assert policy.read_fields(policy.fields_as_json(fields)) == fields


def test_later_layers_win(make_registry):
    breakers = make_registry(
        defaults={"window": 1, "ramp_up": 1, "hung_after": 1, "slow_call": 1},
        breakers={" A ": {"hung_after": 3, "slow_call": 3}},
    )
    breaker = breakers.get("a", ramp_up=2, hung_after=2, slow_call=2)
    breakers.control.tune("a", slow_call=4)
    p = breaker.status().policy
    assert (p.reset_timeout, p.window, p.ramp_up, p.hung_after, p.slow_call) == (5, 1, 2, 3, 4)


def test_two_places_that_disagree_are_both_named(breakers):
    breakers.get("a", window="1m")
    breakers.get("a", window=60, ramp_up=1)
    with pytest.raises(
        ConfigError, match=r"window=1m at .*input.py:\d+ and window=2m at .*input.py"
    ):
        breakers.get("a", window=120, slow_call=1)
    assert breakers.get("a").status().policy.slow_call is None


def test_names_are_trimmed_and_folded(breakers):
    assert breakers.get("  Straße E\u0301 ").name == "strasse \xe9"


@pytest.mark.parametrize("name", ["", " ", "a*", "a\nb", "a\0", "\ud800", "x" * 201, 7])
def test_bad_names_are_refused(breakers, name):
    with pytest.raises(ConfigError, match="name"):
        breakers.get(name)


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("*", "a", True),
        ("a*a", "a", False),
        ("a*b*c", "a-b-b-c", True),
        ("a*b*c", "a-c", False),
        ("[::1]*", "[::1]:80", True),
        ("a?", "ab", False),
    ],
)
def test_only_the_star_is_special_in_a_pattern(pattern, name, expected):
    assert matches(pattern, name) is expected


@pytest.mark.parametrize(
    "message",
    [
        "cannot reach https://bob:hunter2@api.example.com/",
        "cannot reach redis://:hunter2/x@cache:6379",
        "404 for url: https://api.example.com/hooks/hunter2",
        "404 for url: https://api.example.com/?email=a@hunter2.com",
        "Max retries exceeded with url: /bot/hunter2 (Caused by X)",
        "GET /v1?key=hunter2 failed",
        "host=db password=hunter2 user=bob",
        "{'api_key': 'my hunter2'}",
        "Authorization: Bearer hunter2hunter2",
        "Authorization: Token hunter2",
        "Cookie: a=1; sessionid=hunter2",
        "Invalid return character(s) in header value: 'hunter2'",
        "[('password', 'hunter2')]",
        "Invalid API Key provided: sk_live_hunter2",
        "bad signature for hunter2" + "a1" * 16,
    ],
)
def test_no_secret_reaches_the_status_the_history_or_the_log(breakers, caplog, message):
    breaker = breakers.get("a", failure_threshold=1)
    fail(breaker, error=Down(message))
    assert "opened" in caplog.text
    assert "hunter2" not in f"{breaker.status()} {breakers.control.history()} {caplog.text}"


def test_an_error_text_is_one_short_printable_line():
    assert scrub("card 4242 4242 4242 4242\r\nFAKE \x1b[2J") == r"card [hidden] FAKE \x1b[2J"
    assert len(scrub("word " * 10**6)) == 300
