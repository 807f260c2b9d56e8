"""Real processes, and a real webhook on loopback."""

import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from cb_core import Registry
from tests.incidents.conftest import SECRET
from tests.support.projects import ROOT, script

pytestmark = pytest.mark.slow


def wait_for(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.02)
    return found


def titles(webhook):
    return [each["title"] for each in webhook.bodies]


def test_eight_workers_send_one_start_and_one_end_though_each_sender_is_killed(webhook, tmp_path):
    store, down = f"sqlite:///{tmp_path}/b.db", tmp_path / "down"
    webhook.statuses = ["hang", 200, "hang"]
    reader = Registry(store)
    command = [sys.executable, "-m", "tests.incidents.worker", store, webhook.notify, tmp_path]

    def state():
        return reader.control.status("payments").state

    def kill_the_sender():
        if webhook.hanging:
            address = webhook.hanging.pop()
            (sender,) = (
                worker
                for worker in workers
                if worker.poll() is None
                and any(c.laddr == address for c in psutil.Process(worker.pid).net_connections())
            )
            sender.kill()
            sender.wait()

    with ExitStack() as stack, (tmp_path / "log").open("w") as log:
        stack.callback(reader.close)
        workers = []
        for _ in range(8):
            worker = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=log)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        assert [worker.stdout.readline() for worker in workers] == [b"ready\n"] * 8
        wait_for(lambda: reader.control.status("payments"))  # None until a worker has synced.
        for _ in range(3):
            down.touch()
            wait_for(lambda: kill_the_sender() or state() == "open")
            down.unlink()
            wait_for(lambda: kill_the_sender() or state() == "closed")
        # If one worker sent both, it would be killed before it had noted that the first arrived.
        wait_for(lambda: kill_the_sender() or webhook.bodies)
        (tmp_path / "stable").touch()
        wait_for(lambda: kill_the_sender() or len(webhook.bodies) >= 2)
        time.sleep(1)
        assert titles(webhook) == ["Incident started: payments", "Incident ended: payments"]
        assert sum(worker.poll() is None for worker in workers) == 6
        assert len(reader.control.incidents()) == 1
    assert SECRET not in (tmp_path / "log").read_text()


def test_with_a_memory_store_it_ends_after_the_last_call(webhook, monkeypatch):
    monkeypatch.setattr("cb_core.features.incidents.record.QUIET_SECONDS", 0.5)
    monkeypatch.setattr("cb_core.features.incidents.notifier.GATHER_SECONDS", 0.1)
    breakers = Registry(notify=[webhook.notify])
    breaker = breakers.get("payments", reset_timeout=0.05)
    for _ in range(5):
        breaker.acquire().failure()
    time.sleep(0.1)
    while breaker.status().state != "closed":
        breaker.call(int)
    wait_for(lambda: len(webhook.bodies) == 2)
    breakers.control.force_open("payments")
    wait_for(lambda: len(webhook.bodies) == 3)
    assert [title.split(":")[0] for title in titles(webhook)] == [
        "Incident started",
        "Incident ended",
        "Switched by an operator",
    ]
    breakers.close()


@pytest.mark.parametrize("store", ["memory://", "sqlite:///b.db"])
def test_a_command_tells_of_its_switch_before_it_exits(webhook, tmp_path, store):
    source = f"""
        import django, django.conf
        options = {{"STORE": {store!r}, "NOTIFY": [{webhook.notify!r}]}}
        django.conf.settings.configure(INSTALLED_APPS=["cb_django"], CIRCUIT_BREAKERS=options)
        django.setup()
        from cb_django import breakers
        breakers.control.force_open("payments")
    """
    assert script(source, cwd=tmp_path).stderr == ""
    assert titles(webhook) == ["Switched by an operator: payments"]
