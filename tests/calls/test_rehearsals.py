"""Injected faults."""

import asyncio
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from cb_core import (
    CallFailed,
    CallTimeoutError,
    ConfigError,
    FallbackUsed,
    RejectedError,
    StateChanged,
)
from cb_core.control_room import cli
from cb_core.testing import inject
from tests.clients import drivers
from tests.fleet.world import simulate
from tests.support.calls import fail, succeed
from tests.support.mail import Mail


@pytest.fixture
def breakers(make_registry):
    return make_registry(allow_injection="yes")


def test_a_rehearsal_opens_the_circuit_shows_the_fallback_and_ends_on_time(breakers, events, clock):
    ran = []
    work = breakers.protect("a", failures=KeyError, fallback={Exception: lambda error: "spare"})(
        lambda: ran.append(1) or "real"
    )
    assert [work() for _ in range(3)] == ["real"] * 3
    breakers.control.inject("a", error="timeouterror", duration="1m", actor="ann", reason="drill")
    assert [work() for _ in range(8)] == ["spare"] * 8 and len(ran) == 3
    status = breakers.control.status("a")
    assert (status.state, status.last_error) == ("open", "TimeoutError")
    assert (status.injection, status.injection_ends_in) == ("TimeoutError in 100% of calls", 60)
    kinds = {type(event) for event in events if event.injected}
    assert kinds >= {CallFailed, StateChanged, FallbackUsed}
    (entry,) = breakers.control.history("a", operators_only=True)
    assert (entry.action, entry.actor, entry.details["duration"]) == ("inject", "ann", 60)
    clock.advance(60)
    assert (work(), breakers.control.status("a").injection) == ("real", "")


def test_it_spends_no_error_budget_and_a_real_failure_still_does(breakers, clock):
    breaker = breakers.get("a", retries=1, fallback=lambda error: None)
    succeed(plain := breakers.get("a"), 9)
    fail(plain)
    succeed(plain)
    breakers.control.inject("a", error=503, duration=1)
    for _ in range(8):
        with suppress(Exception):
            breaker.call(int)
    clock.advance(1)
    breaker.call(int)  # The rehearsal has ended, and its circuit is still open.
    (report,) = breakers.control.report("a")
    assert breaker.status().rejections >= 5
    assert report.availability == report.availability_with_fallbacks == pytest.approx(10 / 11)


def test_a_share_of_calls_is_delayed_and_then_runs(breakers, clock):
    breakers.control.inject("a", latency="2s", share="25%", duration="1h")
    assert [breakers.get("a").call(int) for _ in range(100)] == [0] * 100
    assert clock.monotonic() == pytest.approx(50, abs=4)
    breakers.control.uninject("a")
    before = clock.monotonic()
    succeed(breakers.get("a"), 10)
    assert clock.monotonic() == before


async def nothing():
    return None


async def in_a_block(breaker):
    async with breaker:
        pass


def items():
    yield 1


async def async_items():
    yield 1


async def first(items):
    return await anext(items)


ENTRY_POINTS = {
    "function": lambda b: b.protect("a", timeout=3)(lambda: 0)(),
    "key": lambda b: b.protect("a", timeout=3, key=lambda: "k")(lambda: 0)(),
    "coroutine": lambda b: asyncio.run(b.protect("a", timeout=3)(nothing)()),
    "async with": lambda b: asyncio.run(in_a_block(b.get("a", timeout=3))),
    "async generator": lambda b: asyncio.run(first(b.protect("a", timeout=3)(async_items)())),
    "generator": lambda b: list(b.protect("a")(items)()),
    "with": lambda b: succeed(b.get("a")),
    "permit": lambda b: b.get("a").acquire(),
}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_every_entry_point_gets_the_error(make_registry, entry):
    breakers = make_registry()  # A test needs no allow_injection.
    with inject(breakers, "a", error=ConnectionResetError), pytest.raises(ConnectionResetError):
        ENTRY_POINTS[entry](breakers)
    assert sum(status.failures for status in breakers.control.statuses()) == 1
    ENTRY_POINTS[entry](breakers)


@pytest.mark.parametrize("entry", list(ENTRY_POINTS)[:5])
def test_latency_meets_the_timeout(breakers, clock, entry):
    with inject(breakers, "a", latency=60), pytest.raises(CallTimeoutError, match="after 3 s"):
        ENTRY_POINTS[entry](breakers)
    assert clock.monotonic() == 3
    assert breakers.control.statuses()[0].last_error.endswith("3 s)")


@pytest.mark.parametrize("kind", drivers.HOOKED, ids=lambda kind: kind.__name__)
def test_a_client_gets_its_own_response_or_error_and_sends_nothing(breakers, server, kind):
    with breakers.instrument({"*": "a"}), closing(kind()) as client:
        with inject(breakers, "a", error="HTTP 502"):
            assert client.send(server.url).status == 502
        with inject(breakers, "a", error="TimeoutError"), pytest.raises(client.timed_out):
            client.send(server.url)
        with (
            inject(breakers, "a", error="ConnectionError"),
            pytest.raises(Exception, match="injected"),
        ):
            client.send(server.url)
    assert (server.hits, breakers.get("a").status().failures) == (0, 3)


@pytest.mark.parametrize("kind", [drivers.Requests, drivers.Httpx], ids=lambda kind: kind.__name__)
def test_latency_meets_a_clients_own_timeout(breakers, server, clock, kind):
    with closing(kind(breakers, name="a")) as client, inject(breakers, "a", latency=60):
        pytest.raises(client.timed_out, client.send, server.url, timeout=2)
    assert clock.monotonic() == 2


