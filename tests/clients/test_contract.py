"""What every client does, whether it is given a breaker or `instrument` finds it."""

import pickle
from contextlib import ExitStack, closing, suppress

import pytest

from cb_core import (
    BulkheadFullError,
    CallTimeoutError,
    CircuitOpenError,
    LoadShedError,
    RejectedError,
    find_rejection,
    last_good,
)
from tests.clients import drivers
from tests.support import http
from tests.support.http import names

WAYS = {
    **{f"mounted-{kind.__name__}": (kind, True) for kind in drivers.MOUNTED},
    **{f"hooked-{kind.__name__}": (kind, False) for kind in drivers.HOOKED},
}


@pytest.fixture(params=WAYS)
def connect(request, breakers):
    kind, is_mounted = WAYS[request.param]

    def connect(name=None, **options):
        if is_mounted:
            return stack.enter_context(closing(kind(breakers, name=name, **options)))
        client = stack.enter_context(closing(kind()))  # Before the hooks are on.
        stack.enter_context(breakers.instrument({"*": {"breaker": name, **options}}))
        return client

    with ExitStack() as stack:
        yield connect


def read_all(read):
    return b"".join(iter(read, b""))


def test_only_the_failing_host_opens_and_the_clients_handlers_catch_that(connect, server, clock):
    client = connect()
    with http.serve() as other:
        assert [client.send(f"{server.url}/503").body for _ in range(5)] == [b"hello"] * 5
        with pytest.raises(client.unreachable) as caught:
            client.send(f"{server.url}/200?key=hunter2")
        assert client.send(f"{other.url}/200").status == 200
    error = caught.value
    assert isinstance(error, CircuitOpenError)
    assert (error.name, error.last_error, server.hits) == (server.name, "HTTP 503", 5)
    clone = pickle.loads(data := pickle.dumps(error))
    assert (type(clone), str(clone), b"hunter2" in data) == (type(error), str(error), False)
    clock.advance(5)
    assert [client.send(f"{server.url}/200").status for _ in range(2)] == [200, 200]


def test_each_status_is_counted_once_on_either_path(connect, server, tally):
    client = connect()
    statuses = [200, 200, 404, 429, 408, 200, 500, 201]
    assert [client.send(f"{server.url}/{n}").status for n in statuses] == statuses
    assert tally() == (8, 2)


def test_names_and_groups(connect, server, breakers):
    connect("Billing", group="hooks").send(f"{server.url}/200")
    connect(group="hooks").send(f"{server.url}/200")
    assert names(breakers) == [f"hooks/{server.name}", "hooks/billing"]


def test_a_refused_connection_counts_and_no_part_of_the_url_is_kept(
    connect, breakers, dead_port, tally, caplog
):
    client = connect(failure_threshold=1)
    with pytest.raises(client.unreachable):
        client.send(f"http://127.0.0.1:{dead_port}/hunter2?key=hunter2")
    assert tally() == (1, 1)
    assert "hunter2" not in str([breakers.control.statuses(), breakers.control.history()])
    assert "opened" in caplog.text and "hunter2" not in caplog.text


def test_the_clients_own_timeout_counts(connect, server, tally):
    client = connect()
    with pytest.raises(client.timed_out) as caught:
        client.send(f"{server.url}/hang", timeout=0.05)
    assert not isinstance(caught.value, CallTimeoutError)
    assert tally() == (1, 1)


@pytest.mark.parametrize("path", ["cut", "cut-chunks", "stall"])
def test_a_broken_body_is_one_failure(connect, server, tally, path):
    client, limit = connect(), 0.1 if path == "stall" else 30
    with suppress(Exception), client.stream(f"{server.url}/{path}", limit) as read:
        read_all(read)
    assert tally() == (1, 1)
    with pytest.raises(Exception):  # noqa: B017  (Each client has its own.)
        client.send(f"{server.url}/{path}", timeout=limit)
    assert tally() == (2, 2)


def test_a_body_that_cannot_be_decoded_is_a_failure(connect, server, tally):
    client = connect()
    if isinstance(client, drivers.Urllib):  # It decodes nothing.
        assert client.send(f"{server.url}/garbled").body == b"hello"
        return
    with pytest.raises(Exception):  # noqa: B017
        client.send(f"{server.url}/garbled")
    assert tally() == (1, 1)


def test_a_stream_is_not_buffered_holds_its_slot_and_counts_when_it_ends(connect, server, tally):
    client = connect(max_concurrent=1, retries=1)
    with client.stream(f"{server.url}/drip-events") as read:
        assert (read(), tally()) == (b"0", (0, 0))
        with pytest.raises(client.unreachable) as caught:
            client.send(f"{server.url}/200")
        assert isinstance(caught.value, BulkheadFullError)
    assert tally() == (1, 0)
    with client.stream(f"{server.url}/chunks") as read:
        assert read_all(read) == b"hello"
    assert tally() == (2, 0)


