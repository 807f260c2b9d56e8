"""`ReplicaRouter`, with a PostgreSQL standby whose replay is paused, and with SQLite files."""

import json
import shutil
import textwrap
from contextlib import closing

import psycopg
import pytest

from tests.support import servers
from tests.support.calls import eventually
from tests.support.projects import script
from tests.support.slow import slow_params

PRELUDE = """
from tests.django.replicated import *
import asyncio, os, shutil, threading, time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from django.core.management import call_command
from django.db import OperationalError, connections, transaction
from django.test import AsyncClient
from cb_django import breakers
browser = Client()
def later(seconds):
    return mock.patch("time.time", return_value=time.time() + seconds)
"""
MIGRATE = 'call_command("migrate", verbosity=0); Group.objects.create(name="tea")'


def sqlite(path):
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(path)}


def run(source, databases, *, status=0, replicas=None, **settings):
    replicas = list(databases)[1:] if replicas is None else replicas
    ours = {"STORE": "memory://", "REPLICAS": replicas}
    given = json.dumps({"DATABASES": databases, "CIRCUIT_BREAKERS": ours, **settings})
    return script(PRELUDE + textwrap.dedent(source), given, status=status)


def query(server, sql):
    with closing(connect(server)) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def connect(server):
    address = f"host=127.0.0.1 port={server.port} user=test dbname=postgres"
    return psycopg.connect(address, autocommit=True)


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    path = tmp_path_factory.mktemp("replicas") / "db"
    run(MIGRATE, {"default": sqlite(path)}, DATABASE_ROUTERS=[])
    return path


@pytest.fixture
def files(migrated, tmp_path):
    return {name: sqlite(shutil.copy(migrated, tmp_path / name)) for name in ("default", "replica")}


@pytest.fixture(scope="module")
def pair():
    with servers.postgresql() as primary:
        run(MIGRATE, {"default": primary.database}, DATABASE_ROUTERS=[])
        query(primary, "ALTER SYSTEM SET max_standby_streaming_delay = 0")
        with servers.postgresql(replica_of=primary) as standby:
            yield primary, standby


@pytest.fixture
def standby(pair):
    """Give a standby that has caught up with a primary whose only row is one group."""
    primary, standby = pair
    if standby.process.poll() is not None:
        standby.start()
    standby.execute("SELECT pg_wal_replay_resume()")
    primary.execute(
        "TRUNCATE auth_group, auth_user CASCADE; INSERT INTO auth_group (name) VALUES ('tea')"
    )
    position = query(primary, "SELECT pg_current_wal_lsn()")
    eventually(lambda: query(standby, f"SELECT pg_last_wal_replay_lsn() >= '{position}'"), 60)
    standby.databases = {"default": primary.database, "replica": standby.database}
    return standby


@pytest.fixture(params=["sqlite", *slow_params("postgresql")])
def lagging(request):
    """Give the settings of a primary, and of a replica that gets none of its writes."""
    if request.param == "sqlite":
        return request.getfixturevalue("files")
    standby = request.getfixturevalue("standby")
    standby.execute("SELECT pg_wal_replay_pause()")
    return standby.databases


STORIES = {
    "signing in": """
        assert browser.post("/sign-in", follow=True).text == "ann"
        with later(3600):
            assert browser.get("/me").text == "ann"
    """,
    "a redirect after a post": """
        assert browser.post("/create", {"name": "mate"}, follow=True).text == "default"
        assert Client().get("/groups/mate").status_code == 404  # Others read the replica.
    """,
    "two edits": """
        Client().post("/append", {"text": ", milk"})
        assert Client().post("/append", {"text": ", sugar"}).text == "tea, milk, sugar"
    """,
    "a refresh after a save": """
        def edit():
            group = Group.objects.get()
            read_from, group.name = group._state.db, "mate"
            group.save()
            group.refresh_from_db()
            return read_from, group.name

        assert in_a_view(edit, browser) == ("replica", "mate")
        assert browser.get("/groups/mate").text == "default"
    """,
    "writes that ask no router": """
        timed = breakers.protect("a", timeout=60, own_connection=True)
        for write in (
            lambda: execute("UPDATE auth_group SET name = 'mate'"),
            lambda: execute("WITH one AS (SELECT 1) UPDATE auth_group SET name = 'mate'"),
            lambda: Group.objects.using("default").update(name="mate"),
            timed(lambda: Group.objects.update(name="mate")),
        ):
            assert in_a_view(lambda: (source(), write(), source()))[::2] == ("replica", "default")
    """,
    "writes in earlier middleware": """
        assert browser.get("/groups/mate?before=mate").text == "default"
        assert browser.get("/groups/mate").text == "default"
        browser = Client()
        assert browser.get("/groups/tea?after=chai").text == "replica"
        assert browser.get("/groups/chai").text == "default"
        assert Client().get("/groups/tea").text == "replica"
    """,
    "asgi": """
        async def main():
            get = lambda client, path: asyncio.create_task(client.get(path))
            writer = AsyncClient()
            assert (await get(writer, "/async/mate")).text == "replica default"
            assert (await get(writer, "/groups/mate")).text == "default"
            assert (await get(AsyncClient(), "/groups/tea")).text == "replica"

        asyncio.run(main())
        settings.MIDDLEWARE = [OURS]  # Now nothing but a sync view leaves the event loop.
        Group.objects.filter(name="mate").delete()
        with ThreadPoolExecutor() as pool:
            pool.submit(asyncio.run, main()).result()
    """,
    "a client without cookies": """
        token = {"Authorization": "Token 1"}
        Client().post("/create", {"name": "mate"}, headers=token)
        assert Client().get("/groups/mate", headers=token).text == "default"
    """,
    "commands, tasks and threads": """
        assert source() == "default"  # Another process may have written, and then started this one.
        with ThreadPoolExecutor() as pool:
            found = in_a_view(lambda: (source(), pool.submit(source).result()))
        assert found == ("replica", "default")
        assert source() == "default"
    """,
}


