"""What is particular to Redis. The contract's own tests run on it too."""

import logging
import pickle
import sys
from contextlib import suppress

import pytest
import redis
import redis.asyncio

from cb_core import ConfigError, Registry, StoreError
from cb_core.stores.redis import RedisStore
from tests.support import servers
from tests.support.calls import eventually, fail, rejection, succeed

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    """One that a test may break."""
    with servers.redis_server() as server:
        yield server


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server.url, decode_responses=True) as client:
        yield client


@pytest.fixture
def start(server, make_registry):
    return lambda query="", **arguments: make_registry(server.url + query, **arguments)


def works(make_registry, store):
    operator, worker = make_registry(store), make_registry(store)
    operator.control.force_open("forced")
    rejection(worker.get("forced"))
    fail(worker.get("tripped", reset_timeout="1h"), 5)
    worker.close()
    found = [(entry.name, entry.action) for entry in operator.control.history()]
    operator.close()
    return sorted(found) == [("forced", "force_open"), ("tripped", "open")]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:hunter2@host:port/0", "bad host or port"),
        ("redis://:hunter2/x@host/0", "percent-encoded"),
        ("redis://:x#hunter2@host/0", "percent-encoded"),
        ("redis://:hunter2@/0", "such as redis://host:6379/0"),
        ("redis://:hunter2@host/cache", "a database's number"),
        ("redis://:hunter2@host/0?prefx=a", "did you mean prefix"),
        ("redis://host/0?socket_timeout=hunter2", "refuses an option"),
        ("redis://:hunter2@host/0?prefix={a}", "Invalid prefix"),
        ("redsi://:hunter2@host/0", "expected memory://"),
        (":hunter2@host/0", "expected memory://"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, message):
    with pytest.raises(ConfigError, match=message) as caught:
        Registry(url)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None or caught.value.__suppress_context__


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ConfigError, match="its redis extra"):
        Registry("redis://:hunter2@host/0")


def test_an_async_client_is_refused():
    with pytest.raises(ConfigError, match="not async"):
        Registry(redis.asyncio.Redis())


def test_a_password_works_and_reaches_no_log_error_or_pickle(make_registry, caplog):
    with servers.redis_server("--requirepass", "hunter/2") as server:
        assert works(make_registry, server.url.replace("redis://", " REDIS://:hunter%2F2@") + " ")
        wrong = make_registry(server.url.replace("//", "//:hunter3@"))
        succeed(wrong.get("a"))
        with pytest.raises(StoreError, match="password") as caught:
            wrong.control.force_open("a")
    assert "Cannot read the Redis store 127.0.0.1" in caplog.text
    assert "hunter" not in f"{caplog.text} {caught.value} {pickle.dumps(wrong.adapter())}"


@pytest.mark.parametrize("options", [{}, {"decode_responses": True}, {"protocol": 2}])
def test_a_ready_client_works_and_stays_open(server, make_registry, options):
    with redis.Redis.from_url(server.url, **options) as client:
        before = client.client_id()
        assert works(make_registry, client)
        assert before in [int(each["id"]) for each in client.client_list()]


def test_a_sentinels_master_works(server, make_registry):
    watch = ["--sentinel", "monitor", "main", "127.0.0.1", str(server.port), "1"]
    with servers.redis_server(*watch) as watcher:
        sentinel = redis.Sentinel([("127.0.0.1", watcher.port)])
        with sentinel.master_for("main") as client:
            assert works(make_registry, client)
        sentinel.sentinels[0].close()


def test_a_cluster_works(make_registry):
    options = ["--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1", "--cluster-port"]
    with (
        servers.redis_server(*options, str(servers.free_port())) as node,
        redis.Redis.from_url(node.url, decode_responses=True) as admin,
    ):
        admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: admin.cluster("info")["cluster_state"] == "ok")
        with redis.RedisCluster("127.0.0.1", node.port) as client:
            assert works(make_registry, client)


def test_prefixes_keep_stores_apart_and_hold_every_key(server, client, start, make_registry):
    assert works(make_registry, f"{server.url}?prefix=shop")
    assert {key.split(":")[0] for key in client.scan_iter()} == {"{shop}"}
    succeed(start().get("forced"))
    rejection(make_registry(RedisStore(server.url, prefix="shop")).get("forced"))


def test_reports_expire_with_nobody_left_to_prune_and_settings_never(server, client, make_registry):
    assert works(make_registry, server.url)
    expiring = {key.split(":")[1] for key in client.scan_iter() if client.ttl(key) > 0}
    assert expiring == {"reports", "report_names", "report_ends", "pages"}


def test_a_newer_format_is_left_untouched_and_calls_stay_protected(client, start, caplog):
    client.hset("{breakerboard}:records", mapping={"format": 2, "epoch": "?"})
    writes = client.info("persistence")["rdb_changes_since_last_save"]
    breakers = start()
    fail(breakers.get("a"), 5)
    rejection(breakers.get("a"))
    with pytest.raises(StoreError, match="upgrade breakerboard"):
        breakers.control.force_open("a")
    breakers.close()
    assert caplog.text.count("upgrade breakerboard") == 1
    assert client.info("persistence")["rdb_changes_since_last_save"] == writes


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_server_that_takes_no_writes_still_gives_the_settings(client, start, caplog, fault):
    def switch(broken):
        if fault == "full":
            client.config_set("maxmemory", int(broken))
        else:
            client.replicaof(*(("127.0.0.1", servers.free_port()) if broken else ("no", "one")))

    caplog.set_level(logging.INFO, "breakerboard")
    operator = start()
    operator.control.force_open("forced")
    operator.close()
    switch(broken=True)
    breakers = start()
    rejection(breakers.get("forced"))
    fail(breakers.get("a"), 5)
    rejection(breakers.get("a"))
    with pytest.raises(StoreError):
        breakers.control.release("forced")
    switch(broken=False)
    eventually(lambda: "Can write" in caplog.text)
    assert caplog.text.count("Cannot") == 1


def test_a_flush_of_data_and_scripts_loses_no_setting(client, start):
    breakers = start()
    breakers.control.force_open("a")
    client.flushall()
    client.script_flush()
    eventually(lambda: start().control.statuses())
    rejection(start().get("a"))


def test_a_key_of_the_wrong_type_fails_no_call(client, start, caplog):
    client.set("{breakerboard}:records", "someone else's")
    breakers = start()
    succeed(breakers.get("a"))
    with suppress(StoreError):
        breakers.control.force_open("a")
    assert "WRONGTYPE" in caplog.text
    assert client.get("{breakerboard}:records") == "someone else's"
