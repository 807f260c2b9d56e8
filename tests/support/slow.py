"""Helps to mark tests as `slow`, and stops any other test that starts a server or a browser."""

import subprocess
from contextlib import contextmanager

import pytest

# Words that give away a server or a browser on a command line. "run-driver" starts Playwright.
PROGRAMS = {
    *("postgres", "initdb", "mariadbd", "mariadb-install-db", "redis-server", "valkey-server"),
    *("gunicorn", "uvicorn", "uwsgi", "runserver", "example_project.demo", "celery", "rq"),
    *("chromium-headless-shell", "run-driver", "memcached", "pgbouncer"),
}


def slow_params(*values):
    """Mark those of a test's or a fixture's parameters that need a server."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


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
