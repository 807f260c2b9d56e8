"""What is particular to Redis."""

import threading
from contextlib import closing, suppress

import pytest
import redis
import rq

from cb_core import RejectedError, park
from cb_core.testing import override
from tests.drivers.conftest import EVERY_SERVER, REDIS
from tests.support import servers
from tests.support.calls import eventually, fail

pytestmark = pytest.mark.slow


@pytest.fixture(params=REDIS)
def each(request, connect):
    return connect(request.param)


@pytest.fixture
def cache(connect):
    return connect("redis")


def test_a_blocking_pop_is_not_in_flight_and_is_never_refused(cache, outgoing):
    cache.work()
    popped = []
    waits = [
        lambda: cache.client.blpop(cache.key + "list"),
        lambda: cache.client.xread({cache.key + "stream": "0"}, block=0),
        lambda: cache.client.pipeline(False).brpop(cache.key + "list").execute(),
    ]
    threads = [threading.Thread(target=lambda w=wait: popped.append(w())) for wait in waits]
    outgoing.force_open("*")
    for thread in threads:
        thread.start()
    outgoing.release("*")
    eventually(lambda: cache.client.info("clients")["blocked_clients"] >= 3)
    assert outgoing.status(cache.name).in_flight == 0
    cache.client.rpush(cache.key + "list", 1, 2)
    cache.client.xadd(cache.key + "stream", {"a": 1})
    for thread in threads:
        thread.join()
    assert len(popped) == 3


def test_a_subscription_goes_on_and_ends_while_new_ones_are_refused(cache, outgoing):
    with cache.client.pubsub(ignore_subscribe_messages=True) as listener:
        listener.subscribe(cache.key)
        eventually(lambda: cache.client.publish(cache.key, "news"))
        outgoing.force_open("*")
        assert eventually(listener.get_message)["data"] == b"news"
        listener.unsubscribe()
        pytest.raises(RejectedError, cache.client.pubsub().subscribe, cache.key)


def test_a_held_lock_is_extended_and_released_but_not_taken(each, outgoing):
    lock = each.client.lock(each.key, timeout=60, thread_local=False)
    assert each.result(lock.acquire())
    outgoing.force_open("*")
    each.result(lock.extend(10))
    each.result(lock.release())
    with pytest.raises(RejectedError):
        each.result(lock.acquire())
    outgoing.release("*")
    assert not each.result(lock.locked())


def test_a_transaction_that_has_begun_is_finished(each, outgoing):
    transaction = each.client.pipeline()
    each.result(transaction.watch(each.key))
    outgoing.force_open("*")
    assert each.result(transaction.get(each.key)) is None
    transaction.multi()
    assert each.result(transaction.set(each.key, 1).execute()) == [True]
    with pytest.raises(RejectedError):
        each.result(transaction.watch(each.key))


def test_a_refused_pipeline_does_not_send_its_commands_later(each, outgoing):
    pipeline = each.client.pipeline()
    outgoing.force_open("*")
    with pytest.raises(RejectedError):
        each.result(pipeline.incr(each.key).execute())
    outgoing.release("*")
    assert each.result(pipeline.incr(each.key).execute()) == [1]
    assert outgoing.status(each.name).calls == 1


def test_a_wrong_password_and_a_full_pool_are_no_outage(outgoing):
    with servers.redis_server("--requirepass", "right") as server:
        place = {"host": "127.0.0.1", "port": server.port}
        pool = redis.BlockingConnectionPool(1, 0.001, password="right", **place)
        with redis.Redis(connection_pool=pool).pubsub() as holder:
            holder.subscribe("a")
            wrong = redis.Redis(password="wrong", retry=None, **place)
            for client in [redis.Redis(connection_pool=pool), wrong] * 6:
                assert not isinstance(
                    pytest.raises(redis.ConnectionError, client.ping).value, RejectedError
                )
        pool.disconnect()
    assert outgoing.statuses()[0].failures == 0


def test_our_own_store_is_behind_no_breaker(make_registry, redis_server, redis_url):
    with closing(redis.Redis.from_url(redis_server.url)) as shared:
        for store in (redis_url, shared):
            with (breakers := make_registry(store)).instrument(EVERY_SERVER):
                breakers.control.force_open(["redis://*", "shop"])
                breakers.protect("shop", fallback=park(name="send"))(lambda: None)()
                assert [status.name for status in breakers.control.statuses()] == ["shop"]
                breakers.control.discard("shop", state="waiting")
                breakers.control.remove("*")


def test_it_neither_hides_a_replays_failure_nor_is_taken_for_one(cache, outgoing, breakers, clock):
    has_api_failed = [True]

    def send():
        if has_api_failed[-1]:
            fail(breakers.get("api"))
        with suppress(redis.ConnectionError):
            cache.work()

    cache.work()
    protected = breakers.protect("shop", fallback=park(name="send"))(send)
    with override(breakers, "shop", "open"):
        protected()
    assert outgoing.replay("shop").delivered == 0
    has_api_failed.append(False)
    outgoing.force_open(cache.name)
    clock.advance("5m")
    assert outgoing.replay("shop").delivered == 1


def test_rq_refuses_a_sender_but_its_worker_finishes_its_jobs(cache, outgoing):
    queue = rq.Queue(cache.key, connection=cache.client)
    job = queue.enqueue("math.sqrt", 9)
    worker = rq.SimpleWorker([queue], connection=cache.client)
    worker._install_signal_handlers = lambda: None
    outgoing.force_open("*")
    pytest.raises(RejectedError, queue.enqueue, "math.sqrt", 4)
    worker.work(burst=True)
    outgoing.release("*")
    assert (job.return_value(refresh=True), len(queue)) == (3, 0)
