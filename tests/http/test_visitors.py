"""Routes in all four integrations: broken uploads, injected statuses and refused streams."""

import asyncio
import gc
import io
import json
from types import SimpleNamespace

import flask
import pytest
import requests
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse, StreamingHttpResponse, UnreadablePostError
from django.urls import path
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from werkzeug.exceptions import ClientDisconnected

import cb_django
from cb_core import asgi, wsgi
from cb_core.testing import inject
from cb_flask import CircuitBreakers
from tests.support.calls import Down, boom
from tests.support.wsgi import HEADERS, call

pytestmark = pytest.mark.django_db(transaction=True)
ROUTES = {"/*": "site"}
streams = []
urlpatterns = [
    path("upload", lambda request: HttpResponse(json.loads(request.body)["name"])),
    path("stream", lambda request: StreamingHttpResponse(streams.pop())),
]


class Socket(io.BytesIO):
    """A server's input. `then` runs when it has no more to give."""

    def __init__(self, sent, then):
        super().__init__(sent)
        self.then = then

    def read(self, size=-1):
        return super().read(size) or self.then()

    def readinto(self, buffer):
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def reset():
    raise ConnectionResetError


async def exchange(app, url, receive=None, sent=None, spec="2.3"):
    sent = [] if sent is None else sent
    first = [{"type": "http.request"}]

    async def send(message):
        sent.append(message)

    async def stay():
        return first.pop() if first else await asyncio.Event().wait()

    scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": []}
    await app({**scope, "asgi": {"spec_version": spec}}, receive or stay, send)
    return sent


@pytest.fixture
def django_site(settings):
    settings.ROOT_URLCONF, settings.ALLOWED_HOSTS, settings.MIDDLEWARE = __name__, ["*"], []


@pytest.fixture(params=["django", "flask", "wsgi", "asgi"])
def site(request, breakers, settings, django_site):
    """`post` sends the start of a body of 13 bytes. `then` gives the rest, or raises."""

    def plain(environ, start_response):
        name = json.loads(environ["wsgi.input"].read(13) + environ["wsgi.input"].read(0))["name"]
        start_response("200 OK", HEADERS)
        return [name.encode()]

    def post(sent, then=bytes):
        given = {"wsgi.input": Socket(sent, then), "CONTENT_LENGTH": "13"}
        if request.param == "flask":
            given["wsgi.input_terminated"] = True  # As gunicorn says.
        try:
            return int(call(app, "/upload", REQUEST_METHOD="POST", **given)[0][:3])
        except (ValueError, KeyError, OSError):
            return 500

    def post_asgi(sent, then=bytes):
        parts = [sent]

        async def receive():
            if parts:
                return {"type": "http.request", "body": parts.pop(), "more_body": len(sent) < 13}
            if then is reset or not (rest := then()):
                return {"type": "http.disconnect"}
            return {"type": "http.request", "body": rest}

        try:
            return asyncio.run(exchange(app, "/upload", receive))[0]["status"]
        except (ClientDisconnect, KeyError):
            return 500

    if request.param == "django":
        settings.MIDDLEWARE = ["cb_django.middleware.CircuitBreakerMiddleware"]
        settings.CIRCUIT_BREAKERS = {"ROUTES": ROUTES}
        app, breakers = WSGIHandler(), cb_django.breakers
    elif request.param == "flask":
        app = flask.Flask("shop")
        app.config.update(CIRCUIT_BREAKERS_STORE="memory://", CIRCUIT_BREAKERS_ROUTES=ROUTES)
        app.post("/upload")(lambda: json.loads(flask.request.get_data())["name"])
        breakers = CircuitBreakers(app)
        request.addfinalizer(app.extensions["circuit_breakers"].close)
    elif request.param == "wsgi":
        app = wsgi.BreakerMiddleware(plain, breakers, ROUTES)
    else:
        api = FastAPI()

        @api.post("/upload")
        async def upload(request: Request):
            return (await request.json())["name"]

        app = asgi.BreakerMiddleware(api, breakers, ROUTES)
    return SimpleNamespace(post=post_asgi if request.param == "asgi" else post, breakers=breakers)


@pytest.mark.parametrize("then", [bytes, reset])
def test_visitors_who_abort_their_uploads_open_nothing(site, then):
    for _ in range(6):
        site.post(b'{"na', then)
    assert site.post(b'{"name": "a"}') == 200
    status = site.breakers.get("site").status()
    assert (status.calls, status.failures) == (1, 0)


