import asyncio
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cb_core import BulkheadFullError, CallRejected, CircuitOpenError, ConfigError
from tests.support.calls import Down, boom, eventually, fail, rejection, state, succeed
from tests.support.projects import script
from tests.support.web import running

LONG = 60

pytestmark = pytest.mark.usefixtures("own_tmp")


@pytest.fixture(params=["process", "host"])
def get(request, breakers):
    return lambda limit, **options: breakers.get(
        "a", max_concurrent=limit, bulkhead=request.param, **options
    )


def waiting(breaker):
    return len(breaker._site.state().guards.get().bulkhead._queue)


def test_a_full_bulkhead_refuses_and_that_is_no_evidence(get, events):
    breaker = get(2, failure_threshold=1)
    first, second = breaker.acquire(), breaker.acquire()
    error = rejection(breaker)
    assert type(error) is BulkheadFullError
    assert "all 2 of this" in str(error)
    assert events == [CallRejected("a", error, False)]
    status = breaker.status()
    assert (status.state, status.calls, status.slots_in_use) == ("closed", 0, 2)
    assert (status.rejections, status.bulkhead_rejections) == (1, 1)
    first.success()
    second.ignore()
    succeed(breaker, 3)
    assert breaker.status().slots_in_use == 0


def test_every_way_to_end_frees_the_slot(breakers, get):
    breaker = get(1)
    fail(breaker)
    fail(breaker, error=KeyboardInterrupt())
    breaker.acquire()  # And dropped.
    with pytest.raises(Down):
        breakers.protect("a")(boom)()
    succeed(breaker)


def test_a_block_keeps_its_slot_after_settling_by_hand(get):
    breaker = get(1)
    with breaker as permit:
        permit.success()
        assert breaker.status().slots_in_use == 1
    assert breaker.status().slots_in_use == 0


@pytest.mark.parametrize("is_probe", [False, True])
def test_a_generator_keeps_its_slot_until_it_ends(breakers, get, clock, is_probe):
    breaker = get(1, failure_threshold=1)
    if is_probe:
        fail(breaker)
        clock.advance(5)
    items = breakers.protect("a")(lambda: (yield from "ab"))()
    next(items)
    assert isinstance(rejection(breaker), BulkheadFullError)
    items.close()
    succeed(breaker)


def test_a_plain_fallback_answers_a_full_bulkhead(get):
    with get(1).acquire() as _, ThreadPoolExecutor(1) as other:
        answer = other.submit(get(1, fallback=type).call, boom).result()
    assert answer is BulkheadFullError


def test_a_probe_that_finds_no_slot_leaves_the_probing_to_the_next_call(breakers, get, clock):
    breaker = get(2, failure_threshold=1)
    slow = breaker.acquire()
    fail(breaker)
    breakers.control.tune("a", max_concurrent=1)
    clock.advance(5)
    assert isinstance(rejection(breaker), BulkheadFullError)
    slow.ignore()
    succeed(breaker)
    assert state(breaker) == "closed"


def test_forced_closed_keeps_the_bulkhead_and_shadow_only_counts(breakers, get):
    breaker = get(1, max_wait="1ms")
    held = breaker.acquire()
    breakers.control.force_close("a")
    assert isinstance(rejection(breaker), BulkheadFullError)
    breakers.control.shadow("a")
    succeed(breaker)
    assert (breaker.status().shadow_rejections, breaker.status().slots_in_use) == (1, 1)
    held.success()


def test_nested_calls_borrow_the_outer_slot_one_at_a_time(get):
    breaker = get(1)
    with breaker:
        succeed(breaker, 2)
        inner = breaker.acquire()
        assert isinstance(rejection(breaker), BulkheadFullError)
    assert isinstance(rejection(breaker), BulkheadFullError)  # The inner one is still running.
    inner.success()
    assert breaker.status().slots_in_use == 0


def test_nested_tasks_take_turns_at_the_outer_slot(get):
    breaker = get(1, max_wait=LONG)

    async def main():
        async with breaker:
            return await asyncio.gather(*(breaker.call_async(asyncio.sleep, 0, n) for n in "abc"))

    assert asyncio.run(main()) == ["a", "b", "c"]


