"""How the frameworks' views and commands, and the queues' tasks, become callers."""

import asyncio
import gc
import io
import sys
from contextlib import suppress
from weakref import ref

import celery.signals
import click
import django
import flask
import pytest
from django.core.handlers.asgi import ASGIHandler
from django.core.management import BaseCommand, call_command
from django.http import HttpResponse, StreamingHttpResponse
from django.test import AsyncClient, Client
from django.urls import path

import cb_django
from cb_core.calls.runs import current_run
from cb_flask import CircuitBreakers
from tests.exposure.conftest import table, view
from tests.support.calls import Down, boom

SHOWN = ("kind", "calls", "when_failed")


def call(breakers, fails=False):
    return breakers.get("a").call(boom if fails else str)


def chunks(breakers, fails):
    yield "first"
    yield call(breakers, fails)


def geolocate(get_response):
    def middleware(request):
        cb_django.breakers.get("geo").call(boom if "down" in request.GET else int)
        return get_response(request)

    return middleware


async def async_page(request, fails):
    return HttpResponse(call(cb_django.breakers, fails))


def stream(request, fails):
    return StreamingHttpResponse(chunks(cb_django.breakers, fails))


async def async_stream(request):
    async def body():
        yield "first"
        yield call(cb_django.breakers, fails=True)

    return StreamingHttpResponse(body())


urlpatterns = [
    path("async-stream", async_stream, name="async stream"),
    path("async/<int:fails>", async_page, name="async"),
    path("stream/<int:fails>", stream),
]


@pytest.fixture
def site(settings):
    settings.ROOT_URLCONF, settings.MIDDLEWARE = __name__, [f"{__name__}.geolocate"]
    settings.CIRCUIT_BREAKERS = {}
    return cb_django.breakers


@pytest.fixture
def app():
    app = flask.Flask(__name__)
    app.breakers = CircuitBreakers(app)
    return app


def test_a_django_view_has_its_middlewares_calls_under_wsgi_and_asgi(site):
    Client(raise_request_exception=False).get("/async/0")
    asyncio.run(AsyncClient(raise_request_exception=False).get("/async/1"))
    Client().get("/secret-token")
    assert table(site, *SHOWN) == {
        ("async", "a"): ("view", 2, "500"),
        ("async", "geo"): ("view", 2, None),
        ("(no view)", "geo"): ("view", 1, None),
    }
    assert current_run() is None


@pytest.mark.parametrize(("fails", "outcome"), [(0, None), (1, "500")])
def test_a_streamed_body_is_part_of_its_view(site, app, fails, outcome):
    app.get("/", endpoint="stream")(lambda: chunks(app.breakers, fails))
    with suppress(Down):
        list(Client().get(f"/stream/{fails}"))
    with suppress(Down):
        app.test_client().get("/", buffered=True)
    assert table(site, *SHOWN)[f"{__name__}.stream", "a"] == ("view", 1, outcome)
    assert table(app.breakers, *SHOWN) == {("stream", "a"): ("view", 1, outcome)}


def test_a_failure_in_middleware_is_charged_to_the_view_that_was_asked_for(site):
    Client(raise_request_exception=False).get("/async/0?down")
    assert table(site, *SHOWN) == {("async", "geo"): ("view", 1, "500")}


def test_a_stream_that_breaks_under_asgi(site, monkeypatch):
    # Django then leaves the request's temporary file open.
    monkeypatch.setattr("tempfile.SpooledTemporaryFile", lambda **_: io.BytesIO())

    async def visit():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request"})
        scope = {"type": "http", "method": "GET", "path": "/async-stream", "headers": []}
        await ASGIHandler()(scope, messages.get, asyncio.Queue().put)

    with pytest.raises((Down, ExceptionGroup)):
        asyncio.run(visit())
    assert table(site, *SHOWN)["async stream", "a"] == ("view", 1, "500")


@pytest.mark.parametrize("propagates", [False, True])
def test_a_flask_view_that_raises_is_a_500(app, propagates):
    app.testing = propagates
    app.get("/<token>", endpoint="page")(lambda token: call(app.breakers, fails=True))
    with suppress(Down):
        app.test_client().get("/secret")
    assert table(app.breakers, *SHOWN) == {("page", "a"): ("view", 1, "500")}
    assert current_run() is None


def test_requests_whose_end_is_never_seen_do_not_pile_up(app):
    requests = []
    app.testing = True
    app.before_request(lambda: requests.append(ref(flask.request._get_current_object())))
    app.get("/")(boom)
    app.teardown_request(boom)  # So Flask runs none of those that were registered before it.
    for _ in range(20):
        with suppress(Exception):
            app.test_client().get("/")
    gc.collect()
    assert len(requests) == 20 and not any(each() for each in requests[:-1])


def test_a_route_is_no_call_but_its_refusals_hurt():
    app = flask.Flask(__name__)
    app.config["CIRCUIT_BREAKERS_ROUTES"] = {"/": "route"}
    breakers = CircuitBreakers(app)
    app.get("/", endpoint="page")(lambda: ("", 500))
    for _ in range(7):
        app.test_client().get("/")
    assert breakers.control.exposure() == []
    assert [str(each) for each in breakers.control.incidents()[0].hurt] == ["page (503)"]


@pytest.mark.parametrize(("fails", "outcome"), [(False, None), (True, "raised")])
def test_commands(site, app, fails, outcome):
    class Command(BaseCommand):
        __module__ = "shop.management.commands.sync_prices"
        requires_system_checks = ()

        def handle(self, **options):
            call(site, fails)
            sys.exit(0)

    with suppress(Down, SystemExit):
        call_command(Command())
    group = app.cli.group("prices")(lambda: None)
    group.command("sync")(lambda: call(app.breakers, fails))
    app.test_cli_runner().invoke(args="prices sync")
    with suppress(Down):
        click.command("another program")(lambda: call(app.breakers))([], standalone_mode=False)
    assert table(site, *SHOWN) == {("sync_prices", "a"): ("command", 1, outcome)}
    assert table(app.breakers, *SHOWN) == {("prices sync", "a"): ("command", 1, outcome)}


def test_a_celery_task_is_its_own_caller_unless_a_view_waits_for_it(breakers):
    with celery.Celery(fixups=[], set_as_current=False) as queue:

        @queue.task(name="shop.ship", shared=False)
        def task(fails):
            call(breakers, fails)

        task.apply([False])
        task.apply([True])
        with view():
            task.apply([False])
    assert table(breakers, *SHOWN) == {
        ("shop.ship", "a"): ("task", 2, "raised"),
        ("page", "a"): ("view", 1, None),
    }


def ship():
    call(cb_django.breakers, fails=True)


if django.VERSION >= (6,):
    from django.tasks import task

    def test_one_of_djangos_tasks(site):
        task(ship).enqueue()
        assert table(site, *SHOWN) == {(f"{__name__}.ship", "a"): ("task", 1, "raised")}
