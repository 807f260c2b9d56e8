"""A function that hides a failure has not delivered its call."""

import asyncio
from contextlib import suppress

import aiohttp
import httpx
import pytest
import requests

from cb_core import RejectedError, Replayed, park
from cb_core.testing import override
from tests.support.calls import Down, boom, fail
from tests.support.mail import Mail, Resource


def parked(breakers, function, **options):
    send = breakers.protect("shop", fallback=park(name="send", max_attempts=2), **options)(function)
    with override(breakers, "shop", "open"):
        asyncio.run(send()) if asyncio.iscoroutinefunction(send) else send()


def answer(status):
    response = requests.Response()
    response.status_code = status
    return response


@pytest.mark.parametrize("options", [{}, {"timeout": 30}])
def test_a_503_that_the_function_does_not_check_is_no_delivery(breakers, server, clock, options):
    paths = ["/503"]
    with breakers.instrument({"*": {}}), requests.Session() as session:
        session.trust_env = False

        def send():
            session.get(server.url + paths[-1], timeout=30)

        parked(breakers, send, **options)
        for _ in range(4):  # It is an outage, so it does not count toward max_attempts.
            clock.advance("2m")
            assert breakers.control.replay().failed == 1
        assert "HTTP 503" in breakers.control.parked(state="waiting")[0].errors[-1][1]
        paths.append("/200")
        assert breakers.control.replay() == Replayed(delivered=1)


@pytest.mark.parametrize("client", ["httpx", "aiohttp"])
def test_nor_is_it_through_an_async_client(breakers, server, client):
    paths = ["/200", "/503"]

    async def send():
        if client == "httpx":
            async with httpx.AsyncClient(trust_env=False) as session:
                await session.get(server.url + paths.pop())
        else:
            async with aiohttp.ClientSession() as session:
                await (await session.get(server.url + paths.pop())).read()

    with breakers.instrument({"*": {}}):
        parked(breakers, send)
        assert breakers.control.replay() == Replayed(failed=1, left=1)
        assert breakers.control.replay() == Replayed(delivered=1)


def test_nor_is_a_429_that_an_inner_probe_got(breakers, server, mount, clock):
    session = mount("api")
    parked(breakers, lambda: session.get(server.url + "/429", timeout=30).close())
    fail(breakers.get("api"), 5)
    clock.advance(60)
    assert (breakers.control.replay(duration=0.5).delivered, server.hits) == (0, 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_false_is_no_delivery(breakers, is_async):
    results = [0, False]

    async def send():
        return results.pop()

    parked(breakers, send if is_async else lambda: results.pop())
    assert breakers.control.replay() == Replayed(failed=1, left=1)
    assert breakers.control.parked()[0].errors[-1][1] == "It returned False"
    assert breakers.control.replay() == Replayed(delivered=1)


@pytest.mark.parametrize(
    ("steps", "is_delivered"),
    [
        ("fail", False),
        ("succeed fail", False),
        ("fail succeed", True),
        ("refused", False),
        ("refused refused", False),
        ("refused succeed", True),
        ("stopped", False),
        ("hidden_deeper", False),
        ("throttled", False),
        ("missing", True),
        ("fail parked", True),
    ],
)
def test_the_last_protected_call_inside_it_decides(breakers, steps, is_delivered):
    api, mail, db = breakers.get("api"), Mail(breakers), Resource(breakers, on={})
    succeed = breakers.protect("backup")(lambda: None)
    succeed(), succeed()  # So that its next call would take the fast path.
    breakers.control.force_open(["closed", "mail"])
    breakers.control.stop("db")

    @breakers.protect("helper")
    def hidden_deeper():
        with suppress(Down):
            api.call(boom)

    actions = {
        "fail": lambda: api.call(boom),
        "succeed": succeed,
        "refused": breakers.protect("closed")(lambda: None),
        "stopped": db.get,
        "hidden_deeper": hidden_deeper,
        "throttled": lambda: api.call(answer, 429),
        "missing": lambda: api.call(answer, 404),
        "parked": lambda: mail.send("ann"),
    }

    def send():
        for step in steps.split():
            with suppress(Down, RejectedError):
                actions[step]()

    parked(breakers, send)
    assert breakers.control.replay("shop", duration=0.5).delivered == is_delivered
    assert len(breakers.control.parked("shop", state="waiting")) == (not is_delivered)


def test_an_inner_call_that_its_own_fallback_answered_is_dealt_with(breakers):
    count = breakers.protect("stats", fallback=lambda error: None)(boom)
    parked(breakers, lambda: count())
    breakers.control.force_open("stats")
    assert breakers.control.replay() == Replayed(delivered=1)
