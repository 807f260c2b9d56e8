"""Which exceptions count, checked against the real libraries' classes."""

import asyncio
import copy
import pickle
import urllib.error

import botocore.exceptions
import celery.exceptions
import django.core.exceptions
import django.http
import httpx
import pytest
import requests
import rest_framework.exceptions
import stripe
import werkzeug.exceptions

from cb_core import CircuitOpenError, ConfigError, StoreError, find_rejection
from tests.support.calls import Down, fail, rejection


def counts(breaker, error):
    fail(breaker, error=error)
    return bool(breaker.status().failures)


def requests_error(status):
    response = requests.Response()
    response.status_code = status
    return requests.HTTPError(response=response)


def drf_error(status):
    error = rest_framework.exceptions.APIException()
    error.status_code = status
    return error


def urllib_error(status):
    error = urllib.error.HTTPError("", status, "", None, None)
    error.close()
    return error


def caused(error, *, by=None, during=None):
    error.__cause__, error.__context__ = by, during
    return error


@pytest.mark.parametrize(
    ("status", "expected"), [(404, False), (429, False), (408, True), (503, True)]
)
@pytest.mark.parametrize(
    "make",
    [
        requests_error,
        drf_error,
        urllib_error,
        lambda status: werkzeug.exceptions.default_exceptions[status](),
        lambda status: httpx.HTTPStatusError("", request=None, response=httpx.Response(status)),
        lambda status: stripe.APIError("", http_status=status),
        lambda status: botocore.exceptions.ClientError(
            {"ResponseMetadata": {"HTTPStatusCode": status}}, "GetObject"
        ),
    ],
)
def test_a_carried_status_decides(breakers, make, status, expected):
    assert counts(breakers.get("a"), make(status)) is expected


@pytest.mark.parametrize(
    "error",
    [
        django.http.Http404(),
        django.core.exceptions.PermissionDenied(),
        django.core.exceptions.DisallowedHost(),
        stripe.CardError("declined", None, "card_declined", http_status=402),
        celery.exceptions.Retry(),
        celery.exceptions.Ignore(),
        celery.exceptions.Reject(),
        asyncio.CancelledError(),
        KeyboardInterrupt(),
        CircuitOpenError("other"),
        caused(Down(), by=CircuitOpenError("other")),
        ExceptionGroup("", [CircuitOpenError("other")]),
    ],
    ids=repr,
)
def test_ignored_by_default(breakers, error):
    assert not counts(breakers.get("a"), error)


class Awkward(Exception):
    code = 404  # Not an HTTP status.

    @property
    def response(self):
        raise RuntimeError

    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [
        Awkward(),
        requests.ConnectionError(),
        httpx.ConnectError(""),
        stripe.APIConnectionError(""),
        celery.exceptions.SoftTimeLimitExceeded(),
        caused(Down(), during=CircuitOpenError("the primary provider")),
        ExceptionGroup("", [CircuitOpenError("other"), Down()]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_counted_by_default(breakers, error):
    assert counts(breakers.get("a"), error)


@pytest.mark.parametrize(
    ("options", "error", "expected"),
    [
        ({"failures": OSError}, ConnectionError(), True),
        ({"failures": [OSError, KeyError]}, Down(), False),
        ({"failures": " requests.Timeout, KeyError"}, KeyError(), True),
        ({"failures": OSError, "ignore": TimeoutError}, TimeoutError(), False),
        ({"failures": lambda e: e.args == (1,)}, Down(2), False),
        ({"failures": lambda e: True}, requests_error(404), True),
        ({"ignore": lambda e: e.args == (1,)}, Down(1), False),
        ({"failure_statuses": "429, 5xx"}, requests_error(429), True),
        ({"failures": requests.HTTPError}, requests_error(404), False),
        ({"failures": stripe.StripeError}, stripe.RateLimitError("", http_status=429), False),
        ({"failures": stripe.RateLimitError}, stripe.RateLimitError("", http_status=429), True),
        ({"failures": asyncio.CancelledError}, asyncio.CancelledError(), True),
    ],
)
def test_options_choose(breakers, options, error, expected):
    assert counts(breakers.get("a", **options), error) is expected


def test_settings_beat_code_and_code_beats_defaults(make_registry):
    breakers = make_registry(
        defaults={"ignore": "tests.support.calls.Down"}, breakers={"c": {"ignore": [Down]}}
    )
    handles = [breakers.get("a"), breakers.get("b", ignore=()), breakers.get("c", ignore=())]
    assert [counts(handle, Down()) for handle in handles] == [False, True, False]


def test_a_rejection_says_which_why_what_and_when(breakers, clock):
    breaker = breakers.get("Payments", failure_threshold=2)
    fail(breaker, 2)
    clock.advance(2)
    error = rejection(breaker)
    assert isinstance(error, CircuitOpenError)
    assert str(error) == (
        "Breaker 'payments' refused the call: it is open (2 failures in a row). "
        "Try again in 3.0 s. Last error: Down"
    )


@pytest.mark.parametrize(
    "error", [CircuitOpenError("a", 2, "Down", "why"), ConfigError("a"), StoreError("a")]
)
def test_errors_survive_pickling_and_celerys_rebuilding(error):
    for clone in (pickle.loads(pickle.dumps(error)), copy.copy(error), type(error)(*error.args)):
        assert (type(clone), str(clone), vars(clone)) == (type(error), str(error), vars(error))


def test_a_rejection_is_found_however_it_is_wrapped():
    ours = CircuitOpenError("a")
    wrappers = [
        ours,
        Down("text", ours),
        caused(Down(), by=caused(Down(), by=ours)),
        ExceptionGroup("", [Down(ours), ours]),
    ]
    assert [find_rejection(error) for error in wrappers] == [ours] * 4
    loop = Down()
    assert find_rejection(caused(loop, by=loop)) is None