def test_a_view_that_fails_on_a_whole_upload_still_counts(site):
    assert [site.post(b'{"else": "a"}') for _ in range(6)] == [500] * 5 + [503]


@pytest.mark.parametrize("site", ["asgi"], indirect=True)
def test_a_slow_upload_is_no_slow_call(site, clock):
    def the_rest():
        clock.advance(3)
        return b'me": "a"}'

    site.breakers.control.tune("site", slow_call="1s")
    assert site.post(b'{"na', the_rest) == 200
    status = site.breakers.get("site").status()
    assert (status.calls, status.slow_calls) == (1, 0)


@pytest.mark.parametrize("kind", [UnreadablePostError, ClientDisconnected, ClientDisconnect])
def test_an_aborted_upload_is_no_failure_of_where_it_was_going(breakers, server, kind):
    def upload():
        yield b"a"
        raise kind

    with pytest.raises((kind, requests.ConnectionError)):
        breakers.get("storage").call(requests.post, server.url + "/hang", data=upload(), timeout=9)
    assert breakers.get("storage").status().failures == 0


@pytest.mark.parametrize("status", [503, 429])
def test_an_injected_status_is_the_routes_answer(site, status):
    with inject(site.breakers, "site", error=status):
        assert site.post(b'{"name": "a"}') == status


def streaming(kind, generator):
    if kind == "django":
        streams.append(generator)
        return asgi.BreakerMiddleware(ASGIHandler())
    api = FastAPI()
    api.post("/stream")(lambda: StreamingResponse(generator, media_type="text/event-stream"))
    if kind == "around":
        return asgi.BreakerMiddleware(api)
    api.add_middleware(asgi.BreakerMiddleware)
    return api


# Django leaves the request's body to the garbage collector when a stream raises.
@pytest.mark.filterwarnings("ignore:Unclosed file:ResourceWarning")
@pytest.mark.parametrize("spec", ["2.3", "2.4"])
@pytest.mark.parametrize(
    ("kind", "body"),
    [("around", "async"), ("added", "sync"), ("added", "client"), ("django", "async")],
)
def test_a_refused_stream_is_a_503(breakers, mount, django_site, monkeypatch, kind, body, spec):
    @breakers.protect("feed")
    async def events():
        yield "a"

    @breakers.protect("feed")
    def lines():
        yield "a"

    def relayed():
        yield mount("feed").get("http://127.0.0.1:1/").text

    monkeypatch.setattr(asgi, "_HOLD_SECONDS", 60, raising=False)  # However busy the machine is.
    breakers.control.force_open("feed")
    app = streaming(kind, {"async": events, "sync": lines, "client": relayed}[body]())
    head, page = asyncio.run(exchange(app, "/stream", spec=spec))
    gc.collect()
    assert (head["status"], b"try again" in page["body"]) == (503, True)


@pytest.mark.parametrize("kind", ["around", "added", "django"])
def test_an_event_streams_headers_do_not_wait_for_its_first_event(breakers, django_site, kind):
    sent = []

    @breakers.protect("feed")
    async def events():
        async with asyncio.timeout(10):
            while not sent:
                await asyncio.sleep(0.01)
        yield "a"

    asyncio.run(exchange(streaming(kind, events()), "/stream", sent=sent))
    assert [each.get("status") or each.get("body", b"") for each in sent] == [200, b"a", b""]


def test_a_stream_that_fails_at_once_has_still_sent_its_headers():
    sent = []
    with pytest.raises(Down):
        asyncio.run(exchange(streaming("around", (boom() for _ in "a")), "/stream", sent=sent))
    assert [each["status"] for each in sent] == [200]


@pytest.mark.parametrize("kind", ["django", "flask"])
def test_a_refused_stream_is_a_503_under_wsgi(breakers, django_site, kind):
    @breakers.protect("feed")
    def lines():
        yield "a"

    breakers.control.force_open("feed")
    streams[:] = [lines()]
    app = WSGIHandler() if kind == "django" else flask.Flask("shop")
    if kind == "flask":
        app.get("/stream")(lambda: streams.pop())
    assert call(wsgi.BreakerMiddleware(app), "/stream")[0][:3] == "503"
