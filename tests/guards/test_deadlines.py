"""`deadline`, and what an outer limit means for the calls inside it."""

import asyncio
import threading
import time
from contextlib import contextmanager, suppress
from contextvars import copy_context

import pytest
import trio

from cb_core import BulkheadFullError, CallTimeoutError, Parked
from cb_core.worker import deadlines
from tests.support.calls import Down, boom, eventually, fail, state, succeed


def slow_failure(clock, seconds, starts):
    def work():
        starts.append(clock.monotonic())
        clock.advance(seconds)
        raise Down

    return work


def test_no_attempt_starts_after_it(breakers, clock):
    starts, began = [], clock.monotonic()
    breaker = breakers.get("a", deadline="2.5s", retries=10, retry_delay=0, failure_threshold=None)
    with pytest.raises(Down):
        breaker.call(slow_failure(clock, 1, starts))
    assert [start - began for start in starts] == [0, 1, 2]


def test_no_pause_is_made_that_would_outlast_it(breakers, clock):
    began = clock.monotonic()
    with pytest.raises(Down):
        breakers.get("a", deadline=1, retries=3, retry_delay=4).call(boom)
    assert (clock.monotonic(), breakers.get("a").status().retries) == (began, 0)


def test_it_starts_no_thread_and_keeps_a_late_result(make_registry, clock):
    breaker = make_registry(breakers={"a": {"deadline": 1}}).get("a", timeout=None)
    assert breaker.call(lambda: clock.advance(5) or threading.current_thread()) is (
        threading.current_thread()
    )


def test_it_shortens_a_blocking_functions_timeout(breakers, blocked):
    with pytest.raises(CallTimeoutError) as caught:
        breakers.get("a", timeout="1h", deadline="10ms").call(blocked)
    assert (caught.value.timeout, breakers.get("a").status().failures) == (0.01, 1)


@pytest.mark.parametrize("loop", [asyncio, trio])
def test_it_cancels_a_coroutine(breakers, loop):
    @breakers.protect("a", deadline="10ms", retries=5, fallback={TimeoutError: lambda _: "late"})
    async def hang():
        await loop.sleep(3600)

    assert (asyncio.run(hang()) if loop is asyncio else trio.run(hang)) == "late"
    assert breakers.get("a").status().timeouts >= 1


def nested_calls(breakers):
    plain = breakers.protect("inner")(lambda: None)
    breaker = breakers.get("inner")

    async def work():
        pass

    return {
        "function": plain,
        "coroutine": lambda: asyncio.run(breakers.protect("inner")(work)()),
        "generator": lambda: list(breakers.protect("inner")(lambda: (yield))()),
        "call": lambda: breaker.call(int),
        "block": lambda: succeed(breaker),
    }


@pytest.mark.parametrize("kind", ["function", "coroutine", "generator", "call", "block"])
def test_a_nested_call_does_not_start_after_it(breakers, clock, kind):
    inner = nested_calls(breakers)[kind]
    inner()  # Its fast path is open now.
    with pytest.raises(CallTimeoutError), breakers.get("outer", deadline=0.25):
        inner()
        clock.advance(0.25)
        inner()
    inner()
    status = breakers.get("inner").status()
    assert (status.calls, status.failures, breakers.get("outer").status().failures) == (3, 0, 1)


@pytest.mark.parametrize(
    ("outer", "inner", "attempts"), [(2.5, 60, 3), (60, 1.5, 2), (2.5, None, 3)]
)
def test_a_nested_call_gets_what_is_left(breakers, make_registry, clock, outer, inner, attempts):
    starts = []
    breaker = make_registry().get("inner", deadline=inner, retries=4, retry_delay=0)
    with pytest.raises(Down):
        breakers.get("outer", deadline=outer).call(breaker.call, slow_failure(clock, 1, starts))
    assert len(starts) == attempts


def test_a_fallback_is_not_bound_by_its_own_calls_deadline(breakers, clock):
    second = breakers.protect("second")(lambda _: "answered")
    first = breakers.get("first", deadline=1, fallback={Down: second})
    assert first.call(slow_failure(clock, 5, [])) == "answered"


@pytest.mark.parametrize(("spent", "failures"), [(0.0, 1), (0.04, 0)])
def test_a_dependency_is_blamed_only_if_it_had_most_of_the_time(
    breakers, clock, monkeypatch, spent, failures
):
    # Timers are real, and the fake clock misses the time that passes between setting the two.
    monkeypatch.setattr("cb_core.calls.timeout._SAME_MOMENT", 1)

    @breakers.protect("outer", deadline="50ms")
    async def page():
        clock.advance(spent)
        await breakers.get("inner").call_async(asyncio.sleep, 3600)

    with pytest.raises(CallTimeoutError):
        asyncio.run(page())
    inner = breakers.get("inner").status()
    assert (inner.timeouts, inner.failures) == (1, failures)
    assert breakers.get("outer").status().failures == 1


