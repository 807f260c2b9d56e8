"""The file in which a host keeps operators' settings."""

import pytest
import redis
from redis.sentinel import Sentinel

from cb_core.stores.redis import RedisStore
from tests.support.calls import eventually, rejection, succeed
from tests.support.stores import FaultyStore


class AddressedStore(FaultyStore):
    address = "somewhere"


@pytest.fixture
def store(own_tmp, clock, make_registry):
    """It has a forced opening, and has then gone down."""
    store = AddressedStore(clock)
    operator = make_registry(store)
    operator.control.force_open("a")
    operator.close()
    store.read_error = OSError("refused")
    return store


def test_it_binds_a_first_call(make_registry, store):
    rejection(make_registry(store).get("a"))


def test_without_a_wait_it_is_used_only_once_a_read_has_failed(make_registry, store, clock):
    store.thawed.clear()
    breaker = make_registry(store, max_store_wait=0).get("a", fallback=lambda *_: "refused")
    assert breaker.call(str, "ran") == "ran"
    store.thawed.set()
    eventually(lambda: clock.advance(1) or breaker.call(str) == "refused")


def test_a_path_that_is_no_text_has_one_too(make_registry, own_tmp):
    breakers = make_registry(f"sqlite:///{own_tmp}/\udcff.db")
    breakers.control.force_open("a")
    assert len(list(own_tmp.glob("*/*"))) == 1


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff", b"[]", b'{"records": {"settings": 1}}', b'{"records": {"settings\\na": 1}}'],
)
def test_a_damaged_one_refuses_nothing(make_registry, store, own_tmp, content):
    (copy,) = own_tmp.glob("*/*")
    copy.write_bytes(content)
    succeed(make_registry(store).get("a"))


def test_one_that_other_users_could_write_is_not_used(make_registry, store, own_tmp, caplog):
    (folder,) = own_tmp.iterdir()
    folder.chmod(0o777)
    succeed(make_registry(store).get("a"))
    store.read_error = None
    control = make_registry(store).control
    control.release("a")
    control.force_open("a")
    assert caplog.text.count("Cannot keep a local copy") == 1


def test_stores_on_one_host_have_a_copy_each():
    servers = [
        *("redis://:secret@h/0", "redis://h/1", "redis://h/0?prefix=x", "redis://h:1/0"),
        *("unix:///a.sock", redis.Redis("other")),
        *(Sentinel([(host, 1)]).master_for(name) for host in "ab" for name in "xy"),
    ]
    addresses = [RedisStore(server).address for server in servers]
    assert len(set(addresses)) == len(servers)
    assert "secret" not in str(addresses)
    assert RedisStore("redis://h/0").address == addresses[0]
