"""Parking while the store is frozen, restarted, or set up in a less usual way."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import pytest
import trio
from django.core.management import call_command
from django.db import Error, OperationalError, connections, transaction

from cb_core import Parked, ParkError, Replayed, park
from cb_core.features.parking import Parking
from cb_django.store import OrmStore, connection
from tests.stores.conftest import alias_for, empty_database
from tests.support import servers
from tests.support.calls import eventually
from tests.support.mail import Mail
from tests.support.slow import slow_params


@pytest.fixture(scope="module")
def own_postgresql():
    with servers.postgresql() as server:
        yield server


@pytest.fixture(scope="module")
def own_mariadb():
    with servers.mariadb() as server:
        yield server


@pytest.fixture
def database(django_db_blocker):
    @contextmanager
    def migrated(server, **changes):
        given = connections.configure_settings({"default": {**server.database, **changes}})
        with django_db_blocker.unblock(), alias_for(given["default"]) as alias:
            call_command("migrate", "cb_django", database=alias, verbosity=0)
            execute(alias, "DELETE FROM cb_django_parkedcall")
            try:
                yield alias
            finally:
                if "pool" in changes.get("OPTIONS", {}):
                    connections[alias].close()
                    connections[alias].close_pool()

    return migrated


def execute(alias, statement):
    with connections[alias].cursor() as cursor:
        cursor.execute(statement)


@contextmanager
def frozen(server):
    """It thaws by itself in the end, so that a call which hangs fails its test."""
    server.freeze()
    rescue = threading.Timer(30, server.thaw)
    rescue.start()
    try:
        yield
    finally:
        rescue.cancel()
        server.thaw()


def refused_mail(make_registry, store):
    mail = Mail(make_registry(park_store=store))
    mail.control.force_open("mail")
    assert isinstance(mail.send("before"), Parked)
    return mail


def park_error(mail, to):
    with pytest.raises(ParkError) as caught:
        mail.send(to)
    return caught.value


def parks(mail, to):
    with suppress(ParkError):
        return isinstance(mail.send(to), Parked)


def check_a_freeze(server, mail, *, is_sent):
    with frozen(server):
        first, *later = [park_error(mail, to) for to in ("first", "later", "later")]
    assert (first.id is not None) == is_sent == ("may have been stored" in str(first))
    if is_sent:
        assert first.id in str(first)
        assert pickle.loads(pickle.dumps(first)).id == first.id
    assert [("was not tried" in str(error), error.id) for error in later] == [(True, None)] * 2

    eventually(lambda: parks(mail, "after"))
    others = [call.id for call in mail.control.parked() if call.args[0] not in ("before", "after")]
    assert others in ([], [first.id])


@pytest.mark.slow
def test_a_frozen_redis_holds_up_one_call_which_gets_its_id(make_registry):
    with servers.redis_server() as server:
        check_a_freeze(server, refused_mail(make_registry, server.url), is_sent=True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pool": True}], ids=["plain", "pool"])
@pytest.mark.parametrize("is_connected", [True, False])
def test_a_frozen_postgresql_holds_up_one_call(
    own_postgresql, database, make_registry, is_connected, options
):
    with database(own_postgresql, OPTIONS=options) as alias:
        mail = refused_mail(make_registry, OrmStore(alias))
        if not is_connected:
            connections[alias].close()
        check_a_freeze(own_postgresql, mail, is_sent=is_connected or bool(options))


@pytest.mark.slow
@pytest.mark.parametrize("is_connected", [True, False])
def test_a_frozen_mariadb_holds_up_one_call(own_mariadb, database, make_registry, is_connected):
    with database(own_mariadb) as alias:
        connections[alias].close()
        # PyMySQL hides its socket, and its connect_timeout does not cover the server's greeting.
        connections[alias].settings_dict["OPTIONS"]["read_timeout"] = 3
        mail = refused_mail(make_registry, OrmStore(alias))
        if not is_connected:
            connections[alias].close()
        check_a_freeze(own_mariadb, mail, is_sent=is_connected)


@pytest.mark.slow
def test_a_transaction_outlasts_a_freeze(own_postgresql, database, make_registry, monkeypatch):
    monkeypatch.setattr(connection, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(connection, "_is_silent", lambda alias: True)
    with database(own_postgresql) as alias:
        mail = Mail(make_registry(park_store=OrmStore(alias)))
        with transaction.atomic(alias):
            mail.park("before")
            own_postgresql.freeze()
            threading.Timer(1, own_postgresql.thaw).start()
            mail.park("frozen")
        assert mail.queue() == ["before", "frozen"]


@pytest.mark.slow
def test_a_session_that_waits_for_a_lock_is_not_cut(
    own_postgresql, database, make_registry, monkeypatch
):
    with database(own_postgresql) as alias:
        mail = refused_mail(make_registry, OrmStore(alias))
        monkeypatch.setattr(connection, "CHECK_SECONDS", 0.2)
        execute(alias, "CREATE TEMPORARY TABLE orders AS SELECT 1")
        with held_by_another_thread(alias, "LOCK TABLE cb_django_parkedcall"):
            assert isinstance(mail.send("ann"), Parked)
        execute(alias, "SELECT * FROM orders")
        assert "connect_timeout" not in connections[alias].settings_dict["OPTIONS"]


@contextmanager
def held_by_another_thread(alias, statement):
    """A transaction runs the statement, and stays open for several of a caller's time limits."""
    is_held = threading.Event()

    def hold():
        try:
            with transaction.atomic(alias):
                execute(alias, statement)
                is_held.set()
                time.sleep(5 * connection.CHECK_SECONDS)
        finally:
            connections[alias].close()

    with ThreadPoolExecutor(1) as threads:
        holder = threads.submit(hold)
        assert is_held.wait(30), holder.result()
        yield
        holder.result()


