import asyncio
import hashlib
import threading
from collections import namedtuple
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import make_dataclass
from decimal import Decimal
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import User
from django.core.cache.backends.locmem import LocMemCache
from django.http import HttpResponse
from werkzeug.local import LocalProxy

from cb_core import CircuitOpenError, ConfigError, FallbackUsed, find_rejection, last_good
from tests.support.calls import Down, boom
from tests.support.projects import script


class Source:
    """Gives a new result each time, until it is down."""

    def __init__(self):
        self.calls, self.error = 0, None

    def __call__(self, *args, **kwargs):
        if self.error:
            raise self.error
        self.calls += 1
        return [self.calls]


@pytest.fixture
def source():
    return Source()


@pytest.fixture(params=["memory", "django"])
def cache(request, tmp_path):
    return LocMemCache(str(tmp_path), {}) if request.param == "django" else None


@pytest.fixture(params=["blocking", "async"])
def fetch(request, breakers, source, cache):
    async def from_source(*args, **kwargs):
        return source(*args, **kwargs)

    protect = breakers.protect("a", fallback=last_good(max_age="1m", cache=cache))
    if request.param == "blocking":
        return protect(source)
    protected = protect(from_source)
    return lambda *args, **kwargs: asyncio.run(protected(*args, **kwargs))


def test_it_answers_failures_and_rejections_with_the_newest_result(breakers, fetch, source, events):
    assert [fetch("x", a=1, b=2), fetch("x", a=1, b=2)] == [[1], [2]]
    source.error = Down()
    assert fetch("x", b=2, a=1) == [2]
    assert events[-1] == FallbackUsed("a", source.error)
    breakers.control.force_open("a")
    assert fetch("x", a=1, b=2) == [2]
    assert breakers.get("a").status().fallbacks == 2


def test_without_a_fresh_entry_the_original_error_is_raised(breakers, fetch, source, clock):
    fetch("x")
    source.error = Down()
    clock.advance(60)
    assert fetch("x") == [1]
    clock.advance(1)  # An answer from the cache has not renewed it.
    with pytest.raises(Down) as caught:
        fetch("x")
    assert (caught.value, caught.value.__cause__) == (source.error, None)
    breakers.control.force_open("a")
    with pytest.raises(CircuitOpenError):
        fetch("y")
    assert breakers.get("a").status().fallbacks == 1


def test_an_ignored_error_is_not_answered(fetch, source):
    fetch()
    source.error = Down()
    source.error.status_code = 403
    with pytest.raises(Down):
        fetch()


def with_status(status):
    error = Down()
    error.status_code = status
    return error


@pytest.mark.parametrize("status", [400, 401, 403, 404, 410, 429, 503])
def test_an_error_that_is_an_answer_withdraws_the_result(breakers, fetch, source, status):
    fetch("x"), fetch("y")
    source.error = with_status(status)
    with suppress(Down):
        fetch("x")
    breakers.control.force_open("a")
    assert fetch("y") == [2]
    if status in (429, 503):
        assert fetch("x") == [1]
    else:
        pytest.raises(CircuitOpenError, fetch, "x")


def test_a_refusal_is_not_hidden_by_the_error_that_wraps_it(fetch, source):
    fetch()
    source.error = Down()
    source.error.__cause__ = with_status(403)
    pytest.raises(Down, fetch)


def test_an_ignored_error_withdraws_the_result_but_an_inner_rejection_does_not(breakers, source):
    call = breakers.protect("a", ignore=LookupError, fallback=last_good(60))(source)
    call("x"), call("y")
    source.error = LookupError()
    pytest.raises(LookupError, call, "x")
    breakers.control.force_open("b")
    source.error = pytest.raises(CircuitOpenError, breakers.get("b").call, list).value
    assert call("y") == [2]
    breakers.control.force_open("a")
    pytest.raises(CircuitOpenError, call, "x")
    assert call("y") == [2]


def test_a_views_own_error_page_is_not_a_good_result(breakers):
    pages = [HttpResponse(status=500), HttpResponse("tea")]
    view = breakers.protect("a", fallback=last_good(60))(lambda: pages.pop())
    view(), view()
    breakers.control.force_open("a")
    assert view().content == b"tea"


@pytest.mark.parametrize("wrap", [str, lambda name: {"tenant": [name]}])
def test_outside_a_request_the_context_variables_say_who_is_asking(fetch, source, wrap):
    tenant, trace = ContextVar("tenant"), ContextVar("request_id")

    def job(name):
        tenant.set(wrap(name)), trace.set(object())
        return fetch()

    copy_context().run(job, "acme")
    source.error = Down()
    assert copy_context().run(job, "acme") == [1]
    pytest.raises(Down, copy_context().run, job, "other")
    pytest.raises(Down, fetch)


