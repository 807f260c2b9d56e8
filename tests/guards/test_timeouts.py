import asyncio
import contextvars
import gc
import pickle
import threading
import tracemalloc
from contextlib import AsyncExitStack, suppress

import psutil
import pytest
from asgiref.sync import sync_to_async

from cb_core import BulkheadFullError, CallFailed, CallTimeoutError, ConfigError
from cb_core.guards import pool
from tests.support.calls import Down, boom, eventually, rejection, state
from tests.support.projects import script

SOON = "50ms"  # For work that never ends by itself.
NEVER = 60


async def hang():
    await asyncio.Event().wait()


def abandon(breaker, blocked):
    """Time a call out while it runs. On a busy machine the deadline may come before its start."""
    count = len(blocked.entered)
    abandoned = breaker._site.state().guards.get().pool
    before = abandoned.abandoned
    while abandoned.abandoned == before:
        with pytest.raises(CallTimeoutError) as caught:
            breaker.call(blocked)
    eventually(lambda: len(blocked.entered) > count)
    return caught.value


def test_a_blocking_call_is_given_up_and_counted(breakers, blocked, events):
    breaker = breakers.get("a", timeout=SOON, failures=Down)
    with pytest.raises(TimeoutError, match=r"'a' gave up on the call after 0\.05 s") as caught:
        breaker.call(blocked)
    status = breaker.status()
    assert (status.calls, status.failures, status.timeouts) == (1, 1, 1)
    assert [(type(event), event.error) for event in events] == [(CallFailed, caught.value)]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.name, copy.timeout, copy.errno) == (CallTimeoutError, "a", 0.05, None)


@pytest.mark.parametrize("error", [Down(), TimeoutError(), StopIteration(), SystemExit()])
def test_an_exception_comes_back_from_the_thread_unchanged(breakers, error):
    def work():
        raise error

    with pytest.raises(type(error)) as caught:
        breakers.get("a", timeout=NEVER).call(work)
    assert caught.value is error
    assert breakers.get("a").status().timeouts == 0


def test_the_work_sees_the_callers_context_on_a_thread_that_is_used_again(breakers):
    user = contextvars.ContextVar("user")

    @breakers.protect("a", timeout=NEVER)
    def work(*, fn):
        return user.get(), threading.current_thread()

    seen = [(user.set(name), work(fn=1))[1] for name in ("ann", "bob")]
    assert [name for name, _ in seen] == ["ann", "bob"]
    assert seen[0][1] is seen[1][1] is not threading.current_thread()


def test_an_idle_thread_ends(breakers, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.001)
    breaker = breakers.get("a", timeout=NEVER)
    threads = {breaker.call(threading.current_thread) for _ in range(300)}
    eventually(lambda: not any(thread.is_alive() for thread in threads))


def test_an_abandoned_call_keeps_its_slot_until_it_ends(breakers, blocked):
    breaker = breakers.get("a", timeout=SOON, max_concurrent=1, failure_threshold=None)
    abandon(breaker, blocked)
    assert breaker.status().slots_in_use == 1
    assert isinstance(rejection(breakers.get("a")), BulkheadFullError)
    failures = breaker.status().failures
    blocked.gate.set()
    eventually(lambda: breaker.status().slots_in_use == 0)
    assert breaker.status().calls == failures  # The late success counts for nothing.


def test_hung_threads_are_bounded_and_starve_no_other_breaker(breakers, blocked):
    breaker = breakers.get("a", timeout="1ms")
    breakers.control.force_close("a")
    for _ in range(pool.MAX_ABANDONED):
        abandon(breaker, blocked)
    with pytest.raises(BulkheadFullError, match="32 calls that timed out are still running"):
        breaker.call(blocked)
    assert breakers.get("b", timeout=NEVER).call(str, 1) == "1"
    blocked.gate.set()
    breakers.control.tune("a", timeout=NEVER)
    eventually(lambda: not breaker._site.state().guards.get().pool.abandoned)
    assert breaker.call(str, 1) == "1"


