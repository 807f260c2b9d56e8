"""One secret goes into every entry point during an outage, and comes out nowhere else."""

import asyncio
import pickle
import sqlite3
import traceback
from contextlib import closing
from types import SimpleNamespace

import flask
import pytest
from django.core import mail
from django.core.cache import caches
from django.core.cache.backends.locmem import LocMemCache
from django.core.mail.backends.base import BaseEmailBackend
from django.test import Client
from django.urls import path
from opentelemetry.sdk.trace import TracerProvider

import tests.django.urls
from cb_core import RESTART, ConfigError, Registry, RejectedError, asgi, last_good, otel, park, wsgi
from cb_core.control_room import cli
from cb_core.control_room.dashboard import PATHS
from cb_django.mail import ProtectedEmailBackend
from cb_flask import CircuitBreakers
from tests.clients import drivers
from tests.clients.conftest import dead_port  # noqa: F401
from tests.incidents.conftest import webhook  # noqa: F401
from tests.support import wsgi as wsgi_client
from tests.support.calls import eventually

SECRET = "lovelace"  # An ordinary word, which no scrubber could know from the rest of a text.
HEADERS = {"Authorization": f"Bearer {SECRET}", "Cookie": f"id={SECRET}", "X-Who": SECRET}
QUERY = f"?who={SECRET}"


def leak(*args, **kwargs):
    raise ConnectionError(f"nothing for {SECRET}") from KeyError(SECRET)


async def leak_async(*args):
    leak()


def leak_items(*args):
    yield leak()


async def leak_items_async(*args):
    yield leak()


class LeakingCache(LocMemCache):
    get = leak


class LeakingMail(BaseEmailBackend):
    send_messages = leak


urlpatterns = [path("leak/", leak), *tests.django.urls.urlpatterns]


def plain_calls(breakers):
    """Give each way to protect code, by the name of its breaker."""

    async def in_a_block():
        async with breakers.get("async block"):
            leak()

    def by_permit(note):
        breakers.get(f"permit {type(note).__name__}").acquire().failure(note)

    def protect(name, fn=leak, **options):
        return lambda: breakers.protect(name, **options)(fn)(SECRET)

    def in_a_component():
        with component.use():
            leak()

    component = breakers.supervise("component", start=object, on={Exception: RESTART})
    return {
        "function": protect("function"),
        "guarded": protect("guarded", timeout=30, retries=1, retry_delay=0.001, max_concurrent=2),
        "keyed/a": protect("keyed", key=lambda who: "a"),
        "bad key": protect("bad key", key=leak),
        "fallback": protect("fallback", fallback={Exception: leak}),
        "last good": protect("last good", fallback=last_good("1m", cache=LeakingCache("", {}))),
        "result": protect("result", repr, is_failure=bool),
        "bad predicate": protect("bad predicate", repr, is_failure=leak),
        "coroutine": lambda: asyncio.run(protect("coroutine", leak_async)()),
        "generator": lambda: list(protect("generator", leak_items)()),
        "items": lambda: asyncio.run(_first(protect("items", leak_items_async)())),
        "block": lambda: breakers.get("block").call(leak),
        "async block": lambda: asyncio.run(in_a_block()),
        "permit str": lambda: by_permit(SECRET),
        "permit keyerror": lambda: by_permit(KeyError(SECRET)),
        "parked": protect("parked", fallback={Exception: park}),
        "component": in_a_component,
    }


async def _first(items):
    return await anext(items)


def client_calls(breakers, urls):
    def send(driver, name, url):
        mounted = driver in drivers.MOUNTED
        with (
            breakers.instrument({} if mounted else {"*": name}),
            closing(driver(breakers, name=name) if mounted else driver()) as client,
        ):
            client.send(f"{url}/{SECRET}{QUERY}", "PUT", SECRET.encode(), HEADERS)

    return {
        (name := f"{driver.__name__} {number}".lower()): lambda *_, a=(driver, name, url): send(*a)
        for driver in {*drivers.MOUNTED, *drivers.HOOKED}
        for number, url in enumerate(urls)
    }


def framework_calls(breakers, app):
    async def over_asgi():
        scope = {"type": "http", "method": "GET", "path": "/", "query_string": QUERY.encode()}
        middleware = asgi.BreakerMiddleware(leak_async, breakers, routes={"/*": "asgi"})
        await middleware({**scope, "headers": [(b"x-who", SECRET.encode())]}, None, answered)

    async def answered(message):
        assert SECRET not in str(message)

    message = mail.EmailMessage(SECRET, SECRET, to=[f"{SECRET}@example.com"])
    django = Client(raise_request_exception=False, headers=HEADERS)
    middleware = wsgi.BreakerMiddleware(leak, breakers, routes={"/*": "wsgi"})
    return {
        "django": lambda: django.get(f"/leak/{QUERY}"),
        "flask": lambda: app.test_client().get(f"/leak{QUERY}", headers=HEADERS),
        "wsgi": lambda: wsgi_client.call(middleware, "/"),
        "asgi": lambda: asyncio.run(over_asgi()),
        "cache": lambda: caches["default"].get(SECRET),
        "mail": lambda: ProtectedEmailBackend().send_messages([message]),
    }


