"""What a function with a timeout has of its caller's, on the thread where it runs."""

import json
from contextlib import suppress

import httpx
import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import Group
from django.db import connection, transaction

from cb_core import CallFailed, ConfigError, last_good, park
from cb_django.models import ParkedCall
from tests.support import servers
from tests.support.projects import script


def write():
    Group.objects.create(name="tea")


def write_in_a_transaction():
    with transaction.atomic():
        write()


def write_quietly():
    with suppress(Exception):
        write()


def write_with_an_error_of_its_own():
    try:
        write()
    except Exception:
        raise OSError("the order failed") from None


def write_through_a_coroutine():
    async def create():
        await Group.objects.acreate(name="tea")

    async_to_sync(create)()


def write_after_the_commit():
    transaction.on_commit(write_quietly)


def refused():
    return pytest.raises(ConfigError, match=r"'orders' .* own_connection=True")


@pytest.mark.parametrize(
    "work",
    [
        write,
        write_in_a_transaction,
        write_quietly,
        write_with_an_error_of_its_own,
        write_through_a_coroutine,
        write_after_the_commit,
        lambda: Group.objects.count(),
        lambda: transaction.on_commit(int),
    ],
)
def test_a_timed_call_may_not_use_the_database(transactional_db, breakers, work):
    with refused(), transaction.atomic():
        breakers.get("orders", timeout=60).call(work)
    assert not Group.objects.exists()
    assert breakers.control.status("orders").failures == 0


@pytest.mark.parametrize(
    "options",
    [
        {"fallback": {Exception: repr}},
        {"fallback": {ConfigError: repr}},
        {"fallback": last_good(max_age=60)},
        {"retry_on": Exception},
        {"failures": lambda error: True},
    ],
)
def test_the_error_is_not_counted_retried_or_answered(transactional_db, breakers, options):
    runs = []

    @breakers.protect("checkout", retries=2, **options)
    @breakers.protect("orders", timeout=60, retries=2, **options)
    def work():
        runs.append(1)
        return len(runs) == 1 or write()

    work()
    with refused():
        work()
    assert len(runs) == 2
    assert [breakers.control.status(name).failures for name in ("checkout", "orders")] == [0, 0]


def test_own_connection_is_for_one_call_site(transactional_db, breakers):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        breakers.get("orders", timeout=60, own_connection=" Yes").call(write)
        raise ZeroDivisionError
    assert Group.objects.count() == 1
    with refused():
        breakers.get("orders", timeout=60).call(write)


def test_own_connection_needs_a_timeout(breakers):
    with pytest.raises(ConfigError, match="own_connection does nothing without a timeout"):
        breakers.get("orders", own_connection=True)


def test_a_timed_call_may_build_models_and_querysets(breakers):
    work = breakers.protect("orders", timeout=60)(lambda: str(Group.objects.filter(name="").query))
    assert "auth_group" in work()


def test_a_call_finds_nothing_that_the_last_one_left_on_a_connection(breakers):
    breaker = breakers.get("orders", timeout=60, own_connection=True)
    breaker.call(setattr, connection, "tenant", "acme")
    assert breaker.call(getattr, connection, "tenant", None) is None


def test_async_code_queries_on_its_callers_connection_or_is_refused(db, breakers):
    breaker = breakers.get("orders", timeout=60)

    async def view():
        await breaker.call_async(Group.objects.acreate, name="tea")
        with refused():
            await sync_to_async(breaker.call)(write)
        with refused():
            breaker.call(write)

    async_to_sync(view)()
    assert Group.objects.count() == 1


def test_a_timed_requests_hooks_query_in_the_callers_transaction(db, breakers, server):
    hooks = {"response": [lambda response: write()]}
    with (
        breakers.instrument({server.name: {"timeout": 60}}),
        httpx.Client(event_hooks=hooks, trust_env=False) as client,
    ):
        client.get(f"{server.url}/200")
    assert (Group.objects.count(), breakers.control.status(server.name).calls) == (1, 1)


def test_a_query_in_a_timed_requests_transport_is_refused(db, breakers, server, monkeypatch):
    monkeypatch.setattr("httpcore.ConnectionPool.handle_request", lambda *_: write())
    outgoing = {server.name: {"timeout": 60, "retries": 2, "fallback": {Exception: repr}}}
    with (
        breakers.instrument(outgoing),
        httpx.Client(trust_env=False) as client,
        pytest.raises(ConfigError, match="own_connection=True"),
    ):
        client.get(f"{server.url}/200")
    assert breakers.control.status(server.name).failures == 0


def test_a_listener_may_query_when_a_call_inside_a_timed_one_fails(transactional_db, breakers):
    def listener(event):
        if isinstance(event, CallFailed):
            write()

    def work():
        with suppress(ValueError):
            breakers.get("stock").call(int, "x")

    breakers.subscribe(listener)
    try:
        breakers.get("orders", timeout=60).call(work)
    finally:
        breakers.unsubscribe(listener)
    assert Group.objects.count() == 1


def notify(order): ...


def test_a_call_inside_a_timed_one_is_parked(transactional_db, breakers):
    parkable = breakers.protect("notices", fallback=park())(notify)
    breakers.control.force_open("notices")
    breakers.get("orders", timeout=60).call(parkable, 1)
    assert ParkedCall.objects.count() == 1


@pytest.mark.slow
def test_a_timed_call_does_not_read_another_tenants_schema():
    source = """
        import json, sys, django, django.conf, pytest
        django.conf.settings.configure(
            INSTALLED_APPS=["cb_django"], CIRCUIT_BREAKERS={"STORE": "memory://"},
            DATABASES={"default": json.loads(sys.argv[1])},
        )
        django.setup()
        from django.db import connection
        from cb_core import ConfigError
        from cb_django import breakers

        def schema():
            return connection.cursor().execute("SELECT current_schema").fetchone()[0]

        connection.cursor().execute("CREATE SCHEMA acme; SET search_path = acme")
        with pytest.raises(ConfigError, match="own_connection=True"):
            breakers.get("a", timeout=60).call(schema)
        print(schema(), breakers.get("a", timeout=60, own_connection=True).call(schema))
    """
    with servers.postgresql() as server:
        assert script(source, json.dumps(server.database)).stdout == "acme public\n"


def test_a_timed_call_has_the_callers_language_and_connections_of_its_own(tmp_path):
    done = script(
        """
        import django, django.conf
        django.conf.settings.configure(
            INSTALLED_APPS=["cb_django"], CIRCUIT_BREAKERS={"STORE": "memory://"},
            DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}},
        )
        django.setup()
        from django.core.cache import caches
        from django.db import connections
        from django.utils import translation
        from cb_django import breakers

        def query():
            connections["default"].cursor().execute("SELECT 1")
            return connections["default"], caches["default"], translation.get_language()

        translation.activate("de")
        ours, theirs = query(), breakers.get("a", timeout=60, own_connection=True).call(query)
        print(bool(ours[0].connection), theirs[0].connection, theirs[2])
        print(ours[1] is caches["default"], ours[1] is theirs[1])
        """,
        cwd=tmp_path,
    )
    assert (done.stdout, done.stderr) == ("True None de\nTrue False\n", "")


def test_importing_the_django_package_does_not_trouble_other_breakers():
    done = script(
        """
        import cb_core, cb_django
        print(cb_core.Registry().get("a", timeout=60).call(int))
        """
    )
    assert (done.stdout, done.stderr) == ("0\n", "")
