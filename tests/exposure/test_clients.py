"""Each client's own timeout is seen, on the general path and on the fast one."""

import asyncio
import smtplib
import urllib.request
from contextlib import closing

import aiohttp
import httpx
import pytest
import redis
import requests
import urllib3

from cb_core.outgoing import operators
from tests.exposure.conftest import only, view
from tests.support.smtp import Smtp


def with_aiohttp(url, session=None, **request):
    async def get():
        options = {"timeout": aiohttp.ClientTimeout(**session)} if session else {}
        own = {"timeout": aiohttp.ClientTimeout(**request)} if request else {}
        async with aiohttp.ClientSession(**options) as client, client.get(url, **own) as response:
            await response.read()

    asyncio.run(get())


def with_urllib3(url, pool=None, **request):
    with urllib3.PoolManager(**pool or {}) as manager:
        manager.request("GET", url, **request)


def with_urllib(url, **options):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, **options) as reply:
        reply.read()


def with_requests(url, **options):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, **options)


def with_httpx(url, **options):
    httpx.get(url, trust_env=False, verify=False, **options)


@pytest.mark.parametrize(
    ("get", "options", "expected"),
    [
        (with_requests, {}, False),
        (with_requests, {"timeout": 5}, True),
        (with_requests, {"timeout": (5, None)}, False),
        (with_requests, {"timeout": urllib3.Timeout(total=5)}, True),
        (with_httpx, {}, True),
        (with_httpx, {"timeout": None}, False),
        (with_urllib, {}, False),
        (with_urllib, {"timeout": None}, False),
        (with_urllib, {"timeout": 5}, True),
        (with_urllib3, {}, False),
        (with_urllib3, {"timeout": 5}, True),
        (with_urllib3, {"pool": {"timeout": 5}}, True),
        (with_urllib3, {"pool": {"timeout": 5}, "timeout": None}, False),
        (with_aiohttp, {}, True),
        (with_aiohttp, {"session": {"total": None}}, False),
        (with_aiohttp, {"session": {"sock_read": 5}}, True),
        (with_aiohttp, {"sock_read": 5}, None),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_an_http_clients_timeout(breakers, server, get, options, expected):
    with breakers.instrument({"*": {}}):
        for _ in range(3):
            with view():
                get(f"{server.url}/200", **options)
    assert (only(breakers).calls, only(breakers).has_timeout) == (3, expected)


@pytest.mark.parametrize("get", [with_requests, with_urllib, with_urllib3])
@pytest.mark.parametrize("option", ["timeout", "default_timeout"])
def test_a_patterns_timeout(breakers, server, get, option):
    with breakers.instrument({"*": {option: 5}}), view():
        get(f"{server.url}/200")
    assert only(breakers).has_timeout


@pytest.mark.parametrize("timeout", [None, 5, "its default"])
def test_the_timeout_of_redis(breakers, redis_server, timeout):
    options = {} if timeout == "its default" else {"socket_timeout": timeout}
    with breakers.instrument({"redis://*": {}}), redis.from_url(redis_server.url, **options) as r:
        with view():
            r.ping()
        expected = r.connection_pool.make_connection().socket_timeout is not None
    assert only(breakers).has_timeout is expected


@pytest.mark.parametrize("options", [{}, {"timeout": 5}], ids=str)
def test_the_timeout_of_smtplib(breakers, request, options):
    server = Smtp()
    server.start()
    request.addfinalizer(server.stop)
    with (
        breakers.instrument({"smtp://*": {}}),
        view(),
        closing(smtplib.SMTP("127.0.0.1", server.port, **options)) as client,
    ):
        client.sendmail("a@example.com", ["b@example.com"], "hello")
    row = only(breakers)
    assert row.has_timeout is bool(options)
    assert row.calls == breakers.control.report()[0].calls == 1  # Connecting is no call.


def test_a_page_that_rehearsals_spare_says_so(make_registry, redis_server, monkeypatch):
    breakers = make_registry(allow_injection=True)
    client = redis.from_url(redis_server.url, socket_timeout=5)
    with breakers.instrument({"redis://*": {}}), client:
        with view("shop"):
            client.ping()
        breakers.control.inject("redis://*", error="TimeoutError", duration="1m")
        monkeypatch.setattr(operators, "request_tests", [lambda: True])
        with view("login"):
            client.ping()
    rows = {row.caller: row for row in breakers.control.exposure()}
    assert "breakers inject" in rows["shop"].advice
    assert rows["login"].when_failed is None
    assert "A real outage still reaches it" in rows["login"].advice
