"""An endpoint that answers 500 does not cut off the healthy endpoints of its host."""

import gc
import itertools
import logging
import string
import tracemalloc
from contextlib import closing

import pytest
import requests

from cb_core import RejectedError
from cb_core.guards import worker_share
from cb_core.guards.scoreboard import Scoreboard, Seat, Site
from tests.clients.test_contract import connect  # noqa: F401
from tests.support.http import Canned

HOST = "api.invalid:80"


class Host(Canned):
    """`answer` takes a path, and returns a status or raises."""

    def __init__(self):
        self.answer, self.hits = lambda path: 500 if path.startswith("/sick") else 200, 0

    def send(self, request, **options):
        self.hits += 1
        response = super().send(request, **options)
        response.status_code = self.answer(request.path_url)
        return response


def unreachable(path):
    raise requests.ConnectionError


@pytest.fixture
def host():
    return Host()


@pytest.fixture
def caller(host):
    """Make a function that requests a path, and returns the status or what happened instead."""

    def caller(breakers, **options):
        session = requests.Session()
        session.trust_env = False
        session.mount("http://", breakers.adapter(inner=host, **options))

        def call(path, method="GET", name="api.invalid"):
            try:
                return session.request(method, f"http://{name}{path}").status_code
            except requests.ConnectionError as error:
                return "refused" if isinstance(error, RejectedError) else "unreachable"

        return call

    return caller


@pytest.fixture
def board():
    board = Scoreboard(Site(4, 1), None)
    worker_share.serving.begin(Seat(board, board.take_row()))


@pytest.fixture(params=["alone", "on a scoreboard"])
def call(request, caller, breakers):
    if request.param != "alone":
        request.getfixturevalue("board")
    return caller(breakers)


@pytest.fixture
def open_it(clock):
    def open_it(call, path="/sick", method="GET"):
        for _ in range(50):
            if call(path, method) == "refused":
                return
            clock.advance(0.1)
        pytest.fail("It stayed closed.")

    return open_it


def words(count):
    """Paths that no rule could tell to be one endpoint."""
    spellings = itertools.product(string.ascii_lowercase, repeat=4)
    return ["/users/" + "".join(each) for each in itertools.islice(spellings, count)]


def test_every_client_spares_a_healthy_endpoint(connect, server):  # noqa: F811
    client = connect()
    client.send(f"{server.url}/200/orders/1?page=1")
    assert [client.send(f"{server.url}/500").status for _ in range(5)] == [500] * 5
    pytest.raises(RejectedError, client.send, f"{server.url}/500")
    assert client.send(f"{server.url}/200/orders/2?page=2").status == 200
    pytest.raises(RejectedError, client.send, f"{server.url}/200/unknown")


@pytest.mark.parametrize("rate", [1, 30])
def test_no_call_to_it_is_refused_through_a_long_outage(call, clock, breakers, rate):
    call("/well"), call("/sick-soon")
    outcomes = {"/well": [], "/sick": []}
    for path in ["/sick", "/sick", "/well", "/sick"] * (rate * 20 + 30):
        outcomes[path].append(call(path))
        clock.advance(1 / rate)
    assert set(outcomes["/well"]) == {200}
    assert outcomes["/sick"].count("refused") > 0.65 * len(outcomes["/sick"])
    assert "endpoints that still succeed are spared" in breakers.control.status(HOST).reason


@pytest.mark.parametrize("rate", [1, 30])
def test_workers_learn_of_it_together(make_registry, caller, board, clock, tmp_path, rate):
    fleet = [make_registry(f"sqlite:///{tmp_path}/breakers.db") for _ in range(3)]
    calls, outcomes = [caller(each) for each in fleet], {"/well": [], "/sick": []}
    calls[0]("/well")
    for call, path in zip(itertools.cycle(calls), ["/sick", "/sick", "/sick", "/well"] * 90):
        outcomes[path].append(call(path))
        clock.advance(1 / rate)
    assert set(outcomes["/well"]) == {200}
    assert outcomes["/sick"].count("refused") > 0.65 * len(outcomes["/sick"])


def test_each_of_many_healthy_endpoints_is_spared(call, open_it):
    paths = words(60)
    assert {call(path) for path in paths} == {200}
    open_it(call)
    assert {call(path) for path in paths} == {200}


def test_a_method_and_a_host_each_make_another_endpoint(caller, breakers, host, open_it):
    call = caller(breakers, name="shared")
    call("/orders")
    host.answer = lambda path: 500
    open_it(call, "/orders", "POST")
    host.answer = lambda path: 200
    assert (call("/orders"), call("/orders", name="other.invalid")) == (200, "refused")


