"""`max_queue_time`, in each kind of server."""

import asyncio
import socket
import time
from types import SimpleNamespace

import httpx
import pytest
from flask import Flask

from cb_core import ConfigError, asgi, wsgi
from cb_core.control_room.dashboard.breaker import main_switch
from cb_core.incoming import queue_time
from cb_core.util.text import REQUEST_QUEUE
from cb_flask import CircuitBreakers
from tests.support.calls import eventually

NOW = 1_800_000_000
ROUTES = {"/low": ("a", "low"), "/critical": ("b", "critical")}


@pytest.fixture(autouse=True)
def fixed_time(monkeypatch):
    monkeypatch.setattr(queue_time, "time", SimpleNamespace(time=lambda: NOW))


def wsgi_page(environ, start_response):
    start_response("200 OK", [])
    return [b"ok"]


async def asgi_page(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})


def through_wsgi(app):
    client = httpx.Client(transport=httpx.WSGITransport(app), base_url="http://site")
    return lambda path, headers: client.get(path, headers=headers)


@pytest.fixture(params=["wsgi", "asgi", "flask"])
def site(request, make_registry, tmp_path):
    """Give `status(path, seconds)` for a request that has waited that long, and the breakers."""
    breakers = make_registry(max_queue_time="2s")
    if request.param == "wsgi":
        send = through_wsgi(wsgi.BreakerMiddleware(wsgi_page, breakers, ROUTES))
    elif request.param == "asgi":
        transport = httpx.ASGITransport(asgi.BreakerMiddleware(asgi_page, breakers, ROUTES))
        client = httpx.AsyncClient(transport=transport, base_url="http://site")
        send = lambda path, headers: asyncio.run(client.get(path, headers=headers))  # noqa: E731
    else:
        app = Flask(__name__, instance_path=str(tmp_path))
        given = {"STORE": "memory://", "MAX_QUEUE_TIME": " 2S", "ROUTES": ROUTES}
        app.config.update({f"CIRCUIT_BREAKERS_{key}": value for key, value in given.items()})
        app.get("/<page>")(lambda page: "ok")
        CircuitBreakers(app)
        breakers, send = app.extensions["circuit_breakers"], through_wsgi(app)

    def status(path, seconds=None, header=None):
        header = header or (seconds is not None and f"t={NOW - seconds}")
        return send(path, {"X-Request-Start": header} if header else {}).status_code

    yield SimpleNamespace(status=status, control=breakers.control)
    breakers.close()


@pytest.mark.parametrize(
    ("seconds", "statuses"),
    [(0.9, [200] * 3), (1.1, [503, 200, 200]), (2.1, [503, 503, 200]), (4.1, [503] * 3)],
)
def test_the_lowest_priority_is_refused_first(site, seconds, statuses):
    assert [site.status(path, seconds) for path in ("/low", "/normal", "/critical")] == statuses


def test_the_wait_and_the_refusals_are_shown(site):
    assert [site.status("/normal", seconds) for seconds in (1.5, 3)] == [200, 503]
    status = site.control.status(REQUEST_QUEUE)
    assert (status.p50, status.shed) == (pytest.approx(1.5, rel=0.2), 1)
    assert status.admitted < 1
    assert "wait too long for a worker" in status.limit_reason


def test_an_operator_can_turn_it_off(site):
    site.status("/normal", 0)
    site.control.force_close(REQUEST_QUEUE)
    assert site.status("/normal", 60) == 200


def test_forcing_it_open_is_refused_since_that_would_stop_the_site(site):
    site.status("/normal", 0)
    with pytest.raises(ConfigError, match="every request"):
        site.control.force_open(REQUEST_QUEUE)
    assert site.status("/normal", 0) == 200
    assert main_switch(site.control.status(REQUEST_QUEUE)).action == "force_close"


def test_a_switch_of_every_breaker_leaves_the_site_up(site):
    site.status("/normal", 0)
    site.control.force_open("*")
    site.control.shed("100%")
    assert site.status("/normal", 0) == 200


@pytest.mark.parametrize(
    "header", ["t=nan", "inf", "-1", "t=", "1" * 5000, "1e400", f"{NOW - 500}"]
)
def test_a_forged_header_affects_only_its_own_request(site, header):
    for _ in range(30):
        assert site.status("/normal", header=header) == (503 if header == f"{NOW - 500}" else 200)
    assert site.status("/low", 0.1) == 200


def test_requests_that_do_not_say_are_a_problem_on_the_board(site):
    assert site.status("/normal") == 200
    assert "X-Request-Start" in site.control.status(REQUEST_QUEUE).problem


@pytest.mark.parametrize("per_second", [1, 1e3, 1e6, 1e9])
@pytest.mark.parametrize("prefix", ["", "t="])
def test_every_proxys_unit_is_read(prefix, per_second):
    assert queue_time.waited(f" {prefix}{(NOW - 3) * per_second:.0f}") == pytest.approx(3)


def test_without_a_header_the_socket_tells():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as visitor,
    ):
        began = time.monotonic()
        visitor.sendall(b"GET")
        with listener.accept()[0] as connection:
            eventually(lambda: queue_time.waited(None, connection) > 0.02)
            assert queue_time.waited(None, connection) < time.monotonic() - began + 0.02
