"""During a deployment, workers of the first release and of this one share a store."""

import json
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.support import releases, servers
from tests.support.calls import eventually
from tests.support.projects import ROOT
from tests.support.web import running

pytestmark = pytest.mark.slow

WORKER = Path(__file__).with_name("any_release.py")


@contextmanager
def worker(code, store):
    command, env = [sys.executable, "-P", WORKER, json.dumps(store)], {"PYTHONPATH": str(code)}
    with running(*command, env=env, stdin=PIPE, stdout=PIPE, text=True) as process:

        def ask(function, *arguments, **options):
            print(json.dumps([function, arguments, options]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        assert Path(ask("where")).is_relative_to(code)
        yield ask


@pytest.fixture(scope="module", params=["sqlite", "redis", "orm-postgresql"])
def workers(request, tmp_path_factory):
    first_release = releases.unpack(tmp_path_factory.mktemp("first-release"))
    with ExitStack() as stack:
        if request.param == "sqlite":
            store = f"sqlite:///{tmp_path_factory.mktemp('store')}/breakers.db"
        elif request.param == "redis":
            store = stack.enter_context(servers.redis_server()).url
        else:
            store = stack.enter_context(servers.postgresql()).database
        old = stack.enter_context(worker(first_release, store))
        assert old("call", "before the upgrade") == "ran"
        yield {"old": old, "new": stack.enter_context(worker(ROOT, store))}


@pytest.fixture(params=["old then new", "new then old"])
def pair(request, workers):
    return [workers[release] for release in request.param.split(" then ")]


@pytest.fixture
def name(request):
    return request.node.name.removeprefix("test_").translate(str.maketrans("[] ", "---"))


def test_each_obeys_the_others_switch(pair, name):
    one, other = pair
    assert (one("call", name), other("call", name)) == ("ran", "ran")
    one("switch", "force_open", name, reason="maintenance")
    one("switch", "tune", name, failure_threshold=7)
    eventually(lambda: other("threshold", name) == 7)
    assert other("call", name) == "an operator forced it open (maintenance)"
    other("switch", "release", name)
    eventually(lambda: one("call", name) == "ran")
    assert one("threshold", name) == 7


def test_each_obeys_the_others_trip(pair, name):
    one, other = pair
    assert [one("call", name, fails=True) for _ in range(5)] == ["ran"] * 5
    eventually(lambda: other("has_tripped", name))
    eventually(lambda: "5 failures in a row" in other("call", name))
    other("switch", "reset", name)
    eventually(lambda: one("call", name) == "ran")


def test_an_old_workers_trip_is_an_incident_for_a_new_one(workers, name):
    old, new = workers["old"], workers["new"]
    assert new("threshold", name)
    eventually(lambda: old("call", name, fails=True) != "ran")
    eventually(lambda: new("causes", name))
    old("switch", "reset", name)  # It reads past the incident's record.
    eventually(lambda: old("call", name) == "ran")
    assert len(new("causes", name)) == 1