@pytest.mark.slow
def test_a_locked_table_costs_the_caller_neither_its_transaction_nor_its_call(
    own_postgresql, database, make_registry, monkeypatch
):
    with database(own_postgresql) as alias:
        mail = refused_mail(make_registry, OrmStore(alias))
        monkeypatch.setattr(connection, "CHECK_SECONDS", 0.2)
        with transaction.atomic(alias):
            execute(alias, "CREATE TEMPORARY TABLE orders AS SELECT 1")
            with held_by_another_thread(alias, "LOCK TABLE cb_django_parkedcall"):
                parks(mail, "ann")
        execute(alias, "SELECT * FROM orders")
        assert mail.queue() == ["before", "ann"]


@pytest.mark.slow
def test_a_busy_pool_is_waited_for(own_postgresql, database, make_registry, monkeypatch):
    with database(own_postgresql, OPTIONS={"pool": {"min_size": 1, "max_size": 1}}) as alias:
        mail = refused_mail(make_registry, OrmStore(alias))
        monkeypatch.setattr(connection, "CHECK_SECONDS", 0.2)
        connections[alias].close()
        with held_by_another_thread(alias, "SELECT 1"):
            assert isinstance(mail.send("ann"), Parked)
        assert mail.queue() == ["before", "ann"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("postgresql", "SELECT pg_terminate_backend(pg_backend_pid())"),
        ("mariadb", "KILL CONNECTION_ID()"),
        ("mariadb", "ROLLBACK"),  # As after a deadlock: the connection lives on.
    ],
)
def test_a_transaction_that_is_lost_while_parking_does_not_end_silently(
    request, database, make_registry, name, loss
):
    def lose_the_transaction(execute, sql, params, many, context):
        if sql.startswith("INSERT"):
            execute(loss, None, many, context)
            raise OperationalError("the transaction was lost")
        return execute(sql, params, many, context)

    with database(request.getfixturevalue(f"own_{name}")) as alias:
        mail, errors = refused_mail(make_registry, OrmStore(alias)), []
        with pytest.raises(Error), transaction.atomic(alias):
            mail.send("lost with its transaction")
            with connections[alias].execute_wrapper(lose_the_transaction):
                errors.append(park_error(mail, "ann"))
        assert [error.id for error in errors] == [None]
        connections[alias].close_if_unusable_or_obsolete()  # As the end of a request does.
        eventually(lambda: parks(mail, "after"))
        assert mail.queue() == ["before", "after"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("postgresql", {}), ("postgresql", {"pool": True}), ("mariadb", {})]
)
def test_the_first_call_after_a_restart_is_parked(request, database, make_registry, name, options):
    server = request.getfixturevalue(f"own_{name}")
    with database(server, OPTIONS=options) as alias:
        mail = refused_mail(make_registry, OrmStore(alias))
        server.kill()
        server.start()
        assert isinstance(mail.send("after"), Parked)
        assert mail.queue() == ["before", "after"]


