"""What is particular to SQLAlchemy's engines and Django's connections."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from types import SimpleNamespace
from uuid import uuid4

import pytest

from cb_core import BulkheadFullError, RejectedError
from cb_core.guards import worker_share
from cb_core.guards.scoreboard import Scoreboard, Seat, Site
from cb_core.outgoing.drivers import databases
from tests.drivers import clients
from tests.drivers.conftest import DATABASES, EVERY_SERVER
from tests.support.calls import Down, eventually

pytestmark = pytest.mark.slow

KEPT = {"CONN_MAX_AGE": None}


@pytest.fixture(params=DATABASES)
def db(request, connect):
    return connect(request.param, **(KEPT if "django" in request.param else {}))


@pytest.fixture
def table(db):
    db.query(f"CREATE TABLE {(name := 't' + uuid4().hex)} (id int)")
    return name


def test_an_open_transaction_goes_on_to_its_commit(db, outgoing, table):
    with db.transaction() as execute:
        execute(f"INSERT INTO {table} VALUES (1)")
        outgoing.force_open("*")
        execute(f"INSERT INTO {table} VALUES (2)")
    with pytest.raises(RejectedError), db.transaction() as execute:
        execute(f"INSERT INTO {table} VALUES (3)")
    outgoing.release("*")
    assert db.query(f"SELECT id FROM {table} ORDER BY id") == [(1,), (2,)]


def test_a_rollback_is_never_refused(db, outgoing, table):
    with pytest.raises(Down), db.transaction() as execute:
        execute(f"INSERT INTO {table} VALUES (1)")
        outgoing.force_open("*")
        raise Down
    pytest.raises(RejectedError, db.work)
    outgoing.release("*")
    assert db.query(f"SELECT id FROM {table}") == []


@pytest.mark.parametrize("kind", ["postgresql django", "mysql django"])
def test_a_transaction_that_is_begun_by_a_statement_goes_on_too(connect, outgoing, kind):
    db = connect(kind, **KEPT)
    db.execute("begin")
    outgoing.force_open("*")
    for sql in ("SAVEPOINT a", "ROLLBACK TO SAVEPOINT a", "SELECT 1", "COMMIT"):
        db.execute(sql)
    pytest.raises(RejectedError, db.work)


@pytest.mark.parametrize("kind", ["postgresql django", "postgresql+psycopg", "mysql+pymysql"])
def test_a_sessions_lock_is_released(connect, outgoing, kind):
    db = connect(kind, **(KEPT if "django" in kind else {}))
    take, release = "SELECT pg_advisory_lock(7)", "SELECT pg_advisory_unlock(7)"
    if "mysql" in kind:
        take, release = "SELECT GET_LOCK('a', 1)", "select release_lock('a')"
    db.query(take)
    outgoing.force_open("*")
    assert db.query(release) == [(True,)]


def test_a_statements_own_timeout_is_no_outage(connect, outgoing):
    db = connect("postgresql+psycopg")
    for _ in range(6):
        with pytest.raises(db.error, match="statement timeout"), db.transaction() as execute:
            execute("SET LOCAL statement_timeout = 1")
            execute("SELECT pg_sleep(30)")
    assert outgoing.status(db.name).failures == 0


@pytest.mark.parametrize("kind", ["postgresql+psycopg", "postgresql+asyncpg", "mysql+pymysql"])
def test_one_missing_database_does_not_cut_off_its_server(request, outgoing, kind):
    server = request.getfixturevalue(kind.partition("+")[0])
    make = clients.AsyncAlchemy if "async" in kind else clients.Alchemy
    db = make(kind, server.database | {"NAME": "missing"})
    for _ in range(6):
        with pytest.raises(Exception, match="missing"):
            db.work()
    db.close()
    assert outgoing.status(db.name).failures == 0


def test_a_connection_that_was_closed_while_idle_is_no_failure(db, outgoing, monkeypatch):
    db.work()
    db.line.forget_connections()
    monkeypatch.setattr(databases, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 60))
    with pytest.raises(Exception, match=r"(?i)connection"):
        db.work()
    monkeypatch.undo()
    db.work()
    assert outgoing.status(db.name).failures == 0


@pytest.fixture
def site(make_registry, monkeypatch):
    """Four workers, on the real clock. `visit` runs a function on a free one."""
    breakers, board = make_registry(clock=None), Scoreboard(Site(4, 1), None)
    monkeypatch.setattr(worker_share, "any_seat", True)

    def serve(work):
        worker_share.serving.begin(Seat(board, board.take_row()))
        return work()

    with breakers.instrument(EVERY_SERVER), ThreadPoolExecutor(4) as pool:
        yield SimpleNamespace(
            visit=lambda work: pool.submit(Context().run, serve, work), control=breakers.control
        )


def test_long_reports_refuse_no_other_statement_and_never_take_the_last_worker(connect, site):
    db, report = connect("postgresql+psycopg"), "SELECT pg_advisory_xact_lock_shared(8)"
    with db.transaction() as execute:
        execute("SELECT pg_advisory_xact_lock(8)")
        reports = [site.visit(lambda: db.query(report)) for _ in range(3)]
        eventually(lambda: execute("SELECT count(*) FROM pg_locks WHERE NOT granted") == [(3,)])
        with pytest.raises(BulkheadFullError):
            site.visit(lambda: db.query(report)).result()
        for _ in range(20):
            site.visit(db.work).result()
        status = site.control.status(db.name)
        assert (status.in_flight, status.overdue) == (3, 0)
    assert all(each.result() for each in reports)


@pytest.mark.parametrize("options", [{}, {"pool_pre_ping": True}])
@pytest.mark.parametrize("kind", ["postgresql+psycopg", "mysql+pymysql"])
def test_a_frozen_server_gets_half_of_the_workers_and_is_seen(connect, site, kind, options):
    db = connect(kind, **options)
    for connection in [db.engine.connect() for _ in range(5)]:  # To fill its pool.
        connection.close()
    for _ in range(5):
        site.visit(db.work).result()
    db.server.freeze()
    try:
        visits = [site.visit(lambda n=n: db.query(f"SELECT {n}")) for n in range(12)]
        eventually(lambda: sum(each.done() for each in visits) == 10)
        assert all(isinstance(v.exception(), BulkheadFullError) for v in visits if v.done())
        eventually(lambda: site.control.status(db.name).overdue == 2)
    finally:
        db.server.thaw()
    eventually(lambda: all(each.done() for each in visits))
    assert site.visit(db.work).result()
