import io
import pickle
import socket
from contextlib import suppress

import pytest
import requests
import urllib3
from django.core.cache.backends.locmem import LocMemCache
from requests.adapters import HTTPAdapter

from cb_core import BulkheadFullError, CallRetried, CallTimeoutError, last_good
from cb_core.requests import RequestRejectedError, RequestTimeoutError
from tests.support.http import DRIPS, Canned

SOON = 0.2


@pytest.mark.parametrize("inner", [None, HTTPAdapter])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["hang", "stall", *DRIPS])
def test_the_deadline_ends_a_request_however_it_hangs(breakers, mount, server, path, stream, inner):
    session = mount("a", timeout=SOON, inner=inner and inner())
    with pytest.raises(RequestTimeoutError) as caught:
        _ = session.get(f"{server.url}/{path}?key=secret", stream=stream, timeout=60).content
    assert isinstance(caught.value, requests.Timeout)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), CallTimeoutError)
    status = breakers.get("a").status()
    assert (status.calls, status.failures, status.timeouts) == (1, 1, 1)
    assert "secret" not in f"{status} {caught.value}"


def test_the_deadline_holds_on_a_connection_that_was_opened_without_one(breakers, mount, server):
    session = mount("a")
    assert session.get(f"{server.url}/200").ok
    breakers.control.tune("a", timeout=SOON)
    with pytest.raises(RequestTimeoutError):
        session.get(f"{server.url}/drip-header", timeout=60)


def test_requests_with_a_deadline_share_a_connection(mount, server):
    session = mount(timeout=60)
    pools = {session.get(f"{server.url}/200").raw._pool for _ in range(3)}
    assert [pool.num_connections for pool in pools] == [1]


@pytest.mark.parametrize("inner", [None, HTTPAdapter])
def test_the_deadline_holds_through_a_proxy(mount, server, inner):
    session = mount(timeout=SOON, inner=inner and inner())
    with pytest.raises(RequestTimeoutError):
        session.get("http://a.invalid/drip-header", proxies={"http": server.url}, timeout=60)


@pytest.mark.parametrize("path", DRIPS)
def test_the_deadline_holds_in_a_pool_that_makes_its_own_connections(breakers, mount, server, path):
    class Pool(urllib3.HTTPConnectionPool):
        def _new_conn(self):
            return urllib3.connection.HTTPConnection(self.host, self.port)

    inner = HTTPAdapter()
    inner.poolmanager.pool_classes_by_scheme = {"http": Pool}
    session = mount("a", timeout=SOON, inner=inner)
    with pytest.raises(RequestTimeoutError):
        _ = session.get(f"{server.url}/{path}", timeout=60).content
    breakers.control.tune("a", timeout=60)
    assert session.get(f"{server.url}/200").ok


def test_the_deadline_ends_an_upload_that_nobody_reads(mount):
    with socket.create_server(("127.0.0.1", 0)) as deaf, pytest.raises(RequestTimeoutError):
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/"
        mount(timeout=SOON).post(url, data=iter(lambda: bytes(1024), None), timeout=60)


def test_the_deadline_ends_a_wait_for_a_pooled_connection(breakers, mount, server):
    session = mount("a", pool_maxsize=1, pool_block=True)
    with session.get(f"{server.url}/stall", stream=True):
        breakers.control.tune("a", timeout=SOON)
        with pytest.raises(RequestTimeoutError):
            session.get(server.url)


def test_a_shorter_timeout_of_the_requests_own_still_applies(breakers, mount, server):
    with pytest.raises(requests.ReadTimeout) as caught:
        mount("a", timeout=60).get(f"{server.url}/hang", timeout=0.01)
    assert "HTTPConnectionPool" in str(caught.value)
    assert breakers.get("a").status().timeouts == 0


@pytest.mark.parametrize("path", ["200", "chunks", "404"])
@pytest.mark.parametrize("timeout", [None, 30, (30, None), urllib3.Timeout(30)])
def test_a_healthy_request_is_whole_under_a_deadline(mount, server, path, timeout):
    assert mount(timeout=60).get(f"{server.url}/{path}", timeout=timeout).text == "hello"


def test_a_deadline_replaces_the_default_limit_between_reads(mount):
    inner = Canned()
    mount(inner=inner, timeout=60).get("http://a.invalid/")
    assert inner.options["timeout"] == (3, 60)