@pytest.mark.slow
def test_a_restart_in_a_transaction_parks_nothing_outside_it(
    own_postgresql, database, make_registry
):
    with database(own_postgresql) as alias:
        mail = refused_mail(make_registry, OrmStore(alias))
        with suppress(Error), transaction.atomic(alias):
            execute(alias, "SELECT 1")
            own_postgresql.kill()
            own_postgresql.start()
            assert park_error(mail, "its order is lost").id is None
        assert mail.queue() == ["before"]


@pytest.mark.slow
def test_a_stopped_redis_stores_nothing_and_the_first_call_after_it_is_parked(make_registry):
    with servers.redis_server() as server:
        mail = refused_mail(make_registry, server.url)
        server.kill()
        assert park_error(mail, "ann").id is None
        server.start()
        assert isinstance(mail.send("bob"), Parked)


def test_redis_ignores_a_row_that_its_client_sends_again(redis_url, make_registry):
    breakers = make_registry(park_store=redis_url)
    (receipt,) = Mail(breakers).park("ann")
    store = Parking.of(breakers._worker()).queue.store
    row = store.get(receipt.id)
    moved = row._replace(state="dead", version=2)
    store.replace([moved])
    store.add(row)
    assert (store.get(row.id), store.count("mail")) == (moved, 1)


@pytest.mark.parametrize("alias", ["postgresql", "mariadb"], indirect=True)
@pytest.mark.slow
def test_a_call_whose_answer_was_lost_is_parked_once(alias, make_registry):
    mail, lost = refused_mail(make_registry, OrmStore(alias)), []

    def lose_one_answer(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        if sql.startswith("INSERT") and not lost:
            lost.append(sql)
            context["connection"].connection.close()
            raise OperationalError("the connection was lost")
        return result

    with connections[alias].execute_wrapper(lose_one_answer):
        assert isinstance(mail.send("ann"), Parked)
    assert (len(lost), mail.queue()) == (1, ["before", "ann"])


def test_a_replay_refuses_a_connection_that_does_not_commit(alias, make_registry):
    mail = Mail(make_registry(park_store=OrmStore(alias)))
    mail.park("ann")
    transaction.set_autocommit(False, alias)
    with pytest.raises(ValueError, match="inside a transaction"):
        mail.control.replay()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "creation"),
    [
        ("postgresql", "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'da'"),
        ("mariadb", "COLLATE utf8mb4_danish_ci"),
        ("mariadb", "COLLATE latin1_danish_ci"),
    ],
)
def test_calls_go_oldest_first_in_a_danish_database(
    request, database, make_registry, clock, name, creation
):
    server, danish = request.getfixturevalue(f"own_{name}"), f"danish{len(creation)}"
    with database(server) as alias:
        execute(alias, f"CREATE DATABASE {danish} {creation}")
    with database(server, NAME=danish) as alias:
        mail = Mail(make_registry(park_store=OrmStore(alias)), name="łódź")
        mail.park(*range(300))  # Their places count up, and so pass "aa", which is a letter there.
        assert mail.queue() == list(range(300))
        assert mail.control.replay() == Replayed(delivered=300)
        assert mail.sent == list(range(300))


