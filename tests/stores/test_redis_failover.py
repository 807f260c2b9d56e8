"""A real primary and replica behind one address, which then change places."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import redis
import valkey

from cb_core import RejectedError
from cb_core.stores.base import Record, Revision
from cb_core.stores.redis import RedisStore
from tests.support import servers
from tests.support.calls import eventually, rejection, succeed
from tests.support.mail import Mail
from tests.support.proxy import proxy

pytestmark = pytest.mark.slow

LIMITS = "cb_core.stores.redis.connection"


@pytest.fixture
def pair(request):
    program = getattr(request, "param", "redis-server")
    with ExitStack() as stack:
        options = ["--repl-diskless-sync-delay", "0"]
        first, second = (
            stack.enter_context(servers.redis_server(*options, name=program)) for _ in range(2)
        )
        old, new = (stack.enter_context(redis.Redis.from_url(s.url)) for s in (first, second))
        new.replicaof("127.0.0.1", first.port)
        eventually(lambda: new.info("replication")["master_link_status"] == "up")
        address = stack.enter_context(proxy(first.port))

        def fail_over(demote=True):
            """The old primary is left without a link, so it hears of no later write."""
            old.incr("written")
            eventually(lambda: new.get("written") == old.get("written"))
            new.replicaof("no", "one")
            address.target = second.port
            if demote:
                old.replicaof("127.0.0.1", servers.free_port())

        yield SimpleNamespace(
            url=f"redis://127.0.0.1:{address.port}/0",
            address=address,
            first=first,
            new_url=second.url,
            old=old,
            fail_over=fail_over,
        )


@pytest.fixture
def start(pair, make_registry):
    # In this order, so that the registries close before their servers go.
    return make_registry


@pytest.fixture
def store(pair):
    store = RedisStore(pair.url)
    yield store
    store.close()


@pytest.fixture(autouse=True)
def connections_never_age(monkeypatch):
    """Or on a slow machine these tests would pass for that reason alone."""
    monkeypatch.setattr(f"{LIMITS}.MAX_AGE", 1e9)
    monkeypatch.setattr(f"{LIMITS}.MAX_IDLE", 1e9)


def is_refused(breaker):
    try:
        succeed(breaker)
    except RejectedError:
        return True
    return False


def settings(store):
    return [
        record.name for record in store.changes(Revision()).records if record.kind == "settings"
    ]


@pytest.mark.parametrize("pair", ["redis-server", "valkey-server"], indirect=True)
def test_busy_workers_follow_a_failover_and_log_no_fault(pair, start, caplog):
    workers = [start(pair.url, clock=None).get("a") for _ in range(3)]
    assert not any(map(is_refused, workers))
    pair.fail_over()
    operator = start(pair.new_url, clock=None).control
    operator.force_open("a")
    eventually(lambda: all(map(is_refused, workers)))
    eventually(lambda: all(map(is_refused, workers)) and operator.status("a").rejections >= 3)
    assert "Cannot" not in caplog.text


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
def test_the_first_read_after_a_failover_is_from_the_new_primary(
    pair, start, store, serves_stale_data
):
    pair.old.config_set("replica-serve-stale-data", serves_stale_data)
    assert settings(store) == []
    pair.fail_over()
    start(pair.new_url).control.force_open("a")
    assert settings(store) == ["a"]


def test_a_replayer_that_only_reads_finds_calls_parked_on_the_new_primary(pair, start):
    replayer = Mail(start(park_store=pair.url))
    assert replayer.queue() == []
    pair.fail_over()
    Mail(start(park_store=pair.new_url)).park("ann")
    assert replayer.queue() == ["ann"]


@pytest.mark.parametrize("library", [None, redis, valkey], ids=["url", "redis-py", "valkey-py"])
def test_a_switch_and_a_park_right_after_a_failover_land_once(pair, start, library):
    with (library or redis).from_url(pair.url) as client:
        given = client if library else pair.url
        operator, mail = start(given), Mail(start(park_store=given))
        operator.control.force_open("before")
        mail.park("ann")
        pair.fail_over()
        mail.park("bob")
        operator.control.force_open("after")
        operator.close()
    newcomer = start(pair.new_url)
    rejection(newcomer.get("after"))
    assert sorted(entry.name for entry in newcomer.control.history()) == ["after", "before"]
    assert Mail(newcomer).queue() == ["ann", "bob"]


def test_a_write_that_the_old_primary_refuses_goes_to_the_new_one(pair, start, store):
    assert settings(store) == []
    pair.fail_over()
    assert store.write([Record("settings", "a", '{"mode": "forced_open"}', 0)], [])
    rejection(start(pair.new_url).get("a"))


def test_an_old_primary_that_is_never_demoted_is_left_in_time(pair, start, store, monkeypatch):
    assert settings(store) == []
    pair.fail_over(demote=False)
    start(pair.new_url).control.force_open("a")
    assert (settings(store), len(pair.address.relays)) == ([], 1)
    monkeypatch.setattr(f"{LIMITS}.MAX_AGE", 0)
    assert settings(store) == ["a"]


def test_a_park_after_a_restart_succeeds(start):
    with servers.redis_server() as server:
        mail = Mail(breakers := start(park_store=server.url))
        mail.park("lost with the server's memory")
        server.kill()
        server.start()
        mail.park("ann")
        assert mail.queue() == ["ann"]
        breakers.close()


def test_a_park_does_not_use_an_idle_connection_that_may_be_dead(pair, start, monkeypatch):
    mail = Mail(start(park_store=pair.url))
    mail.park("ann")
    pair.address.forget_connections()
    monkeypatch.setattr(f"{LIMITS}.MAX_IDLE", 0)
    mail.park("bob")
    assert mail.queue() == ["ann", "bob"]


def test_a_read_on_a_dead_connection_is_repeated(pair, store):
    assert store.write([Record("settings", "a", "{}", 0)], [])
    pair.address.forget_connections()
    assert settings(store) == ["a"]


def test_a_write_whose_reply_is_lost_is_not_repeated(pair, store):
    assert store.write([Record("settings", "a", "{}", 0)], [])
    pair.address.lose_replies()
    # Repeated, it would meet its own record and report a conflict, as if it had not landed.
    with pytest.raises(redis.ConnectionError):
        store.write([Record("settings", "b", "{}", 0)], [])
    assert sorted(settings(store)) == ["a", "b"]
