"""The real SDKs, with their default retries, give up on a refusal without a pause."""

import asyncio
import sys
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from types import SimpleNamespace
from unittest import mock

import aiohttp
import anthropic
import anyio
import boto3
import openai
import pytest
import requests
import stripe
from botocore.exceptions import BotoCoreError, ClientError, EndpointConnectionError

from cb_core import (
    BulkheadFullError,
    CircuitOpenError,
    LoadShedError,
    Parked,
    RejectedError,
    find_rejection,
    park,
)
from cb_core.incoming.unavailable import rejection_behind
from tests.recipes.conftest import serving

PROMPT = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "Hello"}]}
PAYMENT = {"amount": 500, "currency": "eur"}


@pytest.fixture(autouse=True)
def pauses(monkeypatch, tmp_path):
    """The SDKs' sleeps, which take no time."""
    for name in ("XDG_CONFIG_HOME", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    pauses = []

    async def pause(seconds):
        pauses.append(seconds)

    sleepers = ("openai._base_client", "anthropic._base_client", "stripe._http_client")
    for module in (*sleepers, "botocore.endpoint"):
        monkeypatch.setattr(f"{module}.time", mock.Mock(wraps=time, sleep=pauses.append))
    monkeypatch.setattr(anyio, "sleep", pause)
    monkeypatch.setattr(stripe.AIOHTTPClient, "sleep_async", lambda _, seconds: pause(seconds))
    return pauses


def ask(client):
    is_openai = isinstance(client, openai.OpenAI | openai.AsyncOpenAI)
    return (client.chat.completions if is_openai else client.messages).create(**PROMPT)


def by_llm(sdk, kind, url, stack, wrap):
    http = wrap(sdk.DefaultHttpxClient(verify=False))
    return partial(ask, stack.enter_context(kind(api_key="dummy", base_url=url, http_client=http)))


def by_async_llm(sdk, kind, url, stack, wrap):
    runner, http = stack.enter_context(asyncio.Runner()), sdk.DefaultAsyncHttpxClient(verify=False)
    client = kind(api_key="dummy", base_url=url, http_client=wrap(http))
    stack.callback(lambda: runner.run(client.close()))
    return lambda: runner.run(ask(client))


def payments(url, http):
    options = {"base_addresses": {"api": url}, "max_network_retries": stripe.max_network_retries}
    return stripe.StripeClient("sk_test_dummy", http_client=http, **options).v1.payment_intents


def by_stripe(url, stack, wrap):
    http = stripe.RequestsClient(session=wrap(stack.enter_context(requests.Session())))
    return partial(payments(url, http).create, PAYMENT)


def by_async_stripe(url, stack, wrap):
    async def connect():
        return wrap(aiohttp.ClientSession())

    runner = stack.enter_context(asyncio.Runner())
    session = runner.run(connect())
    stack.callback(lambda: runner.run(session.close()))
    intents = payments(url, stripe.AIOHTTPClient(session=session))
    return lambda: runner.run(intents.create_async(PAYMENT))


def by_boto3(url, stack, wrap):
    session = boto3.Session("dummy", "dummy", region_name="eu-west-1")
    client = stack.enter_context(closing(session.client("sqs", endpoint_url=url)))
    return lambda: client.send_message(QueueUrl=f"{url}/1/orders", MessageBody="7")


# How to make a call, and the error with which the SDK says that it could not connect.
SDKS = {
    "openai": (partial(by_llm, openai, openai.OpenAI), openai.APIConnectionError),
    "async-openai": (partial(by_async_llm, openai, openai.AsyncOpenAI), openai.APIConnectionError),
    "anthropic": (partial(by_llm, anthropic, anthropic.Anthropic), anthropic.APIConnectionError),
    "async-anthropic": (
        partial(by_async_llm, anthropic, anthropic.AsyncAnthropic),
        anthropic.APIConnectionError,
    ),
    "stripe": (by_stripe, stripe.APIConnectionError),
    "async-stripe": (by_async_stripe, stripe.APIConnectionError),
    "boto3": (by_boto3, EndpointConnectionError),
}
ANY_ERROR = (openai.APIError, anthropic.APIError, stripe.StripeError, BotoCoreError, ClientError)
WAYS = [*(f"hooked {name}" for name in SDKS), *(f"wrapped {n}" for n in SDKS if n != "boto3")]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=WAYS)
def connect(request, breakers, upstream, stack):
    way, name = request.param.split()
    make, unreachable = SDKS[name]

    def connect(**options):
        if way == "hooked":
            stack.enter_context(breakers.instrument({"*": {"breaker": "api", **options}}))
        wrap = partial(breakers.wrap, name="api", **options) if way == "wrapped" else lambda c: c
        return SimpleNamespace(call=make(upstream.url, stack, wrap), unreachable=unreachable)

    return connect


