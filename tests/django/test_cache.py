"""`ProtectedCache`."""

import asyncio
import threading
from contextlib import suppress

import pytest
import redis
from django.core.cache import caches
from django.core.cache.backends.locmem import LocMemCache
from django.core.checks import run_checks
from django.core.management import call_command
from django.db import connection

from cb_core import RejectedError
from cb_django.cache import ProtectedCache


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


@pytest.fixture(params=["an outage", "its circuit", "a switch", "a rule"])
def refusal(request, breakers):
    """Give a function that keeps calls from the cache, and returns the error that they get."""

    def refuse_calls():
        Flaky.is_down = request.param in ("an outage", "its circuit")
        if request.param == "an outage":
            breakers.control.force_close("cache")
            return ConnectionRefusedError
        if request.param == "its circuit":
            for _ in range(5):
                with suppress(ConnectionRefusedError):
                    caches["default"].get("a")
            Flaky.is_down = False
        elif request.param == "a switch":
            breakers.control.force_open("cache")
        else:
            breakers.control.shed("100%", breakers="cache")
        return RejectedError

    return refuse_calls


def test_no_operation_is_dropped_unseen_whatever_refuses_it(make_cache, refusal):
    cache = make_cache()()
    error, before = refusal(), Flaky.calls
    for method in ("get", "has_key", "touch", "incr", "decr", "delete", "incr_version"):
        pytest.raises(error, getattr(cache, method), "may_export")
    for method in ("set", "add", "get_or_set"):
        pytest.raises(error, getattr(cache, method), "may_export", False)
        pytest.raises(error, asyncio.run, getattr(cache, f"a{method}")("may_export", False))
    for method in ("get_many", "set_many", "delete_many"):
        pytest.raises(error, getattr(cache, method), {"may_export": False})
    pytest.raises(ConnectionError, cache.get, "a")  # As existing handlers expect.
    assert (Flaky.calls == before) is (error is RejectedError)


def test_a_project_may_choose_misses(make_cache, refusal):
    cache = make_cache(DROP_WHILE_DOWN=["get", "set"])()
    error = refusal()
    assert (cache.get("a", 7), cache.get_many(["a"]), "a" in cache) == (7, {}, False)
    assert (cache.set("a", 1), cache.set_many({"a": 1}), cache.touch("a")) == (None, ["a"], False)
    assert (cache.get_or_set("a", lambda: 8), asyncio.run(cache.aget_or_set("a", 9))) == (8, 9)
    pytest.raises(error, cache.add, "a", 1)
    pytest.raises(error, cache.delete, "a")


def test_it_passes_for_the_backend_that_it_wraps(make_cache):
    cache = make_cache()()
    assert isinstance(cache, LocMemCache) and isinstance(cache, ProtectedCache)
    cache.version = 2
    cache.set(key="a", value=1)
    assert LocMemCache("", {"KEY_PREFIX": "shop"}).get("a", version=2) == 1


@pytest.mark.django_db(transaction=True)
def test_django_makes_the_table_of_a_wrapped_database_cache(make_cache):
    cache = make_cache(WRAPS="django.core.cache.backends.db.DatabaseCache", LOCATION="cached")()
    call_command("createcachetable")
    try:
        assert cache.get_or_set("a", 1) == cache.get("a") == 1
    finally:
        connection.cursor().execute("DROP TABLE cached")


def test_sessions_that_are_only_in_the_cache_cannot_be_dropped(make_cache, settings):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.cache"
    make_cache(DROP_WHILE_DOWN="delete")
    (found,) = run_checks(tags=["breakers"])
    assert (found.id, "cached_db" in found.msg) == ("cb_django.E007", True)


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
def test_a_frozen_redis_fails_fast(make_cache, breakers, backend, redis_server):
    cache = make_cache(WRAPS=backend, LOCATION=redis_server.url, SOCKET_TIMEOUT="1s")()
    cache.set(backend, 1)
    redis_server.freeze()
    try:
        for error in [redis.TimeoutError] * 5 + [redis.ConnectionError] * 3:
            pytest.raises(error, cache.get, backend)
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
        ({"DROP_WHILE_DOWN": ["put"]}, "expected get, set, add, incr, delete or clear"),
        ({"SOCKET_TIMOUT": 1}, "did you mean SOCKET_TIMEOUT"),
    ],
)
def test_a_wrong_setting_fails_the_check(make_cache, more, message):
    make_cache(**more)
    (found,) = run_checks(tags=["breakers"])
    assert (found.id, message in found.msg) == ("cb_django.E007", True)
