"""Every guard that waits does so on asyncio and on Trio, and says so where it cannot."""

import threading
from functools import partial

import anyio
import pytest
from django.core.cache.backends.locmem import LocMemCache

from cb_core import RESTART, BulkheadFullError, CallTimeoutError, ConfigError, Registry, last_good
from cb_core.util import event_loops
from cb_core.util.event_loops import finish as on_an_unknown_loop
from cb_core.util.process import Latch
from tests.support.calls import Down
from tests.support.projects import script

LONG = 60


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    return partial(anyio.run, backend=request.param)


def failing(times):
    outcomes = [Down()] * times

    async def work():
        if outcomes:
            raise outcomes.pop()
        return "ok"

    return work


def test_a_wait_ends_at_its_limit_or_when_another_thread_is_done(run):
    pending = Latch()
    thread = threading.Thread(target=pending.set)

    async def main():
        assert not await event_loops.AWAITING.until(pending, 0.001)
        with anyio.move_on_after(0.001):
            await event_loops.AWAITING.until(pending)
        assert not pending.done()
        thread.start()
        assert await event_loops.AWAITING.until(pending)

    run(main)
    thread.join()


def test_a_latch_may_be_set_after_the_loop_that_waited_for_it(run, caplog):
    latch = Latch()
    assert not run(event_loops.AWAITING.until, latch, 0)
    latch.set()
    assert not caplog.text


def test_work_runs_on_another_thread(run):
    assert run(event_loops.AWAITING.work, threading.get_ident) != threading.get_ident()
    assert on_an_unknown_loop(event_loops.AWAITING.work(lambda: "done")) == "done"


def test_a_call_is_retried(run, breakers):
    assert run(breakers.get("a", retries=2).call_async, failing(2)) == "ok"
    assert run(Registry().get("a", retries=2, retry_delay="1ms").call_async, failing(2)) == "ok"


def test_a_call_waits_for_a_slot(run, breakers):
    breaker, order = breakers.get("a", max_concurrent=1, max_wait=LONG), []

    async def work(number):
        async with breaker:
            order.append(number)

    async def main():
        held = await breaker.acquire_async()
        async with anyio.create_task_group() as tasks:
            for number in range(3):
                tasks.start_soon(work, number)
                await anyio.wait_all_tasks_blocked()
            assert order == []
            held.success()

    run(main)
    assert (order, breaker.status().slots_in_use) == ([0, 1, 2], 0)


def test_a_coroutine_a_block_and_a_generator_time_out(run, breakers):
    breaker = breakers.get("a", timeout="1ms")

    async def block():
        async with breaker, anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.sleep, 5)

    @breakers.protect("a")
    async def items():
        await anyio.sleep(5)
        yield

    for main in (partial(breaker.call_async, anyio.sleep, 5), block, lambda: anext(items())):
        with pytest.raises(CallTimeoutError):
            run(main)
    assert breaker.status().timeouts == 3


def test_the_callers_own_cancellation_is_not_a_timeout(run, breakers):
    breaker = breakers.get("a", timeout=LONG)

    async def main():
        with anyio.move_on_after(0.001) as scope:
            await breaker.call_async(anyio.sleep_forever)
        return scope.cancelled_caught

    assert run(main)
    assert breaker.status().failures == 0


def test_last_good_uses_djangos_cache(run, breakers, caplog):
    cache, answers = LocMemCache("event loops", {}), ["kept"]
    cache.clear()

    @breakers.protect("a", fallback=last_good("1m", cache=cache))
    async def read():
        return answers.pop()

    assert (run(read), run(read), caplog.text) == ("kept", "kept", "")


def test_a_component_is_shared_restarted_and_stopped(run, breakers, caplog):
    built, stopped = [], []

    async def start():
        await anyio.wait_all_tasks_blocked()
        built.append(len(built))
        return built[-1]

    async def stop(instance):
        await anyio.sleep(0)
        stopped.append((instance, event_loops.running()))

    component = breakers.supervise("c", start=start, stop=stop, on={Down: RESTART}, max_wait=LONG)

    async def use(error=None):
        async with component.use():
            if error:
                raise error

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(use)
            tasks.start_soon(use)
        with pytest.raises(Down):
            await use(Down())
        await use()
        breakers.close()
        await anyio.wait_all_tasks_blocked()
        await use()
        return event_loops.running()

    loop = run(main)
    breakers.close()  # As at exit, when the loop has ended.
    assert (built, stopped) == ([0, 1, 2], [(0, loop), (1, loop), (2, loop)])
    assert "raised" not in caplog.text


def test_an_unknown_loop_is_told_what_cannot_work(breakers, caplog):
    with pytest.raises(ConfigError, match="only on asyncio or Trio"):
        on_an_unknown_loop(breakers.get("a", retries=1).call_async(failing(1)))
    breaker = breakers.get("b", timeout=1, max_concurrent=1, max_wait=LONG)
    for _ in range(2):
        assert on_an_unknown_loop(breaker.call_async(failing(0))) == "ok"
        held = breakers.get("b").acquire()
        with pytest.raises(BulkheadFullError):
            on_an_unknown_loop(breaker.call_async(failing(0)))
        held.success()
    assert caplog.text.count("The timeout of breaker 'b' does nothing") == 1
    assert caplog.text.count("The max_wait of breaker 'b' does nothing") == 1


def test_trio_is_not_imported():
    script("""
        import asyncio, sys
        from cb_core import Registry
        asyncio.run(Registry().get("a", timeout=60).call_async(asyncio.sleep, 0))
        assert "trio" not in sys.modules
    """)
