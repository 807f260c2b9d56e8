"""Every kind of callable through every entry point, and work that a breaker cannot follow."""

import asyncio
import csv
import inspect
import io
import sqlite3
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from unittest import mock

import aiohttp
import openai
import pytest
from django.contrib.auth.models import User

from cb_core import CircuitOpenError, ConfigError
from tests.support.calls import Down, boom, fail, state


def sync(*_):
    raise Down


async def coroutine(*_):
    raise Down


def generator(*_):
    yield 1
    raise Down


async def async_generator(*_):
    yield 1
    raise Down


SHAPES = {
    "function": lambda fn: fn,
    "method": lambda fn: type("Client", (), {"work": fn})().work,
    "partial": lambda fn: partial(fn, 1),
    "object": lambda fn: type("Client", (), {"__call__": fn})(),
    "partial of an object": lambda fn: partial(type("Client", (), {"__call__": fn})(), 1),
}
ENTRY_POINTS = {
    "protect": lambda breakers, fn: breakers.protect("a/b")(fn)(),
    "protect with a guard": lambda breakers, fn: breakers.protect("a/b", max_concurrent=1)(fn)(),
    "protect with a key": lambda breakers, fn: breakers.protect("a", key=lambda: "b")(fn)(),
    "call": lambda breakers, fn: breakers.get("a/b").call(fn),
    "call_async": lambda breakers, fn: breakers.get("a/b").call_async(fn),
}


async def finish(work):
    result = await work if inspect.isawaitable(work) else work
    if inspect.isasyncgen(result):
        return [item async for item in result]
    return list(result) if inspect.isgenerator(result) else result


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("body", [sync, coroutine, generator, async_generator])
def test_each_counts_a_failure_or_says_why_it_cannot(breakers, body, shape, entry):
    def attempt():
        asyncio.run(finish(ENTRY_POINTS[entry](breakers, SHAPES[shape](body))))

    if (body, entry) == (coroutine, "call"):
        with pytest.raises(ConfigError, match="Use call_async"):
            attempt()
        return
    for _ in range(5):
        with pytest.raises(Down):
            attempt()
    with pytest.raises(CircuitOpenError):
        attempt()
    status = breakers.control.status("a/b")
    assert (status.calls, status.failures, status.slots_in_use, status.problem) == (5, 5, 0, None)


def test_call_refuses_a_generator_at_once_and_answers_it_with_a_fallback(breakers):
    breaker = breakers.get("a", fallback={Down: lambda _: iter("b")})
    assert list(breaker.call(lambda: (yield boom()))) == ["b"]
    breakers.control.force_open("a")
    with pytest.raises(CircuitOpenError):
        breaker.call(generator)


def test_a_handle_with_retries_still_calls_a_generator_and_says_that_it_is_blind(breakers):
    assert next(breakers.get("a", retries=1).call(generator)) == 1
    assert "returns a generator" in breakers.get("a").status().problem


class Stream:
    def __iter__(self):
        return self

    def __next__(self):
        raise Down


@pytest.mark.parametrize(
    ("make", "what", "successes"),
    [
        (generator, "a generator", 0),
        (async_generator, "a generator", 0),
        (contextmanager(generator), "a context manager", 0),
        (Future, "a future", 0),
        (lambda: User.objects.all(), "a QuerySet that has not run", 0),
        (Stream, "a stream", 10),
    ],
)
@pytest.mark.parametrize("options", [{}, {"max_concurrent": 1}])
def test_unfinished_work_gets_one_warning(breakers, caplog, make, what, successes, options):
    made = []

    @breakers.protect("a", **options)
    def fetch():
        made.append(make())
        return made[-1]

    assert all(fetch() is made[-1] for _ in range(10))
    [warning], status = caplog.messages, breakers.control.status("a")
    line = fetch.__wrapped__.__code__.co_firstlineno
    assert f"<locals>.fetch (line {line}) returns {what}, " in status.problem
    assert warning == f"Breaker 'a': {status.problem}"
    assert status.calls == successes


def test_aiohttps_request_is_unfinished_work(breakers, server, caplog):
    async def main():
        async with aiohttp.ClientSession() as session:
            get = breakers.protect("a")(lambda: session.get(f"{server.url}/500"))
            for _ in range(10):
                async with get() as response:
                    assert response.status == 500

    asyncio.run(main())
    assert caplog.text.count("returns an awaitable") == 1
    assert breakers.get("a").status().calls == 0


def test_an_sdks_unsent_request_is_unfinished_work(breakers, server):
    with openai.OpenAI(api_key="dummy", base_url=server.url) as client:
        breakers.get("a").call(client.models.with_streaming_response.list)
    assert "returns a context manager" in breakers.get("a").status().problem


class Odd(type):
    __hash__ = None

    def __getattr__(cls, name):
        raise KeyError(name)


def test_an_odd_class_passes_unchanged(breakers):
    result, error = Odd("Result", (), {})(), Odd("Error", (Exception,), {})()

    @breakers.protect("a")
    def work(fails):
        if fails:
            raise error
        return result

    assert all(work(False) is result for _ in range(2))
    with suppress(Exception):
        work(True)
    assert (breakers.get("a").status().calls, breakers.get("a").status().failures) == (3, 1)


def test_other_workers_show_the_problem(make_registry, tmp_path):
    worker, operator = (make_registry(f"sqlite:///{tmp_path}/store.db") for _ in range(2))
    worker.get("a").call(lambda: generator())
    worker.close()
    assert "returns a generator" in operator.control.status("a").problem


def test_a_function_that_fails_now_and_then_before_its_generator_stays_closed(breakers, clock):
    fetch = breakers.protect("a")(lambda fails: boom() if fails else generator())
    for number in range(300):
        with suppress(Down):
            fetch(number % 10 == 0)
    assert state(breakers.get("a")) == "closed"
    breakers.control.reset("a")
    fail(breakers.get("a"), 5)
    clock.advance(100)
    fetch(False)
    assert state(breakers.get("a")) == "closed"


def test_finished_work_gets_no_warning(breakers, caplog):
    class Pool:
        def __await__(self):
            yield

    async def connect():
        return Pool()

    with closing(sqlite3.connect(":memory:")) as database:
        cursor = database.execute("select 1")
        for result in (None, [1], csv.DictReader([]), io.BytesIO(), cursor, mock.MagicMock()):
            breakers.get("a").call(lambda: result)  # noqa: B023
    asyncio.run(breakers.get("a").call_async(connect))
    assert (caplog.messages, breakers.get("a").status().calls) == ([], 7)