@pytest.mark.parametrize("kind", [CircuitOpenError, BulkheadFullError, LoadShedError])
def test_a_refusal_is_the_sdks_connection_error_at_once(connect, breakers, upstream, pauses, kind):
    sdk = connect(max_concurrent=1)
    if kind is CircuitOpenError:
        breakers.control.force_open("api")
    elif kind is LoadShedError:
        breakers.control.shed("100%")
    slot = breakers.get("api").acquire() if kind is BulkheadFullError else None
    error = pytest.raises(sdk.unreachable, sdk.call).value
    assert isinstance(find_rejection(error), kind)
    assert rejection_behind(error) is find_rejection(error)
    status = breakers.control.status("api")
    assert (pauses, status.rejections, status.calls, upstream.hits) == ([], 1, 0, 0)
    del slot


def test_a_refused_retry_of_a_write_is_the_last_and_is_no_rejection(connect, upstream, pauses):
    sdk = connect(failure_threshold=1)
    upstream.answer(500, {})
    error = pytest.raises(ANY_ERROR, sdk.call).value
    assert (find_rejection(error), rejection_behind(error)) == (None, None)
    assert (len(pauses), upstream.hits) == (1, 1)


@pytest.mark.parametrize("answer", [(500, {}), ("drop",)], ids=["500", "drop"])
def test_a_real_failure_is_still_retried(connect, breakers, upstream, pauses, answer):
    sdk = connect(failure_threshold=None)
    breakers.control.force_open("api")
    try:
        sdk.call()
    except sdk.unreachable:  # A backup is called in such a handler.
        breakers.control.release("api")
        upstream.answer(*answer)
        pytest.raises(ANY_ERROR, sdk.call)
    assert len(pauses) == upstream.hits - 1 >= 2


def test_an_sdk_that_has_changed_is_left_to_retry_with_one_warning(
    breakers, upstream, stack, pauses, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "botocore.endpoint", SimpleNamespace(Endpoint=object))
    call = by_stripe(upstream.url, stack, partial(breakers.wrap, name="api"))
    breakers.control.force_open("api")
    for _ in range(2):
        assert find_rejection(pytest.raises(stripe.APIConnectionError, call).value)
    assert (pauses, caplog.text.count("This version of botocore")) == ([], 1)


# A breaker around the SDK's call, while `OUTGOING` protects its host.


@pytest.fixture
def chat(breakers, upstream, stack):
    stack.enter_context(breakers.instrument({"*": {}}))
    upstream.answer(500, {})
    return SDKS["openai"][0](upstream.url, stack, lambda client: client)


def host_of(upstream):
    return upstream.url.removeprefix("http://")


def state(breakers, name):
    return breakers.control.status(name).state


@pytest.mark.parametrize("name", SDKS)
def test_the_outer_breaker_opens_though_the_hosts_refuses_first(breakers, upstream, stack, name):
    stack.enter_context(breakers.instrument({"*": {}}))
    upstream.answer(500, {})
    send = SDKS[name][0](upstream.url, stack, lambda client: client)
    call = breakers.protect("llm", fallback=lambda error: error.name)(lambda: send())
    for _ in range(5):
        pytest.raises(ANY_ERROR, call)
    assert (call(), upstream.hits) == ("llm", 5)


