"""Celery, with Redis as its broker and its result backend."""

import gc
import sys

import pytest
import redis
from celery import Celery
from kombu.exceptions import OperationalError

from cb_core import Registry, RejectedError, find_rejection
from tests.support import servers
from tests.support.calls import eventually
from tests.support.proxy import proxy
from tests.support.web import running

pytestmark = pytest.mark.slow

WORKER = """
import os
from celery import Celery
from cb_core import Registry

Registry(os.environ["STORE"]).instrument({"redis://*": {}})
app = Celery(broker=os.environ["BROKER"], backend=os.environ["BROKER"])

@app.task(bind=True, name="ship", default_retry_delay=0)
def ship(task):
    if not task.request.retries:
        raise task.retry()
    return "shipped"
"""


@pytest.fixture
def broker(monkeypatch):
    """Celery never closes a result backend's connections, and a collected socket warns."""
    connections, make = [], redis.ConnectionPool.make_connection

    def make_and_keep(pool):
        connections.append(connection := make(pool))
        return connection

    monkeypatch.setattr(redis.ConnectionPool, "make_connection", make_and_keep)
    with servers.redis_server() as server:
        yield server
        gc.collect()  # A result unsubscribes as it is freed.
        for connection in connections:
            connection.disconnect()


@pytest.mark.parametrize("has_results", [False, True])
def test_a_refused_task_is_kombus_error_at_once(broker, outgoing, monkeypatch, has_results):
    backend = broker.url if has_results else None
    with Celery(broker=broker.url, backend=backend, fixups=[], set_as_current=False) as app:
        for _ in ("cold", "connected"):
            outgoing.force_open("*")
            with monkeypatch.context() as patch, pytest.raises(OperationalError) as caught:
                patch.setattr("kombu.utils.functional.sleep", lambda _: pytest.fail("It paused."))
                app.send_task("ship")
            assert find_rejection(caught.value)
            outgoing.release("*")
            app.send_task("ship")
    with redis.Redis.from_url(broker.url) as client:
        assert client.llen("celery") == 2


def test_a_refused_retry_does_not_deny_the_task_that_was_sent(broker, make_registry):
    breakers = make_registry(defaults={"failure_threshold": 1})
    with proxy(broker.port) as line, breakers.instrument({"redis://*": {}}):
        url = f"redis://127.0.0.1:{line.port}/0"
        with Celery(broker=url, fixups=[], set_as_current=False) as app:
            app.send_task("ship")
            line.lose_replies()
            with pytest.raises(OperationalError, match="may have been sent") as caught:
                app.send_task("ship")
    assert not isinstance(caught.value, RejectedError)
    assert find_rejection(caught.value, implicit=True) is None


def test_a_worker_loses_no_task_while_its_broker_is_forced_open(broker, tmp_path):
    (tmp_path / "shop.py").write_text(WORKER)
    store = f"sqlite:///{tmp_path}/breakers.db"
    operator = Registry(store)
    operator.control.force_open("redis://*")
    command = [sys.executable, "-m", "celery", "--app=shop", "worker", "--concurrency=1"]
    with (
        Celery(broker=broker.url, backend=broker.url, fixups=[], set_as_current=False) as app,
        running(
            *command, "--without-mingle", cwd=tmp_path, env={"STORE": store, "BROKER": broker.url}
        ),
        redis.Redis.from_url(broker.url) as client,
    ):
        results = [app.send_task("ship") for _ in range(3)]
        assert [result.get(timeout=90) for result in results] == ["shipped"] * 3
        eventually(lambda: not client.hlen("unacked"))
        assert eventually(operator.control.statuses)[0].rejections == 0
    operator.close()