def test_a_replay_is_never_injected_into(breakers):
    mail = Mail(breakers)
    mail.park("ann")
    breakers.control.inject("*", error="OSError", duration="1h")
    assert (breakers.control.replay().delivered, mail.sent) == (1, ["ann"])


def test_only_workers_that_allow_it_are_touched(make_registry, tmp_path, clock):
    url = f"sqlite:///{tmp_path}/b.db"
    closed, operator = make_registry(url, service="billing"), make_registry(url)
    succeed(closed.get("a"))
    with pytest.raises(ConfigError, match="No worker allows injection"):
        operator.control.inject("a", error="OSError", duration=60)
    succeed((willing := make_registry(url, allow_injection=True)).get("a"))
    operator.control.inject("a", error="OSError", duration=60)
    clock.advance(2)
    pytest.raises(OSError, willing.get("a").acquire)
    succeed(closed.get("a"), 5)


def test_it_survives_a_flushed_store_beside_a_switch():
    with simulate() as world:
        worker, operator = world.start(), world.start()
        operator.worker.context = replace(operator.worker.context, allows_injection=True)
        operator.control.inject("a", error=500, duration=60)
        world.in_turn([worker], 4)
        world.flush_store()
        world.start().control.force_close("a")
        world.in_turn([worker], 8)
        status = world.status()
        assert (status.mode, status.injection) == ("forced_closed", "HTTP 500 in 100% of calls")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to inject"),
        ({"error": "os.system"}, "or one of TimeoutError"),
        ({"error": 200}, "from 400 to 599"),
        ({"error": RejectedError}, "or one of"),
        ({"latency": "1h"}, "at most 10m"),
        ({"error": 500, "share": 50}, "write 50%"),
        ({"error": 500, "duration": None}, "Invalid duration"),
        ({"error": 500, "duration": "2d"}, "at most 1d"),
    ],
)
def test_bad_input(breakers, options, message):
    with pytest.raises(ConfigError, match=message):
        breakers.control.inject("a", **{"duration": 60, **options})


def test_the_commands(breakers, capsys):
    breakers.get("payments")
    words = "inject payments --error 503 --latency 2s --share 10% --duration 5m"
    assert cli.main(words.split(), breakers) == cli.main(["show", "payments"], breakers) == 0
    assert capsys.readouterr().out.count("a delay of 2s and then HTTP 503 in 10% of calls") == 2
    assert cli.main(["inject", "paymnets", "--error=503", "--duration=1m"], breakers) == 1
    assert cli.main(["uninject", "payments"], breakers) == 0
    assert breakers.control.status("payments").injection == ""


def test_the_history_shows_a_rehearsal_that_ran_out_and_not_one_that_was_ended(breakers, clock):
    control = breakers.control
    for name in "abc":
        control.inject(name, error=503, duration=60)
    clock.advance(1)
    control.force_open("a")
    control.uninject("b")
    control.remove("c")
    clock.advance(60)
    (ended,) = [entry for entry in control.history() if entry.action == "expire"]
    assert (ended.name, ended.reason[:13]) == ("a", "the rehearsal")


def test_a_delay_ends_with_its_rehearsal(breakers, clock):
    breakers.control.inject("a", latency="10m", error=503, duration=30)
    assert breakers.get("a").call(int) == 0
    assert clock.monotonic() == pytest.approx(30, abs=1)


def test_ending_a_rehearsal_frees_the_calls_that_it_delays():
    with simulate() as world:
        worker, operator, ended = world.start(), world.start(), []
        for each in (worker, operator):
            each.worker.context.allows_injection = True
        operator.control.inject("a", latency="10m", duration="1h")
        world.spawn(worker, lambda: ended.append(worker.call()))
        world.run(10)
        assert not ended
        operator.control.uninject("a")
        world.run(3)
        assert ended


def test_a_step_of_the_stores_clock_does_not_prolong_it():
    with simulate() as world:
        operator = world.start()
        operator.worker.context = replace(operator.worker.context, allows_injection=True)
        operator.control.inject("a", error=500, duration=10)
        world.store_clock.skew = -3600
        world.in_turn([operator], 25, gap=1)
        assert operator.breaker.status().injection == world.status().injection == ""


def test_a_real_error_after_an_injected_delay_is_not_called_injected(breakers, events):
    breakers.control.inject("a", latency=1, duration="1h")
    fail(breakers.get("a"))
    assert [event.injected for event in events if isinstance(event, CallFailed)] == [False]


def test_an_injected_status_that_is_no_failure_cannot_close_the_circuit(breakers, clock):
    fail(breaker := breakers.get("a"), 5)
    breakers.control.inject("a", error=404, duration="1h")
    clock.advance(10)
    with pytest.raises(ZeroDivisionError):
        breaker.call(lambda: 1 / 0)
    assert breaker.status().state == "open"


def test_an_old_rehearsal_does_not_mark_a_later_opening(breakers, events, clock):
    breaker = breakers.get("a", slow_call=1, slow_call_rate=0.5, minimum_calls=3)
    breakers.control.inject("a", error="OSError", duration=1)
    pytest.raises(OSError, breaker.acquire)
    clock.advance(3600)
    for _ in range(3):
        breaker.call(clock.advance, 2)
    assert [event.injected for event in events if isinstance(event, StateChanged)] == [False]
