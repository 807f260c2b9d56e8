"""Database set-ups that could make the breakers hurt a project: WAL, a pool, a narrow charset."""

import sqlite3
import textwrap
from contextlib import closing

import psycopg
import pymysql
import pytest

from tests.support import servers
from tests.support.projects import script

PRELUDE = """
import django, pymysql
from django.conf import settings

pymysql.install_as_MySQLdb()
settings.configure(
    INSTALLED_APPS=["cb_django"],
    DATABASES={{"default": {database!r}}},
    CIRCUIT_BREAKERS={{"MAX_STORE_WAIT": 30, **{given!r}}},
)
django.setup()
from django.core.checks import run_checks
from django.core.management import call_command
from django.db import connection, transaction
from cb_core import StoreError
from cb_django import breakers

def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None

def migrate():
    call_command("migrate", verbosity=0)
"""


@pytest.fixture
def run(tmp_path):
    def run(database, source, **given):
        prelude = PRELUDE.format(database=database, given=given)
        return script(prelude + textwrap.dedent(source), cwd=tmp_path).stdout

    return run


SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}
CHECK = "print([message.id[-4:] for message in run_checks()])"


@pytest.fixture
def wal(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders (id)")


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({}, ["W002"]),
        ({"NAME": "file:db?cache=private"}, ["W002"]),
        ({"OPTIONS": {"transaction_mode": "immediate"}}, []),
    ],
)
def test_the_check_reads_the_files_journal_mode(run, wal, change, found):
    assert run(SQLITE | change, CHECK) == f"{found}\n"


def test_the_check_makes_no_file_and_accepts_a_plain_one(run, tmp_path):
    source = f"import os\n{CHECK}\nprint(os.listdir())\nmigrate()\n{CHECK}"
    assert run(SQLITE, source) == "[]\n[]\n[]\n"


IMMEDIATE = SQLITE | {"OPTIONS": {"transaction_mode": "IMMEDIATE"}}


def test_in_wal_mode_deferred_transactions_get_no_write_of_ours_and_the_cure(run, wal):
    run(IMMEDIATE, "migrate(), breakers.control.force_open('forced')")
    source = """
        import logging, sys
        from contextlib import suppress

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        with transaction.atomic():
            query("SELECT * FROM orders")
            for _ in range(5):
                with suppress(ConnectionError):
                    breakers.get("down").call(exec, "raise ConnectionError")
            try:
                breakers.control.force_open("healthy")
            except StoreError as error:
                print("Switch:", error)
            query("INSERT INTO orders VALUES (1)")
        for name in ("healthy", "down", "forced"):
            print(breakers.protect(name, fallback=lambda error: "refused")(lambda: "ran")())
    """
    lines = run(SQLITE, source).splitlines()
    cures = [line for line in lines if "add 'transaction_mode': 'IMMEDIATE'" in line]
    assert sorted(line.startswith("Switch:") for line in cures) == [False, True]
    assert [line for line in lines if " " not in line] == ["ran", "refused", "refused"]


def test_in_wal_mode_with_deferred_transactions_a_call_is_still_parked(run, wal):
    source = """
        from cb_core import park

        @breakers.protect("mail", fallback={Exception: park(name="send")})
        def send(to):
            if is_down:
                raise ConnectionError

        migrate()
        is_down = True
        with transaction.atomic():
            send("ann")
        is_down = False
        print(breakers.control.replay().delivered)
    """
    assert run(SQLITE, source) == "1\n"


@pytest.fixture(scope="module")
def postgresql():
    with servers.postgresql() as server:
        yield server


@pytest.fixture(scope="module")
def mariadb():
    with servers.mariadb() as server:
        yield server


@pytest.mark.slow
def test_timed_calls_do_not_wait_for_a_pool_that_their_callers_have_emptied(run, postgresql):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from threading import Barrier

        all_connected = Barrier(4)

        @breakers.protect("reports", timeout=20, own_connection=True)
        def report():
            return query("SHOW TimeZone")[0][0]

        def request(number):
            query("SELECT 1")
            all_connected.wait()
            try:
                return report()
            finally:
                all_connected.wait()
                connection.close()

        with ThreadPoolExecutor(4) as pool:
            print(list(pool.map(request, range(4))), connection.pool.get_stats()["pool_size"])
    """
    database = postgresql.database | {"OPTIONS": {"pool": True}, "TIME_ZONE": "Asia/Tokyo"}
    assert run(database, source, STORE="memory://") == f"{['Asia/Tokyo'] * 4} 4\n"


NAMES = """
    def check():
        print([(m.id[-4:], m.msg) for m in run_checks(databases=["default"]) if "cb_" in m.id])

    check(), migrate(), check()
    for name in ("łódź", "café"):
        try:
            breakers.control.force_open(name)
        except StoreError as error:
            print(error)
    print([status.name for status in breakers.control.statuses()])
"""


def on_mariadb(server, name, charset, /, **options):
    with pymysql.connect(host="127.0.0.1", port=server.port, user="root") as connection:
        connection.query(f"CREATE DATABASE {name} CHARACTER SET {charset}")
    return server.database | {"NAME": name, "OPTIONS": options}


def assert_names_the_charset(printed, charset):
    *checks, refusal, stored = printed.splitlines()
    assert [("W009" in line, charset in line) for line in checks] == [(True, True)] * 2
    assert "character set" in refusal
    assert "W009" in refusal
    assert stored == "['café']"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["STRICT_TRANS_TABLES", ""])
def test_on_latin1_mariadb_a_check_and_a_refused_switch_say_why(run, mariadb, mode):
    database = on_mariadb(mariadb, f"old{mode}", "latin1", init_command=f"SET sql_mode='{mode}'")
    assert_names_the_charset(run(database, NAMES), "latin1")


@pytest.mark.slow
def test_on_latin1_postgresql_they_do_too(run, postgresql):
    address = f"host=127.0.0.1 port={postgresql.port} user=test dbname=postgres"
    with psycopg.connect(address, autocommit=True) as connection:
        connection.execute("CREATE DATABASE old ENCODING 'LATIN1' TEMPLATE template0")
    assert_names_the_charset(run(postgresql.database | {"NAME": "old"}, NAMES), "LATIN1")


@pytest.mark.slow
def test_on_utf8mb4_tables_any_name_works_whatever_the_projects_connection_uses(run, mariadb):
    database = on_mariadb(mariadb, "modern", "utf8mb4", charset="latin1")
    assert run(database, NAMES) == "[]\n[]\n['café', 'łódź']\n"


@pytest.mark.slow
def test_on_latin1_mariadb_one_name_stops_no_other_breakers_reports(run, mariadb):
    source = """
        import logging, sys
        from cb_core import Registry
        from cb_django.store import OrmStore

        logging.basicConfig(stream=sys.stdout, format="%(message).41s")
        migrate()
        for name in ("łódź", "payments", "zürich"):
            breakers.get(name).call(int)
        breakers.close()
        operator = Registry(OrmStore()).control
        print([(status.name, status.calls) for status in operator.statuses()])
        print([(row.name, row.calls) for row in operator.report(period="1h")])
    """
    warning, *seen = run(on_mariadb(mariadb, "polish", "latin1"), source).splitlines()
    assert warning == "Breaker 'łódź' cannot be kept in the data"
    assert seen == ["[('payments', 1), ('zürich', 1)]"] * 2
