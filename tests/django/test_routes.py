import asyncio
import time
from wsgiref.validate import validator

import pytest
from asgiref.sync import async_to_sync
from django.core import checks
from django.core.handlers.wsgi import WSGIHandler

from cb_core.worker import ambient
from cb_core.wsgi import BreakerMiddleware
from cb_django.middleware import CircuitBreakerMiddleware
from tests.django.routed_urls import ran
from tests.support.calls import Blocked, Down
from tests.support.wsgi import call

OPERATOR_PAGE = [
    "/de/back-office/login/",
    "/en/back-office/login/",
    "/sign-in/",
    "/static/admin.css",
]


@pytest.fixture(autouse=True)
def routes(settings, breakers):
    settings.ROOT_URLCONF = "tests.django.routed_urls"
    settings.LOGIN_URL = "sign-in"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.middleware.locale.LocaleMiddleware"]
    ran.clear()

    def routes(given):
        settings.CIRCUIT_BREAKERS = {"ROUTES": given, "BREAKERS": {"site": {"max_concurrent": 1}}}

    routes({"shop:*": ("site", "low"), "/async/*": ("site", "low")})
    return routes


@pytest.fixture(params=["wsgi", "asgi"])
def get(request, client, async_client):
    client.raise_request_exception = async_client.raise_request_exception = False
    return client.get if request.param == "wsgi" else async_to_sync(async_client.get)


def counts(breakers):
    status = breakers.get("site").status()
    return status.calls, status.failures, status.slots_in_use


@pytest.mark.parametrize("views", ["shop", "async"])
@pytest.mark.parametrize(
    ("how", "status", "expected"),
    [
        ("200", 200, (1, 0, 0)),
        ("502", 502, (1, 1, 0)),
        ("raise", 500, (1, 1, 0)),
        ("gone", 404, (0, 0, 0)),
        ("refused", 503, (0, 0, 0)),
    ],
)
def test_a_5xx_or_an_exception_counts(breakers, get, views, how, status, expected):
    breakers.control.force_open("payments")
    assert get(f"/{views}/{how}").status_code == status
    assert counts(breakers) == expected


def test_an_open_route_answers_503_without_running_the_view(breakers, get):
    assert [get("/shop/raise").status_code for _ in range(6)] == [500] * 5 + [503]
    assert get("/async/200")["Retry-After"] in "56"
    assert len(ran) == 5
    assert breakers.get("site").status().last_error == "Down"


@pytest.mark.parametrize("views", ["shop", "async"])
def test_the_view_has_the_routes_priority(get, views):
    assert (get(f"/{views}/200").content, ambient.ambient()) == (b"low", "normal")


def test_a_stream_keeps_its_slot_and_counts_if_it_breaks(breakers, client, async_client):
    async def read():
        async for _ in await async_client.get("/async/stream"):
            assert counts(breakers) == (1, 1, 1)

    response = client.get("/shop/stream")
    assert client.get("/shop/200").status_code == 503
    for rest in (response.getvalue, async_to_sync(read)):
        with pytest.raises(Down):
            rest()
    assert counts(breakers) == (2, 2, 0)


def test_a_client_that_goes_away_frees_the_slot(breakers, async_client):
    async def request_it():
        task = asyncio.create_task(async_client.get("/async/hang"))
        while not counts(breakers)[2]:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    async_to_sync(request_it)()
    assert counts(breakers) == (0, 0, 0)


def test_a_sync_view_keeps_its_slot_after_its_client_has_gone(breakers, async_client, monkeypatch):
    monkeypatch.setattr("tests.django.routed_urls.boom", blocked := Blocked())

    async def request_it():
        task = asyncio.create_task(async_client.get("/shop/raise"))
        while not blocked.entered:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task], timeout=0.05)
        held = counts(breakers)[2]
        blocked.gate.set()
        await asyncio.wait([task])
        return held

    assert (async_to_sync(request_it)(), counts(breakers)[2]) == (1, 0)


@pytest.mark.django_db
@pytest.mark.parametrize("pattern", ["*", "/*", "*back-office/*", "admin:*", "sign-in"])
def test_no_pattern_locks_the_operator_out(breakers, routes, admin_client, client, pattern):
    routes({"/shop/*": "site", pattern: "site"})
    breakers.control.force_open("site")
    assert client.get("/shop/200").status_code == 503
    assert [client.get(url).status_code for url in OPERATOR_PAGE] == [200] * 4
    assert admin_client.get("/en/back-office/cb_django/circuitbreaker/").status_code == 200


@pytest.mark.django_db(transaction=True)
def test_the_wsgi_middleware_runs_around_django(breakers, settings):
    settings.MIDDLEWARE = [name for name in settings.MIDDLEWARE if "cb_django" not in name]
    settings.ALLOWED_HOSTS, settings.LOGIN_URL = ["127.0.0.1"], "/sign-in/?next=/"
    app = validator(BreakerMiddleware(WSGIHandler(), breakers, {"/*": "site"}))
    breakers.control.force_open("payments")
    statuses = [call(app, f"/shop/{how}")[0][:3] for how in ("200", "refused", "raise")]
    assert (statuses, counts(breakers)) == (["200", "503", "500"], (2, 1, 0))
    breakers.control.force_open("site")
    assert [call(app, url)[0][:3] for url in ("/shop/200", *OPERATOR_PAGE)] == ["503", *["200"] * 4]


@pytest.mark.django_db(transaction=True)
def test_the_wsgi_middleware_does_not_count_our_own_503_as_a_failure(breakers, settings):
    settings.ALLOWED_HOSTS, settings.CIRCUIT_BREAKERS = ["127.0.0.1"], {}
    app = BreakerMiddleware(WSGIHandler(), breakers, {"/*": "site"})
    breakers.control.force_open("payments")
    assert (call(app, "/shop/refused")[0][:3], counts(breakers)) == ("503", (0, 0, 0))


def test_without_routes_the_middleware_adds_no_step(routes):
    routes({})
    middleware = CircuitBreakerMiddleware(print)
    assert (middleware.get_response, hasattr(middleware, "process_view")) == (print, False)


def test_a_routes_breaker_is_listed_before_its_first_request(breakers, routes):
    routes({"/x": "new"})
    assert breakers.control.status("new")


@pytest.mark.parametrize(
    ("given", "found"),
    [
        ({"shop:sync": "a", "/async/x": "b", "/static/a/b": "b", "/de/back-office/*": "b"}, []),
        ({"sync": "a"}, ["W006"]),
        ({"x/": "a"}, ["E005"]),
    ],
)
def test_system_checks_read_the_routes(routes, given, found):
    routes(given)
    assert [message.id[-4:] for message in checks.run_checks(tags=["breakers"])] == found
    routes({})


def test_routes_without_the_middleware_are_reported(settings):
    settings.MIDDLEWARE = []
    assert [message.id for message in checks.run_checks(tags=["breakers"])] == ["cb_django.W007"]


@pytest.mark.parametrize(("waited", "status"), [(1, 200), (30, 503)])
def test_a_request_that_waited_too_long_is_refused_but_no_operators(settings, get, waited, status):
    settings.CIRCUIT_BREAKERS = {"MAX_QUEUE_TIME": "20s"}
    headers = {"X-Request-Start": f"t={time.time() - waited}"}
    assert get("/shop/200", headers=headers).status_code == status
    assert get("/en/back-office/login/", headers=headers).status_code == 200
