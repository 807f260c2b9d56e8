"""A real primary, its replicas and three sentinels, used as the manual says."""

import re
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import redis
import valkey

from cb_core import ParkError, StoreError
from cb_core.stores.base import Revision
from cb_core.stores.redis import RedisStore
from tests.stores.test_redis_failover import is_refused
from tests.support import servers
from tests.support.calls import eventually, rejection
from tests.support.mail import Mail
from tests.support.projects import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def group(request):
    program, replicas = getattr(request, "param", ("redis-server", 1))
    with ExitStack() as stack:

        def start(*options):
            server = stack.enter_context(servers.redis_server(*options, name=program))
            server.client = stack.enter_context(redis.Redis("127.0.0.1", server.port))
            return server

        def sees_all(sentinel):
            found = sentinel.client.sentinel_slaves("main")
            return [each["master-link-status"] for each in found] == ["ok"] * replicas

        primary = start("--repl-diskless-sync-delay", "0")
        place = ("127.0.0.1", str(primary.port))
        nodes = [start("--replicaof", *place) for _ in range(replicas)]
        primary.client.set("written", 1)
        eventually(lambda: all(node.client.get("written") for node in nodes), 30)
        sentinels = [start("--sentinel", "monitor", "main", *place, "2") for _ in range(3)]
        eventually(lambda: all(map(sees_all, sentinels)), 30)

        def promoted():
            roles = {node.url: node.client.info("replication")["role"] for node in nodes}
            return next((url for url, role in roles.items() if role == "master"), None)

        yield SimpleNamespace(
            primary=primary,
            replicas=nodes,
            sentinels=sentinels,
            addresses=[("127.0.0.1", each.port) for each in sentinels],
            # The last sentinel leads it, so the first one, which clients ask, hears of it late.
            fail_over=lambda: sentinels[-1].client.execute_command("SENTINEL FAILOVER", "main"),
            promoted=promoted,
        )


@pytest.fixture
def start(group):
    """Run the manual's example, with these sentinels' addresses."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/stores.md").read_text(), re.S)
    (example,) = [each for each in examples if "Sentinel(" in each]
    source, changes = re.subn(r"\[\(.*?\)\]", repr(group.addresses), example)
    assert changes == 1
    with ExitStack() as stack:

        def start():
            exec(source, names := {})
            return stack.enter_context(closing(names["breakers"]))

        yield start


def stored(url):
    """Return the switched breakers and the number of parked calls on one server."""
    with closing(RedisStore(url, prefix="staging")) as store:
        records = store.changes(Revision()).records
        return {r.name for r in records if r.kind == "settings"}, store.parking().count("mail")


@pytest.mark.parametrize(
    "group", [("redis-server", 1), ("redis-server", 2), ("valkey-server", 2)], indirect=True
)
def test_a_planned_failover_loses_no_parked_call(group, start):
    mail = Mail(start())
    mail.control.force_open("mail")
    for number in range(200):
        if number == 50:
            group.fail_over()
        mail.send(number)
        time.sleep(0.005)
    assert stored(eventually(group.promoted))[1] == 200
    assert mail.queue() == list(range(200))


def test_switches_during_a_planned_failover_land_once_and_reach_busy_workers(group, start):
    operator, worker = start().control, start()
    assert not is_refused(worker.get("after"))
    names = [f"b{number}" for number in range(30)]
    for name in names:
        if name == "b5":
            group.fail_over()
        operator.force_open(name)
        time.sleep(0.01)
    assert stored(eventually(group.promoted))[0] == set(names)
    assert sorted(entry.name for entry in operator.history()) == sorted(names)

    start().control.force_open("after")
    eventually(lambda: is_refused(worker.get("after")))
    assert group.primary.client.info("replication")["role"] == "master"  # It has yet to be told.


def test_a_call_that_is_discarded_during_a_planned_failover_stays_discarded(group, start):
    mail = Mail(start())
    mail.park("ann", "bob")
    group.fail_over()
    url = eventually(group.promoted)
    assert mail.control.discard(state="all") == 2
    assert stored(url)[1] == 0


def test_one_frozen_sentinel_stops_nothing_even_in_a_failover(group, start):
    group.sentinels[0].freeze()
    mail = Mail(start())
    mail.control.force_open("a")
    rejection(start().get("a"))
    mail.park("ann")
    group.fail_over()
    url = eventually(group.promoted)
    mail.park("bob")
    assert stored(url) == ({"a", "mail"}, 2)


@pytest.mark.parametrize("library", [redis, valkey], ids=["redis-py", "valkey-py"])
def test_a_client_without_timeouts_is_not_held_by_a_frozen_sentinel(group, make_registry, library):
    group.sentinels[0].freeze()
    client = library.Sentinel(group.addresses).master_for("main", db=2)
    with closing(make_registry(client)) as breakers:
        breakers.control.force_open("a")
    with closing(make_registry(group.primary.url.removesuffix("0") + "2")) as direct:
        rejection(direct.get("a"))


def test_a_switch_that_the_new_primary_already_has_is_recorded_once(group, start, monkeypatch):
    control, wait = start().control, redis.Redis.wait

    def fail_over_before_the_replica_answers(client, *arguments):
        monkeypatch.undo()
        wait(client, 1, 30_000)
        group.fail_over()
        return 0

    monkeypatch.setattr(redis.Redis, "wait", fail_over_before_the_replica_answers)
    control.force_open("a")
    assert group.promoted()
    assert [entry.action for entry in control.history()] == ["force_open"]


def test_calls_are_parked_while_the_replica_is_down(group, start):
    mail = Mail(start())
    group.replicas[0].kill()
    mail.park("ann")
    assert mail.queue() == ["ann"]


def test_without_sentinels_a_worker_keeps_its_primary_and_a_new_one_says_why(group, start):
    mail = Mail(start())
    mail.control.force_open("mail")
    for sentinel in group.sentinels:
        sentinel.kill()
    time.sleep(0.3)
    mail.send("ann")
    assert mail.queue() == ["ann"]
    with pytest.raises(StoreError, match="no sentinel"):
        start().control.force_open("a")

    group.replicas[0].kill()  # Or it was promoted, and nobody is left to say which.
    with pytest.raises(ParkError, match="Cannot tell whether") as caught:
        mail.send("bob")
    assert caught.value.id