@pytest.fixture
def outage(settings, breakers, tmp_path, own_tmp, server, dead_port, webhook, caplog):  # noqa: F811
    """Fail every entry point until its circuit opens, and then try each once more."""
    caplog.set_level("DEBUG", "breakerboard")
    store = f"sqlite:///{tmp_path}/breakers.db"
    common = {"DEFAULTS": {"failure_threshold": 1, "reset_timeout": "1h"}, "MAX_STORE_WAIT": 30}
    settings.ROOT_URLCONF = __name__
    settings.CIRCUIT_BREAKERS = {
        **common,
        "TEST_STORE": store,
        "PARK_STORE": store,
        "ROUTES": {"/leak/": "django"},
        "MAIL": {"wraps": f"{__name__}.LeakingMail"},
    }
    backend = {"BACKEND": "cb_django.cache.ProtectedCache", "WRAPS": f"{__name__}.LeakingCache"}
    settings.CACHES = {"default": backend}
    app = flask.Flask(__name__)
    given = {**common, "STORE": store, "ROUTES": {"/leak": "flask"}}
    app.config.update({f"CIRCUIT_BREAKERS_{key}": value for key, value in given.items()})
    app.route("/leak")(leak)
    heard, refusals = [], []
    breakers.subscribe(heard.append)
    breakers.subscribe(leak)
    otel.instrument(breakers, metrics=False)
    calls = {
        **plain_calls(breakers),
        **client_calls(breakers, [f"{server.url}/500", f"http://127.0.0.1:{dead_port}"]),
        **framework_calls(breakers, app),
    }
    with (
        closing(CircuitBreakers(app)),
        closing(Registry(store, notify=webhook.notify, max_store_wait=30)) as pager,
        TracerProvider().get_tracer("").start_as_current_span("request") as span,
    ):
        for call in [*calls.values()] * 2:
            try:
                call()
            except RejectedError as refusal:
                refusals.append(refusal)
            except Exception as error:  # The caller's own, which it may read in full.
                assert not isinstance(error, AssertionError | TypeError | ConfigError)
        breakers.control.release("parked")
        breakers.control.reset("parked")
        assert breakers.control.replay().failed
        opened = calls.keys() - {"bad predicate", "component"}
        eventually(lambda: pager.get("pager").call(bool) or len(pager.control.incidents()) > 30)
    failed = {group.name for group in breakers.control.failures()}
    assert opened - failed == set()
    breakers.close()
    yield SimpleNamespace(store=store, span=span, heard=heard, refusals=refusals)
    for listener in (heard.append, leak, otel._add_to_span):
        breakers.unsubscribe(listener)


def everything_stored(folder):
    """Return all files under the folder, and the store's rows without parked calls' arguments."""
    with closing(sqlite3.connect(folder / "breakers.db")) as store:
        assert SECRET in "".join(store.iterdump()), "parked arguments are the one exception"
        store.execute("UPDATE breakerboard_parked SET call = ''")
        rows = "".join(store.iterdump())
    files = [each for each in folder.rglob("*") if each.is_file() and ".db" not in each.name]
    return rows + "".join(each.read_text() for each in files)


def test_it_is_found_nowhere(outage, breakers, tmp_path, admin_client, webhook, caplog, capsys):  # noqa: F811
    names = [status.name for status in breakers.control.statuses()]
    paths = [each for each in PATHS.values() if "<" not in each]
    paths += [
        f"{name}/{page}/" for name in ("function", "httpx 1") for page in ("change", "history")
    ]
    paths += [f"incidents/?id={each.id}" for each in breakers.control.incidents(limit=3)]
    pages = [admin_client.get(f"/admin/cb_django/circuitbreaker/{each}") for each in paths]
    pages += [admin_client.get(f"/breakers/{each}") for each in ("status.json", "metrics")]
    assert {page.status_code for page in pages} == {200}
    for command in ("list", "history", "failures", "incidents", "components", "parked", "doctor"):
        cli.main([command, "--json"], breakers)
    cli.main(["show", *names], breakers)
    assert len(outage.refusals) > 25
    records = [*caplog.get_records("setup"), *caplog.records]
    places = {
        "the store": everything_stored(tmp_path),
        "a page or a metric": "".join(page.text for page in pages),
        "a command": "".join(capsys.readouterr()),
        "the log": [caplog.handler.format(each) for each in records if each.name == "breakerboard"],
        "an alert": webhook.bodies,
        "a span": [dict(event.attributes) for event in outage.span.events],
        "an event": [
            getattr(event, key, "")
            for event in outage.heard
            for key in ("last_error", "description")
        ],
        "the next caller's exception": [
            (traceback.format_exception(each), pickle.dumps(each)) for each in outage.refusals
        ],
    }
    for place, found in places.items():
        assert "ConnectionError" in str(found), f"{place} says nothing of the outage"
        assert SECRET not in str(found).lower(), place