def test_healthy_callers_are_not_limited_by_the_pool(breakers):
    callers = 2 * pool.MAX_ABANDONED
    meet, done = threading.Barrier(callers, timeout=60), []
    breaker = breakers.get("a", timeout=NEVER)
    threads = [
        threading.Thread(target=lambda: done.append(breaker.call(meet.wait)))
        for _ in range(callers)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == callers


def test_without_a_thread_to_be_had_the_call_still_runs(breakers, monkeypatch, caplog):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    breaker = breakers.get("a", timeout=NEVER)
    assert [breaker.call(str, 1), breaker.call(str, 2)] == ["1", "2"]
    assert caplog.text.count("runs without its timeout") == 1


def test_a_hung_call_does_not_hold_up_exit_and_a_child_gets_threads_of_its_own():
    done = script("""
        import os, threading
        from cb_core import Registry
        breaker = Registry().get("a", timeout=1)
        breaker.call(str)
        if os.fork() == 0:
            os._exit(breaker.call(int, "7"))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        try:
            breaker.call(threading.Event().wait)
        except TimeoutError:
            print("gave up")
    """)
    assert done.stdout.split("\n")[:2] == ["7", "gave up"]


def test_under_gevent_calls_time_out_and_share_slots():
    done = script("""
        from gevent import monkey; monkey.patch_all()
        import gevent, gevent.event
        from cb_core import Registry
        breakers, running, most = Registry(), [], []
        @breakers.protect("a", timeout=60, max_concurrent=2, max_wait=60)
        def work():
            running.append(1); gevent.sleep(0.001); most.append(len(running)); running.pop()
        gevent.joinall([gevent.spawn(work) for _ in range(50)], raise_error=True)
        try:
            breakers.get("b", timeout=0.05).call(gevent.event.Event().wait)
        except TimeoutError:
            print(len(most), max(most))
    """)
    assert done.stdout == "50 2\n"


def test_a_coroutine_is_cancelled(breakers):
    cancelled = []

    @breakers.protect("a", timeout=SOON, failure_threshold=1)
    async def work():
        try:
            await hang()
        except asyncio.CancelledError:
            cancelled.append(True)
            raise

    async def main():
        with pytest.raises(CallTimeoutError):
            await work()
        return asyncio.current_task().cancelling()

    assert asyncio.run(main()) == 0
    assert (cancelled, state(breakers.get("a"))) == ([True], "open")


def test_a_coroutines_own_timeout_and_a_cancellation_are_not_ours(breakers):
    breaker = breakers.get("a", timeout=NEVER)

    async def impatient():
        async with asyncio.timeout(0):
            await hang()

    async def main():
        with pytest.raises(TimeoutError) as caught:
            await breaker.call_async(impatient)
        assert type(caught.value) is TimeoutError
        task = asyncio.create_task(breaker.call_async(hang))
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert (breaker.status().failures, breaker.status().timeouts) == (1, 0)


def test_an_async_block_and_each_item_of_an_async_generator_have_the_deadline(breakers):
    breaker = breakers.get("a", timeout=SOON, max_concurrent=1)

    @breakers.protect("a")
    async def items():
        yield 1
        await hang()

    async def main():
        with pytest.raises(CallTimeoutError):
            async with breaker:
                await hang()
        stream = items()
        assert await anext(stream) == 1
        with pytest.raises(CallTimeoutError):
            await anext(stream)

    asyncio.run(main())
    status = breaker.status()
    assert (status.timeouts, status.failures, status.slots_in_use) == (2, 2, 0)


def test_a_default_timeout_does_not_cancel_the_consumer_of_a_generators_block(make_registry):
    breaker = make_registry(defaults={"timeout": "1ms"}).get("a")

    async def items():
        async with breaker:
            yield 1
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(breaker)
            yield 2

    async def main():
        return [await asyncio.sleep(0.02, item) async for item in items()]

    assert asyncio.run(main()) == [1, 2]


def test_where_a_timeout_cannot_apply_it_says_so_at_once(breakers):
    breaker = breakers.get("a", timeout=1)
    with pytest.raises(ConfigError, match="blocking `with` block"), breaker:
        pytest.fail("the block ran")
    with pytest.raises(ConfigError, match="settled by hand"):
        breaker.acquire()
    with pytest.raises(ConfigError, match="a generator"):
        breakers.protect("a", timeout=1)(lambda: (yield))
    assert breaker.status().calls == 0


def test_a_function_moves_to_a_thread_only_if_its_own_code_names_timeout(make_registry, caplog):
    breakers = make_registry(defaults={"timeout": NEVER}, breakers={"b": {"timeout": NEVER}})
    here = threading.current_thread()
    assert breakers.get("a").call(threading.current_thread) is here
    assert not caplog.text
    for _ in range(2):
        assert breakers.get("b").call(threading.current_thread) is here
    assert caplog.text.count("the code must name timeout=") == 1
    assert breakers.get("b", timeout=None).call(threading.current_thread) is not here
    assert breakers.get("b").call(threading.current_thread) is here


def test_the_operator_sets_a_timeout_while_running(breakers, blocked):
    blocking = breakers.protect("a", timeout=None)(lambda work: work())
    cancelled = breakers.protect("b")(hang)
    assert blocking(threading.current_thread) is threading.current_thread()
    breakers.control.tune(["a", "b"], timeout=SOON)
    with pytest.raises(CallTimeoutError):
        blocking(blocked)
    with pytest.raises(CallTimeoutError):
        asyncio.run(cancelled())


@pytest.mark.parametrize("guard", ["timeout", "retries"])
def test_tuning_needs_the_leave_of_a_call_site_in_some_worker(make_registry, tmp_path, guard):
    store = f"sqlite:///{tmp_path}/b.db"
    worker, operator = make_registry(store), make_registry(store).control
    worker.protect("plain")(boom)
    worker.protect("allowed", **{guard: None})(boom)
    worker.close()
    with pytest.raises(ConfigError, match=f"'plain': none of its call sites.*name {guard}="):
        operator.tune("*", **{guard: 2})
    assert not operator.history()
    assert operator.tune(["allowed", "unused"], **{guard: 2}) == ["allowed", "unused"]
    assert operator.tune("plain", **{guard: "off"}, max_concurrent=1) == ["plain"]


def test_a_handle_allows_a_timeout_once_async_code_has_used_it(breakers):
    asyncio.run(breakers.get("a").call_async(asyncio.sleep, 0))
    assert breakers.control.tune("a", timeout=1) == ["a"]


def test_a_probe_keeps_its_lease_for_as_long_as_its_timeout(breakers, clock):
    breakers.get("a", timeout=100, failure_threshold=1)
    breaker = breakers.get("a")
    breaker.acquire().failure()
    clock.advance(5)
    probe = breaker.acquire()
    clock.advance(99)
    assert "waiting for a probe" in rejection(breaker).reason
    probe.success()


@pytest.mark.slow
@pytest.mark.parametrize("bulkhead", ["process", "host"])
def test_ten_thousand_timeouts_leave_nothing_behind(breakers, own_tmp, bulkhead):
    options = {"max_concurrent": 50, "max_wait": NEVER, "bulkhead": bulkhead}
    breaker = breakers.get("a", timeout=1e-6, **options)
    breakers.control.force_close("a")
    release, process = threading.Semaphore(0), psutil.Process()
    abandoned = breaker._site.state().guards.get().pool

    def run_until(timeouts):
        for _ in range(timeouts):
            with suppress(CallTimeoutError):
                breaker.call(lambda: release.acquire(timeout=60))
            if abandoned.abandoned >= 40:
                let_go()
        let_go()
        asyncio.run(cancel(timeouts))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    def let_go():
        if count := abandoned.abandoned:
            release.release(count)
        eventually(lambda: breaker.status().slots_in_use == 0)

    async def cancel(timeouts):
        for _ in range(timeouts // 50):
            calls = [breaker.call_async(hang) for _ in range(50)]
            await asyncio.gather(*calls, return_exceptions=True)

    threads, descriptors = threading.active_count(), process.num_fds()
    tracemalloc.start()
    try:
        early, late = run_until(500), run_until(5000)
    finally:
        tracemalloc.stop()
    assert (breaker.status().timeouts, breaker.status().slots_in_use) == (11_000, 0)
    assert threading.active_count() <= threads + 100
    assert process.num_fds() <= descriptors
    assert late - early < 500_000


def test_an_abandoned_call_still_lends_its_slot_to_its_nested_calls(breakers, blocked):
    breaker, steps = breakers.get("a", timeout=SOON, max_concurrent=1, failure_threshold=None), []

    def work():
        blocked()
        steps.extend(breakers.get("a").call(str, step) for step in "12")

    while not breaker.status().slots_in_use:
        with pytest.raises(CallTimeoutError):
            breaker.call(work)
    blocked.gate.set()
    eventually(lambda: not breaker.status().slots_in_use)
    assert steps == ["1", "2"]


def test_a_timeout_around_sync_to_async_is_refused(breakers):
    with pytest.raises(ConfigError, match="inside sync_to_async"):
        breakers.protect("a", timeout=1)(sync_to_async(boom))


def test_a_wrappers_blocks_each_end_their_own_permit(breakers):
    breaker = breakers.get("a", timeout=NEVER)

    class Wrapper:
        async def __aenter__(self, *unused):
            return await breaker.__aenter__()

        async def __aexit__(self, *exception):
            return await breaker.__aexit__(*exception)

    async def block(steps):
        async with Wrapper() as permit:
            for _ in range(steps):
                await asyncio.sleep(0)
        return not permit.unsettled

    async def main():
        return await asyncio.gather(*(block(number * 7 % 11) for number in range(200)))

    assert all(asyncio.run(main()))
