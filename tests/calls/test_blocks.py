"""Which of a breaker's blocks is ending, however they overlap."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, suppress
from contextvars import Context
from unittest.mock import create_autospec

import pytest

from cb_core import Breaker, CircuitOpenError
from tests.support.calls import Down, fail, rejection, state, succeed

SUCCESS, FAILURE = (None, None, None), (Down, Down(), None)


@pytest.fixture
def breaker(breakers):
    return breakers.get("a", failure_threshold=1)


def in_a_stack(breaker):
    stack = ExitStack()
    stack.enter_context(breaker)
    return stack.__exit__


def in_a_generator(breaker):
    def hold():
        with suppress(Down), breaker:
            if error := (yield):
                raise error
        yield

    next(held := hold())
    return lambda kind, error, traceback: held.send(error)


def by_hand(breaker):
    breaker.__enter__()
    return lambda *exception: breaker.__exit__(*exception)


def pushed(breaker):
    breaker.__enter__()
    stack = ExitStack()
    stack.push(breaker)
    return stack.__exit__


def an_old_call_and_a_probe(breaker, clock, enter):
    end_old = enter(breaker)
    Context().run(fail, breaker)
    clock.advance(5)
    return end_old, enter(breaker)


@pytest.mark.parametrize("enter", [in_a_stack, in_a_generator, by_hand, pushed])
def test_an_old_success_does_not_close_the_circuit_for_a_probe_that_fails(breaker, clock, enter):
    end_old, end_probe = an_old_call_and_a_probe(breaker, clock, enter)
    end_old(*SUCCESS)
    assert state(breaker) == "half_open"
    end_probe(*FAILURE)
    assert state(breaker) != "closed"
    assert (breaker.status().calls, breaker.status().failures) == (3, 2)


@pytest.mark.parametrize("enter", [in_a_stack, in_a_generator])
@pytest.mark.parametrize(("outcome", "expected"), [(SUCCESS, "closed"), (FAILURE, "open")])
@pytest.mark.parametrize("old_ends_first", [True, False])
def test_the_probes_own_outcome_decides(breaker, clock, enter, outcome, expected, old_ends_first):
    end_old, end_probe = an_old_call_and_a_probe(breaker, clock, enter)
    if old_ends_first:
        end_old(*(FAILURE if outcome is SUCCESS else SUCCESS))
    end_probe(*outcome)
    assert state(breaker) == expected


def test_async_exit_stacks_end_their_own_blocks(breaker, clock):
    async def main():
        old, probe = AsyncExitStack(), AsyncExitStack()
        await old.enter_async_context(breaker)
        Context().run(fail, breaker)
        clock.advance(5)
        await probe.enter_async_context(breaker)
        await old.aclose()
        assert state(breaker) == "half_open"
        await probe.__aexit__(*FAILURE)

    asyncio.run(main())
    assert state(breaker) == "open"


def test_a_thread_pool_may_end_a_block_on_the_thread_of_another(breaker, clock):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(breaker.__enter__).result()
        fail(breaker)
        clock.advance(5)
        second.submit(breaker.__enter__).result()
        second.submit(breaker.__exit__, *SUCCESS).result()
        first.submit(breaker.__exit__, *FAILURE).result()
    assert state(breaker) == "half_open"
    succeed(breaker)  # The probe was given back.
    assert state(breaker) == "closed"


def test_a_lone_probe_that_is_entered_by_hand_counts(breaker, clock):
    fail(breaker)
    clock.advance(5)
    end = by_hand(breaker)
    Context().run(rejection, breaker)
    end(*SUCCESS)
    assert state(breaker) == "closed"


def test_a_block_that_never_ends_costs_one_probe(breaker, clock):
    end_lost, end_probe = an_old_call_and_a_probe(breaker, clock, by_hand)
    end_probe(*SUCCESS)
    assert state(breaker) == "half_open"
    by_hand(breaker)(*SUCCESS)
    assert state(breaker) == "closed"
    end_lost(*SUCCESS)


def test_blocks_that_are_entered_by_hand_and_always_overlap_still_count(breakers):
    breaker, threads = breakers.get("a"), [Context(), Context()]
    threads[0].run(breaker.__enter__)
    breakers.control.reset("a")
    with suppress(CircuitOpenError):
        for number in range(10):
            threads[1 - number % 2].run(breaker.__enter__)
            threads[number % 2].run(breaker.__exit__, *FAILURE)
    assert state(breaker) == "open"
    threads[0].run(breaker.__exit__, *FAILURE)


def test_an_exit_that_is_kept_serves_every_block(breakers):
    breaker = breakers.get("a", max_concurrent=1)
    before, after = breaker.__enter__, breaker.__exit__
    for _ in range(5):
        before()
        after(*FAILURE)
    assert (state(breaker), breaker.status().slots_in_use) == ("open", 0)


def test_a_breaker_can_be_mocked_from_its_class():
    async def main():
        async with create_autospec(Breaker, instance=True):
            return "ran"

    assert asyncio.run(main()) == "ran"


def test_a_timeout_from_the_settings_does_not_cancel_a_generators_consumer(make_registry):
    breaker = make_registry(defaults={"timeout": "1ms"}).get("a")

    async def items():
        async with breaker:
            yield 1
            yield 2

    async def main():
        return [await asyncio.sleep(0.01, item) async for item in items()]

    assert asyncio.run(main()) == [1, 2]
