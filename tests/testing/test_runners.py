"""Users' own tests, run by pytest and by Django in processes of their own."""

import textwrap

import pytest

from tests.support.projects import python

pytestmark = pytest.mark.slow

SETUPS = {
    "memory": "from cb_core import Registry; breakers = Registry()",
    "sqlite": "import cb_core; breakers = cb_core.Registry('sqlite:///b.db', max_store_wait=30)",
    "flask": "import flask, cb_flask\n"
    "app = flask.Flask(__name__); breakers = cb_flask.CircuitBreakers(app)",
    "django": "from cb_django import breakers",
}
SHOP = """
@breakers.protect("payments", failure_threshold=1, reset_timeout="1h")
def charge(error=None):
    if error:
        raise error
    return "paid"

def leave_a_mess():
    assert charge() == charge() == "paid"
    assert breakers.get("search").status().mode == "auto"
    try:
        charge(OSError())
    except OSError:
        assert breakers.get("payments").status().state == "open"
    breakers.control.force_open("search")
"""
SETTINGS = """
SECRET_KEY = "for tests only"
INSTALLED_APPS = ["cb_django"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}}
"""
TWICE = """
import pytest

@pytest.mark.parametrize("time", range(3))
def test_it(time):
    import shop

    shop.leave_a_mess()
"""
CASES = """
import unittest
from django import test
from cb_core.testing import FakeClock, isolated, override
from shop import breakers, charge, leave_a_mess

class Messy:
    def test_one(self):
        leave_a_mess()

    def test_two(self):
        leave_a_mess()

class WithDatabase(Messy, test.TestCase):
    pass

class Plain(Messy, unittest.TestCase):
    pass

@test.override_settings(CIRCUIT_BREAKERS={"SERVICE": "shop"})
class Prepared(Messy, test.SimpleTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        breakers.control.force_open("mail")

    def tearDown(self):
        assert breakers.get("mail").status().mode == "forced_open"

class Helped(test.SimpleTestCase):
    @override(breakers, "payments", "open")
    def test_override(self):
        self.assertRaisesRegex(Exception, "refused", charge)

    def test_clock(self):
        self.enterContext(isolated(clock := FakeClock()))
        self.assertRaises(OSError, charge, OSError())
        clock.advance("2h")
        self.assertEqual(charge(), "paid")
"""
OWN_RUNNER = """
import sys, django, django.test.runner
django.setup()
sys.exit(django.test.runner.DiscoverRunner().run_tests([]))
"""


@pytest.fixture
def run(tmp_path):
    def run(setup, tests, *command, **options):
        (tmp_path / "shop.py").write_text(SETUPS[setup] + SHOP)
        (tmp_path / "settings.py").write_text(SETTINGS)
        (tmp_path / "test_shop.py").write_text(textwrap.dedent(tests))
        if setup == "django":
            options["DJANGO_SETTINGS_MODULE"] = "settings"
        done = python(*command, cwd=tmp_path, **options)
        return done.stdout + done.stderr

    return run


PYTEST = ("-m", "pytest", "-q", "-W", "error", "--strict-markers")


@pytest.mark.parametrize("setup", SETUPS)
def test_under_pytest_nothing_leaks_to_the_next_test_or_run(run, setup, tmp_path):
    for _ in range(2):
        assert "3 passed" in run(setup, TWICE, *PYTEST)
    assert not (tmp_path / "instance").exists()


def test_a_project_or_a_test_can_keep_its_state(run):
    assert "2 failed" in run("memory", TWICE, *PYTEST, "-o", "keep_breakers=true", status=1)
    marked = TWICE + "pytestmark = pytest.mark.keep_breakers"
    assert "2 failed" in run("memory", marked, *PYTEST, status=1)


@pytest.mark.parametrize(
    "command",
    [
        ("-m", "django", "test"),
        ("-m", "django", "test", "--reverse", "--parallel=2"),
        ("-c", OWN_RUNNER),
        PYTEST,
    ],
    ids=["test", "parallel", "own runner", "pytest"],
)
def test_nothing_leaks_between_djangos_test_cases(run, command):
    printed = run("django", CASES, *command)
    assert "Ran 8 tests" in printed or "8 passed" in printed


def test_a_test_case_can_keep_its_state(run):
    keeping = CASES.split("class WithDatabase")[0] + textwrap.dedent("""
        class Keeping(Messy, test.SimpleTestCase):
            keep_breakers = True
    """)
    assert "errors=1" in run("django", keeping, "-m", "django", "test", status=1)


