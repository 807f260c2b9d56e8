"""`ProtectedCache`."""

import asyncio
import threading

import pytest
from django.core.cache import caches
from django.core.cache.backends.locmem import LocMemCache
from django.core.checks import run_checks

from cb_core import RejectedError


class Flaky(LocMemCache):
    is_down, calls = False, 0

    def make_and_validate_key(self, key, version=None):
        Flaky.calls += 1
        if Flaky.is_down:
            raise ConnectionRefusedError
        return super().make_and_validate_key(key, version)

    def only_here(self):
        return "mine"


@pytest.fixture
def make_cache(settings, monkeypatch):
    monkeypatch.setattr(Flaky, "is_down", False)

    def make(**more):
        own = {"BACKEND": "cb_django.cache.ProtectedCache", "WRAPS": f"{__name__}.Flaky"}
        settings.CACHES = {"default": {**own, "KEY_PREFIX": "shop", **more}}
        return lambda: caches["default"]

    yield make
    LocMemCache("", {}).clear()


def test_while_healthy_it_is_the_cache_that_it_wraps(make_cache, breakers):
    cache = make_cache()()
    cache.set_many({"a": 1, "b": 2})
    assert (cache.add("a", 5), cache.incr("a"), cache.decr("b", 2)) == (False, 2, 0)
    assert (cache.get_many("abc"), cache.get_or_set("c", lambda: 3)) == ({"a": 2, "b": 0}, 3)
    assert (cache.incr_version("c"), cache.get("c", version=2), "c" in cache) == (2, 3, False)
    assert (cache.touch("a"), cache.delete("a"), cache.only_here()) == (True, True, "mine")
    assert LocMemCache("", {"KEY_PREFIX": "shop"}).get("b") == 0
    for _ in range(6):
        pytest.raises(ValueError, cache.incr, "missing")
        pytest.raises(TypeError, cache.set, "a", threading.Lock())
        pytest.raises(ConnectionError, cache.get_or_set, "d", refuse)
    assert breakers.control.status("cache").failures == 0


def refuse():
    raise ConnectionRefusedError


@pytest.mark.parametrize("is_open", [False, True])
def test_while_down_reads_miss_and_what_must_be_right_raises(make_cache, breakers, is_open):
    cache, Flaky.is_down = make_cache()(), True
    (breakers.control.force_open if is_open else breakers.control.force_close)("cache")
    before = Flaky.calls
    assert (cache.get("a", 7), cache.get_many(["a"]), "a" in cache) == (7, {}, False)
    assert (cache.set("a", 1), cache.set_many({"a": 1}), cache.touch("a")) == (None, ["a"], False)
    assert (cache.get_or_set("a", lambda: 8), asyncio.run(cache.aget_or_set("a", 9))) == (8, 9)
    error = RejectedError if is_open else ConnectionRefusedError
    for strict in (cache.incr, cache.decr, cache.delete, cache.delete_many, cache.incr_version):
        pytest.raises(error, strict, "a")
    pytest.raises(error, cache.add, "a", 1)
    pytest.raises(error, asyncio.run, cache.aincr("a"))
    if is_open:
        pytest.raises(error, cache.clear)
    assert (Flaky.calls == before) is is_open


def test_a_project_may_drop_those_too(make_cache, breakers):
    cache = make_cache(DROP_WHILE_DOWN="Add, delete incr", BREAKER="Pages")()
    Flaky.is_down = True
    assert [cache.delete("a") for _ in range(5)] == [False] * 5
    assert breakers.control.status("pages").state == "open"
    assert cache.add("a", 1) is False
    pytest.raises(ValueError, cache.incr, "a")
    pytest.raises(RejectedError, cache.clear)


@pytest.mark.parametrize(
    "backend", ["django.core.cache.backends.redis.RedisCache", "django_redis.cache.RedisCache"]
)
def test_a_frozen_redis_is_a_miss(make_cache, breakers, backend, redis_server):
    cache = make_cache(WRAPS=backend, LOCATION=redis_server.url, SOCKET_TIMEOUT="200ms")()
    cache.set(backend, 1)
    redis_server.freeze()
    try:
        assert [cache.get(backend) for _ in range(8)] == [None] * 8
    finally:
        redis_server.thaw()
    status = breakers.control.status("cache")
    assert (status.state, status.failures, status.rejections) == ("open", 5, 3)
    breakers.control.reset("cache")
    assert cache.get(backend) == 1


def test_each_cache_server_has_a_breaker_of_its_own(settings, breakers):
    own = {"BACKEND": "cb_django.cache.ProtectedCache", "WRAPS": f"{__name__}.Flaky"}
    locations = {"pages": "one", "Sessions": "two", "default": "one"}
    settings.CACHES = {alias: {**own, "LOCATION": each} for alias, each in locations.items()}
    for alias in locations:
        caches[alias].get("a")
    found = [(status.name, status.calls) for status in breakers.control.statuses("cache*")]
    assert sorted(found) == [("cache", 2), ("cache/sessions", 1)]


def test_a_backends_own_keys_reach_it(make_cache):
    cache = make_cache(WRAPS="django_redis.cache.RedisCache", REVERSE_KEY_FUNCTION="os.fspath")
    assert run_checks(tags=["breakers"]) == []
    assert cache()._params["REVERSE_KEY_FUNCTION"] == "os.fspath"


@pytest.mark.parametrize("is_global", [False, True])
def test_failures_that_django_redis_is_told_to_hide_stay_hidden_and_count(
    make_cache, breakers, settings, tmp_path, is_global
):
    settings.DJANGO_REDIS_IGNORE_EXCEPTIONS = is_global
    cache = make_cache(
        WRAPS="django_redis.cache.RedisCache",
        LOCATION=f"unix://{tmp_path}/missing",
        OPTIONS={} if is_global else {"IGNORE_EXCEPTIONS": True},
    )()
    for _ in range(2):
        assert not any([cache.get("a"), cache.add("a", 1), cache.incr("a"), cache.delete("a")])
    assert cache.delete_pattern("a*") is None
    status = breakers.control.status("cache")
    assert (status.state, status.failures) == ("open", 5)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"WRAPS": None}, "needs WRAPS"),
        ({"WRAPS": "no.such.Backend"}, "Cannot import WRAPS"),
        ({"WRAPS": "cb_django.cache.ProtectedCache"}, "expected a real backend"),
        ({"DROP_WHILE_DOWN": ["get"]}, "expected add, incr, delete or clear"),
        ({"SOCKET_TIMOUT": 1}, "did you mean SOCKET_TIMEOUT"),
    ],
)
def test_a_wrong_setting_fails_the_check(make_cache, more, message):
    make_cache(**more)
    (found,) = run_checks(tags=["breakers"])
    assert (found.id, message in found.msg) == ("cb_django.E007", True)