def test_a_streamed_probe_is_settled_by_its_headers(connect, server, breakers, clock):
    client = connect("a", failure_threshold=1)
    client.send(f"{server.url}/503?Retry-After=30")
    assert breakers.get("a").status().retry_after == 30
    clock.advance(30)
    with client.stream(f"{server.url}/drip-events"):
        assert breakers.get("a").status().state == "closed"


@pytest.mark.parametrize("path", ["hang", "drip-header", "drip-body", "stall"])
def test_a_timeout_holds_however_the_server_stalls(connect, server, breakers, path):
    client = connect("a", timeout=0.1, max_concurrent=5)
    with pytest.raises(client.timed_out) as caught:
        client.send(f"{server.url}/{path}")
    assert isinstance(caught.value, CallTimeoutError)
    status = breakers.get("a").status()
    assert (status.calls, status.failures, status.timeouts) == (1, 1, 1)


def test_a_healthy_request_is_whole_under_a_timeout(connect, server, tally):
    client = connect(timeout=30)
    assert [client.send(f"{server.url}/{p}").body for p in ("200", "chunks")] == [b"hello"] * 2
    assert tally() == (2, 0)


def test_retries_repeat_what_is_safe_to_repeat(connect, server):
    client = connect(retries=2, failure_threshold="off")
    server.statuses[:] = [500, 429, 200, 503]
    assert client.send(f"{server.url}/next?Retry-After=1", "PUT", b"data").status == 200
    assert server.bodies == [b"data"] * 3
    assert client.send(f"{server.url}/next", "POST").status == 503
    with pytest.raises(Exception):  # noqa: B017
        client.send(f"{server.url}/cut")
    assert server.hits == 7


@pytest.mark.parametrize("wait", ["0", "Thu,%2001%20Jan%202015%2000:00:00%20GMT"])
def test_a_429_that_asks_for_no_wait_is_retried(connect, server, wait):
    server.statuses[:] = [429, 200]
    assert connect(retries=1).send(f"{server.url}/next?Retry-After={wait}").status == 200


def test_a_post_that_never_left_is_retried(connect, dead_port, tally):
    client = connect(retries=2)
    with pytest.raises(client.unreachable):
        client.send(f"http://127.0.0.1:{dead_port}/", "POST", b"data")
    assert tally() == (3, 3)


def test_last_good_answers_only_the_same_caller(connect, server, breakers, clock):
    client = connect("a", fallback=last_good("1m"))
    server.statuses[:] = [200, 500, 500]

    def get(user, trace="1"):
        headers = {"User": user, "traceparent": trace}
        return client.send(f"{server.url}/next?Set-Cookie=a=b;Max-Age=0", headers=headers)

    assert get("ann").body == b"ann"
    clock.advance(7)
    kept = get("ann", "2")
    assert (kept.status, kept.body, kept.headers["Breakerboard-Age"]) == (200, b"ann", "7")
    assert "Set-Cookie" not in kept.headers
    assert get("bob").status == 500
    breakers.control.force_open("a")
    assert get("ann").body == b"ann"
    pytest.raises(RejectedError, get, "bob")


def test_is_failure_sees_the_response_and_the_caller_still_gets_it(connect, server, tally):
    client = connect(is_failure=lambda response: "Busy" in response.headers)
    assert [client.send(f"{server.url}/200{q}").body for q in ("", "?Busy=1")] == [b"hello"] * 2
    assert tally() == (2, 1)


def test_a_rule_sheds_with_the_clients_error(connect, server, breakers):
    client = connect()
    breakers.control.shed(1, priorities="normal")
    with pytest.raises(client.unreachable) as caught:
        client.send(f"{server.url}/200")
    assert isinstance(caught.value, LoadShedError)


def test_a_refused_redirect_does_not_say_that_a_post_never_ran(connect, server, breakers):
    client = connect()
    with http.serve() as other:
        breakers.control.force_open(other.name)
        url = f"{server.url}/303?Location={other.url}/200"
        with pytest.raises(Exception, match="was sent") as caught:
            client.send(url, "POST")
        assert find_rejection(caught.value) is None
        pytest.raises(RejectedError, client.send, url)


def test_a_refused_repeat_of_a_write_does_not_say_that_it_never_ran(connect, server):
    client = connect(failure_threshold=1)

    def post(key):
        return client.send(f"{server.url}/500", "POST", headers={"Idempotency-Key": key})

    post("order-1")
    with pytest.raises(Exception, match="was sent") as caught:
        post("order-1")
    assert find_rejection(caught.value) is None
    pytest.raises(RejectedError, post, "order-2")


def test_hosts_past_the_cap_pass_and_are_not_kept(connect, server, breakers):
    breakers._worker().runtime_names._limit = 1
    client = connect()
    client.send(f"{server.url}/500")
    with http.serve() as other:
        assert client.send(f"{other.url}/200").status == 200
    assert names(breakers) == ["(unprotected)", server.name]