def test_waiters_enter_in_their_order_and_the_wait_is_not_the_dependencys_time(get, clock):
    breaker, order = get(1, max_wait=LONG, slow_call=1), []
    held = breaker.acquire()
    with ThreadPoolExecutor(4) as threads:
        for number in range(4):
            threads.submit(breaker.call, order.append, number)
            eventually(lambda number=number: waiting(breaker) == number + 1)
        clock.advance(2)
        held.ignore()
    assert (order, breaker.status().slow_calls) == ([0, 1, 2, 3], 0)


def test_a_waiter_does_not_run_if_the_circuit_has_opened_meanwhile(get):
    breaker = get(1, max_wait=LONG, failure_threshold=1)
    held = breaker.acquire()
    with ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(breaker.call, int)
        eventually(lambda: waiting(breaker))
        with held:
            held.failure()
    assert type(waiter.exception()) is CircuitOpenError
    assert breaker.status().slots_in_use == 0


def test_a_wait_ends_in_a_rejection(get):
    breaker = get(1, max_wait="20ms")
    held = breaker.acquire()
    assert isinstance(rejection(breaker), BulkheadFullError)
    with pytest.raises(BulkheadFullError):
        asyncio.run(breaker.acquire_async())
    held.success()
    assert waiting(breaker) == 0


def test_the_operator_resizes_it_while_calls_run_and_wait(breakers, get):
    breaker = get(1, max_wait=LONG)
    first = breaker.acquire()
    with ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(breaker.acquire)
        eventually(lambda: waiting(breaker))
        breakers.control.tune("a", max_concurrent=2)
        second = waiter.result(30)
    breakers.control.tune("a", max_concurrent=1, max_wait=0)
    first.success()
    assert isinstance(rejection(breaker), BulkheadFullError)
    breakers.control.tune("a", max_concurrent="off")
    succeed(breaker)
    second.success()


def test_threads_and_tasks_share_the_limit_and_cancellation_leaks_no_slot(get):
    breaker, inside, most = get(3, max_wait=LONG), [], []

    def count():
        inside.append(1)
        most.append(len(inside))

    async def work():
        count()
        try:
            await asyncio.sleep(0)
        finally:
            inside.pop()

    async def storm(seed):
        dice = random.Random(seed)
        for _ in range(60):
            tasks = [asyncio.create_task(breaker.call_async(work)) for _ in range(10)]
            for task in dice.sample(tasks, 7):
                for _ in range(dice.randrange(3)):
                    await asyncio.sleep(0)
                task.cancel()
            ended = await asyncio.gather(*tasks, return_exceptions=True)
            assert not any(isinstance(outcome, Exception) for outcome in ended)

    def blocking():
        for _ in range(200):
            breaker.call(lambda: (count(), inside.pop()))

    with ThreadPoolExecutor(3) as threads:
        jobs = [threads.submit(asyncio.run, storm(n)) for n in (1, 2)] + [threads.submit(blocking)]
    assert [job.result() for job in jobs] == [None] * 3
    assert (max(most), breaker.status().slots_in_use, waiting(breaker)) == (3, 0, 0)
    assert len([breaker.acquire() for _ in range(3)]) == 3


HOLDER = """
import os, sys
from cb_core import Registry
permit = Registry().get("a", max_concurrent=2, bulkhead="host").acquire()
if os.fork() == 0:
    print("held", flush=True)
sys.stdin.read()
"""


