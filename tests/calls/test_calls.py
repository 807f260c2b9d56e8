"""The ways to make a protected call: decorators, `call`, `with` and permits."""

import asyncio
import functools
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from asgiref.sync import sync_to_async

from cb_core import CallFailed, CallRejected, ConfigError, RejectedError
from cb_core.worker.meter import BUFFER
from tests.support.calls import Down, boom, fail, rejection, state, succeed


def as_coroutine(fn):
    async def run(*args, **kwargs):
        return fn(*args, **kwargs)

    return run


def decorated(breakers, fn, **options):
    return breakers.protect("a", **options)(fn)


def decorated_async(breakers, fn, **options):
    protected = breakers.protect("a", **options)(as_coroutine(fn))
    return lambda *args, **kwargs: asyncio.run(protected(*args, **kwargs))


def called(breakers, fn, **options):
    return functools.partial(breakers.get("a", **options).call, fn)


def called_async(breakers, fn, **options):
    call = functools.partial(breakers.get("a", **options).call_async, as_coroutine(fn))
    return lambda *args, **kwargs: asyncio.run(call(*args, **kwargs))


@pytest.fixture(params=[decorated, decorated_async, called, called_async])
def protect(request, breakers):
    return functools.partial(request.param, breakers)


def test_arguments_and_results_pass_through(protect, breakers):
    echo = protect(lambda *args, **kwargs: (args, kwargs))
    for _ in range(3):
        assert echo(1, name="x", self=2) == ((1,), {"name": "x", "self": 2})
    assert breakers.get("a").status().calls == 3


def test_the_call_that_trips_gets_its_own_exception_and_the_next_does_not_run(protect):
    raised = []

    def time_out():
        raised.append(TimeoutError())
        raise raised[-1]

    call = protect(time_out)
    for _ in range(5):
        with pytest.raises(TimeoutError) as caught:
            call()
        assert caught.value is raised[-1]
    with pytest.raises(RejectedError):
        call()
    assert len(raised) == 5


def test_a_result_can_be_a_failure_and_is_still_returned(protect, breakers):
    call = protect(lambda value: value, is_failure=lambda value: value is None, failure_threshold=2)
    assert [call(value) for value in (None, 1, None, None)] == [None, 1, None, None]
    assert state(breakers.get("a")) == "open"


def test_a_plain_fallback_answers_only_rejections(protect):
    call = protect(boom, failure_threshold=2, fallback=lambda e, *a, **k: (e.name, a, k))
    for _ in range(2):
        with pytest.raises(Down):
            call()
    assert call(1, b=2) == ("a", (1,), {"b": 2})


def test_a_mapping_answers_failures_by_the_most_specific_type(protect):
    def throw(error):
        raise error

    fallback = {Exception: lambda *_: "any", (LookupError, OSError): lambda *_: "lookup"}
    call = protect(throw, failure_threshold=3, fallback=fallback)
    errors = [Down(), KeyError(), Down(), KeyError()]
    assert [call(error) for error in errors] == ["any", "lookup", "any", "any"]


def test_an_ignored_error_gets_no_fallback(protect):
    call = protect(boom, ignore=Down, fallback={Exception: lambda _: "no"})
    for _ in range(2):
        with pytest.raises(Down):
            call()


@pytest.mark.parametrize("fallback", [lambda _: "no", {RejectedError: lambda _: "no"}])
def test_another_breakers_rejection_gets_no_fallback_for_rejections(protect, breakers, fallback):
    breakers.control.force_open("inner")
    call = protect(breakers.get("inner").acquire, fallback=fallback, failure_threshold=1)
    for _ in range(2):
        with pytest.raises(RejectedError, match="'inner'"):
            call()


def test_another_breakers_rejection_gets_the_fallback_for_failures(protect, breakers):
    breakers.control.force_open("inner")
    fallback = {RejectedError: lambda _: "nothing ran", Exception: lambda error: error.name}
    assert protect(breakers.get("inner").acquire, fallback=fallback)() == "inner"


def test_a_fallbacks_own_error_surfaces(protect):
    call = protect(boom, fallback={Down: lambda _: 1 / 0})
    with pytest.raises(ZeroDivisionError) as caught:
        call()
    assert isinstance(caught.value.__context__, Down)


def test_an_abort_is_counted_after_a_hang_but_never_answered(breakers, clock):
    @breakers.protect("a", fallback={BaseException: lambda *_: "no"})
    def aborted(seconds):
        clock.advance(seconds)
        sys.exit(1)

    for seconds, failures in [(19, 0), (20, 1)]:
        with pytest.raises(SystemExit):
            aborted(seconds)
        assert breakers.get("a").status().failures == failures


def test_an_async_fallback_needs_an_async_call(breakers):
    fallback = as_coroutine(lambda error: "later")
    breakers.control.force_open("a")
    assert decorated_async(breakers, boom, fallback=fallback)() == "later"
    with pytest.raises(ConfigError, match="it is async and the call is not"):
        decorated(breakers, boom, fallback=fallback)


def test_call_refuses_a_coroutine_function(breakers):
    with pytest.raises(ConfigError, match="call_async"):
        breakers.get("a").call(as_coroutine(boom))
    assert breakers.get("a").status().calls == 0


def test_a_plain_function_that_returns_a_coroutine_is_refused_every_time(breakers):
    call = breakers.protect("a")(lambda: as_coroutine(boom)())
    for _ in range(3):
        with pytest.raises(ConfigError, match="directly on the async function"):
            call()


