"""What happened, and whose fault it was: one table, through every entry point."""

import asyncio
import smtplib
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import aiohttp
import botocore.exceptions
import django.http
import httpx
import httpx2
import openai
import pytest
import requests
import urllib3
import werkzeug.exceptions

from cb_core import CircuitOpenError
from cb_core.util.event_loops import finish
from tests.support.calls import Down, fail, state, succeed

FAILURE = "a failure, which reopens a half-open circuit"
ANSWERED = "not counted, but a good probe"
IGNORED = "not counted, and no probe"


def response(status, **headers):
    made = requests.Response()
    made.status_code = status
    made.headers.update({key.replace("_", "-"): value for key, value in headers.items()})
    return made


def http_error(status, **headers):
    return requests.HTTPError(response=response(status, **headers))


def sdk_error(kind, status, **headers):
    request = httpx2.Request("POST", "http://provider.invalid/")
    return kind("", response=httpx2.Response(status, request=request, headers=headers), body=None)


def raised_from(error, cause):
    error.__cause__ = cause
    return error


def group(*errors):
    return BaseExceptionGroup("", errors)


def recipients(*codes):
    return smtplib.SMTPRecipientsRefused({f"{n}@x": (code, b"") for n, code in enumerate(codes)})


class Invalid(Exception):
    status_code = 400


CASES = {
    "any error": (Down(), {}, FAILURE),
    "500": (http_error(500), {}, FAILURE),
    "404": (http_error(404), {}, ANSWERED),
    "304": (http_error(304), {}, ANSWERED),
    "429": (sdk_error(openai.RateLimitError, 429), {}, ANSWERED),
    "429, named": (
        sdk_error(openai.RateLimitError, 429),
        {"failures": openai.RateLimitError},
        FAILURE,
    ),
    "404, ignored": (http_error(404), {"ignore": requests.HTTPError}, ANSWERED),
    "404, not among failures": (http_error(404), {"failures": Down}, ANSWERED),
    "500, ignored": (http_error(500), {"ignore": requests.HTTPError}, IGNORED),
    "501, left out by the user": (http_error(501), {"failure_statuses": "503"}, ANSWERED),
    "in mid-stream": (sdk_error(openai.APIStatusError, 200), {}, FAILURE),
    "a redirect loop": (requests.TooManyRedirects(response=response(302)), {}, FAILURE),
    "our own Django 404": (django.http.Http404(), {}, IGNORED),
    "our own Flask 404": (werkzeug.exceptions.NotFound(), {}, IGNORED),
    "another breaker's rejection": (CircuitOpenError("b"), {}, IGNORED),
    "our own 400, ignored": (Invalid(), {"ignore": Invalid}, IGNORED),
    "a group": (group(Down()), {}, FAILURE),
    "a group of failures": (group(group(Down()), KeyError()), {"failures": Down}, FAILURE),
    "a group of others": (group(KeyError()), {"failures": Down}, IGNORED),
    "a group, ignored": (group(KeyError(), KeyError()), {"ignore": KeyError}, IGNORED),
    "a group, partly ignored": (group(KeyError(), Down()), {"ignore": KeyError}, FAILURE),
    "a group and a predicate": (
        group(KeyError()),
        {"failures": lambda error: not isinstance(error, KeyError)},
        IGNORED,
    ),
    "a group, named": (group(KeyError()), {"failures": ExceptionGroup}, FAILURE),
    "a group of 404s": (group(http_error(404)), {}, ANSWERED),
    "a group with a cancellation": (group(asyncio.CancelledError(), Down()), {}, FAILURE),
    "our own pool": (urllib3.exceptions.EmptyPoolError(None, ""), {}, IGNORED),
    "our own httpx pool": (httpx.PoolTimeout(""), {}, IGNORED),
    "our own pool, in an SDK": (raised_from(Down(), httpx2.PoolTimeout("")), {}, IGNORED),
    "our own pool, named": (httpx.PoolTimeout(""), {"failures": httpx.PoolTimeout}, FAILURE),
    "mistyped addresses": (recipients(550, 450), {}, ANSWERED),
    "a refused message": (smtplib.SMTPDataError(552, b""), {}, ANSWERED),
    "a mail server that shuts down": (recipients(421), {}, FAILURE),
    "a mail server in trouble": (smtplib.SMTPDataError(451, b""), {}, FAILURE),
    "a mail server that serves nobody": (smtplib.SMTPConnectError(554, b""), {}, FAILURE),
}


def function(breakers, options, work):
    breakers.protect("a", **options)(work)()


def coroutine(breakers, options, work):
    async def wait():
        return work()

    finish(breakers.protect("a", **options)(wait)())


def generator(breakers, options, work):
    list(breakers.protect("a", **options)(lambda: (yield work()))())


def call(breakers, options, work):
    breakers.get("a", **options).call(work)


def block(breakers, options, work):
    with breakers.get("a", **options):
        work()


def permit(breakers, options, work):
    with breakers.get("a", **options).acquire():
        work()


@pytest.mark.parametrize("enter", [function, coroutine, generator, call, block, permit])
@pytest.mark.parametrize("case", CASES)
def test_an_exception(breakers, clock, enter, case):
    (error, options, expected), breaker = CASES[case], breakers.get("a")

    def work():
        raise error

    def attempt():
        with pytest.raises(type(error)) as caught:
            enter(breakers, options, work)
        assert caught.value is error

    breakers.get("a", **options)
    succeed(breaker)  # So that the next call may take the fast path.
    attempt()
    status = breaker.status()
    assert (status.calls, status.failures) == ((2, 1) if expected is FAILURE else (1, 0))

    fail(breaker, 5 - status.failures)
    clock.advance(5)
    attempt()
    assert state(breaker) == {FAILURE: "open", ANSWERED: "closed", IGNORED: "half_open"}[expected]