@pytest.mark.slow
def test_the_largest_call_is_stored_on_mariadb_or_refused_by_its_limit(
    own_mariadb, database, make_registry
):
    largest = 8 * 1024 * 1024
    quotes = "'" * (largest - 150)
    with database(own_mariadb) as alias:
        mail = Mail(make_registry(park_store=OrmStore(alias)), park(max_bytes=largest))
        mail.park(quotes)
        assert (mail.control.replay().delivered, mail.sent == [quotes]) == (1, True)

        execute(alias, "SET GLOBAL max_allowed_packet = 1048576")
        connections[alias].close()
        try:
            with transaction.atomic(alias):
                with pytest.raises(ParkError, match="max_allowed_packet is 1,048,576") as caught:
                    mail.park(quotes)
                mail.park("the transaction goes on")
            assert (caught.value.id, mail.queue()) == (None, ["the transaction goes on"])
        finally:
            execute(alias, "SET GLOBAL max_allowed_packet = DEFAULT")


tenant = ContextVar("tenant", default=None)


class ByTenant:
    def db_for_write(self, model, **hints):
        return tenant.get()


@contextmanager
def serving(alias):
    token = tenant.set(alias)
    try:
        yield
    finally:
        tenant.reset(token)


@pytest.mark.django_db
def test_a_router_that_answers_by_tenant_gets_the_reason(request, settings, make_registry):
    with empty_database(request, "sqlite") as alias:
        settings.DATABASE_ROUTERS = [ByTenant()]
        mail = Mail(make_registry(park_store=OrmStore()))
        with serving(alias), pytest.raises(ParkError, match=r"routers.*'other'.*DATABASE"):
            mail.park("a tenant's")
        mail.park("nobody's")
        replayer = Mail(make_registry(park_store=OrmStore()))
        assert replayer.control.replay() == Replayed(delivered=1)

        with serving(alias), pytest.raises(ParkError, match="routers"):
            replayer.park("a tenant's")


@pytest.mark.django_db
def test_with_a_database_named_every_tenants_call_is_delivered(request, settings):
    from cb_django import breakers

    with empty_database(request, "sqlite") as alias:
        settings.DATABASE_ROUTERS = [ByTenant()]
        settings.CIRCUIT_BREAKERS = {"DATABASE": "default"}
        mail = Mail(breakers)
        mail.park("nobody's")
        with serving(alias):
            mail.park("a tenant's")
        assert breakers.control.replay() == Replayed(delivered=2)


@pytest.mark.django_db
def test_calls_from_a_dump_are_not_replayed_until_they_are_requeued(
    request, make_registry, tmp_path
):
    production = Mail(make_registry(park_store=OrmStore("default")))
    production.park("ann", "bob")
    dump = tmp_path / "dump.json"
    call_command("dumpdata", "cb_django.ParkedCall", output=dump, verbosity=0)
    with empty_database(request, "sqlite") as alias:
        call_command("loaddata", dump, database=alias, verbosity=0)
        staging = Mail(make_registry(park_store=OrmStore(alias)))
        assert staging.control.replay() == Replayed()
        assert ["loaddata" in call.problem for call in staging.control.parked()] == [True] * 2
        staging.control.requeue("mail")
        staging.control.replay()
        assert staging.sent == ["ann", "bob"]
    assert production.queue("waiting") == ["ann", "bob"]


# One ORM database only: Trio reuses its threads, and each keeps the first settings of an alias.
@pytest.mark.parametrize(
    "connect", ["memory", "sqlite", "orm-sqlite", *slow_params("redis")], indirect=True
)
def test_a_coroutine_parks_under_trio(connect, make_registry):
    breakers = make_registry(park_store=connect())

    @breakers.protect("mail", fallback=park)
    async def send(to): ...

    breakers.control.force_open("mail")
    assert [trio.run(send, "ann").id] == [call.id for call in breakers.control.parked()]


def test_a_switch_does_not_go_to_the_tenant_whose_request_came_first(request, settings):
    with empty_database(request, "sqlite") as alias:
        settings.DATABASE_ROUTERS = [ByTenant()]
        store = OrmStore()
        with serving(alias):
            assert store.identity == OrmStore("default").identity
        assert store.alias == "default"
