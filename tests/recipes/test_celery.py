"""The Celery recipe, in a real prefork worker."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import redis
import requests
from celery import Celery

from cb_core import CircuitOpenError, Registry
from tests.recipes.pages import recipe
from tests.support import servers
from tests.support.calls import eventually
from tests.support.projects import environment


@pytest.fixture
def control(tmp_path):
    registry = Registry(f"sqlite:///{tmp_path}/breakers.db")
    yield registry.control
    registry.close()


@contextmanager
def worker(folder):
    """Yield a function that queues `ship`, and returns one that reads the task's record."""
    (folder / "shop.py").write_text(recipe("integrations.md", "Celery"))
    command = [sys.executable, "-m", "celery", "--app=shop", "worker", "--pool=prefork"]
    options = ["--concurrency=1", "--without-mingle", "--without-gossip"]

    def ship(*arguments):
        with client.connection_for_write() as connection:
            task = client.send_task("shop.ship", arguments, connection=connection)
        return lambda: json.loads(results.get(f"celery-task-meta-{task}") or '{"status": null}')

    with (
        servers.redis_server() as broker,
        redis.Redis.from_url(broker.url) as results,
        Celery(broker=broker.url, fixups=[], set_as_current=False) as client,
    ):
        env = environment(CELERY_BROKER_URL=broker.url, CELERY_RESULT_BACKEND=broker.url)
        with subprocess.Popen(
            [*command, *options], cwd=folder, env=env, start_new_session=True
        ) as process:
            try:
                yield ship
                process.terminate()
                process.wait(90)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def reaches(record, status):
    return eventually(lambda: (now := record())["status"] == status and now, 90)


@pytest.mark.slow
def test_a_refused_task_comes_back_and_sends_once(tmp_path, upstream, control):
    control.tune("warehouse", reset_timeout=1, max_reset_timeout=1)  # For a short retry_after.
    control.force_open("warehouse")
    with worker(tmp_path) as ship:
        record = ship(upstream.url, {"id": 1})
        assert reaches(record, "RETRY")["result"]["exc_type"] == "CircuitOpenError"
        assert upstream.hits == 0
        control.release("warehouse")
        reaches(record, "SUCCESS")
    assert upstream.bodies == [b'{"id": 1}']


@pytest.mark.slow
def test_a_child_that_ends_leaves_all_its_counts(tmp_path, upstream, control):
    with worker(tmp_path) as ship:
        for number in range(5):
            reaches(ship(upstream.url, {"id": number}), "SUCCESS")
    assert eventually(lambda: control.status("warehouse").calls == 5)


@pytest.fixture
def shop(load, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    module = load(recipe("integrations.md", "Celery"))
    yield module
    module.worker_process_shutdown.disconnect(module.flush_breakers)
    module.app.close()


@pytest.mark.parametrize(("duration", "wait"), [(40, 40), ("2h", 300)])
def test_it_waits_as_told_until_its_retries_run_out(shop, upstream, monkeypatch, duration, wait):
    waits, retry = [], shop.ship.retry

    def noted(**options):
        waits.append(options["countdown"])
        return retry(**options)

    monkeypatch.setattr(shop.ship, "retry", noted)
    shop.breakers.control.force_open("warehouse", duration=duration)
    result = shop.ship.apply([upstream.url, {}], retries=48)
    assert isinstance(result.result, CircuitOpenError)
    assert (result.state, len(waits), upstream.hits) == ("FAILURE", 3, 0)
    assert all(wait <= each <= wait + 2 for each in waits)


def test_a_call_that_ran_and_failed_is_not_repeated(shop, upstream):
    upstream.answer(500)
    result = shop.ship.apply([upstream.url, {}])
    assert isinstance(result.result, requests.HTTPError)
    assert (upstream.hits, shop.breakers.control.status("warehouse").failures) == (1, 1)