def test_no_lock_is_held_during_a_call(protect):
    meet = protect(threading.Barrier(2).wait)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):  # The first pair takes the general path, the second the hot one.
            assert sorted(pool.map(meet, [30, 30])) == [0, 1]


def test_no_call_is_lost_among_threads(breakers):
    call = breakers.protect("a", failure_threshold=None)(lambda n: n % 50 or boom())

    def work(_):
        for n in range(5000):
            with suppress(Down):
                call(n)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    status = breakers.get("a").status()
    assert (status.calls, status.failures) == (40_000, 800)


def test_a_healthy_call_runs_no_code_of_ours_but_its_wrapper(breakers):
    call, seen = breakers.protect("a")(lambda: None), []
    call()
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code.co_name))
    call()
    sys.setprofile(None)
    assert seen == ["protected", "monotonic", "<lambda>", "monotonic"]


def test_the_buffer_is_bounded(breakers):
    call = breakers.protect("a")(lambda: None)
    for _ in range(5 * BUFFER):
        call()
    assert len(breakers._worker().states["a"].fast_path.durations) <= BUFFER


def test_functions_of_one_name_in_two_modules_get_two_breakers(breakers):
    for module in ("shop.Tax", "shop.stock"):
        exec("@protect\ndef fetch(): pass", {"__name__": module, "protect": breakers.protect})
    assert {s.name for s in breakers.control.statuses()} == {"shop.tax.fetch", "shop.stock.fetch"}


def test_methods_keep_their_kind_and_signature(breakers):
    class Client:
        @breakers.protect
        def plain(self, amount: int = 1) -> int:
            """Its docstring."""
            return amount

        @breakers.protect
        @classmethod
        def of_class(cls):
            return cls

        @breakers.protect()
        @staticmethod
        def static(amount):
            return amount

    assert (Client().plain(2), Client().of_class(), Client().static(3)) == (2, Client, 3)
    assert str(inspect.signature(Client.plain)) == "(self, amount: int = 1) -> int"
    assert Client.plain.__doc__ == "Its docstring."
    assert len(breakers.control.statuses()) == 3


class AsyncCallable:
    async def __call__(self):
        raise Down


@pytest.mark.parametrize(
    "fn", [AsyncCallable(), functools.partial(as_coroutine(boom)), sync_to_async(boom)]
)
def test_async_callables_of_every_kind_are_awaited(breakers, fn):
    with pytest.raises(Down):
        asyncio.run(breakers.protect("a")(fn)())
    assert breakers.get("a").status().failures == 1


def test_a_class_cannot_be_protected(breakers):
    with pytest.raises(ConfigError, match="a function or a method"):
        breakers.protect("a")(AsyncCallable)


def test_the_first_outcome_given_to_a_permit_stands(breakers):
    breaker = breakers.get("a")
    with breaker as permit:
        permit.failure("declined by a proxy")
        permit.success()
    with pytest.raises(Down), breaker as permit:
        permit.ignore()
        raise Down
    status = breaker.status()
    assert (status.calls, status.failures, status.last_error) == (1, 1, "marked as a failure")


def test_tasks_that_share_a_handle_settle_their_own_permits(breakers, clock, events):
    breaker = breakers.get("a")

    async def block(gate):
        async with breaker:
            await gate.wait()
            raise Down

    async def main():
        gates, tasks = [asyncio.Event(), asyncio.Event()], []
        for gate in gates:
            tasks.append(asyncio.create_task(block(gate)))
            await asyncio.sleep(0)
            clock.advance(1)
        for gate, task in zip(gates, tasks, strict=True):
            gate.set()
            await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())
    assert [event.duration for event in events] == [2, 1]


def test_a_block_may_end_on_another_thread(breakers):
    stack = ExitStack()
    stack.enter_context(breakers.get("a"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(stack.close).result()
    assert breakers.get("a").status().calls == 1


def test_a_failure_event_carries_the_live_exception_on_the_callers_thread(breakers):
    seen, error = [], Down()
    breakers.subscribe(lambda event: seen.append((event, threading.current_thread())))
    fail(breakers.get("a"), error=error)
    assert seen == [(CallFailed("a", error, "Down", 0), threading.current_thread())]


def test_listeners_may_read_the_status_and_may_raise(breakers, caplog):
    breaker, states = breakers.get("a", failure_threshold=1), []
    breakers.subscribe(lambda _: 1 / 0)
    listener = breakers.subscribe(lambda _: states.append(state(breaker)))
    fail(breaker)
    assert states == ["open"] * 3  # The failure, the opening and the incident.
    assert "A listener of breaker 'a' raised ZeroDivisionError" in caplog.text
    breakers.unsubscribe(listener)
    rejection(breaker)
    assert len(states) == 3


def test_a_listener_that_is_refused_does_not_hear_of_it(breakers, events):
    breaker = breakers.get("alerts")
    breakers.control.force_open("alerts")
    breakers.subscribe(lambda _: rejection(breaker))
    rejection(breaker)
    assert sum(isinstance(event, CallRejected) for event in events) == 1


def test_the_status_counts_the_window(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1, slow_call=2)
    succeed(breaker, 2)
    breaker.call(clock.advance, 4)
    fail(breaker)
    rejection(breaker)
    s = breaker.status()
    assert (s.calls, s.failures, s.slow_calls, s.rejections, s.mean_latency) == (4, 1, 1, 1, 1)