@pytest.mark.parametrize("story", STORIES)
def test_everyone_reads_their_own_writes(lagging, story):
    run(STORIES[story], lagging)


def test_only_a_write_keeps_a_browser_on_the_primary_and_not_for_long(files):
    source = """
        def read():
            with transaction.atomic(), transaction.atomic():
                Group.objects.get_or_create(name="tea")
            return source()

        assert in_a_view(read, browser) == "replica" and not browser.cookies
        assert in_a_view(source, browser, "POST") == in_a_view(source, browser) == "default"
        with later(11):
            assert in_a_view(source, browser) == "replica"
        browser.cookies["breakerboard_wrote"] = "junk"
        assert in_a_view(source, browser) == "replica"
    """
    run(source, files)


@pytest.mark.slow
def test_a_connections_settings_are_no_write_unless_they_choose_a_schema(standby):
    source = """
        after = lambda sql: in_a_view(lambda: execute(sql) or source())
        assert after("SET SESSION statement_timeout = '1min'") == "replica"
        assert after("SET search_path = public") == "default"
    """
    run(source, standby.databases)


@pytest.mark.slow
def test_a_writer_stays_on_the_primary_until_a_standby_has_caught_up(standby):
    source = """
        from tests.support.calls import eventually
        connections["replica"].cursor().execute("SELECT pg_wal_replay_pause()")
        browser.post("/create", {"name": "mate"})
        behind = "SELECT pg_last_wal_receive_lsn() > pg_last_wal_replay_lsn()"
        eventually(lambda: connections["replica"].cursor().execute(behind).fetchone()[0])
        with later(60):
            assert browser.get("/groups/mate").text == "default"
            assert in_a_view(source) == "replica"
            connections["replica"].cursor().execute("SELECT pg_wal_replay_resume()")
            eventually(lambda: browser.get("/groups/mate").text == "replica")
        assert breakers.control.status("db/replica").failures == 0
    """
    run(source, standby.databases)


@pytest.mark.slow
@pytest.mark.parametrize(
    "read", ["list(slow)", "list(slow.iterator())", "list(Group.objects.raw(sql))"]
)
def test_the_primary_answers_a_read_that_a_recovery_conflict_cancels(standby, read):
    source = f"""
        from tests.support.calls import eventually
        hangs = "pg_sleep(60 * pg_is_in_recovery()::int) IS NOT NULL"
        slow = Group.objects.extra(where=[hangs])
        sql = f"WITH a AS (SELECT * FROM auth_group WHERE {{hangs}}) TABLE a"

        def conflict():
            sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
            eventually(lambda: connections["replica"].cursor().execute(sleepers).fetchone()[0], 60)
            execute("BEGIN; LOCK auth_group; UPDATE auth_group SET name = 'mate'; COMMIT")

        threading.Thread(target=conflict).start()
        assert [group.name for group in in_a_view(lambda: {read})] == ["mate"]
    """
    conflicts = "SELECT sum(confl_lock) FROM pg_stat_database_conflicts"
    before = query(standby, conflicts)
    assert run(source, standby.databases, DEBUG=True).stderr == ""
    eventually(lambda: query(standby, conflicts) > before)


