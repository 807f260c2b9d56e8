"""Whose fault a request's end was, and which requests may be sent again."""

import socket
import threading
from contextlib import suppress
from datetime import timedelta

import pytest
import requests
from requests.adapters import HTTPAdapter

from cb_core import CallTimeoutError, last_good
from tests.support.calls import Down, eventually


def counts(breakers, name="a"):
    status = breakers.control.status(name)
    return status.calls, status.failures


def test_a_response_with_two_lengths_is_a_failure(mount, server, breakers):
    with pytest.raises(requests.exceptions.InvalidHeader):
        mount("a").get(f"{server.url}/502?Content-Length=5&content-length=6")
    assert counts(breakers) == (1, 1)


@pytest.mark.parametrize(("failures", "expected"), [(Down, 0), (requests.ConnectionError, 1)])
def test_the_default_failures_are_obeyed(make_registry, mount, refusing, failures, expected):
    breakers = make_registry(defaults={"failures": failures})
    with pytest.raises(requests.ConnectionError):
        mount("a", on=breakers).get(refusing)
    assert counts(breakers) == (expected, expected)


@pytest.mark.parametrize("argument", ["cert", "verify"])
def test_a_missing_certificate_is_no_evidence(mount, breakers, tmp_path, argument):
    with pytest.raises(OSError, match="TLS"):
        mount("a").get("https://127.0.0.1/", **{argument: f"{tmp_path}/missing"})
    assert counts(breakers) == (0, 0)


def test_waiting_for_our_own_pool_is_no_evidence(mount, server, breakers):
    session = mount("a", pool_block=True, pool_maxsize=1, timeout="1h")
    with session.get(f"{server.url}/stall", stream=True):
        breakers.control.tune("a", timeout="400ms")  # Long beside a busy machine's pauses.
        for _ in range(5):
            with pytest.raises(CallTimeoutError):
                session.get(f"{server.url}/200")
    status = breakers.control.status("a")
    assert (status.state, status.failures, status.timeouts, server.hits) == ("closed", 0, 5, 1)


def test_a_request_inherits_the_deadline_around_it(mount, server, breakers):
    session = mount("a")
    session.get(f"{server.url}/200")
    with pytest.raises(requests.ReadTimeout), breakers.get("page", deadline="50ms"):
        session.get(f"{server.url}/drip-body")
    assert counts(breakers) == (2, 1)


@pytest.mark.parametrize("options", [{}, {"max_concurrent": 1}])
def test_elapsed_ends_with_the_headers(mount, server, monkeypatch, options):
    seconds, read, seen = [1.0], requests.Response.iter_content, []

    def slow_body(*args):
        seconds[0] += 100
        return read(*args)

    monkeypatch.setattr("time.perf_counter", lambda: seconds[0])
    monkeypatch.setattr("requests.sessions.preferred_clock", lambda: seconds[0])
    monkeypatch.setattr(requests.Response, "iter_content", slow_body)
    session, hooks = mount("a", **options), {"response": lambda r, **_: seen.append(r.elapsed)}
    seen += [session.get(f"{server.url}/200", hooks=hooks).elapsed for _ in range(2)]
    assert (seconds, seen) == ([201], [timedelta(0)] * 4)


def test_tracing_headers_are_no_part_of_last_goods_key(mount, server):
    session = mount("a", fallback=last_good("1m"))

    def status(trace, user):
        traced = {"traceparent": trace, "X-B3-TraceId": trace, "sentry-trace": trace}
        headers = {**traced, "baggage": f"sentry-trace_id={trace}, user={user}"}
        return session.get(f"{server.url}/next", headers=headers).status_code

    server.statuses += [200, 500, 500]
    assert [status("1", "ann"), status("2", "ann"), status("3", "bob")] == [200, 200, 500]


@pytest.fixture
def refusing():
    """The URL of a port that is ours, and on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}/"


@pytest.mark.parametrize(
    ("options", "body", "retries"),
    [
        ({}, b"order", 2),
        ({"timeout": "1h"}, b"order", 2),
        ({"inner": HTTPAdapter()}, b"order", 2),
        ({"inner": HTTPAdapter(max_retries=1)}, b"order", 0),  # Its first try may have been sent.
        ({"retry_on": requests.Timeout}, b"order", 0),
        ({}, iter([b"order"]), 0),
    ],
)
def test_a_post_that_never_left_is_retried(mount, breakers, refusing, options, body, retries):
    with pytest.raises(requests.ConnectionError):
        mount("a", retries=2, **options).post(refusing, data=body)
    assert breakers.control.status("a").retries == retries


def test_a_post_that_may_have_left_is_not(mount, breakers):
    def hang_up():
        with suppress(OSError), listener.accept()[0] as connection:
            received.append(connection.recv(1000))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        received, url = [], f"http://127.0.0.1:{listener.getsockname()[1]}/"
        threading.Thread(target=hang_up).start()
        with pytest.raises(requests.ConnectionError):
            mount("a", retries=2, retry_on=requests.ConnectionError).post(url, data=b"order")
    assert eventually(lambda: received)[0].startswith(b"POST")
    assert breakers.control.status("a").retries == 0
