"""The sync thread, and stores that fail."""

import asyncio
import os
import sys
import threading
from types import SimpleNamespace

import pytest

from cb_core import StoreError
from cb_core.fleet import sync
from cb_core.stores.base import StoreBusyError
from tests.support.calls import Down, boom, eventually, fail, rejection, state, succeed
from tests.support.projects import script
from tests.support.stores import FaultyStore


@pytest.fixture
def store(clock, make_registry):
    store = FaultyStore(clock)
    yield store
    store.thawed.set()


def is_running(registry):
    return registry._worker().sync.is_running


def test_declaring_touches_no_store_and_starts_no_thread(make_registry, store):
    breakers = make_registry(store, breakers={"a": {}})
    breakers.protect("b")(print)
    breakers.adapter("c").close()
    assert (store.reads, is_running(breakers)) == (0, False)


def test_only_the_sync_thread_talks_to_the_store(make_registry, store):
    breakers = make_registry(store)
    fail(breakers.get("a"), 5)
    breakers.control.force_open("a")
    breakers.control.statuses()
    assert [thread.name for thread in store.threads] == ["breakerboard-sync"]


def test_healthy_calls_add_no_round_trips(make_registry, store):
    breakers = make_registry(store, sync_interval="1h")
    breaker = breakers.get("a")
    succeed(breaker)
    breakers.control.history()  # The first round is over when this returns.
    before = store.reads
    succeed(breaker, 5000)
    breakers.control.history()
    assert store.reads - before <= 2


def test_the_first_failure_is_published_at_once(make_registry, store):
    breaker = make_registry(store, sync_interval="1h").get("a")
    fail(breaker)
    assert eventually(lambda: [r for r in store.reports(0) if "Down" in r.data])


def test_an_idle_process_lets_go_and_obeys_what_it_missed(make_registry, store, clock):
    breakers = make_registry(store, sync_interval=0.01)
    succeed(breakers.get("a"))
    clock.advance(60)
    eventually(lambda: not is_running(breakers))
    assert store.closes
    make_registry(store).control.force_open("a")
    clock.advance(1)  # The last round may have read the store just after the jump.
    rejection(breakers.get("a"))


def test_close_flushes_and_stops(make_registry, store):
    breakers = make_registry(store, sync_interval="1h")
    succeed(breakers.get("a"), 3)
    breakers.close()
    assert not is_running(breakers)
    assert make_registry(store).control.status("a").calls == 3


def test_with_store_and_dependency_down_the_own_circuit_protects(
    make_registry, store, clock, caplog
):
    store.read_error = ConnectionError("redis://:hunter2@cache refused")
    breaker = make_registry(store).get("a")
    for _ in range(5):
        clock.advance(2)
        fail(breaker)
    rejection(breaker)
    clock.advance(5)
    succeed(breaker)
    assert caplog.text.count("Cannot read") == 1
    assert "hunter2" not in caplog.text


def test_the_last_known_settings_hold_and_the_history_catches_up(
    make_registry, store, clock, caplog
):
    caplog.set_level("INFO", "breakerboard")
    breakers = make_registry(store, sync_interval=0.01)
    breakers.control.force_open("a")
    store.read_error = store.write_error = OSError("gone")
    clock.advance(30)
    rejection(breakers.get("a"))
    fail(breakers.get("b"), 5)
    store.read_error = store.write_error = None
    eventually(lambda: "Can read the memory store again." in caplog.messages)
    assert [entry.action for entry in breakers.control.history("b")] == ["open"]


def test_a_frozen_store_is_waited_for_once(make_registry, store, clock, caplog, monkeypatch):
    store.thawed.clear()
    breakers, waits = make_registry(store, max_store_wait=0.01), []
    give_up = sync.Link.give_up
    monkeypatch.setattr(sync.Link, "give_up", lambda self: waits.append(give_up(self)))
    for _ in range(20):
        clock.advance(2)
        succeed(breakers.get("a"))
    assert len(waits) == 1
    assert caplog.text.count("did not answer in 0.01 s") == 1


def test_other_tasks_run_while_one_waits_for_the_store(make_registry, store):
    make_registry(store).control.force_open("a")
    store.thawed.clear()
    breaker = make_registry(store).get("a", fallback=lambda *_: "refused")

    async def main():
        calls = [asyncio.create_task(breaker.call_async(asyncio.sleep, 0)) for _ in range(2)]
        for _ in range(10):
            await asyncio.sleep(0)
        assert not any(call.done() for call in calls)
        calls[0].cancel()
        await asyncio.wait([calls[0]])
        store.thawed.set()
        return await calls[1]

    assert asyncio.run(main()) == "refused"


def test_a_write_that_the_store_refused_raises_and_binds_nothing(make_registry, store, clock):
    breakers = make_registry(store)
    make_registry(store).control.force_open("b")
    store.write_error = OSError("read-only")
    with pytest.raises(StoreError, match="read-only"):
        breakers.control.force_open("a")
    succeed(breakers.get("a"))
    rejection(breakers.get("b"))


def test_a_write_that_timed_out_in_the_queue_never_happens(make_registry, store, monkeypatch):
    breakers = make_registry(store, max_store_wait=0.01)
    store.thawed.clear()
    succeed(breakers.get("a"))
    eventually(lambda: store.reads)
    with monkeypatch.context() as patch:
        patch.setattr(sync, "CONTROL_SECONDS", 0.01)
        with pytest.raises(StoreError, match="nothing was changed"):
            breakers.control.force_open("a")
    store.thawed.set()
    assert breakers.control.status("a").mode == "auto"


