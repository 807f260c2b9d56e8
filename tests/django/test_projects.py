"""A user's project, made by `startproject`, in processes of its own."""

import json
import shutil
import sqlite3
import sys
import textwrap
from contextlib import closing

import pytest

from tests.support.projects import python, script
from tests.support.web import running

pytestmark = pytest.mark.slow

PRELUDE = "import django; django.setup()\nfrom cb_django import breakers\n"

VIEWS = """
    from django.contrib.auth.models import Group
    from django.http import HttpResponse
    from django.urls import path

    from cb_django import breakers

    @breakers.protect("payments", reset_timeout="1h")
    def pay(request):
        if "fail" in request.GET:
            Group.objects.create(name="rolled back")
            raise ConnectionError("no route")
        return HttpResponse("paid")

    urlpatterns = [path("pay/", pay)]
"""

TESTS = """
    from django.test import SimpleTestCase, TestCase

    from cb_django import breakers

    breakers.get("called on import").call(int)

    class WithDatabase(TestCase):
        def test_it(self):
            with self.assertNumQueries(0):
                self.assertEqual(self.client.get("/pay/").status_code, 200)
            breakers.control.force_open("from a test")

    class WithoutDatabase(SimpleTestCase):
        def test_it(self):
            self.assertEqual(self.client.get("/pay/").status_code, 200)
"""


def manage(project, *words, **options):
    return python("manage.py", *words, cwd=project, **options)


def shell(project, source):
    return script(
        PRELUDE + textwrap.dedent(source), cwd=project, DJANGO_SETTINGS_MODULE="shop.settings"
    )


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    new, migrated = tmp_path_factory.mktemp("new"), tmp_path_factory.mktemp("migrated")
    python("-m", "django", "startproject", "shop", new)
    with (new / "shop/settings.py").open("a") as settings:
        settings.write(
            "INSTALLED_APPS += ['cb_django']\n"
            "MIDDLEWARE += ['cb_django.middleware.CircuitBreakerMiddleware']\n"
            "ALLOWED_HOSTS = ['testserver']\n"
            "CIRCUIT_BREAKERS = {'MAX_STORE_WAIT': 30}\n"
        )
    (new / "shop/urls.py").write_text(textwrap.dedent(VIEWS))
    (new / "shop/tests.py").write_text(textwrap.dedent(TESTS))
    shutil.copytree(new, migrated, dirs_exist_ok=True)
    manage(migrated, "migrate")
    return {"new": new, "migrated": migrated}


@pytest.fixture
def project(templates, tmp_path):
    return shutil.copytree(templates["migrated"], tmp_path / "project")


def test_breakers_can_be_declared_before_there_are_settings():
    source = """
        from django.conf import settings
        from cb_django import breakers

        breakers.protect("a")(print), breakers.get("b"), breakers.adapter()
        print(settings.configured)
    """
    assert script(source).stdout == "False\n"


def test_before_migrate_calls_work_and_one_warning_says_what_to_run(templates, tmp_path):
    project = shutil.copytree(templates["new"], tmp_path / "project")
    done = shell(project, "print([breakers.get(name).call(int) for name in 'abc'])")
    assert done.stdout == "[0, 0, 0]\n"
    (warning,) = done.stderr.splitlines()
    assert "run `python manage.py migrate`" in warning
    assert "manage.py migrate" in manage(project, "breakers", "list", status=1).stderr


def test_the_command_lists_what_views_declare_and_its_switch_outlives_it(project):
    assert "payments" in manage(project, "breakers", "list").stdout
    manage(project, "breakers", "force-open", "payments")
    source = "from django.test import Client; print(Client().get('/pay/').status_code)"
    assert shell(project, source).stdout == "503\n"


def test_a_quota_holds_inside_transactions_that_lock_its_store(project):
    source = """
        from django.contrib.auth.models import Group
        from django.db import transaction
        from cb_core.features.quotas import keeper

        keeper._PATIENCE = 3600  # Nobody may wait for a lock that is its own.
        scarce = breakers.protect("scarce", rate_limit="5/h", fallback=lambda error: 0)(lambda: 1)
        roomy = breakers.protect("roomy", rate_limit="1000/h")(lambda: 1)
        with transaction.atomic():
            Group.objects.create(name=str(Group.objects.count()))
            print(sum(scarce() for _ in range(7)), sum(roomy() for _ in range(100)))
    """
    assert [shell(project, source).stdout for _ in range(2)] == ["5 100\n", "0 100\n"]


def test_under_atomic_requests_the_trip_stays_and_the_views_writes_go(project):
    with (project / "shop/settings.py").open("a") as settings:
        settings.write("DATABASES['default']['ATOMIC_REQUESTS'] = True\n")
    source = """
        from django.contrib.auth.models import Group
        from django.test import Client

        client = Client(raise_request_exception=False)
        print([client.get("/pay/?fail").status_code for _ in range(6)], Group.objects.count())
    """
    assert shell(project, source).stdout == "[500, 500, 500, 500, 500, 503] 0\n"
    status = json.loads(manage(project, "breakers", "show", "payments", "--json").stdout)
    assert (status["state"], status["last_error"]) == ("open", "ConnectionError")