def test_a_request_without_a_breaker_keeps_its_deadline(make_registry, mount, server):
    session = mount(lambda r: r.path_url, on=make_registry(max_breakers=1), timeout=SOON)
    with suppress(requests.Timeout):  # It takes the only breaker, however it ends.
        session.get(f"{server.url}/500", timeout=60)
    with pytest.raises(requests.Timeout):
        session.get(f"{server.url}/hang", timeout=60)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_read_is_sent_again(breakers, mount, server, events, stream):
    server.statuses = [500, 503, 200]
    session = mount("a", retries=3, max_concurrent=1)
    with session.get(f"{server.url}/next?Retry-After=2", stream=stream) as response:
        assert response.status_code == 200
    assert [int(e.delay) for e in events if isinstance(e, CallRetried)] == [2, 2]
    assert breakers.get("a").status().slots_in_use == 0


def test_the_last_response_is_readable_when_the_circuit_ends_the_retries(mount, server):
    response = mount(retries=5, failure_threshold=2).get(f"{server.url}/500", stream=True)
    assert (response.text, server.hits) == ("hello", 2)


@pytest.mark.parametrize(
    ("method", "body", "hits"),
    [
        ("POST", None, 1),
        ("PUT", b"abc", 2),
        ("PUT", io.BytesIO(b"abc"), 2),
        ("GET", iter([b"abc"]), 1),
    ],
)
def test_only_an_idempotent_request_with_a_whole_body_is_retried(mount, server, method, body, hits):
    mount(retries=1).request(method, f"{server.url}/500", data=body)
    assert server.hits == hits
    assert server.bodies == ([b"abc"] * hits if method == "PUT" else [])


@pytest.mark.parametrize(("path", "hits"), [("429?Retry-After=1", 2), ("429", 1), ("404", 1)])
def test_a_429_is_retried_if_it_says_when(breakers, mount, server, path, hits):
    mount("a", retries=1, max_concurrent=1).get(f"{server.url}/{path}", stream=True).close()
    assert (server.hits, breakers.get("a").status().failures) == (hits, 0)


def test_an_adapter_needs_no_opt_in_for_the_operators_guards(breakers, mount, server):
    session = mount()
    session.get(server.url + "/200")
    breakers.control.tune(server.name, retries=1, timeout=SOON)
    with pytest.raises(RequestTimeoutError):
        session.get(f"{server.url}/hang")
    assert breakers.control.status(server.name).timeouts == 2


@pytest.mark.parametrize("bulkhead", ["process", "host"])
def test_a_streamed_body_keeps_its_slot(mount, server, own_tmp, bulkhead):
    session = mount(max_concurrent=1, bulkhead=bulkhead)
    with (
        session.get(f"{server.url}/stall", stream=True),
        pytest.raises(BulkheadFullError) as caught,
    ):
        session.get(f"{server.url}/200")
    assert isinstance(caught.value, requests.ConnectionError)
    assert session.get(f"{server.url}/200").ok
    assert not list(own_tmp.glob("*/*"))  # Hosts are without number, so their files do not stay.


def test_last_good_answers_the_same_request_of_the_same_user(breakers, mount, server, tmp_path):
    cache = LocMemCache(str(tmp_path), {})
    session = mount("a", fallback=last_good(60, cache=cache))
    url, ann = f"{server.url}/next?Set-Cookie=id=secret&Kind=tea", {"User": "ann"}
    server.statuses = [200, 200, 500, 500]
    session.get(url, headers=ann, auth=("ann", "secret"))
    session.cookies.clear()
    session.post(f"{server.url}/next/other", headers=ann, auth=("ann", "secret"))
    session.cookies.clear()
    assert len(cache._cache) == 2  # The response, and the time of the write.
    assert not any(b"secret" in kept or b"Basic" in kept for kept in cache._cache.values())

    def ask(method="GET", password="secret"):
        session.cookies.clear()
        return session.request(method, url, headers=ann, auth=("ann", password))

    response = ask()
    assert (response.status_code, response.text, response.url) == (200, "ann", url)
    assert (response.headers["kind"], response.headers["Breakerboard-Age"]) == ("tea", "0")
    assert ask(password="guess").status_code == 500
    breakers.control.force_open("a")
    assert ask().text == "ann"
    with pytest.raises(RequestRejectedError):
        ask("POST")


def test_a_pickled_session_keeps_its_guards_and_none_of_its_results(breakers, mount, server):
    session = mount("a", retries=1, fallback=last_good(60))
    session.get(f"{server.url}/200")
    data = pickle.dumps(session)
    assert b"hello" not in data
    with pickle.loads(data) as copy:
        copy.get(f"{server.url}/500")
    assert server.hits == 3