def test_a_busy_store_is_tried_again(make_registry, store, monkeypatch):
    write, refusals = store.write, [StoreBusyError("locked")] * 3

    def busy(records, entries):
        if refusals:
            raise refusals.pop()
        return write(records, entries)

    monkeypatch.setattr(store, "write", busy)
    assert make_registry(store).control.force_open("a") == ["a"]


def test_listeners_never_run_on_the_sync_thread(make_registry, store, clock):
    breakers, threads = make_registry(store), set()
    breakers.subscribe(lambda _: threads.add(threading.current_thread()))
    breaker = breakers.get("a")
    fail(breaker, 5)
    make_registry(store).control.reset("a")
    clock.advance(1)
    assert state(breaker) == "closed"
    assert threads == {threading.current_thread()}


def test_a_process_that_cannot_start_a_thread_is_still_protected(make_registry, store, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    breaker = make_registry(store).get("a")
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        fail(breaker, 5)
        rejection(breaker)


def test_a_normal_exit_flushes(tmp_path, make_registry):
    url = f"sqlite:///{tmp_path}/b.db"
    source = """
        import sys, cb_core
        breaker = cb_core.Registry(sys.argv[1], sync_interval="1h").get("cron")
        for _ in range(7):
            breaker.call(int)
    """
    script(source, url)
    assert make_registry(url, clock=None).control.status("cron").calls == 7


def test_a_child_forked_while_the_lock_is_held_works_and_obeys(tmp_path):
    source = """
        import os, signal, sys, threading, cb_core
        from cb_core.testing import FakeClock

        clock = FakeClock()
        breakers = cb_core.Registry(sys.argv[1], clock=clock, max_store_wait=30)
        call = breakers.protect("a", fallback=lambda _: "refused")(lambda: "ran")
        assert call() == "ran"
        held, done = threading.Event(), threading.Event()

        def hold():
            with breakers._worker().locked():
                held.set()
                done.wait()

        threading.Thread(target=hold).start()
        held.wait()
        if os.fork() == 0:
            signal.alarm(60)
            cb_core.Registry(sys.argv[1]).control.force_open("a")
            clock.advance(1)
            print(call(), flush=True)
            os._exit(0)
        done.set()
        os.wait()
    """
    assert script(source, f"sqlite:///{tmp_path}/b.db").stdout == "refused\n"


@pytest.fixture
def uwsgi(monkeypatch):
    """The module as uWSGI's master has it. A real uWSGI hangs only when its fork is unlucky."""
    module = SimpleNamespace(worker_id=lambda: 0, masterpid=os.getpid)
    monkeypatch.setitem(sys.modules, "uwsgi", module)
    return module


def test_uwsgis_master_obeys_and_is_left_with_no_thread(make_registry, store, uwsgi):
    before = set(threading.enumerate())
    make_registry(store).control.force_open("forced")
    breakers = make_registry(store)
    rejection(breakers.get("forced"))
    fail(breakers.get("a"), 5)
    assert breakers.control.history("a")[0].fleet
    assert set(threading.enumerate()) <= before
    uwsgi.worker_id = lambda: 1
    succeed(breakers.get("b"))
    assert breakers._worker().sync.is_running


def test_uwsgis_master_asks_a_broken_store_only_once(make_registry, store, uwsgi, clock):
    store.read_error = OSError("timed out")
    breaker = make_registry(store).get("a")
    succeed(breaker)
    reads = store.reads
    clock.advance(5)
    fail(breaker, 5)
    rejection(breaker)
    assert store.reads == reads


def test_a_start_that_a_signal_cut_short_is_made_again(make_registry, store, monkeypatch):
    make_registry(store).control.force_open("a")
    breaker = make_registry(store).get("a")
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", boom)
        with pytest.raises(Down):
            breaker.call(int)
    monkeypatch.setattr("cb_core.util.process._START_SECONDS", 0)
    rejection(breaker)


@pytest.mark.parametrize("turns", range(5))
def test_a_cancellation_that_meets_the_answer_is_kept(make_registry, store, turns):
    store.thawed.clear()
    breakers = make_registry(store)

    async def main():
        call = asyncio.create_task(breakers.get("a").call_async(asyncio.Event().wait))
        await asyncio.sleep(0)
        store.thawed.set()
        breakers.control.history()  # Blocks the loop until the answer is in.
        for _ in range(turns):
            await asyncio.sleep(0)
        call.cancel()
        for _ in range(10):
            await asyncio.sleep(0)
        return call.cancelled()

    assert asyncio.run(main())


def test_the_apps_own_alarm_is_not_taken_for_a_slow_store():
    source = """
        import signal
        from cb_core import Registry
        from tests.support.stores import FaultyStore

        def alarm(*_):
            raise TimeoutError("the app's deadline")

        store = FaultyStore()
        store.thawed.clear()
        breaker = Registry(store, max_store_wait=5).get("a")
        signal.signal(signal.SIGALRM, alarm)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            breaker.call(print, "ran")
        except TimeoutError as error:
            print(error)
        store.thawed.set()
    """
    assert script(source).stdout == "the app's deadline\n"