@pytest.mark.parametrize("setup", ["memory", "flask", "django"])
def test_the_fixtures(run, setup):
    tests = """
        import pytest
        from cb_core import CircuitOpenError
        from shop import breakers, charge

        def test_override(breaker_override):
            breaker_override(breakers, "payments", "open")
            pytest.raises(CircuitOpenError, charge)

        def test_clock(breaker_clock):
            pytest.raises(OSError, charge, OSError())
            pytest.raises(CircuitOpenError, charge)
            breaker_clock.advance("2h")
            assert charge() == "paid"

        def test_registry(breaker_registry, breaker_clock):
            breaker = breaker_registry.get("a", failure_threshold=1)
            breaker.acquire().failure()
            breaker_clock.advance(2)
            assert breaker.status().retry_after == 3
    """
    assert "3 passed" in run(setup, tests, *PYTEST)


def test_a_project_without_breakers_loads_none_of_our_code(run):
    tests = """
        import sys, threading

        def test_it():
            pass

        def test_after_it():
            assert [name for name in sys.modules if name.startswith("cb_")] == ["cb_pytest"]
            assert threading.active_count() == 1
    """
    assert "2 passed" in run("memory", tests, *PYTEST)


@pytest.mark.parametrize(
    ("setup", "connect"),
    [
        ("django", "lambda event, **_: heard.append(event)"),
        ("flask", "lambda _, event: heard.append(event)"),
    ],
)
def test_a_lone_signal_receiver_hears_every_refusal(run, setup, connect):
    tests = f"""
        import pytest
        from cb_{setup}.signals import call_rejected
        from shop import breakers, charge

        def test_it():
            breakers.control.force_open("payments")
            pytest.raises(Exception, charge)
            heard = []
            call_rejected.connect({connect}, weak=False)
            errors = [pytest.raises(Exception, charge).value for _ in range(3)]
            assert [event.error for event in heard] == errors
    """
    assert "1 passed" in run(setup, tests, *PYTEST)


def test_the_apps_of_earlier_tests_do_not_confuse_a_call_outside_a_context(run):
    tests = """
        import flask, pytest
        from cb_flask import CircuitBreakers

        breakers, apps = CircuitBreakers(), []

        @pytest.mark.parametrize("time", range(3))
        def test_it(time):
            apps.append(flask.Flask(__name__))
            breakers.init_app(apps[-1])
            breakers.control.force_open("a")
            assert apps[-1].extensions["circuit_breakers"].control.status("a").mode == "forced_open"
    """
    assert "3 passed" in run("memory", tests, *PYTEST)


PARKING = """
import unittest
from django import test
from cb_core import ParkError, park
from shop import breakers

@breakers.protect("mail", fallback={OSError: park})
def send():
    raise OSError

class Plain(unittest.TestCase):
    def test_one(self):
        send()
        self.assertEqual(len(breakers.control.parked()), 1)

    test_two = test_one
"""


@pytest.mark.parametrize("command", [("-m", "django", "test"), (*PYTEST, "-p", "no:django")])
def test_no_call_is_parked_in_the_real_database(run, command, tmp_path):
    tests = "import django; django.setup()" + PARKING
    run("django", tests, "-m", "django", "migrate")
    before = (tmp_path / "db").read_bytes()
    assert "it is no test database" in run("django", tests, *command, status=1)
    assert (tmp_path / "db").read_bytes() == before


@pytest.mark.parametrize("options", [(), ("--parallel=2",)])
def test_calls_parked_in_the_test_database_are_gone_in_the_next_test(run, options):
    tests = PARKING + "\nclass InTransaction(Plain, test.TestCase): pass"
    assert "Ran 4 tests" in run("django", tests, "-m", "django", "test", *options)


def test_a_script_in_a_folder_named_django_is_no_test_runner(run, tmp_path):
    (tmp_path / "django").mkdir()
    (tmp_path / "django/job.py").write_text(
        "from cb_django import internals; print(internals.under_test())"
    )
    assert run("django", "", "django/job.py", "test") == "False\n"


def test_a_modules_app_takes_over_from_the_last_modules(run):
    tests = """
        import flask, pytest
        from cb_flask import CircuitBreakers

        breakers, apps = CircuitBreakers(), []

        @pytest.fixture(scope="module", params=range(2))
        def app():
            apps.append(flask.Flask(__name__))
            breakers.init_app(apps[-1])
            return apps[-1]

        def test_it(app):
            breakers.control.force_open("a")
            assert app.extensions["circuit_breakers"].control.status("a").mode == "forced_open"
    """
    assert "2 passed" in run("memory", tests, *PYTEST)
