"""Calls are seen before they end."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from cb_core.control_room import cli
from cb_core.guards.worker_share import serving
from cb_core.incoming.routes import RouteCall, Routes, Upload
from tests.support.calls import Down, eventually, state, succeed


def test_calls_of_every_kind_are_counted_while_they_run(breakers, clock, blocked):
    breaker, call = breakers.get("a"), breakers.protect("a")(blocked)
    succeed(breaker, 20)

    @breakers.protect("a")
    async def look():
        return breaker.status()

    with ThreadPoolExecutor() as pool, breaker:
        pool.submit(call)
        eventually(lambda: blocked.entered)
        clock.advance(4)
        status = asyncio.run(look())
        blocked.gate.set()
    assert (status.in_flight, status.longest_in_flight, status.overdue) == (3, 4, 2)
    assert (breaker.status().in_flight, breaker.status().longest_in_flight) == (0, None)


def test_a_permit_that_is_dropped_is_not_in_flight(breakers):
    breakers.get("a").acquire()
    assert breakers.get("a").status().in_flight == 0


@pytest.mark.parametrize("shadow", [False, True])
def test_another_process_sees_stuck_calls(make_registry, tmp_path, clock, capsys, shadow):
    worker, operator = (make_registry(f"sqlite:///{tmp_path}/store.db") for _ in range(2))
    breaker = worker.get("a", shadow=shadow)
    succeed(breaker, 20)
    with breaker:
        clock.advance(3)
        eventually(lambda: (status := operator.control.status("a")) and status.overdue)
        assert cli.main(["list"], operator) == 0
        assert cli.main(["doctor"], operator) == 1
        assert capsys.readouterr().out.count("a: 1 call is stuck, the oldest for 3 s.") == 2
    eventually(lambda: not operator.control.status("a").in_flight)


def test_stuck_calls_open_the_circuit(breakers, clock):
    breaker = breakers.get("a")
    succeed(breaker, 10)
    permits = [breaker.acquire() for _ in range(5)]
    clock.advance(19)
    assert breakers.control.status("a").state == "closed"
    clock.advance(2)
    status = breakers.control.status("a")
    assert (status.state, status.in_flight) == ("open", len(permits))
    assert status.last_error == "Stuck (no answer in 21 s)"
    assert [each.name for each in breakers.control.incidents()] == ["a"]


def test_a_stuck_call_is_evidence_only_once(breakers, clock):
    breaker = breakers.get("a")
    succeed(breaker, 10)
    permits = [breaker.acquire() for _ in range(4)]
    clock.advance(21)
    breakers.control.status("a")
    for permit in permits:
        permit.failure()
    assert (state(breaker), breaker.status().failures) == ("closed", 4)
    breaker.acquire().failure()
    assert state(breaker) == "open"


@pytest.mark.parametrize("earlier_calls", [0, 10])
def test_long_calls_are_no_evidence_unless_quick_ones_are_usual(breakers, clock, earlier_calls):
    breaker = breakers.get("a")
    for _ in range(earlier_calls):
        with breaker:
            clock.advance(30)
    permits = [breaker.acquire() for _ in range(10)]
    clock.advance(40)
    status = breakers.control.status("a")
    assert (status.state, status.in_flight) == ("closed", len(permits))


def test_on_a_worker_a_call_is_shown_as_stuck_when_it_counts_against_the_share(
    breakers, clock, seats
):
    serving.begin(seats()[0])
    breaker = breakers.get("a")
    succeed(breaker, 20)
    with pytest.raises(TimeoutError), breaker:  # It raises the 99th percentile of all calls.
        clock.advance(8)
        raise TimeoutError
    with breaker:
        clock.advance(2)
        assert breaker.status().overdue == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_download_is_not_stuck_while_its_data_comes(
    breakers, clock, seats, mount, server, stream
):
    seat = seats()[0]
    serving.begin(seat)
    session = mount("a")
    for _ in range(10):
        session.get(server.url + "/200")
    seen = []

    def read_slowly(response, **_):
        for _ in zip(range(30), response.iter_content(1), strict=False):
            clock.advance(1)
        is_flowing = seat.board.is_flowing(seat.first, clock.monotonic())
        status = breakers.control.status("a")
        seen.append((is_flowing, status.overdue, status.last_error))
        response.close()
        raise Down

    with pytest.raises(Down):
        session.get(server.url + "/drip-body", stream=stream, hooks={"response": read_slowly})
    assert seen == [(True, 0, None)]


def test_a_route_holds_its_worker_after_an_upload_but_not_during_it(breakers, seats):
    seat = seats()[0]
    serving.begin(seat)
    upload = Upload()
    call = RouteCall.begin(Routes(breakers, {"/*": "site"}).find("/pay"), upload)
    with upload.waiting():
        assert not seat.board.busy_rows()
    assert seat.board.busy_rows() == [seat.first]
    call.settle(200, False)
    assert not seat.board.busy_rows()
