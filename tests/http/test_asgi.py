"""The ASGI middleware, around FastAPI and around Django."""

import asyncio

import httpx
import pytest
from django.core.handlers.asgi import ASGIHandler
from fastapi import BackgroundTasks, FastAPI, HTTPException
from fastapi.responses import StreamingResponse

from cb_core import ConfigError
from cb_core.asgi import BreakerMiddleware
from tests.support.calls import Down, boom

ROUTES = {"/free": None, "/*": {"breaker": "site", "priority": "low"}}


def get(app, path, method="GET", root_path="", **options):
    async def main():
        transport = httpx.ASGITransport(app, root_path=root_path)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            return await client.request(method, path, **options)

    return asyncio.run(main())


@pytest.fixture(params=["around", "added"])
def app(request, breakers):
    api, pay = FastAPI(), breakers.protect("payments")(lambda: "paid")

    @api.get("/status/{status}")
    async def answer(status: int):
        raise HTTPException(status)

    @api.get("/pay")
    def pay_on_a_thread():
        return pay()

    @api.get("/free")
    async def wrapped():
        try:
            return pay()
        except Exception as error:
            raise RuntimeError("the SDK failed") from error

    @api.get("/stream")
    async def stream(breaks: bool):
        async def chunks():
            yield b"a"
            yield boom() if breaks else b"b"

        return StreamingResponse(chunks())

    @api.get("/later")
    async def later(tasks: BackgroundTasks):
        tasks.add_task(boom)

    api.get("/boom")(lambda: boom())
    if request.param == "around":
        return BreakerMiddleware(api, breakers, ROUTES)
    api.add_middleware(BreakerMiddleware, breakers=breakers, routes=ROUTES)
    return api


def counts(breakers):
    status = breakers.control.status("site")
    return status.calls, status.failures


@pytest.mark.parametrize("path", ["/pay", "/free"])
def test_a_rejection_inside_is_a_503_and_no_failure_of_the_route(app, breakers, path):
    breakers.control.force_open("payments", duration=30)
    response = get(app, path, headers={"Accept": "application/json"})
    assert (response.status_code, response.headers["Retry-After"]) == (503, "30")
    assert response.json()["retry_after"] == 30 and "payments" not in response.text
    assert counts(breakers) == (0, 0)


def test_an_open_route_answers_503_and_recovers(app, breakers, clock):
    assert [get(app, "/status/502").status_code for _ in range(6)] == [502] * 5 + [503]
    refused = get(app, "/api/pay", "HEAD", root_path="/api")
    assert (refused.status_code, refused.content) == (503, b"")
    assert get(app, "/api/free", root_path="/api").json() == "paid"
    clock.advance(5)
    assert [get(app, "/pay").json() for _ in range(2)] == ["paid"] * 2


@pytest.mark.parametrize(
    ("path", "raises", "expected"),
    [
        ("/pay", False, (1, 0)),
        ("/status/404", False, (0, 0)),
        ("/boom", True, (1, 1)),
        ("/stream?breaks=0", False, (1, 0)),
        ("/stream?breaks=1", True, (1, 1)),
        ("/later", True, (1, 0)),
    ],
)
def test_what_counts(app, breakers, path, raises, expected):
    breakers.control.tune("site", max_concurrent=1)
    pytest.raises(Down, get, app, path) if raises else get(app, path)
    assert counts(breakers) == expected
    assert breakers.control.status("site").slots_in_use == 0


def test_a_client_that_leaves_is_no_failure_and_other_protocols_pass(breakers):
    async def app(scope, receive, send):
        if scope["path"] == "/answered":
            await send({"type": "http.response.start", "status": 200})

    async def gone(message):
        raise ConnectionResetError

    protected = BreakerMiddleware(app, breakers, ROUTES)
    asyncio.run(protected({"type": "http", "path": "/unanswered"}, None, gone))
    assert counts(breakers) == (0, 0)
    with pytest.raises(ConnectionResetError):
        asyncio.run(protected({"type": "http", "path": "/answered"}, None, gone))
    assert counts(breakers) == (1, 0)
    breakers.control.force_open("site")
    assert asyncio.run(protected({"type": "websocket", "path": "/"}, None, gone)) is None


def test_djangos_admin_stays_open_behind_a_router(breakers, settings):
    settings.ALLOWED_HOSTS, api = ["app"], FastAPI()
    api.mount("/", ASGIHandler())
    app = BreakerMiddleware(api, breakers, {"*": "site"})
    breakers.control.force_open("site")
    assert [get(app, path).status_code for path in ("/admin/login/", "/other")] == [200, 503]


def test_wrong_arguments(breakers):
    with pytest.raises(ConfigError, match="the ASGI app"):
        BreakerMiddleware(breakers, FastAPI())
    with pytest.raises(ConfigError, match="knows no view's name"):
        BreakerMiddleware(FastAPI(), breakers, {"pay": "a"})