@pytest.mark.parametrize(
    "runner",
    [
        ["manage.py", "test"],
        ["manage.py", "test", "--parallel=2"],
        ["-m", "pytest", "--ds=shop.settings", "shop/tests.py"],
        # A runner that nothing on the command line gives away.
        [
            "-c",
            "import django.core.management as m, sys; m.execute_from_command_line(['x', 'test'])",
        ],
    ],
    ids=["django", "parallel", "pytest", "custom"],
)
def test_a_users_tests_pass_and_never_touch_the_real_database(project, runner):
    manage(project, "breakers", "force-open", "payments")
    before = (project / "db.sqlite3").read_bytes()
    done = python(*runner, cwd=project, DJANGO_SETTINGS_MODULE="shop.settings")
    assert "2 passed" in done.stdout or "Ran 2 tests" in done.stderr
    assert "Cannot" not in done.stderr
    assert (project / "db.sqlite3").read_bytes() == before


@pytest.mark.parametrize("store", ["the database", "sqlite:///breakers.db"])
def test_after_a_test_environment_is_torn_down_a_switch_reaches_the_real_store(project, store):
    if "://" in store:
        with (project / "shop/settings.py").open("a") as settings:
            settings.write(f"CIRCUIT_BREAKERS['STORE'] = {store!r}\n")
    source = """
        import unittest
        from django.test.utils import setup_test_environment, teardown_test_environment

        class Case(unittest.TestCase):
            def runTest(self):
                breakers.control.force_open(self.name)

        def run(name):
            case = Case()
            case.name = name
            assert case.run().wasSuccessful()

        call = breakers.protect("payments", fallback=lambda error: "refused")(lambda: "ran")
        breakers.control.force_open("before")
        for _ in range(2):
            setup_test_environment()
            run("in a test")
            print(call())
            teardown_test_environment()
            breakers.control.force_open("payments")
            print(call())
        run("after")
    """
    assert shell(project, source).stdout.split() == ["ran", "refused"] * 2
    listed = json.loads(manage(project, "breakers", "list", "--json").stdout)
    forced = {status["name"] for status in listed if status["mode"] == "forced_open"}
    assert forced == {"before", "payments", "after"}


FAILING = """
    import logging, time
    from contextlib import suppress

    logging.disable()
    breaker = breakers.get("failing", reset_timeout=0.05, backoff=1)

    def call():
        time.sleep(0.002)
        with suppress(Exception):
            breaker.call(int, "not a number")
"""

TRANSACTIONS = """
    from django.contrib.auth.models import Group
    from django.db import transaction
    from cb_django.models import JournalEntry

    for number in range(1000):
        with transaction.atomic():
            count = Group.objects.count()
            time.sleep(0.002)
            Group.objects.create(name=str(count))
        call()
    print(Group.objects.count(), JournalEntry.objects.count())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "options", "writes"),
    [("delete", {}, True), ("wal", {"transaction_mode": "IMMEDIATE"}, True), ("wal", {}, False)],
)
def test_on_sqlite_no_transaction_of_the_projects_meets_our_lock(project, mode, options, writes):
    with (project / "shop/settings.py").open("a") as settings:
        settings.write(f"DATABASES['default']['OPTIONS'] = {options}\n")
    with closing(sqlite3.connect(project / "db.sqlite3")) as db:
        db.execute(f"PRAGMA journal_mode = {mode}")
    forever = PRELUDE + textwrap.dedent(FAILING) + "while True: call()"
    env = {"DJANGO_SETTINGS_MODULE": "shop.settings"}
    with running(sys.executable, "-c", forever, cwd=project, env=env) as neighbour:
        groups, transitions = shell(project, FAILING + TRANSACTIONS).stdout.split()
        assert neighbour.poll() is None
    assert int(groups) == 1000
    assert (int(transitions) > 10) == writes, "whether the breakers were writing meanwhile"


CLASH = """
    import sqlite3
    from django.conf import settings
    from django.contrib.auth.models import Group
    from django.db import OperationalError, connection, transaction
    from cb_django import store

    {set_up}
    other = sqlite3.connect("db.sqlite3", isolation_level=None)

    def let_go_after_a_refusal(execute, *arguments):
        try:
            return execute(*arguments)
        except OperationalError:
            if {lets_go}:
                other.rollback()
            raise

    try:
        with connection.execute_wrapper(let_go_after_a_refusal), transaction.atomic():
            Group.objects.count()
            other.execute("BEGIN IMMEDIATE")  # The lock that the store holds as it tries.
            Group.objects.create(name="once")
    except OperationalError as error:
        print(error)
    print(Group.objects.count(), let_go_after_a_refusal in connection.execute_wrappers)
"""


@pytest.mark.parametrize(
    ("set_up", "lets_go", "printed"),
    [
        ("store.RETRY_SECONDS = 60", True, "1 False\n"),
        ("", False, "database is locked\n0 False\n"),
        ("settings.CIRCUIT_BREAKERS['STORE'] = 'memory://'", True, "database is locked\n0 False\n"),
    ],
    ids=["a moment", "for good", "another store"],
)
def test_on_sqlite_a_write_outlasts_our_try_for_the_lock(project, set_up, lets_go, printed):
    assert shell(project, CLASH.format(set_up=set_up, lets_go=lets_go)).stdout == printed


def test_on_sqlite_a_first_parked_call_waits_for_another_writer(project):
    source = """
        import sqlite3, threading
        from django.db import transaction
        from cb_core import park
        from cb_core.testing import override

        send = breakers.protect("mail", fallback=park(name="send"))(lambda: None)
        with override(breakers, "mail", "open"):
            breakers.control.statuses()
            other = sqlite3.connect(
                "db.sqlite3", timeout=30, isolation_level=None, check_same_thread=False
            )
            other.execute("BEGIN IMMEDIATE")
            threading.Timer(0.5, other.execute, ["COMMIT"]).start()
            with transaction.atomic():
                print(send().name)
    """
    assert shell(project, source).stdout == "mail\n"