def test_a_task_that_outlives_the_call_is_free_of_its_deadline(breakers, clock):
    async def background(go):
        await go.wait()
        return breakers.get("inner").call(str, "ran")

    async def main():
        go = asyncio.Event()
        async with breakers.get("outer", deadline="1h"):
            task = asyncio.create_task(background(go))
        clock.advance("2h")
        go.set()
        return await task

    assert asyncio.run(main()) == "ran"


def test_so_is_one_that_began_inside_it(make_registry):
    breakers = make_registry(clock=None)

    async def main():
        async with breakers.get("outer", deadline="1h"):
            receipt = breakers.get("mail").call_async(asyncio.sleep, 0.1, "sent")
            deadlines.inherited().at = time.monotonic() + 0.05
            task = asyncio.create_task(receipt)
            await asyncio.sleep(0)
        return await task

    assert asyncio.run(main()) == "sent"


def test_so_is_what_a_timed_function_leaves_behind(breakers, clock):
    context = breakers.get("outer", deadline=1, timeout="1h").call(copy_context)
    clock.advance(2)
    assert context.run(breakers.get("inner").call, str, "ran") == "ran"


def test_a_generators_block_does_not_bind_its_consumer(breakers, clock):
    def rows():
        with breakers.get("db", deadline=1):
            yield

    for _ in rows():
        clock.advance(2)
        succeed(breakers.get("payments"))
    with pytest.raises(CallTimeoutError), contextmanager(rows)():
        clock.advance(2)
        succeed(breakers.get("payments"))


def test_a_call_with_no_time_left_is_parked_and_replayed(breakers, clock, mail):
    with breakers.get("outer", deadline=1):
        clock.advance(2)
        assert isinstance(mail.send(1), Parked)
        assert breakers.control.replay().delivered == 1


def test_it_ends_the_wait_for_a_slot(make_registry):
    breaker = make_registry(clock=None).get("a", max_concurrent=1, max_wait="1h", deadline="20ms")
    held = breaker.acquire()
    with pytest.raises(BulkheadFullError):
        breaker.call(int)
    held.success()


def test_a_call_that_has_no_time_left_is_not_the_probe(breakers, clock):
    inner = breakers.get("inner")
    fail(inner, 5)
    with pytest.raises(CallTimeoutError), breakers.get("outer", deadline=1):
        clock.advance(5)
        inner.call(int)
    succeed(inner)
    assert state(inner) == "closed"


@pytest.mark.parametrize("outer", ["function", "coroutine"])
def test_no_retry_starts_once_an_outer_timeout_has_sent_the_caller_away(breakers, begun, outer):
    ended = threading.Event()

    def work():
        try:
            breakers.get("inner", retries=3).call(lambda: begun() and boom())
        finally:
            ended.set()

    async def hand_over():
        running = asyncio.get_running_loop().run_in_executor(None, copy_context().run, work)
        eventually(lambda: begun.entered)
        await running

    async def on_a_thread():
        try:
            await breakers.get("outer", timeout="50ms").call_async(hand_over)
        finally:
            begun.gate.set()

    succeed(breakers.get("inner"))
    with pytest.raises(CallTimeoutError):
        if outer == "function":
            breakers.get("outer", timeout="50ms").call(work)
        else:
            asyncio.run(on_a_thread())
    begun.gate.set()
    eventually(ended.is_set)
    assert len(begun.entered) == 1


async def stubborn():
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(3600)


async def stubborn_stream():
    await stubborn()
    return
    yield


async def in_a_block(breaker):
    async with breaker:
        await stubborn()


@pytest.mark.parametrize(
    "use",
    [
        lambda breaker: breaker.call_async(stubborn),
        lambda breaker: anext(breaker.call(stubborn_stream)),
        in_a_block,
    ],
)
def test_a_coroutine_that_swallows_its_cancellation_has_timed_out(breakers, use):
    async def main():
        with pytest.raises(CallTimeoutError):
            await use(breakers.get("a", timeout="1ms"))
        assert not asyncio.current_task().cancelling()

    asyncio.run(main())
    assert (breakers.get("a").status().timeouts, breakers.get("a").status().failures) == (1, 1)
