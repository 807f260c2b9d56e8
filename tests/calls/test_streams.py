import asyncio
import inspect

import pytest

from cb_core import ConfigError, RejectedError
from tests.support.calls import Down, fail, state


def play(steps):
    """Yield each step, except that an exception is raised and a function is called."""
    for step in steps:
        if isinstance(step, Exception):
            raise step
        if callable(step):
            step()
        else:
            yield step


async def play_async(steps):
    for item in play(steps):
        yield item


@pytest.fixture(params=["sync", "async"])
def protect(request, breakers):
    """Protect `play` of either kind, and give a plain generator over it."""
    with asyncio.Runner() as runner:

        def drive(items):
            loop = runner.get_loop()
            try:
                while True:
                    yield loop.run_until_complete(anext(items))
            except StopAsyncIteration:
                return
            finally:
                loop.run_until_complete(items.aclose())

        def make(**options):
            if request.param == "sync":
                return breakers.protect("a", **options)(play)
            protected = breakers.protect("a", **options)(play_async)
            assert inspect.isasyncgenfunction(protected)
            return lambda steps: drive(protected(steps))

        yield make


def test_an_error_midway_is_counted(protect, breakers):
    stream = protect(failure_threshold=2)
    assert list(stream([1, 2])) == [1, 2]
    for _ in range(2):
        with pytest.raises(Down):
            list(stream([1, Down()]))
    with pytest.raises(RejectedError):
        next(stream([1]))
    assert breakers.get("a").status().calls == 3


def test_closing_early_is_a_success_however_long_the_consumer_took(protect, breakers, clock):
    items = protect()([1, 2])
    next(items)
    clock.advance(30)
    items.close()
    status = breakers.get("a").status()
    assert (status.calls, status.failures) == (1, 0)


def test_a_streams_duration_is_the_time_to_its_first_item(protect, breakers, clock):
    list(protect()([lambda: clock.advance(2), 1, lambda: clock.advance(30), 2]))
    assert breakers.get("a").status().mean_latency == 2


def test_the_first_item_settles_a_probe_and_a_later_break_still_counts(protect, breakers, clock):
    breaker = breakers.get("a", failure_threshold=1)
    fail(breaker)
    clock.advance(5)
    items = protect()([1, Down()])
    next(items)
    assert state(breaker) == "closed"
    with pytest.raises(Down):
        next(items)
    assert state(breaker) == "open"


def test_a_fallback_answers_only_before_the_first_item(protect):
    stream = protect(fallback={Exception: lambda error, steps: ["spare"]}, failure_threshold=2)
    with pytest.raises(Down):
        list(stream([1, Down()]))
    assert list(stream([Down()])) == ["spare"]
    assert list(stream(["refused"])) == ["spare"]


def test_send_throw_return_and_cleanup_reach_the_generator(breakers):
    cleaned = []

    @breakers.protect("a")
    def echo():
        try:
            yield (yield "ready")
        except KeyError:
            return "caught"
        finally:
            cleaned.append(True)

    items = echo()
    assert (next(items), items.send("hello")) == ("ready", "hello")
    with pytest.raises(StopIteration, match="caught"):
        items.throw(KeyError())
    other = echo()
    next(other)
    other.close()
    assert cleaned == [True, True]


def test_a_generator_has_no_result_to_judge(protect):
    with pytest.raises(ConfigError, match="a generator has none"):
        protect(is_failure=bool)


def test_a_loop_that_shuts_down_closes_a_stream_once(breakers, caplog):
    left_open = []

    @breakers.protect("a")
    async def rows():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)

    async def main():
        left_open.extend(rows() for _ in range(20))
        for items in left_open:
            await anext(items)

    asyncio.run(main())
    assert (caplog.text, breakers.get("a").status().failures) == ("", 0)


def test_generators_that_share_a_handle_settle_their_own_permits(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1)

    def rows(*steps):
        with breaker:
            yield from play(steps)

    old, probe = rows(1, Down()), rows(1)
    next(old)
    fail(breaker)
    clock.advance(5)
    next(probe)
    with pytest.raises(Down):
        next(old)
    assert state(breaker) == "half_open"
    assert (list(probe), state(breaker)) == ([], "closed")
