"""`ProtectedCache` in front of real servers, which stop and come back with their data."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import pytest
import redis
from django.core.cache import cache, caches
from django.http import HttpResponse
from django.template import Context, Template
from django.test import Client
from django.urls import path
from django.views.decorators.cache import cache_page
from django_redis import get_redis_connection
from rest_framework.throttling import SimpleRateThrottle

from cb_core import RejectedError
from cb_core.testing import FakeClock, isolated
from tests.support import servers
from tests.support.calls import eventually
from tests.support.projects import script

pytestmark = pytest.mark.slow
REDIS = "django.core.cache.backends.redis.RedisCache"
DJANGO_REDIS = "django_redis.cache.RedisCache"
MEMCACHED = "django.core.cache.backends.memcached.PyMemcacheCache"
DOWN = (OSError, redis.ConnectionError)
price = [1]


@cache_page(600)
def page(request):
    return HttpResponse(str(price[0]))


def fragment(request):
    template = Template("{% load cache %}{% cache 600 price %}{{ price }}{% endcache %}")
    return HttpResponse(template.render(Context({"price": price[0]})))


def basket(request):
    if "put" in request.GET:
        request.session["basket"] = request.GET["put"]
    return HttpResponse(f"{request.user}: {request.session.get('basket')}")


urlpatterns = [path(view.__name__, view) for view in (page, fragment, basket)]


@pytest.fixture
def clock(breakers):
    breakers._worker()
    with isolated(clock := FakeClock()):
        yield clock


@pytest.fixture
def wrap(settings, clock):
    settings.ROOT_URLCONF = __name__
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.cached_db"
    price[0] = 1

    def wrap(backend, location, **more):
        own = {"BACKEND": "cb_django.cache.ProtectedCache", "WRAPS": backend}
        settings.CACHES = {"default": {**own, "LOCATION": location, **more}}

    yield wrap
    caches.close_all()


class Outage(NamedTuple):
    begin: Callable[[], None]
    end: Callable[[], None]


@pytest.fixture(params=[REDIS, DJANGO_REDIS, MEMCACHED], ids=["redis", "django-redis", "memcached"])
def outage(request, wrap, clock):
    is_memcached = request.param == MEMCACHED
    durable = ("--appendonly", "yes", "--appendfsync", "always")
    with servers.memcached() if is_memcached else servers.redis_server(*durable) as server:
        wrap(request.param, server.url, SOCKET_TIMEOUT=10)
        cache.set("survivor", True)

        def end():
            server.start()
            clock.advance(70)
            assert cache.get("survivor")

        yield Outage(server.stop_and_save if is_memcached else server.kill, end)


def test_a_write_in_an_outage_raises_and_each_failure_counts(outage, breakers):
    cache.set("may_export", True)
    breakers.control.reset("cache")
    outage.begin()
    cache.close()
    for _ in range(10):
        pytest.raises(DOWN, cache.set, "may_export", False)
        pytest.raises(DOWN, cache.add, "lock", 1)
        pytest.raises(DOWN, cache.delete, "may_export")
    status = breakers.control.status("cache")
    assert (status.state, status.calls, status.failures, status.rejections) == ("open", 5, 5, 25)
    outage.end()
    assert cache.get("may_export") is True


def test_a_spent_quota_and_a_deny_list_hold_in_an_outage(outage):
    class Quota(SimpleRateThrottle):
        rate = "1/day"

        def get_cache_key(self, request, view):
            return "throttle_ann"

    assert [Quota().allow_request(None, None) for _ in range(2)] == [True, False]
    cache.set("revoked:token", True)
    outage.begin()
    cache.close()
    for _ in range(20):
        pytest.raises(DOWN, Quota().allow_request, None, None)
        pytest.raises(DOWN, cache.get, "revoked:token")
    outage.end()
    assert not Quota().allow_request(None, None) and cache.get("revoked:token")


@pytest.mark.django_db(transaction=True)
def test_sessions_work_throughout_and_never_go_back(
    outage, django_user_model, django_assert_num_queries
):
    def see(client, query=""):
        return client.get(f"/basket?{query}").text

    ann, bob, cat, copied_cookie = Client(), Client(), Client(), Client()
    ann.force_login(django_user_model.objects.create(username="ann"))
    bob.force_login(django_user_model.objects.create(username="bob"))
    copied_cookie.cookies["sessionid"] = ann.cookies["sessionid"].value
    assert (see(copied_cookie), see(bob, "put=tea")) == ("ann: None", "bob: tea")

    outage.begin()
    ann.logout()
    see(cat, "put=milk")
    cat.force_login(django_user_model.objects.create(username="cat"))
    assert (see(bob, "put=cake"), see(cat)) == ("bob: cake", "cat: milk")

    outage.end()
    assert see(copied_cookie) == "AnonymousUser: None"
    assert (see(bob), see(cat)) == ("bob: cake", "cat: milk")
    with django_assert_num_queries(0):
        assert bob.session["basket"] == "cake"


@pytest.mark.parametrize("url", ["/page", "/fragment"])
def test_a_page_is_made_afresh_in_an_outage_and_the_old_one_stays_away(outage, client, url):
    def shown_at(new_price):
        price[0] = new_price
        return int(client.get(url).text)

    assert [shown_at(1), shown_at(2)] == [1, 1]
    outage.begin()
    assert [shown_at(n) for n in range(3, 9)] == [*range(3, 9)]
    outage.end()
    assert [shown_at(9), shown_at(10)] == [9, 9]


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_redis_that_cannot_save_counts_as_down(
    wrap, client, breakers, settings, caplog, is_hidden
):
    settings.DJANGO_REDIS_LOG_IGNORED_EXCEPTIONS = True
    with servers.redis_server("--save", "3600 1") as server, ExitStack() as stack:
        stack.callback(server.kill)  # It would not stop without saving.
        wrap(DJANGO_REDIS, server.url, OPTIONS={"IGNORE_EXCEPTIONS": is_hidden})
        (server.folder / "dump.rdb").mkdir()
        raw = get_redis_connection()
        raw.bgsave()
        eventually(lambda: raw.info()["rdb_last_bgsave_status"] == "err")
        for write in (lambda: cache.set("a", 1), lambda: cache.set_many({"a": 1})):
            write() if is_hidden else pytest.raises(redis.ResponseError, write)
        assert breakers.control.status("cache").failures == 2
        assert ("Exception ignored" in caplog.text) is is_hidden
        assert [client.get("/page").status_code for _ in range(20)] == [200] * 20


def test_django_redis_still_hides_a_mistake_which_is_no_failure(wrap, breakers, redis_server):
    wrap(DJANGO_REDIS, redis_server.url, OPTIONS={"IGNORE_EXCEPTIONS": True})
    cache.sadd("a set", 1)
    assert cache.get("a set", "missing") == "missing"
    assert breakers.control.status("cache").failures == 0


def test_pymemcache_told_to_ignore_errors_still_has_them_counted(wrap, breakers):
    wrap(MEMCACHED, f"127.0.0.1:{servers.free_port()}", OPTIONS={"ignore_exc": True})
    for _ in range(3):
        assert (cache.get("a", 7), cache.add("a", 1), cache.incr("a")) == (7, False, False)
    status = breakers.control.status("cache")
    assert (status.state, status.calls, status.failures) == ("open", 5, 5)


def test_another_memcached_still_takes_over_from_a_dead_one(wrap, breakers):
    with servers.memcached() as server:
        wrap(MEMCACHED, [server.url, f"127.0.0.1:{servers.free_port()}"])
        breakers.control.force_close("cache")
        failed = 0
        for key in map(str, range(100)):
            try:
                assert cache.add(key, 1)
            except ConnectionRefusedError:
                failed += 1
            cache.close()  # As after each request.
    assert failed == 4


@pytest.mark.parametrize("backend", [REDIS, DJANGO_REDIS])
@pytest.mark.parametrize("is_raw_first", [False, True])
def test_our_time_limit_is_not_on_the_projects_own_commands(wrap, backend, is_raw_first):
    with servers.redis_server() as server:
        wrap(backend, server.url, SOCKET_TIMEOUT="1s")
        if not is_raw_first:
            cache.set("a", 1)
        raw = cache._cache.get_client() if backend == REDIS else get_redis_connection()
        assert raw.blpop("queue", timeout=1.5) is None
        server.freeze()
        with pytest.raises(redis.TimeoutError):
            cache.get("a")
        watched = cache._clients.watched
        ours = (watched._cache if backend == REDIS else watched.client).get_client()
        assert ours.connection_pool.connection_kwargs["socket_timeout"] == 1


def test_listed_keys_and_patterns_still_delete_fragments_after_an_outage(
    wrap, client, breakers, clock, redis_server
):
    wrap(DJANGO_REDIS, redis_server.url, KEY_PREFIX="patterns")
    breakers.control.force_open("cache", duration=5)
    pytest.raises(RejectedError, cache.get, "a")
    client.get("/fragment")
    clock.advance(10)
    pattern = "template.cache.price.*"
    for delete in (cache.delete_pattern, lambda each: cache.delete_many(cache.keys(each))):
        client.get("/fragment")
        assert (delete(pattern), cache.keys(pattern)) == (1, [])


JOB = """
    import sys
    import django
    from django.conf import settings

    database, url, store, step = sys.argv[1:]
    settings.configure(
        SECRET_KEY="for tests only",
        INSTALLED_APPS=["django.contrib.sessions", "cb_django"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database}},
        CACHES={"default": {"BACKEND": "cb_django.cache.ProtectedCache", "LOCATION": url,
                            "WRAPS": "django.core.cache.backends.redis.RedisCache"}},
        CIRCUIT_BREAKERS={"STORE": store, "MAX_STORE_WAIT": 10},
    )
    django.setup()
    from django.contrib.sessions.backends.cached_db import SessionStore
    from django.core.cache import cache
    from django.core.management import call_command
    from django.db import transaction

    session, fragment = SessionStore("a-session-key"), "template.cache.price.1"
    if step == "before":
        call_command("migrate", verbosity=0)
        session._session_cache = {"user": "ann"}
        session.save(must_create=True)
        cache.set(fragment, "old")
    if step == "during":
        with transaction.atomic():
            session.flush()
            cache.set(fragment, "new")
    print(session.get("user"), cache.get(fragment))
"""


@pytest.mark.parametrize("is_the_store_too", [False, True])
def test_a_process_that_starts_after_the_outage_finds_nothing_old(tmp_path, is_the_store_too):
    with servers.redis_server("--appendonly", "yes", "--appendfsync", "always") as server:

        def job(step):
            store = server.url if is_the_store_too else ""
            return script(JOB, tmp_path / "db", server.url, store, step).stdout.split()

        assert job("before") == ["ann", "old"]
        server.kill()
        assert job("during") == ["None", "None"]
        server.start()
        user, fragment = job("after")
    assert user == "None"
    assert fragment == "None" or is_the_store_too  # Then only a session has somewhere to note it.