@pytest.mark.parametrize("argument", ["cert", "verify"])
def test_a_missing_certificate_is_our_own_fault(breakers, tmp_path, argument):
    with pytest.raises(OSError, match="TLS"), requests.Session() as session:
        session.trust_env = False
        breakers.get("a").call(session.get, "https://127.0.0.1/", **{argument: f"{tmp_path}/no"})
    assert breakers.get("a").status().calls == 0


def test_our_own_pool_is_still_retried_and_answered(breakers):
    def wait_in_vain():
        raise httpx.PoolTimeout("")

    breaker = breakers.get("a", retries=1, fallback={Exception: lambda _: "fallback"})
    assert breaker.call(wait_in_vain) == "fallback"
    assert (breaker.status().retries, breaker.status().calls) == (1, 0)


RESPONSES = [response, httpx.Response, httpx2.Response, lambda n: urllib3.HTTPResponse(status=n)]


@pytest.mark.parametrize("enter", [function, coroutine, call])
@pytest.mark.parametrize("make", RESPONSES, ids=["requests", "httpx", "httpx2", "urllib3"])
def test_a_returned_response(breakers, enter, make):
    for status in (200, 404, 429, 500, 503):
        enter(breakers, {}, lambda: make(status))  # noqa: B023
    status = breakers.get("a").status()
    assert (status.calls, status.failures, status.last_error) == (5, 2, "HTTP 503")
    assert status.problem is None


def test_a_returned_aiohttp_response(breakers, server):
    @breakers.protect("a")
    async def fetch(session):
        async with session.get(f"{server.url}/500") as answer:
            return answer

    async def main():
        async with aiohttp.ClientSession() as session:
            return (await fetch(session)).status

    assert (asyncio.run(main()), breakers.get("a").status().failures) == (500, 1)


@pytest.mark.parametrize(("is_failure", "attempts"), [(None, 1), (lambda r: not r.ok, 3)])
def test_a_returned_500_is_retried_only_if_is_failure_asks(breakers, is_failure, attempts):
    made = []
    options = {"retries": 2, "is_failure": is_failure, "fallback": {Exception: lambda _: None}}
    result = breakers.get("a", **options).call(lambda: made.append(response(500)) or made[-1])
    assert (result, len(made)) == (made[-1], attempts)
    assert breakers.get("a").status().failures == attempts


def test_is_failure_has_the_last_word(breakers):
    breakers.get("a", is_failure=lambda r: r.status_code == 503).call(response, 500)
    assert (breakers.get("a").status().calls, breakers.get("a").status().failures) == (1, 0)


NOW = datetime(2030, 11, 6, 8, 49, tzinfo=UTC)
THEN = NOW + timedelta(seconds=40)
DATE = f"{NOW:%a, %d %b %Y %H:%M:%S} GMT"
FORMS = {
    "seconds": " 40 ",
    "IMF": f"{THEN:%a, %d %b %Y %H:%M:%S} GMT",
    "RFC 850": f"{THEN:%A, %d-%b-%y %H:%M:%S} GMT",
    "asctime": THEN.ctime(),
}
HOLDERS = {
    "a response": lambda headers: response(503, **headers),
    "an error's response": lambda headers: http_error(503, **headers),
    "an SDK's error": lambda headers: sdk_error(openai.InternalServerError, 503, **headers),
    "a cause": lambda headers: raised_from(Down(), http_error(503, **headers)),
    "a group": lambda headers: group(Down(), http_error(503, **headers)),
    "aiohttp": lambda headers: aiohttp.ClientResponseError(None, (), status=503, headers=headers),
    "botocore": lambda headers: botocore.exceptions.ClientError(
        {"ResponseMetadata": {"HTTPStatusCode": 503, "HTTPHeaders": headers}}, "GetObject"
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("form", FORMS)
def test_retry_after_sets_the_cool_down(breakers, holder, form):
    outcome = HOLDERS[holder]({"retry-after": FORMS[form], "date": DATE})
    breaker = breakers.get("a", failure_threshold=1)
    if isinstance(outcome, Exception):
        fail(breaker, error=outcome)
    else:
        breaker.call(lambda: outcome)
    assert breaker.status().retry_after == 40


@pytest.mark.parametrize("date", [{}, {"date": "soon"}])
def test_a_date_is_read_by_our_clock_if_the_server_gives_none(breakers, date):
    later = (datetime.now(UTC) + timedelta(days=1)).ctime()
    fail(breakers.get("a", failure_threshold=1), error=http_error(503, retry_after=later, **date))
    assert breakers.get("a").status().retry_after == 60  # The longest cool-down.


@pytest.mark.parametrize(
    ("error", "named", "is_answered"),
    [
        (sdk_error(openai.RateLimitError, 429), openai.RateLimitError, True),
        (group(sdk_error(openai.RateLimitError, 429)), openai.RateLimitError, True),
        (sdk_error(openai.RateLimitError, 429), openai.APIStatusError, False),
        (sdk_error(openai.RateLimitError, 429), Exception, False),
        (http_error(429), requests.HTTPError, True),
        (http_error(404), requests.HTTPError, False),
        (CircuitOpenError("inner"), CircuitOpenError, False),
    ],
)
def test_a_fallback_that_names_an_ignored_error(breakers, error, named, is_answered):
    @breakers.protect("a", fallback={named: lambda _: "second provider"})
    def ask():
        raise error

    for _ in range(2):  # The second takes the fast path.
        answer = None
        with suppress(type(error)):
            answer = ask()
        assert answer == ("second provider" if is_answered else None)
    assert breakers.get("a").status().calls == 0