@pytest.mark.slow
def test_a_read_that_passes_its_statement_timeout_is_not_sent_to_the_primary(standby):
    source = """
        slow = Group.objects.extra(where=["pg_sleep(5) IS NOT NULL"])
        in_a_view(lambda: list(slow))
    """
    replica = standby.database | {"OPTIONS": {"options": "-c statement_timeout=300"}}
    error = run(source, standby.databases | {"replica": replica}, status=1).stderr
    assert "statement timeout" in error


@pytest.mark.slow
@pytest.mark.parametrize("pool", [True, {"min_size": 1}])
def test_a_request_waits_once_and_briefly_for_a_pooled_replica_that_is_down(standby, pool):
    source = """
        assert in_a_view(lambda: [source() for _ in range(4)]) == ["default"] * 4
        assert breakers.control.status("db/replica").failures == 1
        figures = connections["replica"].pool.get_stats()
        assert (figures["requests_errors"], connections["replica"].pool.timeout) == (1, 3)
    """
    standby.kill()
    run(source, standby.databases | {"replica": standby.database | {"OPTIONS": {"pool": pool}}})


@pytest.mark.slow
def test_the_primary_answers_when_a_pooled_replicas_connections_break(standby):
    source = """
        assert in_a_view(source) == "replica"
        connections["replica"].close()
        connections["replica"].pool.wait()
        connections["replica"].cursor().execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        connections["replica"].close()
        for _ in range(4):
            assert in_a_view(lambda: Group.objects.get().name) == "tea"
            connections["replica"].close()
    """
    run(source, standby.databases | {"replica": standby.database | {"OPTIONS": {"pool": True}}})


def test_reads_go_to_a_healthy_replica_and_all_else_to_the_primary(files, tmp_path):
    source = """
        from cb_core.testing import inject
        from cb_django.models import ParkedCall
        call_command("check")
        assert [in_a_view(source) for _ in range(8)] == ["default"] * 8  # Neither folder exists.
        found = [(s.name, s.state, s.failures) for s in breakers.control.statuses()]
        assert found == [("db/one", "open", 5), ("db/two", "open", 5)], found

        os.mkdir(os.path.dirname(settings.DATABASES["two"]["NAME"]))
        shutil.copy(settings.DATABASES["default"]["NAME"], settings.DATABASES["two"]["NAME"])
        breakers.control.reset("db/two")
        assert [in_a_view(source) for _ in range(3)] == ["two"] * 3
        assert breakers.control.status("db/two").calls == 3
        assert in_a_view(lambda: ParkedCall.objects.db) == "default"
        assert in_a_view(transaction.atomic(source)) == "default"
        group = in_a_view(Group.objects.get)
        group.name = "mate"
        User.objects.create(username="ann").groups.add(group)
        group.save()
        assert [Group.objects.using(db).get().name for db in ("default", "two")] == ["mate", "tea"]
        for error in (503, "TimeoutError"):
            with inject(breakers, "db/two", error=error):
                assert in_a_view(source) == "default"
        assert in_a_view(source) == "two"
        breakers.control.force_open("db/two")
        assert in_a_view(source) == "default"
    """
    replicas = {name: sqlite(tmp_path / name / "db") for name in ("one", "two")}
    run(source, {"default": files["default"], **replicas}, replicas=["one", " two"])


def test_the_database_cache_is_read_from_the_primary(files):
    source = """
        from django.core.cache import cache
        call_command("createcachetable")
        cache.set("may_export", False)
        assert in_a_view(lambda: cache.get("may_export")) is False
    """
    cache = {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "cache"}
    run(source, files, CACHES={"default": cache})


@pytest.mark.parametrize(
    ("given", "message"), [("replika", "did you mean 'replica'"), ([], "a list of aliases")]
)
def test_a_wrong_setting_fails_the_check_and_stops_a_server(files, given, message):
    error = run('call_command("check")', files, replicas=given, status=1).stderr
    assert "cb_django.E009" in error and message in error
    serve = "from django.core.wsgi import get_wsgi_application; get_wsgi_application()"
    assert message in run(serve, files, replicas=given, status=1).stderr


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"MIDDLEWARE": []}, "Add 'cb_django.middleware.CircuitBreakerMiddleware' to MIDDLEWARE"),
        (
            {"DATABASE_ROUTERS": ["cb_django.db.ReplicaRouter", "unittest.mock.Mock"]},
            "Move it to the end of DATABASE_ROUTERS",
        ),
    ],
)
def test_a_project_that_would_read_the_wrong_database_does_not_start(files, given, message):
    assert message in run("", files, status=1, **given).stderr
