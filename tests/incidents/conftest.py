import json
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from cb_core import IncidentEnded, IncidentStarted
from cb_core.features.incidents import Monitor
from cb_core.features.incidents.receivers import Failure, Receivers, Result
from tests.fleet.world import simulate
from tests.support.http import serve

SECRET = "hunter2-s3cret"


class Webhook(BaseHTTPRequestHandler):
    """It takes each of `server.statuses` in turn. For "hang" it accepts nothing, and waits."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.server.hits += 1
        if status == "hang":
            self.server.hanging.append(self.client_address)
            self.server.finished.wait()
            return
        if status == 200:
            self.server.bodies.append(message)
        with suppress(ConnectionError):
            self.send_response_only(status)
            self.send_header("Content-Length", "0")
            self.end_headers()


@pytest.fixture
def webhook():
    with serve(handler=Webhook) as server:
        server.hanging = []
        server.notify = f"json://ops:{SECRET}@{server.name}/hooks/{SECRET}"
        yield server


class Inbox:
    """A receiver in the simulation."""

    is_pager = False

    def __init__(self, world, key="1"):
        self.world, self.key, self.label = world, key, f"URL {key}"
        self.messages, self.senders = [], []
        self.seconds, self.problem = 0.2, None

    def send(self, message, skip):
        self.senders.append(self.world.current_thread().owner)
        self.world.sleep(self.seconds)
        if not self.problem:
            self.messages.append(message)
        return Result(self.problem and Failure(self.problem))

    @property
    def titles(self):
        return [message.title for message in self.messages]


@pytest.fixture
def make_world(monkeypatch):
    """A simulated fleet whose workers have a receiver, `world.inbox`, and alarms."""

    def make(**policy):
        world = stack.enter_context(simulate(**{"jitter": 0, **policy}))
        world.inbox, world.incidents, start = Inbox(world), [], world.start

        def start_with_receivers(host="web1", inboxes=None, **options):
            process = start(host, **options)
            inboxes = [world.inbox] if inboxes is None else inboxes
            monitor = Monitor.of(process.worker)
            monitor.receivers = Receivers(inboxes, "") if inboxes else None
            monitor._may_wake = lambda: True
            process.registry.subscribe(hear)
            return process

        def hear(event):
            if isinstance(event, IncidentStarted | IncidentEnded):
                world.incidents.append(event)

        time = SimpleNamespace(monotonic=lambda: world.now)
        monkeypatch.setattr("cb_core.features.incidents.notifier.time", time)
        world.start = start_with_receivers
        return world

    with ExitStack() as stack:
        yield make


@pytest.fixture
def world(make_world):
    return make_world()


@pytest.fixture
def workers(world):
    return world.start_many(8, hosts=2)


def kinds(events):
    return [type(event).__name__.removeprefix("Incident") for event in events]
