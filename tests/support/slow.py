"""Decides which tests are `slow`, and stops any other test that starts a server or a browser."""

import subprocess
from contextlib import contextmanager

import pytest

# A test is slow if its id starts with one of these: deployments, installs and long simulations.
PREFIXES = (
    "tests/e2e/",
    "tests/test_install.py",
    "tests/circuit/test_model.py",
    "tests/runtime/test_runtime_names.py::test_ten_thousand_hosts",
    "tests/circuit/test_simulation.py",
    "tests/guards/test_timeouts.py::test_ten_thousand_timeouts",
    "tests/django/test_projects.py::test_on_sqlite_no_transaction_of_the_projects",
    "tests/fleet/test_simulation.py",
    "tests/incidents/test_flapping.py",
    "tests/incidents/test_processes.py",
    "tests/recipes/test_celery.py::test_a_refused_task_comes_back",
    "tests/recipes/test_celery.py::test_a_child_that_ends",
    "tests/stores/test_parking.py::test_a_full_redis",
    "tests/calls/test_interrupts.py::test_no_slot_is_lost_wherever",
    "tests/calls/test_interrupts.py::test_nor_while_the_program_keeps",
    "tests/recipes/test_sentry.py",
    "tests/test_package.py::test_strict_mypy",
    "tests/testing/test_runners.py",
)
# So is a test that uses one of these fixtures,
FIXTURES = {"redis_server"}
# or whose parameter, such as "orm-postgresql", names one of these stores.
STORES = {"postgresql", "mariadb", "redis", "valkey"}

# Words that give away a server or a browser on a command line. "run-driver" starts Playwright.
PROGRAMS = {
    *("postgres", "initdb", "mariadbd", "mariadb-install-db", "redis-server", "valkey-server"),
    *("gunicorn", "uvicorn", "uwsgi", "runserver", "example_project.demo", "celery", "rq"),
    *("chromium-headless-shell", "run-driver", "memcached"),
}


def is_slow(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return (
        item.nodeid.startswith(PREFIXES)
        or not FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
        or any(isinstance(p, str) and p.removeprefix("orm-") in STORES for p in parameters)
    )


_forbidden = set()


def check_allowed(*words):
    if found := _forbidden.intersection(str(word).rpartition("/")[2] for word in words):
        pytest.fail(f"This test starts {min(found)}, so mark it with @pytest.mark.slow.")


@contextmanager
def no_servers():
    start = subprocess.Popen.__init__

    def check_and_start(self, args, *rest, **options):
        check_allowed(*(args if isinstance(args, list | tuple) else str(args).split()))
        start(self, args, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", check_and_start)
        patch.setattr(f"{__name__}._forbidden", PROGRAMS)
        yield
