"""SDKs that retry by themselves, pointed at loopback: a rejection is found only if nothing ran."""

import asyncio
import time
from contextlib import ExitStack, closing
from unittest import mock

import aiohttp
import anthropic
import boto3
import openai
import pytest
import requests
import stripe
from botocore.exceptions import BotoCoreError, ClientError

from cb_core import Parked, RejectedError, find_rejection, park
from cb_django.middleware import CircuitBreakerMiddleware

SDK_ERRORS = (
    *(stripe.StripeError, openai.APIError, anthropic.APIError, BotoCoreError, ClientError),
    aiohttp.ClientPayloadError,  # Async Stripe lets it out.
)
MESSAGES = [{"role": "user", "content": "Hello"}]


def use_stripe(url, http, stack):
    """Stripe's global API retries twice by default."""
    settings = {"api_key": "sk_test_dummy", "api_base": url, "default_http_client": http}
    stack.enter_context(mock.patch.multiple(stripe, **settings))


def by_stripe(url, stack):
    use_stripe(url, stripe.RequestsClient(session=stack.enter_context(requests.Session())), stack)
    return lambda: stripe.PaymentIntent.create(amount=500, currency="eur")


def by_async_stripe(url, stack):
    async def charge():
        use_stripe(url, http := stripe.AIOHTTPClient(), stack)
        try:
            await stripe.PaymentIntent.create_async(amount=500, currency="eur")
        finally:
            await http.close_async()

    return lambda: asyncio.run(charge())


def by_openai(url, stack):
    client = stack.enter_context(openai.OpenAI(api_key="dummy", base_url=url))
    return lambda: client.chat.completions.create(model="m", messages=MESSAGES)


def by_anthropic(url, stack):
    client = stack.enter_context(anthropic.Anthropic(api_key="dummy", base_url=url))
    return lambda: client.messages.create(model="m", messages=MESSAGES, max_tokens=1)


def by_boto3(url, stack):
    session = boto3.Session("dummy", "dummy", region_name="eu-west-1")
    client = session.client("sqs", endpoint_url=url)
    stack.enter_context(closing(client))
    return lambda: client.send_message(QueueUrl=f"{url}/1/orders", MessageBody="7")


@pytest.fixture(autouse=True)
def quick_and_apart(monkeypatch, tmp_path):
    for name in ("XDG_CONFIG_HOME", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(stripe.HTTPClient, "INITIAL_DELAY", 0)
    for sdk in ("openai", "anthropic"):
        monkeypatch.setattr(f"{sdk}._base_client.INITIAL_RETRY_DELAY", 0)
    monkeypatch.setattr("botocore.endpoint.time", mock.Mock(wraps=time, sleep=lambda _: None))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=[by_stripe, by_async_stripe, by_openai, by_anthropic, by_boto3])
def write(request, upstream, stack):
    return request.param(upstream.url, stack)


@pytest.fixture
def outgoing(breakers, stack):
    def outgoing(**options):
        options = {"breaker": "api", "failure_threshold": 1, **options}
        stack.enter_context(breakers.instrument({"127.0.0.1": options}))

    return outgoing


def error_of(call):
    return pytest.raises(SDK_ERRORS, call).value


@pytest.mark.parametrize(
    "answer", [(500, {}), ("drop",), (200, {}, 10)], ids=["500", "drop", "cut"]
)
def test_a_refused_retry_is_no_rejection_but_the_next_call_is(write, upstream, outgoing, answer):
    outgoing()
    upstream.answer(*answer)
    assert find_rejection(error_of(write)) is None
    assert find_rejection(error_of(write)).name == "api"
    assert upstream.hits == 1


def test_a_call_whose_every_try_is_refused_is_a_rejection(write, upstream, outgoing, breakers):
    outgoing()
    breakers.control.force_open("api")
    assert (find_rejection(error_of(write)).name, upstream.hits) == ("api", 0)


def test_only_a_call_that_sent_nothing_gets_the_503(upstream, outgoing, stack, rf):
    outgoing()
    upstream.answer("drop")
    charge, middleware = by_stripe(upstream.url, stack), CircuitBreakerMiddleware(lambda _: None)
    assert middleware.process_exception(rf.post("/"), error_of(charge)) is None
    assert middleware.process_exception(rf.post("/"), error_of(charge)).status_code == 503


def test_only_a_call_that_sent_nothing_gets_a_plain_fallback(upstream, outgoing, stack):
    def queued(error, request):
        response = requests.Response()
        response.status_code, response._content = 200, b'{"status": "queued"}'
        return response

    outgoing(fallback=queued)
    upstream.answer("drop")
    charge = by_stripe(upstream.url, stack)
    assert isinstance(error_of(charge), stripe.APIConnectionError)
    assert (charge().status, upstream.hits) == ("queued", 1)


def test_only_a_call_that_sent_nothing_is_parked(upstream, make_registry, stack, tmp_path):
    breakers = make_registry(f"sqlite:///{tmp_path}/breakers.db")
    stack.enter_context(breakers.instrument({"127.0.0.1": {"failure_threshold": 1}}))
    upstream.answer("drop")
    send = by_stripe(upstream.url, stack)

    @breakers.protect("orders", fallback={RejectedError: park()})
    def charge(order):
        send()

    error_of(lambda: charge(1))
    assert breakers.control.status("orders").failures == 1
    assert (type(charge(2)), upstream.hits) == (Parked, 1)


class UnknownSdkError(Exception):
    pass


def test_an_sdk_that_does_not_label_its_retries_is_not_vouched_for(upstream, outgoing, clock, rf):
    def write():
        for is_last in (False, True):
            try:
                return requests.post(upstream.url)
            except requests.ConnectionError as error:
                if is_last:
                    raise UnknownSdkError from error
        return None

    outgoing(reset_timeout="1h", max_reset_timeout="1h", jitter=0)
    upstream.answer("drop")
    error = pytest.raises(UnknownSdkError, write).value
    assert find_rejection(error) is None
    middleware = CircuitBreakerMiddleware(lambda _: None)
    assert middleware.process_exception(rf.post("/"), error).status_code == 503
    clock.advance(16 * 60)
    assert find_rejection(pytest.raises(UnknownSdkError, write).value).name == "api"
    assert upstream.hits == 1
