"""Each way of making a call has the store told of its outcome before `os._exit` can come."""

import asyncio

import pytest

from cb_core.fleet.sync import FIRST_CALLS
from tests.support.calls import succeed
from tests.support.projects import script
from tests.support.stores import FaultyStore

JOB = """
import asyncio, contextlib, os, sys, trio, cb_core

breakers = cb_core.Registry(sys.argv[1], max_store_wait=30, sync_interval="1h")

def plain(breaker):
    breaker.call(int)

def block(breaker):
    with breaker:
        pass

def by_hand(breaker):
    breaker.acquire().success()

def generator(breaker):
    list(breakers.protect(breaker.name)(numbers)())

def numbers():
    yield 1

async def more_numbers():
    yield 1

async def nothing():
    pass

async def coroutine(breaker):
    await breakers.protect(breaker.name)(nothing)()

async def async_block(breaker):
    async with breaker:
        pass

async def async_permit(breaker):
    async with await breaker.acquire_async():
        pass

async def async_generator(breaker):
    [n async for n in breakers.protect(breaker.name)(more_numbers)()]

async def plain_in_a_loop(breaker):
    plain(breaker)

async def block_in_a_loop(breaker):
    block(breaker)

def on_trio(breaker):
    trio.run(coroutine, breaker)

for name in sys.argv[2:]:
    if os.fork() == 0:
        with contextlib.suppress(cb_core.RejectedError):
            if work := globals()[name](breakers.get(name)):
                asyncio.new_event_loop().run_until_complete(work)
        os._exit(0)
    os.wait()
"""
WAYS = [
    *("plain", "block", "by_hand", "generator", "coroutine", "async_block", "async_permit"),
    *("async_generator", "plain_in_a_loop", "block_in_a_loop", "on_trio"),
]


@pytest.mark.parametrize("counted", ["calls", "rejections"])
def test_a_forked_jobs_one_call_is_counted(tmp_path, make_registry, counted):
    url = f"sqlite:///{tmp_path}/b.db"
    control = make_registry(url, clock=None).control
    if counted == "rejections":
        control.force_open(WAYS)
    script(JOB, url, *WAYS)
    found = {status.name: getattr(status, counted) for status in control.statuses()}
    assert found == dict.fromkeys(WAYS, 1)


def test_a_child_does_not_report_its_parents_calls_again(tmp_path, make_registry):
    source = """
        import os, sys, cb_core

        breakers = cb_core.Registry(sys.argv[1], max_store_wait=30)
        for _ in range(10):
            breakers.get("a").call(int)
        breakers.close()
        for _ in range(3):
            if os.fork() == 0:
                breakers.get("a").call(int)
                os._exit(0)
            os.wait()
    """
    url = f"sqlite:///{tmp_path}/b.db"
    script(source, url)
    assert make_registry(url, clock=None).control.status("a").calls == 13


@pytest.mark.parametrize("is_async", [False, True])
def test_the_wait_for_the_store_does_not_use_up_an_outer_timeout(make_registry, is_async):
    store = FaultyStore()
    breakers = make_registry(store, max_store_wait=30)
    succeed(breakers.get("outer"), FIRST_CALLS)

    def charge():
        store.thawed.clear()
        return "receipt"

    async def checkout():
        async with breakers.get("inner"):
            return charge()

    try:
        outer = breakers.get("outer", timeout=5)
        if is_async:
            assert asyncio.run(outer.call_async(checkout)) == "receipt"
        else:
            assert outer.call(breakers.get("inner").call, charge) == "receipt"
    finally:
        store.thawed.set()