def test_a_refused_connection_is_the_whole_hosts(call, host, open_it):
    call("/well")
    host.answer = unreachable
    open_it(call)
    assert call("/well") == "refused"


def test_sparing_ends_when_the_host_goes_down(call, host, clock, open_it):
    call("/well"), call("/other")
    open_it(call)
    host.answer = unreachable
    clock.advance(1)
    assert [call("/well"), call("/well"), call("/other")] == ["unreachable", "refused", "refused"]


def test_one_lost_connection_stops_a_workers_sparing_only_briefly(
    make_registry, caller, host, clock, tmp_path
):
    prober, call = (caller(make_registry(f"sqlite:///{tmp_path}/breakers.db")) for _ in range(2))

    def wait(seconds):
        for _ in range(seconds):
            prober("/sick")
            clock.advance(1)

    call("/well")
    wait(10)
    usual, host.answer = host.answer, unreachable
    assert call("/well") == "unreachable"
    host.answer = usual
    for _ in range(2):
        wait(6)
        assert call("/well") == 200
        assert prober("/sick") in (500, "refused") and prober("/sick") == "refused"


@pytest.mark.parametrize("endpoints", [1, 3, 200])
def test_a_host_whose_every_endpoint_fails_is_soon_refused(call, host, clock, endpoints):
    paths = words(endpoints)
    assert {call(path) for path in paths} == {200}
    clock.advance(61)
    host.answer, host.hits = lambda path: 500, 0
    for path in itertools.islice(itertools.cycle(paths), 200):
        call(path)
    assert host.hits <= 10


def test_sparing_works_again_after_such_an_outage(call, host, clock, open_it):
    paths, usual = words(20), host.answer
    for host.answer in (usual, lambda path: 500, usual):
        clock.advance(61)
        outcomes = {call(path) for path in paths}
    assert outcomes == {200}
    open_it(call)
    assert {call(path) for path in paths} == {200}


def test_it_closes_the_circuit_if_nothing_else_comes_to_probe(call, clock, breakers, open_it):
    call("/well")
    open_it(call)
    for _ in range(70):
        assert call("/well") == 200
        clock.advance(1)
    assert breakers.control.status(HOST).state == "closed"


@pytest.mark.parametrize("path", ["/sick", "/well"], ids=["never succeeded", "had succeeded"])
def test_the_endpoint_that_failed_goes_on_probing_once_it_succeeds(
    call, host, clock, breakers, open_it, path
):
    breakers.get(HOST, success_threshold=3)
    call("/well")
    host.answer = lambda path: 500
    open_it(call, path)
    host.answer = lambda path: 200
    clock.advance(10)
    assert [call(path) for _ in range(3)] == [200] * 3
    assert breakers.control.status(HOST).state == "closed"


def test_it_is_still_spared_while_another_call_probes(call, clock, breakers, open_it):
    call("/well")
    open_it(call)
    clock.advance(70)
    probe = breakers.get(HOST).acquire()
    assert call("/well") == 200
    probe.ignore()


def test_a_success_is_forgotten_after_ten_minutes(call, clock, open_it):
    call("/well")
    clock.advance(601)
    open_it(call)
    # The scoreboard goes by the host's own clock.
    assert call("/well") == (200 if worker_share.serving.seat else "refused")


def test_an_operators_switch_spares_nothing(call, breakers, open_it):
    call("/well")
    open_it(call)
    breakers.control.force_open(HOST)
    assert call("/well") == "refused"


def test_endless_paths_take_no_more_memory(call):
    def held_after(paths):
        for path in paths:
            call(path + "x" * 250)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    paths = words(2500)
    tracemalloc.start()
    try:
        before = held_after(paths[:1000])
        assert held_after(paths[1000:]) - before < 100_000
    finally:
        tracemalloc.stop()


def test_no_path_reaches_the_store_or_a_log(make_registry, caller, clock, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "breakerboard")
    with closing(make_registry(f"sqlite:///{tmp_path}/breakers.db")) as breakers:
        call = caller(breakers)
        for path in ["/well/hunter", *["/sick/hunter"] * 7] * 3:
            call(path)
            clock.advance(1)
        assert breakers.control.status(HOST).state != "closed"
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert HOST.encode() in stored and b"hunter" not in stored
    assert "opened" in caplog.text and "hunter" not in caplog.text
