"""`last_good` tells visitors apart in any WSGI or ASGI app."""

import asyncio
import threading
from contextlib import suppress
from contextvars import ContextVar

import httpx
import pytest
from fastapi import FastAPI
from starlette.authentication import SimpleUser
from starlette.middleware.sessions import SessionMiddleware
from starlette.requests import Request

from cb_core import CircuitOpenError, asgi, last_good, wsgi
from tests.support.wsgi import HEADERS, call

REFUSED = "refused"
user = ContextVar("user")


def or_refused(read, *args):
    with suppress(CircuitOpenError):
        return read(*args)
    return REFUSED


@pytest.mark.parametrize(
    "field",
    [
        *("HTTP_COOKIE", "HTTP_AUTHORIZATION", "HTTP_HOST", "HTTP_ACCEPT_LANGUAGE"),
        *("REMOTE_USER", "SSL_CLIENT_CERT", "REMOTE_ADDR", "HTTP_X_FORWARDED_FOR", "SCRIPT_NAME"),
    ],
)
@pytest.mark.parametrize("way", ["bare", "middleware", "streamed"])
def test_wsgi(breakers, field, way):
    local = threading.local()
    read = breakers.protect("a", fallback=last_good(60))(lambda: local.user)

    def body():
        yield or_refused(read).encode()

    def app(environ, start_response):
        local.user = environ[field]
        start_response("200 OK", HEADERS)
        return body() if way == "streamed" else list(body())

    served = app if way == "bare" else wsgi.BreakerMiddleware(app, breakers)

    def visit(name):
        return call(served, **{field: name})[2].decode()

    visit("ann"), visit("bob")
    breakers.control.force_open("a")
    assert list(map(visit, ["ann", "bob", "eve"])) == ["ann", "bob", REFUSED]
    assert or_refused(read) == REFUSED


def test_a_member_whose_address_changes_is_the_same_visitor(breakers):
    read = breakers.protect("a", fallback=last_good(60))(lambda: "kept")

    def app(environ, start_response):
        start_response("200 OK", HEADERS)
        return [read().encode()]

    call(app, HTTP_COOKIE="sessionid=1", REMOTE_ADDR="192.0.2.1")
    breakers.control.force_open("a")
    assert call(app, HTTP_COOKIE="sessionid=1", REMOTE_ADDR="192.0.2.2")[2] == b"kept"


def get(app, path, **headers):
    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.get(f"http://shop{path}", headers=headers)).json()

    return asyncio.run(send())


@pytest.mark.parametrize("path", ["/blocking", "/async"])
@pytest.mark.parametrize("has_middleware", [True, False])
def test_fastapi(breakers, path, has_middleware):
    app, read = FastAPI(), breakers.protect("a", fallback=last_good(60))(lambda: user.get())

    @app.get("/blocking")
    def blocking(request: Request):
        user.set(request.headers["authorization"])
        return or_refused(read)

    @app.get("/async")
    async def not_blocking(request: Request):
        return blocking(request)

    if has_middleware:
        app.add_middleware(asgi.BreakerMiddleware, breakers=breakers)
    get(app, path, authorization="ann")
    breakers.control.force_open("a")
    assert [get(app, path, authorization=name) for name in ("ann", "bob")] == ["ann", REFUSED]


def test_the_asgi_middleware_reaches_a_thread_and_sees_the_session(breakers):
    app, member = FastAPI(), ["ann"]
    read = breakers.protect("a", fallback=last_good(60))(lambda: member[0])

    @app.get("/")
    def page(request: Request):
        request.session["member"] = member[0]
        return or_refused(read)

    app.add_middleware(SessionMiddleware, secret_key="for tests only")
    app.add_middleware(asgi.BreakerMiddleware, breakers=breakers)
    get(app, "/", host="one")
    breakers.control.force_open("a")
    assert [get(app, "/", host=host) for host in ("one", "two")] == ["ann", REFUSED]
    member[0] = "bob"
    assert get(app, "/", host="one") == REFUSED


@pytest.mark.parametrize(
    "fields",
    [
        lambda name: {"extensions": {"tls": {"client_cert_chain": [name]}}},
        lambda name: {"user": SimpleUser(name)},
    ],
)
def test_asgi_credentials_that_are_not_headers(breakers, fields):
    read, pages = breakers.protect("a", fallback=last_good(60))(lambda: "ann's"), []

    async def app(scope, receive, send):
        pages.append(await asyncio.to_thread(or_refused, read))

    def visit(name):
        scope = {"type": "http", "method": "GET", "path": "/", "headers": [], **fields(name)}
        asyncio.run(asgi.BreakerMiddleware(app, breakers)(scope, None, None))

    visit("ann")
    breakers.control.force_open("a")
    visit("ann"), visit("bob")
    assert pages == ["ann's", "ann's", REFUSED]