def test_a_fallback_for_failures_answers_every_call(breakers, chat):
    call = breakers.protect("llm", fallback={Exception: lambda error: "backup"})(lambda: chat())
    assert [call() for _ in range(7)] == ["backup"] * 7
    assert state(breakers, "llm") == "open"


@pytest.mark.parametrize("switch", ["force_open", "shed"])
def test_it_also_answers_when_an_operator_stops_the_host(breakers, chat, upstream, switch):
    call = breakers.protect("llm", fallback={Exception: lambda error: "backup"})(lambda: chat())
    if switch == "shed":
        breakers.control.shed("100%", breakers=host_of(upstream))
    else:
        breakers.control.force_open(host_of(upstream))
    assert [call() for _ in range(7)] == ["backup"] * 7
    status = breakers.control.status("llm")
    assert (status.state, status.failures, upstream.hits) == ("closed", 0, 0)


@pytest.mark.parametrize("is_forced", [False, True])
def test_parking_for_rejections_comes_before_a_fallback_for_failures(
    make_registry, upstream, stack, tmp_path, is_forced
):
    breakers = make_registry(f"sqlite:///{tmp_path}/breakers.db")
    stack.enter_context(breakers.instrument({"*": {"failure_threshold": 1}}))
    upstream.answer(500, {})
    send = by_stripe(upstream.url, stack, lambda client: client)

    @breakers.protect("orders", fallback={RejectedError: park(), Exception: lambda *_: "failed"})
    def charge(order):
        send()

    assert charge(1) == "failed"
    if is_forced:
        breakers.control.force_open(host_of(upstream))
    assert type(charge(2)) is Parked
    assert breakers.control.status("orders").failures == (1 if is_forced else 2)


def test_the_operator_can_switch_the_outer_breaker(breakers, chat, upstream):
    call = breakers.protect("llm", fallback=lambda error: "backup")(lambda: chat())
    breakers.control.force_open("llm")
    assert (call(), upstream.hits) == ("backup", 0)
    breakers.control.force_close("llm")
    errors = [pytest.raises(openai.APIError, call).value for _ in range(7)]
    assert find_rejection(errors[-1]).name == host_of(upstream)


@pytest.mark.parametrize("has_other_callers", [False, True])
@pytest.mark.parametrize("outage", [8, 33, 301])
def test_the_outer_breaker_closes_within_a_cool_down_of_the_hosts(
    breakers, chat, upstream, clock, outage, has_other_callers
):
    call, closed_at = breakers.protect("llm")(lambda: chat()), {}
    for second in range(outage + 20):
        upstream.answer(500 if second < outage else 200, {})
        for each in [chat, call][not has_other_callers :]:
            with suppress(openai.APIError, CircuitOpenError):
                each()
        for name in ("llm", host_of(upstream)):
            if second >= outage and state(breakers, name) == "closed":
                closed_at.setdefault(name, second)
        clock.advance(1)
    assert closed_at["llm"] - closed_at[host_of(upstream)] <= 6
    assert closed_at["llm"] - outage <= 12


def test_a_refusal_counts_inside_a_group_of_errors(breakers, chat):
    @breakers.protect("llm")
    def call():
        raise ExceptionGroup("tasks", [pytest.raises(openai.APIError, chat).value])

    for _ in range(5):
        pytest.raises(ExceptionGroup, call)
    assert state(breakers, "llm") == "open"


def test_a_refusal_that_the_function_would_not_count_opens_nothing(breakers, chat):
    call = breakers.protect("llm", ignore=openai.APIError)(lambda: chat())
    for _ in range(7):
        pytest.raises(openai.APIError, call)
    assert breakers.control.status("llm").failures == 0


def test_a_failover_to_another_provider_is_not_cut_short(breakers, chat, stack, pauses):
    with serving() as other:
        other.answer(200, {"id": "backup"})
        backup = SDKS["anthropic"][0](other.url, stack, lambda client: client)
        call = breakers.protect("llm", fallback={Exception: lambda _: backup()})(lambda: chat())
        assert [call().id for _ in range(7)] == ["backup"] * 7
    assert len(pauses) == 4  # Before the retries that met the real 500s, or the first refusal.
