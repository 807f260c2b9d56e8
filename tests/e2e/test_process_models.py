"""The switch and the fleet's trip reach every worker, however the workers are made."""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import redis
from celery import Celery

from tests.support import servers
from tests.support.calls import eventually
from tests.support.projects import python
from tests.support.web import get, gunicorn, running

pytestmark = pytest.mark.slow

PROJECT = "tests.e2e.project"
WORKERS = 3
PROMISE = 1  # Seconds after which a switch binds every call.


@contextmanager
def under_gunicorn(*options, env):
    with gunicorn(f"{PROJECT}:wsgi", f"--workers={WORKERS}", *options, env=env) as url:
        yield lambda fails: get(f"{url}wsgi/{fails}").text


@contextmanager
def on_a_socket(command, interface, env):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        descriptor, (host, port) = listener.fileno(), listener.getsockname()
        with running(*command(descriptor), env=env, pass_fds=[descriptor]):
            yield lambda fails: get(f"http://{host}:{port}/{interface}/{fails}").text


def under_uwsgi(*options, env):
    uwsgi = servers.program("uwsgi", Path(sys.executable).parent)
    options = [
        *options,
        f"--module={PROJECT}:wsgi",
        f"--processes={WORKERS}",
        f"--home={sys.prefix}",
    ]
    options += ["--die-on-term", "--need-app", "--disable-logging"]
    return on_a_socket(lambda fd: [uwsgi, f"--http-socket=fd://{fd}", *options], "wsgi", env)


def under_uvicorn(env):
    command = [sys.executable, "-m", "uvicorn", f"{PROJECT}:asgi", f"--workers={WORKERS}"]
    options = ["--lifespan=off", "--no-access-log", "--timeout-worker-healthcheck=60"]
    return on_a_socket(lambda fd: [*command, *options, f"--fd={fd}"], "asgi", env)


@contextmanager
def under_celery(env):
    with servers.redis_server() as broker, redis.Redis.from_url(broker.url) as results:
        command = ["-m", "celery", f"--app={PROJECT}:tasks", "worker", "--pool=prefork"]
        options = [f"--concurrency={WORKERS}", "--without-mingle", "--without-gossip"]
        env = {**env, "PROJECT_BROKER": broker.url}

        def ask(fails):
            with client.connection_for_write() as connection:
                key = f"celery-task-meta-{client.send_task('pay', [fails], connection=connection)}"
            return json.loads(eventually(lambda: results.get(key), 90))["result"]

        with (
            Celery(broker=broker.url, fixups=[], set_as_current=False) as client,
            running(sys.executable, *command, *options, env=env),
        ):
            yield ask


MODELS = {
    **{
        f"gunicorn {kind} {preload}".strip(): partial(
            under_gunicorn, f"--worker-class={kind}", *preload.split()
        )
        for kind in ("sync", "gthread", "gevent")
        for preload in ("", "--preload")
    },
    "uwsgi": partial(under_uwsgi, "--master"),
    "uwsgi --lazy-apps": partial(under_uwsgi, "--master", "--lazy-apps"),
    "uvicorn": under_uvicorn,
    "celery": under_celery,
}


@pytest.mark.parametrize("model", MODELS)
def test_the_switch_and_the_fleets_trip_reach_every_worker(model, tmp_path):
    env = {"PROJECT_DB": str(tmp_path / "db")}
    manage = partial(python, "-m", PROJECT, **env)
    manage("migrate")

    with MODELS[model](env=env) as ask, ThreadPoolExecutor(6) as visitors:

        def outcomes(fails=0):
            """Ask until every worker has answered, and give all that they said."""
            seen = set()

            def ask_some():
                seen.update(tuple(answer.split()) for answer in visitors.map(ask, [fails] * 6))
                return len({pid for pid, _ in seen}) == WORKERS

            eventually(ask_some, 90)
            return {outcome for _, outcome in seen}

        assert outcomes() == {"ran"}
        for switch, outcome in [("force-open", "refused"), ("release", "ran")]:
            manage("breakers", switch, "payments")
            time.sleep(PROMISE)
            assert outcomes() == {outcome}
        eventually(lambda: outcomes(fails=1) == {"refused"}, 90)

    newest, before = json.loads(manage("breakers", "history", "--json").stdout)[:2]
    assert (newest["action"], newest["details"]["fleet"]) == ("open", True)
    assert before["action"] == "release"