def test_what_an_earlier_release_left_in_the_cache_is_not_served(breakers, tmp_path, clock):
    cache = LocMemCache(str(tmp_path), {})
    old_key = hashlib.sha256(b"('a','',<builtins:str>,((),()))").hexdigest()
    cache.set(f"breakerboard:{old_key}", (clock.time(), "ann's"))
    breakers.control.force_open("a")
    for shared in (False, True):
        with pytest.raises(CircuitOpenError):
            breakers.get("a", fallback=last_good(60, cache=cache, shared=shared)).call(str)


ERRORS = {}


def look_up(name):
    if name in ERRORS:
        raise ERRORS[name]
    return name


def test_a_cache_without_delete_lets_go_too(breakers, monkeypatch):
    items = {}
    cache = SimpleNamespace(get=items.get, set=lambda key, item, _: items.update({key: item}))
    # Shared, or an object that an earlier test left in a context variable tells the two apart.
    fallbacks = (last_good(60, cache=cache, shared=True) for _ in range(2))
    one, other = (breakers.protect("a", fallback=each)(look_up) for each in fallbacks)
    one("x")
    monkeypatch.setitem(ERRORS, "x", with_status(404))
    pytest.raises(Down, other, "x")
    breakers.control.force_open("a")
    pytest.raises(CircuitOpenError, one, "x")


Pair = namedtuple("Pair", "user")
Frozen = make_dataclass("Frozen", ["user"], frozen=True)


def on(database, user):
    user._state.db = database
    return user


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ((1,), (True,)),
        ((1,), (1.0,)),
        ((1,), ("1",)),
        ((1,), (Decimal(1),)),
        (((1,),), ((True,),)),
        (("a", "b"), ("a','b",)),
        (("a", "b"), (("a", "b"),)),
        ((frozenset({1}),), (frozenset({True}),)),
        ((Source(),), (Source(),)),
        ((Source().__call__,), (Source().__call__,)),
        ((User(pk=1),), (User(pk=2),)),
        ((on("ann", User(pk=1)),), (on("bob", User(pk=1)),)),
        ((Pair(on("ann", User(pk=1))),), (Pair(on("bob", User(pk=1))),)),
        ((Frozen(on("ann", User(pk=1))),), (Frozen(on("bob", User(pk=1))),)),
    ],
)
def test_other_arguments_never_get_my_result(fetch, source, mine, theirs):
    fetch(*mine)
    source.error = Down()
    assert fetch(*mine) == [1]
    with pytest.raises(Down):
        fetch(*theirs)


def test_a_new_object_at_a_dead_ones_address_gets_nothing(breakers, fetch, source):
    for _ in range(20):
        fetch(Source())
    breakers.control.force_open("a")
    for _ in range(20):
        with pytest.raises(CircuitOpenError):
            fetch(Source())


def test_a_proxy_stands_for_the_user_behind_it(fetch, source):
    current = ContextVar("user")
    user = LocalProxy(current)
    current.set(-1)
    fetch(user)
    source.error = Down()
    assert fetch(user) == [1]
    current.set(-2)  # It has the same hash.
    with pytest.raises(Down):
        fetch(user)


def test_self_the_function_and_the_breaker_are_part_of_the_key(breakers, cache):
    kept = last_good(60, cache=cache)

    class Account:
        @breakers.protect("a", fallback=kept)
        def balance(self):
            return 5

    def reader(user):
        return lambda: user

    ann, read, handle = Account(), reader("ann"), breakers.get("a", fallback=kept)
    ann.balance(), handle.call(read)
    breakers.control.force_open(["a", "b"])
    assert (ann.balance(), handle.call(read)) == (5, "ann")
    for other in (
        Account().balance,
        lambda: handle.call(reader("bob")),
        lambda: breakers.get("b", fallback=kept).call(read),
    ):
        with pytest.raises(CircuitOpenError):
            other()


def test_what_a_caller_does_to_its_result_reaches_nobody(fetch, source):
    fetch().append("ann's")
    source.error = Down()
    fetch().append("bob's")
    assert fetch() == [1]


def test_none_is_a_result_and_a_failed_result_is_answered_but_never_kept(breakers, cache):
    results = ["bad", None, "bad", "bad"]
    options = {"is_failure": bool, "fallback": last_good(60, cache=cache)}
    call = breakers.protect("a", **options)(lambda: results.pop(0))
    assert [call() for _ in range(4)] == ["bad", None, None, None]


def test_in_a_dict_it_answers_only_its_types(breakers, source):
    call = breakers.protect("a", fallback={TimeoutError: last_good(60), Down: type})(source)
    call()
    for source.error, answer in [(TimeoutError(), [1]), (Down(), Down)]:
        assert call() == answer


