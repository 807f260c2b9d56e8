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


PUBLISH = """
        import threading, time
        from concurrent.futures import ThreadPoolExecutor
        from cb_core.stores.base import Report, StoreBusyError
        from cb_django.store import sqlite_wal

        def publish():
            try:
                breakers._worker().store.publish([Report("a", "worker", "{}", 9e9)], [])
            except StoreBusyError:
                return "put off"
            return "written"

        migrate()
"""


@pytest.mark.parametrize("ending", ["query('INSERT INTO orders VALUES (1)')", "1 / 0"])
def test_in_wal_mode_a_report_waits_for_the_projects_transaction(run, wal, ending):
    source = f"""
        from contextlib import suppress

        with ThreadPoolExecutor() as pool:
            with suppress(ZeroDivisionError), transaction.atomic():
                with suppress(KeyError), transaction.atomic():
                    query("SELECT * FROM orders")
                    raise KeyError
                print(pool.submit(publish).result())
                {ending}
            print(pool.submit(publish).result(), len(query("SELECT * FROM orders")))
    """
    assert run(SQLITE, PUBLISH + source) == f"put off\nwritten {int('INSERT' in ending)}\n"


def test_in_wal_mode_a_long_transaction_cannot_keep_the_operator_out(run, wal):
    source = """
        migrate()
        breakers.control.statuses()
        with transaction.atomic():
            query("SELECT * FROM orders")
            breakers.control.force_open("a")
        print(len(query("SELECT * FROM cb_django_record WHERE data LIKE '%forced_open%'")))
    """
    assert run(SQLITE, source) == "1\n"


def test_in_wal_mode_a_circuit_recovers_though_every_call_is_in_a_transaction(run, wal):
    source = """
        import time
        from contextlib import suppress
        from cb_core import RejectedError

        breaker = breakers.get("a", reset_timeout=0.05, backoff=1)

        def fail():
            with suppress(ValueError, RejectedError):
                breaker.call(int, "not a number")

        def request():
            with transaction.atomic():
                query("SELECT * FROM orders")
                with suppress(RejectedError):
                    breaker.call(int)
                query("INSERT INTO orders VALUES (1)")
            time.sleep(0.01)

        migrate()
        while not any(entry.details["fleet"] for entry in breakers.control.history()):
            fail()
        while breaker.status().state != "closed":
            request()
        print("closed")
    """
    assert run(SQLITE, source, MAX_STORE_WAIT=0.25) == "closed\n"


def test_in_wal_mode_overlapping_transactions_do_not_starve_a_report(run, wal):
    source = """
        sqlite_wal.WRITE_WAIT_SECONDS = 30  # However slow the machine is.
        overlapping, done, begun = threading.Event(), threading.Event(), []

        def requests():
            while not done.is_set():
                with transaction.atomic():
                    query("SELECT * FROM orders")
                    begun.append(mine := object())
                    if len(begun) > 4:
                        overlapping.set()
                    # Stay open until another has begun, unless none is let in.
                    deadline = time.monotonic() + 0.5
                    while begun[-1] is mine and time.monotonic() < deadline:
                        time.sleep(0.01)

        with ThreadPoolExecutor() as pool:
            threads = [pool.submit(requests) for _ in range(4)]
            overlapping.wait()
            print(publish())
            done.set()
            print([thread.result() for thread in threads])
    """
    assert run(SQLITE, PUBLISH + source) == f"written\n{[None] * 4}\n"


def test_in_wal_mode_a_long_transaction_is_not_waited_for_again_at_once(run, wal):
    source = """
        sqlite_wal.REST_SECONDS = 9e9

        def request():
            with transaction.atomic():
                return query("SELECT * FROM orders")

        with ThreadPoolExecutor() as pool, transaction.atomic():
            query("SELECT * FROM orders")
            print(pool.submit(publish).result())
            sqlite_wal.WRITE_WAIT_SECONDS = 9e9  # Any further wait would be for ever.
            print(pool.submit(publish).result(20), pool.submit(request).result(20))
            query("INSERT INTO orders VALUES (1)")
        print(publish())
    """
    assert run(SQLITE, PUBLISH + source) == "put off\nput off []\nwritten\n"


def test_in_wal_mode_a_kept_exception_does_not_keep_reports_out(run, wal):
    source = """
        try:
            with transaction.atomic():
                query("SELECT * FROM missing")
        except django.db.OperationalError as error:
            kept = error
        print(publish())
    """
    assert run(SQLITE, PUBLISH + source) == "written\n"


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
