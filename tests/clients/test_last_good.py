"""What `last_good` keeps of a client's responses, and when it lets go of them."""

import asyncio
import ssl
from contextlib import closing
from contextvars import ContextVar, copy_context
from http.server import BaseHTTPRequestHandler

import aiohttp
import pytest
from django.core.cache.backends.locmem import LocMemCache
from requests.adapters import HTTPAdapter

from cb_core import RejectedError, last_good
from tests.clients import drivers
from tests.clients.test_contract import connect  # noqa: F401
from tests.support.http import serve


class Api(BaseHTTPRequestHandler):
    """Answers with the server's `status` and `extra` headers, and the caller's credentials."""

    def do_GET(self):
        body = self.headers.get("Authorization", "nobody").encode()
        if self.server.status is None:
            return
        self.send_response_only(self.server.status)
        for name, value in {**self.server.extra, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_DELETE = do_PATCH = do_POST = do_PUT = do_GET


@pytest.fixture
def api():
    with serve(handler=Api) as server:
        server.status, server.extra = 200, {}
        yield server


@pytest.fixture
def cache(tmp_path):
    return LocMemCache(str(tmp_path), {})


@pytest.fixture(params=["memory", "cache"])
def session(request, mount, cache):
    return mount("a", fallback=last_good(60, cache=cache if request.param == "cache" else None))


def is_kept(session, api, path="/item", **headers):
    api.status = 503
    return session.get(api.url + path, headers=headers).ok


@pytest.mark.parametrize(("method", "status"), [("GET", 404), ("DELETE", 200)])
def test_every_client_lets_go_of_what_is_gone(connect, api, breakers, method, status):  # noqa: F811
    client = connect("a", fallback=last_good(60))
    client.send(f"{api.url}/item"), client.send(f"{api.url}/other")
    api.status = status
    client.send(f"{api.url}/item", method)
    breakers.control.force_open("a")
    pytest.raises(RejectedError, client.send, f"{api.url}/item")
    assert client.send(f"{api.url}/other").body == b"nobody"


@pytest.mark.parametrize("status", [302, 400, 401, 403, 404, 410, 451, 304, 408, 429, 500])
@pytest.mark.parametrize("stream", [False, True])
def test_a_later_answer_withdraws_the_response(session, api, status, stream):
    for name in ("ann", "bob"):
        session.get(f"{api.url}/item", headers={"Authorization": name})
    api.status = status
    session.get(f"{api.url}/item", headers={"Authorization": "ann"}, stream=stream).close()
    assert is_kept(session, api, Authorization="ann") == (status in (304, 408, 429, 500))
    assert is_kept(session, api, Authorization="bob") == (status != 410)


def test_a_refusal_that_counts_as_a_failure_is_not_hidden(mount, api):
    session = mount("a", failure_statuses=[403], fallback=last_good(60))
    session.get(api.url)
    api.status = 403
    assert session.get(api.url).status_code == 403


@pytest.mark.parametrize("method", ["DELETE", "PUT", "PATCH", "POST"])
def test_a_write_withdraws_every_reading_of_its_path_until_the_next(session, api, method):
    session.get(f"{api.url}/item?fields=name", headers={"Authorization": "bob"})
    session.request(method, f"{api.url}/item/")
    session.get(f"{api.url}/item")
    assert not is_kept(session, api, "/item?fields=name", Authorization="bob")
    assert is_kept(session, api)


def test_a_write_withdraws_what_it_may_have_changed(session, api, breakers):
    for path in ("/refused", "/rejected", "/unanswered", "/named"):
        session.get(api.url + path)
    api.extra = {"Location": "/named"}
    session.post(f"{api.url}/orders")
    api.status, api.extra = 422, {}
    session.put(f"{api.url}/refused")
    api.status = None
    pytest.raises(OSError, session.delete, f"{api.url}/unanswered")
    breakers.control.force_open("a")
    pytest.raises(RejectedError, session.delete, f"{api.url}/rejected")
    assert session.get(f"{api.url}/refused").ok and session.get(f"{api.url}/rejected").ok
    pytest.raises(RejectedError, session.get, f"{api.url}/unanswered")
    pytest.raises(RejectedError, session.get, f"{api.url}/named")


@pytest.mark.parametrize(("method", "status"), [("GET", 404), ("DELETE", 200)])
def test_a_withdrawal_reaches_other_workers_through_the_cache(mount, api, cache, method, status):
    one, other = (mount("a", fallback=last_good(60, cache=cache)) for _ in range(2))
    one.get(f"{api.url}/item")
    assert is_kept(other, api)
    api.status = status
    other.request(method, f"{api.url}/item")
    assert not is_kept(one, api)


def test_a_read_that_a_write_overtook_is_not_kept(mount, api):
    def write_meanwhile(response):
        if response.request.method == "GET" and response.ok:
            session.delete(response.url)

    session = mount("a", fallback=last_good(60), is_failure=write_meanwhile)
    session.get(f"{api.url}/item")
    assert not is_kept(session, api)


@pytest.mark.parametrize("extra", [{"Cache-Control": "max-age=0, No-Store"}, {"Vary": "*"}])
def test_what_the_server_forbade_is_not_kept_nor_is_its_forerunner(session, api, cache, extra):
    session.get(f"{api.url}/item")
    api.extra = extra
    session.get(f"{api.url}/item")
    assert not cache._cache
    assert not is_kept(session, api)


def test_a_request_can_forbid_it_too(session, api):
    session.get(f"{api.url}/item", headers={"Cache-Control": "no-store"})
    assert not is_kept(session, api, **{"Cache-Control": "no-store"})


@pytest.mark.parametrize("extra", [{"Cache-Control": "private"}, {"X-Auth-Token": "secret"}])
def test_a_private_response_stays_in_this_process(session, api, cache, extra):
    api.extra = extra
    session.get(f"{api.url}/item")
    assert not cache._cache
    assert is_kept(session, api)


@pytest.mark.parametrize("header", ["Authorization", "Cookie", "X-Api-Key", "X-Tenant", "Colour"])
def test_a_key_function_cannot_leave_out_credentials_or_what_vary_names(mount, api, header):
    session = mount("a", fallback=last_good(60, key=lambda request: request.url))
    api.extra = {"Vary": "Accept, colour"}
    session.get(f"{api.url}/item", headers={header: "ann", "Nonce": "1"})
    assert is_kept(session, api, **{header: "ann", "Nonce": "2", "Client-Request-Id": "2"})
    assert not is_kept(session, api, **{header: "bob", "Nonce": "1"})


@pytest.mark.parametrize("shared", [False, True])
def test_only_a_shared_key_function_leaves_out_a_credential_in_the_url(mount, api, shared):
    session = mount("a", fallback=last_good(60, key=lambda request: 1, shared=shared))
    session.get(f"{api.url}/item?api_key=ann&at=1")
    assert is_kept(session, api, "/item?api_key=ann&at=2")
    assert is_kept(session, api, "/item?api_key=bob&at=1") == shared


def test_a_request_that_is_signed_below_the_breaker_is_not_kept(mount, api, caplog):
    class Signing(HTTPAdapter):
        def add_headers(self, request, **options):
            request.headers["Authorization"] = accounts.pop()

    accounts = ["bob", "ann"]
    session = mount("a", inner=Signing(), fallback=last_good(60))
    assert session.get(f"{api.url}/item").text == "ann"
    assert not is_kept(session, api)
    assert caplog.text.count("changed after") == 1


def test_an_adapter_that_signs_a_copy_answers_only_the_same_visitor(mount, api):
    class Signing(HTTPAdapter):
        def send(self, request, **options):
            signed = request.copy()
            signed.headers["Authorization"] = account.get()
            return super().send(signed, **options)

    def ask(name):
        account.set(name)
        return session.get(api.url).status_code

    account, session = ContextVar("account"), mount("a", inner=Signing(), fallback=last_good(60))
    copy_context().run(ask, "ann")
    api.status = 503
    assert [copy_context().run(ask, name) for name in ("ann", "bob")] == [200, 503]


def test_a_certificate_in_an_adapters_pool_is_a_credential(mount, api):
    kept, sessions = last_good(60), []
    for _ in range(2):
        inner = HTTPAdapter()
        inner.init_poolmanager(1, 1, ssl_context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        sessions.append(mount("a", inner=inner, fallback=kept))
    sessions[0].get(f"{api.url}/item")
    assert [is_kept(each, api) for each in sessions] == [True, False]


@pytest.mark.parametrize("is_instrumented", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["breaker first", "breaker last"])
def test_aiohttps_key_is_the_request_as_it_was_sent(breakers, api, order, is_instrumented):
    ours = breakers.aiohttp_middleware("a", fallback=last_good(60))

    async def get(account):
        async def auth(request, handler):
            request.headers["Authorization"] = account
            return await handler(request)

        async with session.get(api.url, middlewares=[ours, auth][::order]) as response:
            return await response.text() if response.ok else response.status

    async def outage():
        assert await get("ann") == "ann"
        api.status = 503
        assert [await get("ann"), await get("bob")] == ["ann", 503]
        breakers.control.force_open("a")
        assert await get("ann") == "ann"
        with pytest.raises(RejectedError):
            await get("bob")

    patterns = {"*" if is_instrumented else "other.example": {}}
    with closing(drivers.Aiohttp()) as driver, breakers.instrument(patterns):
        session = driver.client
        driver.run(outage())
    assert {each.name for each in breakers.control.statuses() if each.calls} == {"a"}


def test_aiohttps_proxy_account_is_a_credential(breakers, api):
    async def get(account):
        ours = breakers.aiohttp_middleware("a", fallback=kept)
        proxy = {"proxy": api.url, "proxy_headers": {"Proxy-Authorization": account}}
        async with aiohttp.ClientSession(middlewares=[ours]) as client:
            return (await client.get(api.url, **proxy)).status

    kept = last_good(60)
    asyncio.run(get("ann"))
    api.status = 503
    assert [asyncio.run(get(account)) for account in ("ann", "bob")] == [200, 503]


def test_a_response_that_a_function_returns_takes_no_credential_to_the_cache(
    breakers, mount, api, cache
):
    session = mount()
    read = breakers.protect("a", fallback=last_good(60, cache=cache))(
        lambda: {"reply": session.get(api.url, headers={"X-Api-Key": "secret"})}
    )
    read()
    assert not cache._cache
    breakers.control.force_open("a")
    assert read()["reply"].ok