def test_memory_is_bounded_and_the_oldest_goes_first(breakers, source):
    kept = last_good(60, max_entries="3")
    call = breakers.protect("a", fallback=kept)(source)
    for argument in [*(Source() for _ in range(100)), 1, 2, 3, 1, 4]:
        call(argument)
    source.error = Down()
    assert [call(1), call(3), call(4)] == [[104], [103], [105]]
    with pytest.raises(Down):
        call(2)
    assert kept.keys._token.cache_info().currsize <= 12


def test_arguments_that_cannot_be_a_key_skip_the_cache_with_one_warning(fetch, source, caplog):
    assert [fetch(["secret"]), fetch(q={}), fetch(User())] == [[1], [2], [3]]
    source.error = Down()
    with pytest.raises(Down):
        fetch(["secret"])
    assert caplog.text.count("cannot be a cache key") == 1
    assert "secret" not in caplog.text


def test_a_key_function_stands_in_for_the_arguments(breakers, source):
    kept = last_good(60, key=lambda query: query["q"])
    call = breakers.protect("a", fallback=kept)(source)
    call({"q": "tea", "trace": 1})
    source.error = Down()
    assert call({"q": "tea", "trace": 2}) == [1]


def test_a_result_that_cannot_be_kept_still_goes_to_the_caller(breakers, cache, caplog):
    lock = threading.Lock()
    call = breakers.protect("a", fallback=last_good(60, cache=cache))(lambda: lock)
    assert call() is call() is lock
    assert caplog.text.count("skipped last_good") == 1


def test_an_unread_result_is_left_unread(breakers, cache, mount, server, caplog):
    breaker = breakers.get("a", fallback=last_good(60, cache=cache))
    with breaker.call(mount().get, f"{server.url}/200", stream=True) as response:
        assert response.raw.read() == b"hello"
    assert breaker.call(User.objects.all)._result_cache is None
    assert caplog.text.count("has not been read") == 1


def test_a_broken_cache_fails_no_call_and_does_not_block_the_loop(breakers, source, caplog):
    threads = []

    class Broken:
        def get(self, *args):
            threads.append(threading.current_thread())
            raise ConnectionError("redis://:password@cache")

        set = get

    async def fetch():
        return source()

    call = breakers.protect("a", fallback=last_good(60, cache=Broken()))(fetch)
    assert asyncio.run(call()) == [1]
    source.error = Down()
    with pytest.raises(Down):
        asyncio.run(call())
    assert len(threads) == 2
    assert threading.current_thread() not in threads
    assert (caplog.text.count("its cache failed"), "password" in caplog.text) == (1, False)


def test_processes_share_results_through_a_cache(tmp_path):
    program = """
        import sys
        from django.core.cache.backends.filebased import FileBasedCache
        from cb_core import Registry, last_good
        @Registry().protect("a", fallback=last_good("1h", cache=FileBasedCache(sys.argv[1], {})))
        def rate(currency, *, days):
            return sys.argv[2]
        print(rate("EUR", days=frozenset("abc")))
    """
    script(program, tmp_path, "1.1")
    assert script(program, tmp_path).stdout == "1.1\n"


@pytest.mark.parametrize(
    ("declare", "why"),
    [
        (lambda b: b.get("a", fallback=last_good), "call it"),
        (lambda b: last_good(max_age="soon"), "Invalid max_age"),
        (lambda b: last_good(1, cache={}), "get and set"),
        (lambda b: last_good(1, shared="maybe"), "Invalid shared"),
        (lambda b: last_good(1, key="q"), "a function"),
        (lambda b: b.get("a", fallback={Down: last_good(1), OSError: last_good(2)}), "one last_g"),
        (lambda b: b.protect("a", fallback=last_good(1))(lambda: (yield)), "no result to keep"),
        (lambda b: b.get("a", fallback=last_good(1)).__enter__(), "no result to keep"),
    ],
)
def test_a_wrong_use_says_why(breakers, declare, why):
    with pytest.raises(ConfigError, match=why):
        declare(breakers)


async def async_boom():
    boom()


async def async_items():
    yield boom()


async def drain(items):
    return [item async for item in items]


@pytest.mark.parametrize(
    ("work", "run"),
    [
        (boom, id),
        (async_boom, asyncio.run),
        (lambda: (yield boom()), list),
        (async_items, lambda items: asyncio.run(drain(items))),
    ],
)
def test_a_fallbacks_own_error_has_the_original_as_its_cause(breakers, work, run):
    call = breakers.protect("a", failure_threshold=2, fallback={Exception: lambda _: {}["bug"]})(
        work
    )
    for cause in (Down, Down, CircuitOpenError):
        with pytest.raises(KeyError) as caught:
            run(call())
        assert type(caught.value.__cause__) is cause
    assert find_rejection(caught.value, implicit=False) is None  # So it is a 500 and not a 503.
