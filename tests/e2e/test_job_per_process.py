"""Each job runs in a process of its own, which ends without warning."""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from subprocess import PIPE

import pytest
import redis
import rq
from celery import Celery

from cb_core import Registry, RejectedError
from tests.support import servers
from tests.support.calls import eventually
from tests.support.web import running

pytestmark = pytest.mark.slow

JOBS = "tests.e2e.jobs"
GOOD, BAD = (False, 0), (True, 0)
LINGER = 1  # Long enough for a failed job to reach a verdict.
PROMISE = 1  # Seconds after which every worker knows of a change.


@pytest.fixture
def url():
    with servers.redis_server() as server:
        yield server.url


@pytest.fixture
def web_worker(url):
    """A long-lived process beside the jobs."""
    with closing(Registry(url, max_store_wait=10)) as breakers:
        yield breakers


def send_to_celery(client, *arguments):
    with client.connection_for_write() as connection:
        client.send_task("job", arguments, connection=connection)


@pytest.fixture(params=["rq", "celery", "fork", "fork async", "multiprocessing"])
def run(request, url, tmp_path):
    """Give a function that runs jobs, and returns their outcomes."""
    kind, _, is_async = request.param.partition(" ")
    log, broker = tmp_path / "log", url.removesuffix("0") + "1"
    log.touch()
    env = {"STORE": url, "BROKER": broker, "LOG": str(log), "ARE_ASYNC": is_async}
    env = {f"JOBS_{key}": value for key, value in env.items()}
    command = [sys.executable, "-c", f"import {JOBS}; {JOBS}.serve_{kind}()"]
    with ExitStack() as stack:
        worker = stack.enter_context(running(*command, env=env, stdin=PIPE, text=True))
        stack.callback(os.killpg, worker.pid, signal.SIGKILL)
        if kind == "rq":
            queue = rq.Queue(connection=stack.enter_context(redis.from_url(broker)))
            submit = partial(queue.enqueue, f"{JOBS}.job")
        elif kind == "celery":
            client = stack.enter_context(Celery(broker=broker, fixups=[], set_as_current=False))
            submit = partial(send_to_celery, client)
        else:

            def submit(*arguments):
                print(json.dumps(arguments), file=worker.stdin, flush=True)

        def ended():
            return [line.split() for line in log.read_text().splitlines()]

        def run(*jobs):
            before = len(ended())
            for job in jobs:
                submit(*job)
            eventually(lambda: len(ended()) == before + len(jobs), 180)
            assert len({pid for pid, _ in ended()}) == len(ended())
            return [outcome for _, outcome in ended()[before:]]

        yield run


def visit(web_worker, fails=False):
    try:
        with web_worker.get("payments", reset_timeout=2) as permit:
            if fails:
                permit.failure()
    except RejectedError:
        return "refused"
    return "ran"


def fleet_transitions(web_worker):
    history = web_worker.control.history("payments")
    return [entry.action for entry in history if entry.details.get("fleet")]


def test_jobs_ride_out_ten_percent_errors(run, web_worker):
    # Two failed jobs end as quickly as the good ones, and six outlive them.
    failures = [BAD] * 2 + [(True, LINGER)] * 6
    outcomes = run(*[job for failure in failures for job in [*[GOOD] * 9, failure]])
    assert sorted(outcomes) == ["failed"] * 8 + ["ran"] * 72
    status = web_worker.control.status("payments")
    assert 0 < status.failures < status.calls / 5
    assert (visit(web_worker), fleet_transitions(web_worker)) == ("ran", [])


def test_an_outage_opens_the_circuit_and_the_first_good_probe_closes_it(run, web_worker):
    outage = []
    while "refused" not in outage:
        assert len(outage) < 60, "the circuit never opened"
        outage += run(*[BAD] * 5)
    assert outage[:5] == ["failed"] * 5
    eventually(lambda: visit(web_worker, fails=True) == "refused")

    assert_recovery(run, web_worker)


@pytest.mark.parametrize("run", ["rq", "fork"], indirect=True)
def test_jobs_close_a_circuit_that_a_web_worker_opened(run, web_worker):
    assert [visit(web_worker, fails=True) for _ in range(5)] == ["ran"] * 5
    eventually(lambda: "open" in fleet_transitions(web_worker))
    assert_recovery(run, web_worker)


@pytest.mark.parametrize("run", ["rq", "celery"], indirect=True)
def test_the_exposure_has_every_task(run, web_worker):
    run(GOOD, BAD)

    def rows():
        found = web_worker.control.exposure()
        return [(row.kind, row.caller[-3:], row.runs, row.when_failed) for row in found]

    eventually(lambda: rows() == [("task", "job", 2, "handled")])


def assert_recovery(run, web_worker):
    eventually(lambda: run(GOOD) == ["ran"], 90)
    assert run(*[GOOD] * 10) == ["ran"] * 10
    time.sleep(PROMISE)
    assert visit(web_worker) == "ran"
    assert web_worker.control.status("payments").state == "closed"
