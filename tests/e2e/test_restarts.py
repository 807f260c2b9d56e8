"""Workers that start while their store does not answer, on a host that knew a forced opening."""

import os
import tempfile
import time
from contextlib import contextmanager

import pytest

from benchmarks.connect import connect
from benchmarks.crew import Crew
from benchmarks.stores import running
from cb_core import Registry

pytestmark = pytest.mark.slow


def start(address, folder, **arguments):
    tempfile.tempdir = str(folder)  # The host's.
    return Registry(connect(address), **arguments)


def force_open(address, folder):
    start(address, folder).control.force_open("payments")


def first_call(address, folder, **arguments):
    breakers = start(address, folder, **arguments)
    return breakers.get("payments", fallback=lambda _: "refused").call(lambda: "ran")


@contextmanager
def stopped(store):
    store.server.kill()
    yield


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("sqlite", "frozen"),
        ("django-sqlite", "frozen"),
        ("redis", "frozen"),
        ("redis", "stopped"),
        ("postgresql", "frozen"),
        ("postgresql", "stopped"),
    ],
)
def test_a_restarted_worker_refuses_until_the_local_copy_is_old(kind, fault, tmp_path):
    operators, host, new_host = (tmp_path / name for name in ("laptop", "host", "new host"))
    for folder in (operators, host, new_host):
        folder.mkdir()
    with running(kind) as store, Crew(5) as crew:
        crew.ask(0, force_open, store.address, operators)
        assert crew.ask(1, first_call, store.address, host, max_store_wait=30) == "refused"
        crew.kill(0)
        crew.kill(1)
        with stopped(store) if fault == "stopped" else store.frozen():
            assert crew.ask(2, first_call, store.address, host) == "refused"
            assert crew.ask(3, first_call, store.address, new_host) == "ran"
            (copy,) = [path for path in host.glob("*/*") if path.is_file()]
            assert copy.parent.stat().st_mode & 0o077 == 0
            os.utime(copy, (time.time() - 11 * 60,) * 2)
            assert crew.ask(4, first_call, store.address, host) == "ran"