def test_a_hosts_slots_span_processes_and_a_kill_frees_one(make_registry):
    options = {"max_concurrent": 2, "bulkhead": " Host "}
    breaker, pipe = make_registry().get("a", **options), subprocess.PIPE
    with running(sys.executable, "-c", HOLDER, stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout.readline() == b"held\n"
        ours = breaker.acquire()
        assert "of this host's slots" in rejection(breaker).reason
        succeed(make_registry().get("b", **options))
        succeed(make_registry(host="another").get("a", **options))
        os.kill(holder.pid, signal.SIGKILL)  # Its child lives on.
        holder.wait()
        succeed(breaker)
        ours.success()


def test_a_waiter_gets_the_slot_that_another_worker_frees(make_registry):
    options = {"max_concurrent": 1, "bulkhead": "host", "max_wait": LONG}
    held, breaker = (
        make_registry().get("a", **options).acquire(),
        make_registry().get("a", **options),
    )
    waiter = threading.Thread(target=succeed, args=[breaker])
    waiter.start()
    eventually(lambda: waiting(breaker))
    held.success()
    waiter.join()
    assert breaker.status().calls == 1


def test_fleets_with_different_stores_have_their_own_slots(make_registry, tmp_path):
    options = {"max_concurrent": 1, "bulkhead": "host"}
    stores = [f"sqlite:///{tmp_path}/{name}.db" for name in "xxy"]
    first, same, other = (make_registry(store).get("a", **options) for store in stores)
    held = first.acquire()
    assert isinstance(rejection(same), BulkheadFullError)
    succeed(other)
    held.success()


def test_a_removed_folder_is_made_again(breakers, own_tmp, caplog):
    breaker = breakers.get("a", max_concurrent=1, bulkhead="host")
    succeed(breaker)
    (folder,) = own_tmp.glob("breakerboard-*")
    folder.rename(own_tmp / "cleaned")
    succeed(breaker)
    assert (folder.is_dir(), caplog.text) == (True, "")


def test_a_folder_that_others_can_use_leaves_the_limit_per_process(breakers, own_tmp, caplog):
    folder = own_tmp / f"breakerboard-{os.getuid()}"
    folder.mkdir()
    folder.chmod(0o777)
    breaker = breakers.get("a", max_concurrent=1, bulkhead="host")
    succeed(breaker, 2)
    held = breaker.acquire()
    assert isinstance(rejection(breaker), BulkheadFullError)
    held.success()
    assert caplog.text.count("counted per process") == 1
    assert not list(folder.iterdir())


def test_the_fleets_status_adds_up_the_slots_of_live_workers(make_registry, tmp_path, clock):
    store = f"sqlite:///{tmp_path}/b.db"
    workers = [make_registry(store) for _ in range(2)]
    held = [worker.get("a", max_concurrent=5).acquire() for worker in workers]
    for worker in workers:
        worker.close()
    operator = make_registry(store).control
    assert operator.status("a").slots_in_use == len(held)
    clock.advance(13)
    assert operator.status("a").slots_in_use == 0


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"bulkhead": "fleet"}, "expected process or host"),
        ({"max_concurrent": 0}, "from 1 to"),
        ({"max_wait": -1}, "negative"),
        ({"timeout": 0}, "more than 0"),
        ({"retries": 101}, "from 0 to 100"),
        ({"retry_budget": 20}, "write 20%"),
        ({"priority": "urgent"}, "expected low, normal or critical"),
    ],
)
def test_a_wrong_guard_says_why(breakers, options, why):
    with pytest.raises(ConfigError, match=why):
        breakers.get("a", **options)


@pytest.mark.parametrize("bulkhead", ["process", "host"])
def test_a_signal_handler_that_raises_loses_no_slot(bulkhead):
    program = """
        import gc, signal, sys
        from cb_core import Registry
        breaker = Registry().get("a", max_concurrent=1, bulkhead=sys.argv[1])
        breaker.call(int)
        def abort(*_):
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, abort)
        sys.unraisablehook = id
        for number in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + number * 1e-7)
                for _ in range(500):
                    breaker.acquire().ignore()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            gc.collect(0)
            breaker.call(int)
    """
    script(program, bulkhead)


def test_a_copy_of_the_descriptor_does_not_keep_a_freed_slot(breakers):
    breaker = breakers.get("a", max_concurrent=1, bulkhead="host")
    with breaker as permit:
        copy = os.dup(permit.slot.files[0].fileno())  # As a fork on another thread makes.
    succeed(breaker)
    os.close(copy)


def test_a_bulkhead_without_slots_is_pointed_out(breakers, caplog):
    succeed(breakers.get("a", bulkhead="host"), 2)
    assert caplog.text.count("does nothing without max_concurrent") == 1
