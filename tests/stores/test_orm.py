from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from django.core.management import call_command
from django.db import Error, connections, transaction
from django.db.backends.utils import CursorWrapper
from django.test.utils import CaptureQueriesContext

from cb_core import StoreError
from cb_core.fleet.sync import FIRST_CALLS
from cb_core.stores.sql import Access
from cb_django.models import CircuitBreaker, Head, Record
from cb_django.store import OrmStore
from cb_django.store.connection import ALIAS, Connection
from tests.support.calls import Down, eventually, fail, rejection, succeed
from tests.support.slow import slow_params


@pytest.fixture
def start(alias, make_registry):
    return lambda **arguments: make_registry(OrmStore(alias), **arguments)


def test_the_model_lists_the_breakers(start, alias):
    breakers = start()
    breakers.get("declared")
    breakers.control.force_open(["forced", "removed"])
    breakers.control.remove("removed")
    breakers.close()
    assert sorted(map(str, CircuitBreaker.objects.using(alias))) == ["declared", "forced"]


def test_no_call_makes_a_query_on_the_projects_connection(start, alias):
    breaker = start().get("a")
    with CaptureQueriesContext(connections[alias]) as queries:
        succeed(breaker, 100)
        fail(breaker, 3)
    assert len(queries) == 0


def test_a_healthy_call_makes_no_query_on_any_connection(start, monkeypatch):
    breakers, queries = start(sync_interval="1h"), []
    call = breakers.protect("a")(lambda: None)
    for _ in range(FIRST_CALLS + 1):
        call()
    breakers.close()  # It leaves the view fresh, and no round in flight.
    execute = CursorWrapper.execute
    monkeypatch.setattr(
        CursorWrapper, "execute", lambda self, *args: queries.append(args) or execute(self, *args)
    )
    for _ in range(10_000):
        call()
    assert (queries, breakers._worker().sync.is_running) == ([], False)
    assert breakers.control.status("a").calls == FIRST_CALLS + 10_001
    assert queries, "the store's own queries would have been seen"


def test_a_rolled_back_transaction_does_not_take_the_trip_with_it(start, alias):
    breakers = start()
    with suppress(Down), transaction.atomic(alias):
        Record.objects.using(alias).create(key="the project's own write", version=0)
        fail(breakers.get("a", reset_timeout="1h"), 5)
        raise Down
    operator = start().control
    eventually(lambda: [status for status in operator.statuses() if status.state == "open"])
    breakers.close()
    assert not Record.objects.using(alias).filter(version=0).exists()


def test_a_lost_connection_is_opened_again(start, clock):
    breakers = start()
    succeed(breakers.get("a"))
    start().control.force_open("a")
    worker = breakers._worker()

    def cut():
        if raw := worker.store._connection.get().database.connection:
            raw.close()

    worker.sync.run(cut)
    with suppress(StoreError):
        breakers.control.history()
    breakers.control.history()
    rejection(breakers.get("a"))


def test_a_newer_format_is_refused(start, alias):
    Head.objects.using(alias).create(id=1, epoch="e", counter=0, format=2)
    with pytest.raises(StoreError, match="upgrade breakerboard"):
        start().control.force_open("a")


class Router:
    def db_for_write(self, model, **hints):
        return "other" if model._meta.app_label == "cb_django" else None

    def db_for_read(self, model, **hints):
        return "a replica that must not be asked"


def test_a_router_chooses_the_database(alias, settings, make_registry):
    settings.DATABASE_ROUTERS = [Router()]
    breakers = make_registry(OrmStore())
    breakers.control.force_open("a")
    assert [status.mode for status in breakers.control.statuses()] == ["forced_open"]
    breakers.close()
    assert CircuitBreaker.objects.using(alias).get().name == "a"


SESSIONS = {
    "postgresql": "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'",
    "mysql": "SELECT count(*) FROM information_schema.processlist",
}
on_servers = pytest.mark.parametrize("alias", slow_params("postgresql", "mariadb"), indirect=True)


@on_servers
def test_many_threads_share_one_connection_and_closing_ends_it(start, alias):
    def others():
        with connections[alias].cursor() as cursor:
            cursor.execute(SESSIONS[connections[alias].vendor])
            return cursor.fetchone()[0] - 1

    def work(number):
        fail(breakers.get(str(number)), 5)
        breakers.control.shadow(str(number))

    eventually(lambda: others() == 0)
    breakers = start()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))
        assert others() == 1
    breakers.close()
    eventually(lambda: others() == 0)


@on_servers
def test_a_worker_frozen_while_it_holds_the_lock_cannot_keep_the_operator_out(start, alias):
    control, frozen = start().control, Connection(alias)
    control.shadow("a")
    with pytest.raises(Error), frozen.tables(Access.LOCK):
        Head.objects.using(ALIAS).select_for_update().get()
        control.force_open("a")
        Head.objects.using(ALIAS).get()
    frozen.close()
    assert control.status("a").mode == "forced_open"


@pytest.mark.parametrize("alias", ["postgresql"], indirect=True)
@pytest.mark.slow
def test_a_query_that_hangs_is_interrupted(start, alias, monkeypatch, caplog):
    breakers = start()
    breaker = breakers.get("a")
    succeed(breaker)
    monkeypatch.setattr("cb_core.fleet.sync.HUNG_SECONDS", 0.1)
    with transaction.atomic(alias), connections[alias].cursor() as cursor:
        cursor.execute(f"LOCK TABLE {Head._meta.db_table}")
        eventually(lambda: breakers._worker().sync.hurry() or "Cannot read" in caplog.text)


def test_before_the_historys_migration_switches_work_and_after_it_nothing_is_lost(start, alias):
    call_command("migrate", "cb_django", "0001", database=alias, verbosity=0)
    try:
        breakers = start()
        succeed(breakers.get("a"), 3)
        breakers.control.force_open("a", reason="kept")
        with pytest.raises(StoreError, match=r"manage\.py migrate"):
            breakers.control.report()
        assert not breakers._worker().sync.is_cut_off
    finally:
        call_command("migrate", "cb_django", database=alias, verbosity=0)
    assert breakers.control.report("a")[0].calls == 3
    assert start().control.status("a").mode_reason == "kept"
