import os
from contextlib import ExitStack, nullcontext
from functools import cache
from uuid import uuid4

import hypothesis
import pymysql
import pytest
import requests

from cb_core import Registry
from cb_core.calls import runs
from cb_core.guards import worker_share
from cb_core.guards.pool import Pool
from cb_core.outgoing import hooks
from cb_core.testing import FakeClock
from cb_core.worker import callers
from tests.support import servers, slow
from tests.support.calls import Blocked, eventually
from tests.support.http import serve
from tests.support.mail import Mail

pymysql.install_as_MySQLdb()

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def leave_the_scoreboard():
    """A test client's request makes the test's thread a worker, and may never be ended."""
    yield
    worker_share.serving.begin(None)
    worker_share.any_seat = False
    callers.expected.clear()
    runs._run.set(None)


@pytest.fixture(autouse=True)
def end_outgoing():
    """A Flask app's patterns would stay in force until the garbage collector came by."""
    before = hooks.in_force[:]
    yield
    for outgoing in [each for each in hooks.in_force if each not in before]:
        hooks.in_force.remove(outgoing)
        hooks.Instrumented(outgoing).__exit__()


@pytest.fixture
def own_tmp(tmp_path, monkeypatch):
    """Keep a host's slots apart from those of other tests, also in child processes."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    return tmp_path


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def make_registry(clock):
    """Make registries on the fake clock, without jitter, and close them afterwards."""
    made = []

    def make(store="memory://", **arguments):
        # A real store may be slow on a loaded machine, and these tests are not about that.
        base = {"clock": clock, "defaults": {"jitter": 0}, "max_store_wait": 30}
        base["park_store"] = store  # Also where it is in memory or Redis.
        made.append(Registry(store, **{**base, **arguments}))
        return made[-1]

    yield make
    for registry in made:
        registry.close()


@pytest.fixture
def breakers(make_registry):
    return make_registry()


@pytest.fixture
def events(breakers):
    seen = []
    breakers.subscribe(seen.append)
    return seen


@pytest.fixture
def mount(breakers):
    sessions = []

    def mount(*args, on=breakers, **options):
        session = requests.Session()
        session.trust_env = False
        adapter = on.adapter(*args, **options)
        session.mount("http://", adapter)
        session.mount("https://", adapter)
        sessions.append(session)
        return session

    yield mount
    for session in sessions:
        session.close()


@pytest.fixture
def blocked():
    work = Blocked()
    yield work
    work.gate.set()


@pytest.fixture
def begun(blocked, monkeypatch):
    """`blocked`, which no timeout gives up before it has begun, however busy the machine is."""
    give_up = Pool.give_up

    def give_up_once_it_has_begun(*args):
        eventually(lambda: blocked.entered)
        return give_up(*args)

    monkeypatch.setattr(Pool, "give_up", give_up_once_it_has_begun)
    return blocked


@pytest.fixture
def server():
    with serve() as server:
        yield server


@pytest.fixture
def mail(breakers):
    return Mail(breakers)


@pytest.fixture(scope="session")
def server_of():
    """Start a database server on first use, and keep it for all tests. None may stop it."""
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(getattr(servers, name)()))


@pytest.fixture(scope="session")
def redis_server():
    with servers.redis_server() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    """An empty store."""
    return f"{redis_server.url}?prefix={uuid4().hex[:12]}"


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "redis_server" in getattr(item, "fixturenames", ()):  # A fixture cannot carry a mark.
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with nullcontext() if item.get_closest_marker("slow") else slow.no_servers():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip fails in CI: {report.longrepr[2]}"
    return report
