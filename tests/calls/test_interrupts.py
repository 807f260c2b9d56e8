"""A signal handler may raise at any moment: an alarm, Ctrl-C, or Celery's soft time limit."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from itertools import count

import pytest

from cb_core import BulkheadFullError, CallFailed, CallTimeoutError, RejectedError
from cb_core.util.event_loops import finish
from tests.support.calls import Blocked, Down, boom, eventually, fail, state, succeed
from tests.support.interrupts import Interrupt, interrupt_at
from tests.support.projects import script

pytestmark = [
    pytest.mark.usefixtures("own_tmp"),
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
]


@pytest.fixture(autouse=True)
def no_collector():
    """A slot must come back at once, and not at some later collection."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def elsewhere():
    """Run on another thread, which can borrow neither this one's slot nor its hold on the lock."""
    with ThreadPoolExecutor(1) as threads:
        yield lambda work: threads.submit(work).result(60)


def lock_is_free(breakers):
    locked = breakers._worker().locked
    if is_free := locked().acquire(timeout=30):
        locked().release()
    return is_free


def everywhere(work, kind=Interrupt):
    """Interrupt `work` at each place in turn, and yield a list that alone holds the error."""
    for number in count():
        caught = [interrupt_at(number, work, kind)]
        if not caught[0]:
            assert number > 20
            return
        yield caught


def decorated(breakers):
    return breakers.protect("a")(lambda: None)


def failing(breakers):
    def work():
        with suppress(Down):
            breakers.get("a").call(boom)

    return work


def nested(breakers):
    return breakers.protect("a")(decorated(breakers))


def coroutine(breakers):
    @breakers.protect("a")
    async def work():
        pass

    return lambda: finish(work())


def generator(breakers):
    items = breakers.protect("a")(lambda: (yield 1))
    return lambda: list(items())


def by_hand(breakers):
    return lambda: breakers.get("a").acquire().success()


def block(breakers):
    breaker = breakers.get("a")

    def work():
        with breaker, breaker:
            pass

    return work


def async_block(breakers):
    breaker = breakers.get("a")

    async def work():
        async with breaker:
            pass

    return lambda: finish(work())


def free_slots(breaker):
    permits = []
    with suppress(BulkheadFullError):
        while len(permits) < 10:
            permits.append(breaker.acquire())
    for permit in permits:
        permit.ignore()
    return len(permits)


@pytest.fixture(params=["process", "host"])
def breaker(request, breakers):
    breaker = breakers.get("a", max_concurrent=2, bulkhead=request.param)
    breakers.control.force_close("a")
    succeed(breaker)
    return breaker


CALLS = [decorated, failing, nested, coroutine]
BLOCKS = [block, async_block]


@pytest.mark.slow
@pytest.mark.parametrize("use", [*CALLS, *BLOCKS, generator, by_hand])
def test_no_slot_is_lost_wherever_the_interrupt_falls(breakers, breaker, elsewhere, use):
    for caught in everywhere(use(breakers)):
        place = str(caught.pop())
        assert elsewhere(lambda: lock_is_free(breakers)), place
        assert elsewhere(lambda: free_slots(breaker)) == 2, place


@pytest.mark.slow
@pytest.mark.parametrize("use", [*CALLS, block])
def test_nor_while_the_program_keeps_the_exception(breakers, breaker, elsewhere, use):
    for caught in everywhere(use(breakers), KeyboardInterrupt):
        assert elsewhere(lambda: free_slots(breaker)) == 2, caught


def test_a_collected_generator_ends_its_own_block_and_no_other(breaker):
    def items(cycle):
        with breaker:
            yield

    cycle = []
    cycle.append(items(cycle))
    next(cycle[0])
    del cycle
    with breaker as permit:
        gc.collect()
        permit.failure()
        assert breaker.status().slots_in_use == 1
    assert (breaker.status().failures, free_slots(breaker)) == (1, 2)


def test_an_interrupted_waiter_leaves_the_queue(breakers, breaker, elsewhere):
    breakers.control.tune("a", max_wait="1ms")

    def wait_in_vain():
        held[:] = elsewhere(lambda: [breaker.acquire(), breaker.acquire()])
        with suppress(BulkheadFullError):
            breaker.call(int)

    held = []
    for caught in everywhere(wait_in_vain):
        for permit in held:
            permit.ignore()
        assert elsewhere(lambda: free_slots(breaker)) == 2, caught


@pytest.mark.slow
def test_a_timeouts_thread_gives_back_its_slot_and_its_place(breakers, breaker, elsewhere):
    timed, pool = breakers.get("a", timeout="1ms"), breaker._site.state().guards.get().pool
    hangs = []

    def time_out():
        hangs.append(Blocked())
        with suppress(CallTimeoutError):
            timed.call(hangs[-1])

    for caught in everywhere(time_out):
        place = str(caught.pop())
        hangs.pop().gate.set()
        eventually(lambda: not (pool.abandoned or breaker.status().slots_in_use), 10)
        assert elsewhere(lambda: free_slots(breaker)) == 2, place
    hangs.pop().gate.set()


@pytest.mark.slow
@pytest.mark.parametrize("use", [decorated, block])
def test_an_interrupted_probe_does_not_keep_the_circuit_open(breakers, clock, use):
    breaker, work = breakers.get("a", failure_threshold=1), use(breakers)

    def recover(number):
        fail(breaker)
        clock.advance(5)
        error = interrupt_at(number, work, KeyboardInterrupt)
        for _ in range(2):  # Past the probe's lease.
            clock.advance(61)
            with suppress(RejectedError):
                succeed(breaker)
        assert state(breaker) == "closed", error
        return error

    assert next(number for number in count() if not Context().run(recover, number)) > 20


def test_an_interrupted_delivery_does_not_silence_the_thread(breakers, events):
    event, listeners = CallFailed("a", None, "", 0), breakers._worker().listeners
    breakers.subscribe(lambda _: None)
    for number in count():
        if not (error := interrupt_at(number, lambda: listeners.emit(event), KeyboardInterrupt)):
            break
        events.clear()
        listeners.emit(event)
        assert events == [event], error
    assert number > 5


@pytest.mark.parametrize("bulkhead", ["process", "host"])
@pytest.mark.parametrize("use", ["decorated", "block"])
def test_real_signals_lose_no_slot_and_are_not_swallowed(bulkhead, use):
    program = """
        import random, signal, sys
        from concurrent.futures import ThreadPoolExecutor
        from cb_core import Registry

        breakers, swallowed = Registry(), []
        breaker = breakers.get("a", max_concurrent=2, bulkhead=sys.argv[1])
        decorated = breakers.protect("a")(lambda: None)
        def block():
            with breaker:
                pass
        def abort(*_):
            raise KeyboardInterrupt
        def repeat():  # In Python 3.13, a signal at the end of a loop can escape a `try` around it.
            while not swallowed:
                work()
        work = globals()[sys.argv[2]]
        work()
        signal.signal(signal.SIGALRM, abort)
        sys.unraisablehook = lambda lost: swallowed.append(repr(lost.object))
        for _ in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                repeat()
            except KeyboardInterrupt:
                pass
        assert not swallowed, swallowed[0]
        both = ThreadPoolExecutor().submit(lambda: [breaker.acquire(), breaker.acquire()])
        both.result(60)
    """
    script(program, bulkhead, use)
