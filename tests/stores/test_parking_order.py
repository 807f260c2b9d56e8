"""Calls with the same key take effect in order, and old ones die."""

import asyncio
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import UUID

import pytest
from django.db import connections, transaction

from cb_core import ConfigError, Parked, ParkError, Replayed, park
from cb_core.stores import MemoryStore
from cb_core.stores.sqlite import SQLiteParking
from cb_core.testing import override
from cb_django.store import OrmStore
from tests.support.calls import Down, eventually, fail


class Crm:
    """One worker's function. Workers that share `log` write to one dependency."""

    def __init__(self, breakers, log=None, **options):
        self.breakers, self.control = breakers, breakers.control
        self.log, self.bad, self.is_down = [] if log is None else log, set(), False

        @breakers.protect("crm", fallback=park(name="set_address", **options))
        def set_address(customer, address):
            if self.is_down or address in self.bad:
                raise Down
            self.log.append(address)

        self.set = set_address

    def park(self, customer, *addresses):
        with override(self.breakers, "crm", "open"):
            return [self.set(customer, address) for address in addresses]

    def states(self):
        return {call.args[1]: call.state for call in self.control.parked()}


@pytest.fixture
def crm(breakers):
    return Crm(breakers)


@pytest.fixture
def fleet(connect, make_registry):
    log = []
    return lambda **options: Crm(make_registry(park_store=connect()), log, **options)


def test_a_live_call_in_any_worker_waits_behind_a_parked_one(fleet, clock):
    parker, running = fleet(), fleet()
    running.set(1, "first")
    parker.park(1, "old")
    assert isinstance(parker.set(1, "same worker"), Parked)
    clock.advance(1)
    assert isinstance(running.set(1, "running worker"), Parked)
    assert isinstance(fleet().set(1, "new worker"), Parked)
    assert running.set(2, "other key") is None
    assert fleet().control.replay() == Replayed(delivered=4)
    assert running.set(1, "last") is None
    assert running.log == [
        *("first", "other key", "old", "same worker", "running worker", "new worker", "last")
    ]


def test_a_worker_that_has_seen_a_switch_looks_again_at_once(make_registry, tmp_path):
    one, other = (Crm(make_registry(f"sqlite:///{tmp_path}/b.db")) for _ in range(2))
    other.set(1, "first")
    one.control.force_open("crm")
    one.set(1, "old")
    other.control.release("crm")
    assert isinstance(other.set(1, "new"), Parked)


def test_without_a_backlog_no_call_reads_the_store(make_registry, tmp_path, clock, monkeypatch):
    crm = Crm(make_registry(park_store=f"sqlite:///{tmp_path}/p.db"))
    crm.park(1, "old")
    crm.control.replay()
    readers, read = set(), SQLiteParking._run
    monkeypatch.setattr(
        SQLiteParking,
        "_run",
        lambda *args, **how: readers.add(threading.get_ident()) or read(*args, **how),
    )
    for _ in range(20):
        clock.advance(1)
        assert crm.set(1, "new") is None
    assert readers and threading.get_ident() not in readers


def test_a_park_store_that_is_down_fails_no_healthy_call(make_registry, tmp_path, caplog):
    crm = Crm(make_registry(park_store=f"sqlite:///{tmp_path}/p.db"))
    crm.park(1, "old")
    (tmp_path / "p.db").write_text("no database" * 100)
    assert crm.set(1, "new") is None
    assert "may overtake" in caplog.text


def test_a_call_waits_behind_one_that_its_own_transaction_parked(alias, make_registry, clock):
    crm = Crm(make_registry(park_store=OrmStore(alias)))
    with transaction.atomic(alias):
        crm.park(1, "old")
        clock.advance(5)
        assert isinstance(crm.set(1, "new"), Parked)
    crm.control.replay()
    assert crm.log == ["old", "new"]


def test_racing_replayers_keep_each_keys_order_through_failures(connect, make_registry):
    chance, log = random.Random(7), []
    flaky = {number for number in range(60) if chance.random() < 0.2}

    def worker():
        breakers = make_registry(park_store=connect())

        @breakers.protect("crm", fallback=park(name="write"), ignore=Down)
        def write(key, number):
            if number in flaky:
                flaky.remove(number)
                raise Down
            log.append((key, number))

        return breakers, write

    def drain(breakers):
        try:
            for _ in range(200):
                if not breakers.control.replay(rate=None).left:
                    break
        finally:
            connections.close_all()

    workers, calls = [worker() for _ in range(3)], [(chance.randrange(5), n) for n in range(60)]
    for call in calls:
        breakers, write = chance.choice(workers)
        with override(breakers, "crm", "open"):
            write(*call)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(drain, [breakers for breakers, _ in workers]))
    assert sorted(log, key=lambda call: call[0]) == sorted(calls)


def test_a_failing_call_holds_back_its_own_key_alone(crm):
    crm.bad = {"old"}
    _, second = crm.park(1, "old", "new")
    crm.park(2, "other")
    assert crm.control.replay() == Replayed(delivered=1, failed=1, left=2)
    assert "earlier call" in crm.control.replay(ids=second.id).refused["crm"]
    crm.bad = set()
    assert crm.control.replay() == Replayed(delivered=2)
    assert crm.log == ["other", "old", "new"]


@pytest.mark.parametrize("is_half_open", [False, True])
def test_bad_calls_die_even_if_their_key_is_the_only_one(fleet, clock, is_half_open):
    crm = fleet(max_attempts=2)
    crm.bad = {"bad", "worse"}
    crm.park(1, "bad", "worse", "good", "better")
    if is_half_open:
        fail(crm.breakers.get("crm"), 5)
    for _ in range(4):
        clock.advance("5m")
        crm.control.replay()
    assert (crm.log, crm.states()) == (["good", "better"], {"bad": "dead", "worse": "dead"})


