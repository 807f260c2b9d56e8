"""A call that takes the fast path must end just as one that takes the general path."""

import asyncio
import pickle
from contextlib import ExitStack, suppress
from unittest import mock

import pytest
import requests

from cb_core import CallRejected, CircuitOpenError
from cb_core.incoming.routes import RouteCall
from cb_core.outgoing import protection
from cb_core.worker.meter import BUFFER
from tests.support.calls import Down, boom, fail, state, succeed
from tests.support.http import Canned


def refusal(call):
    with pytest.raises(CircuitOpenError) as caught:
        call()
    return caught.value


@pytest.fixture(params=["function", "coroutine", "permit"])
def refused(request, breakers):
    """Give a way to make a call to a breaker that has just opened."""

    @breakers.protect("a")
    async def work():
        pass

    breaker = breakers.get("a", failure_threshold=1)
    fail(breaker)
    return {
        "function": breakers.protect("a")(lambda: ""),
        "coroutine": lambda: asyncio.run(work()),
        "permit": breaker.acquire,
    }[request.param]


def test_every_refusal_says_the_same_but_for_the_time_left(refused, clock, breakers):
    first = refusal(refused)
    clock.advance(0.25)
    assert breakers.get("a")._site.ref.fast_path.refuses_until > clock.monotonic()
    second = refusal(refused)
    for error in (second, pickle.loads(pickle.dumps(second))):
        assert (error.name, error.reason, error.last_error) == ("a", first.reason, first.last_error)
        assert (first.retry_after, error.retry_after) == (5, 4.75)
        assert str(error) == str(first).replace("5.0 s", "4.8 s")


def test_each_refusal_is_counted_and_announced(refused, breakers, events):
    errors = [refusal(refused) for _ in range(5)]
    assert [event.error for event in events if isinstance(event, CallRejected)] == errors
    assert breakers.control.status("a").rejections == 5


def test_refusals_do_not_pile_up(breakers):
    breakers.control.force_open("a")
    call = breakers.protect("a")(lambda: "")
    for _ in range(3 * BUFFER):
        refusal(call)
    assert len(breakers.get("a")._site.ref.fast_path.refused) <= BUFFER
    assert breakers.get("a").status().rejections == 3 * BUFFER


@pytest.mark.parametrize("switch", ["force_close", "shadow", "reset"])
def test_a_switch_ends_the_refusals_at_once(refused, breakers, switch):
    refusal(refused), refusal(refused)
    getattr(breakers.control, switch)("a")
    refused()
    assert breakers.get("a").status().rejections <= 2


def test_the_probe_is_not_refused_for_having_come_just_after_a_refusal(refused, clock, breakers):
    clock.advance(4.9)
    refusal(refused), refusal(refused)
    clock.advance(0.11)
    if permit := refused():
        permit.success()
    assert state(breakers.get("a")) == "closed"


def test_a_forced_opening_ends_on_time(breakers, clock):
    breakers.control.force_open("a", duration=0.5)
    call = breakers.protect("a")(lambda: "ran")
    assert refusal(call).retry_after == refusal(call).retry_after == pytest.approx(0.5)
    clock.advance(0.51)
    assert call() == "ran"


def counts(breaker):
    status = breaker.status()
    return status.calls, status.failures


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        (lambda permit: None, (2, 0)),
        (lambda permit: permit.success(), (2, 0)),
        (lambda permit: permit.ignore(), (1, 0)),
        (lambda permit: permit.failure("no"), (2, 1)),
        (boom, (2, 1)),
    ],
)
def test_a_block_on_the_fast_path_is_counted_once(breakers, inside, expected):
    breaker = breakers.get("a")
    for step in (lambda permit: None, inside):
        with suppress(Down), breaker as permit:
            step(permit)
    assert permit.fast_path
    assert counts(breaker) == expected


def test_nested_blocks_and_exit_stacks_settle_their_own_permits(breakers):
    breaker = breakers.get("a")
    for _ in range(3):
        with breaker as outer, ExitStack() as stack:
            with suppress(Down), breaker:
                boom()
            stack.enter_context(breaker).ignore()
            assert outer.unsettled
    assert counts(breaker) == (6, 3)
    assert not breaker._by_hand


def test_a_slow_block_on_the_fast_path_counts_as_slow_and_opens_the_circuit_at_once(
    breakers, clock, events
):
    breaker = breakers.get("a", slow_call=0.01, slow_call_rate=0.5, minimum_calls=2)
    permits = []
    for seconds in [0, 0, 0, 0.02, 0.02, 0.02]:
        assert not events
        with breaker as permit:
            clock.advance(seconds)
        permits.append(bool(permit.fast_path))
    assert permits[1:] == [True] * 5
    # Before the status is read, since that would count what the fast path had left uncounted.
    opening, incident = events
    assert (opening.new, incident.cause) == ("open", opening.reason)
    assert breaker.status().slow_calls == 3


@pytest.mark.parametrize(
    ("path", "expected"), [("200", (2, 0)), ("404", (2, 0)), ("503", (2, 1)), ("cut", (2, 1))]
)
def test_a_request_on_the_fast_path_is_judged_like_the_first(
    mount, server, breakers, path, expected
):
    session = mount("a")
    with mock.patch.object(
        protection, "Exchange", wraps=protection.Exchange
    ) as on_the_general_path:
        session.get(f"{server.url}/200")
        assert on_the_general_path.call_count == 1
        with suppress(requests.RequestException):
            session.get(f"{server.url}/{path}")
        assert on_the_general_path.call_count == 1
    assert counts(breakers.get("a")) == expected


@pytest.mark.parametrize("status", [200, 302, 404, 500, 503])
@pytest.mark.parametrize("error", [None, Down(), KeyboardInterrupt()])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_route_call_on_the_fast_path_is_judged_like_any_other(
    breakers, status, error, is_streamed
):
    def outcome(name, **options):
        succeed(breaker := breakers.get(name, **options))
        call = RouteCall.begin(breaker._site)
        assert bool(call._permit.fast_path) == (name == "fast")
        call.error = error
        if carried := call.settle(status, is_streamed):
            call.end()
        return counts(breaker), bool(carried)

    assert outcome("fast") == outcome("general", max_concurrent=5)


def test_a_refusal_survives_a_change_of_its_args(refused):
    refusal(refused)
    error = refusal(refused)
    error.args = ("while charging",)
    assert (error.name, error.retry_after) == ("a", 5)


def test_a_long_scheme_does_not_merge_hosts(mount, breakers):
    session = mount()
    session.mount("http+unix://", breakers.adapter(inner=Canned()))
    for host in "ab":
        session.get(f"http+unix://{host}/")
    assert [status.name for status in breakers.control.statuses()] == ["a:80", "b:80"]


def test_a_block_that_is_entered_by_hand_keeps_to_the_general_path(breakers):
    def begin(and_end):
        permit = breaker.__enter__()
        if and_end:
            breaker.__exit__(None, None, None)
        return permit

    breaker = breakers.get("a")
    begin(and_end=True)
    assert begin(and_end=False).fast_path is None
    breaker.__exit__(None, None, None)
    assert counts(breaker) == (2, 0)