def test_a_long_outage_kills_none_of_a_keys_calls(breakers, clock):
    crm = Crm(breakers, max_attempts=2)
    crm.park(1, *"abcdefg")
    crm.is_down = True
    for _ in range(30):
        clock.advance("5m")
        crm.control.replay()
    crm.is_down = False
    clock.advance("5m")
    assert crm.control.replay() == Replayed(delivered=7)
    assert crm.log == [*"abcdefg"]


def test_a_flagged_call_holds_back_none_and_then_waits_to_be_requeued(
    fleet, connect, make_registry
):
    crm = fleet()
    crm.park(1, "old")
    crm.park(2, "not overtaken")
    assert make_registry(park_store=connect()).control.replay().flagged == 2
    assert crm.set(1, "new") is None
    assert crm.control.replay() == Replayed(delivered=1, left=1)
    assert "may undo" in crm.control.parked(state="flagged")[0].problem
    crm.park(1, "newest")
    crm.control.requeue("crm")
    crm.control.replay()
    assert crm.log == ["new", "not overtaken", "old", "newest"]


def test_an_old_call_is_dead_and_requeueing_gives_it_a_new_life(fleet, clock):
    crm = fleet()
    crm.park(1, "ancient", "old")
    clock.advance("6d")
    crm.park(1, "recent")
    clock.advance("25h")
    assert crm.control.replay() == Replayed(delivered=1, dead=2)
    assert "max_age" in crm.control.parked()[0].problem
    assert crm.set(1, "live") is None

    crm.control.requeue("crm")
    crm.is_down = True
    crm.control.replay()
    crm.is_down = False
    clock.advance("6d")
    assert crm.control.replay() == Replayed(delivered=2)
    assert crm.log == ["recent", "live", "ancient", "old"]


def test_an_old_call_holds_back_none_even_if_no_replayer_runs(breakers, clock):
    crm = Crm(breakers, max_age="1h")
    crm.park(1, "old")
    clock.advance("61m")
    assert (crm.set(1, "new"), crm.states()) == (None, {"old": "dead"})


def test_both_limits_can_be_lifted(breakers, clock):
    crm = Crm(breakers, max_age=None, order_by=None)
    crm.park(1, "old")
    clock.advance("360d")
    crm.set(1, "new")
    crm.control.replay()
    assert crm.log == ["new", "old"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (7, "7"),
        (UUID(int=7), str(UUID(int=7))),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({0, 8}, {8, 0}),
        ((1, 2), [1, 2]),
    ],
    ids=str,
)
def test_a_key_is_the_same_however_it_is_given(crm, first, second):
    crm.park(first, "old")
    assert isinstance(crm.set(address="new", customer=second), Parked)


def test_a_breakers_functions_share_their_keys(crm, breakers):
    @breakers.protect("crm", fallback=park(order_by=lambda why, customer: customer))
    async def erase(why, customer):
        crm.log.append(why)

    crm.park(1, "old")
    asyncio.run(erase("other key", 2))
    assert isinstance(asyncio.run(erase("erased", 1)), Parked)
    crm.control.replay()
    assert crm.log == ["other key", "old", "erased"]


def test_a_replayed_call_does_not_wait_for_itself(crm, breakers):
    @breakers.protect("crm", fallback=park)
    def move(customer):
        crm.set(customer, "inner")

    with override(breakers, "crm", "open"):
        move(1)
    crm.park(1, "later")
    assert crm.control.replay() == Replayed(delivered=2)
    assert crm.log == ["inner", "later"]


def test_a_call_that_must_wait_and_cannot_be_stored_does_not_run(crm):
    crm.park(1, "old")
    with pytest.raises(ParkError, match="type object"):
        crm.set(1, object())
    assert crm.log == []


def test_a_mistake_in_order_by_shows_before_the_outage(breakers, caplog):
    with pytest.raises(ConfigError, match="Invalid order_by"):
        park(order_by="customer")
    with pytest.raises(ConfigError, match="same arguments"):
        Crm(breakers, order_by=lambda customer: customer)
    crm = Crm(breakers, order_by=lambda customer, address: customer["id"])
    assert crm.set(1, "new") is None
    assert "could not be parked. Its order_by" in caplog.text


def test_a_sqlite_file_without_keys_is_read_and_extended(make_registry, tmp_path, clock):
    store = MemoryStore(clock)
    (receipt,) = Crm(make_registry(park_store=store)).park(2, "stored before")
    with closing(sqlite3.connect(tmp_path / "p.db")) as db, db:
        columns = "id, name, state, place, parked_at, version, notes, call"
        db.execute(f"CREATE TABLE breakerboard_parked ({columns})")
        row = store.parking().get(receipt.id)[:8]
        db.execute("INSERT INTO breakerboard_parked VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
    crm = Crm(make_registry(park_store=f"sqlite:///{tmp_path}/p.db"))
    assert crm.states() == {"stored before": "waiting"}
    clock.advance(1)
    crm.park(1, "old")
    crm.set(1, "new")
    crm.control.replay()
    assert crm.log == ["stored before", "old", "new"]


def test_a_timed_out_attempt_that_runs_on_is_not_overtaken(make_registry, begun):
    breakers, log = make_registry(), []

    @breakers.protect("crm", timeout=0.01, fallback={Exception: park})
    def set_address(customer, address):
        if not begun.entered:
            begun()
        log.append(address)

    assert isinstance(set_address(7, "old"), Parked)
    breakers.control.tune("crm", timeout=30)
    assert isinstance(set_address(7, "new"), Parked)
    assert breakers.control.replay().delivered == 0
    begun.gate.set()
    eventually(lambda: breakers.control.replay().delivered)
    assert log == ["old", "old", "new"]
