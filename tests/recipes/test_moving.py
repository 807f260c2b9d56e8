"""The page on moving: its examples, and its tables on both sides."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import circuitbreaker
import pybreaker
import pytest
import requests

from cb_core import CircuitOpenError, ConfigError, Policy
from tests.recipes.pages import blocks
from tests.support.calls import Blocked, Down, boom, eventually, fail, rejection, state, succeed


def outcomes(function, times, *arguments):
    def outcome():
        try:
            return function(*arguments)
        except BaseException as error:
            return type(error).__name__

    return [outcome() for _ in range(times)]


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("library", "side", "third", "refused"),
    [
        ("pybreaker", 0, "CircuitBreakerError", "CircuitBreakerError"),
        ("pybreaker", 1, "HTTPError", "CircuitOpenError"),
        ("circuitbreaker", 0, "HTTPError", None),
        ("circuitbreaker", 1, "HTTPError", None),
    ],
)
def test_before_and_after(load, upstream, library, side, third, refused):
    rate = load(blocks("moving.md", f"From {library}")[side]).rate
    upstream.answer(200, {"EUR": 1.1})
    assert outcomes(rate, 4, upstream.url, "XXX") == ["KeyError"] * 4
    assert rate(upstream.url, "EUR") == 1.1
    upstream.answer(500)
    assert outcomes(rate, 4, upstream.url, "EUR") == ["HTTPError", "HTTPError", third, refused]
    assert upstream.hits == 5 + 3


def test_the_defaults():
    old, ours = pybreaker.CircuitBreaker(), Policy()
    assert (old.fail_max, old.reset_timeout, old.success_threshold) == (5, 60, 1)
    assert inspect.signature(type(old)).parameters["throw_new_error_on_trip"].default is True
    other = circuitbreaker.CircuitBreaker
    assert (other.FAILURE_THRESHOLD, other.RECOVERY_TIMEOUT) == (5, 30)
    assert (ours.reset_timeout, ours.backoff, ours.max_reset_timeout) == (5, 2, 60)
    assert (ours.failure_threshold, ours.success_threshold) == ("auto", 1)


def test_ignore_takes_no_mix_of_types_and_predicates(breakers):
    mix = [KeyError, lambda error: isinstance(error, Down)]
    assert not pybreaker.CircuitBreaker(exclude=mix).is_system_error(Down())
    with pytest.raises(ConfigError):
        breakers.get("rates", ignore=mix)


def test_opening_and_closing_by_hand(breakers, clock):
    old = pybreaker.CircuitBreaker(reset_timeout=0)
    old.open()
    with old.calling():
        assert old.current_state == "half-open"
    ours = breakers.get("rates")
    breakers.control.force_open("rates")
    clock.advance("1h")
    assert isinstance(rejection(ours), CircuitOpenError)
    breakers.control.release("rates")
    fail(ours, 5)
    breakers.close()
    assert state(ours) == "open"
    breakers.control.reset("rates")
    assert state(ours) == "closed"


def test_closing_after_opening_needs_a_release_too(breakers):
    breakers.control.force_open(breakers.get("rates").name)
    breakers.control.reset("rates")
    assert state(breakers.get("rates")) == "open"
    breakers.control.release("rates")
    assert state(breakers.get("rates")) == "closed"


def test_the_counters_agree(breakers):
    first, second = pybreaker.CircuitBreaker(), circuitbreaker.CircuitBreaker()
    calls = [wrap(lambda work: work()) for wrap in (first, second, breakers.protect("rates"))]
    for work in [boom, boom, int, *[boom] * 7]:
        for call in calls:
            outcomes(call, 1, work)
        run = breakers.get("rates").status().consecutive_failures
        assert first.fail_counter == second.failure_count == run
    assert breakers.control.status("rates").consecutive_failures == run == 5


def test_the_time_left_until_a_probe(breakers, clock):
    breaker = breakers.get("rates")
    assert breaker.status().retry_after is None
    fail(breaker, 5)
    clock.advance(2)
    assert breaker.status().retry_after == 3
    clock.advance(10)
    assert breaker.status().retry_after == 0
    fail(breaker)
    assert breaker.status().consecutive_failures == 6
    breakers.control.reset("rates")
    assert breaker.status().consecutive_failures == 0


def test_a_success_sends_no_event(breakers, events):
    succeed(breakers.get("rates"))
    assert events == []


def test_pybreaker_holds_its_lock_through_a_call_and_we_do_not(breakers):
    old, work = pybreaker.CircuitBreaker(), Blocked()
    with ThreadPoolExecutor(3) as pool:
        try:
            pool.submit(old.call, work)
            eventually(lambda: work.entered)
            assert not old._lock.acquire(blocking=False)
        finally:
            work.gate.set()
        ours, together = breakers.get("rates"), threading.Barrier(2, timeout=60)
        calls = [pool.submit(ours.call, together.wait) for _ in range(2)]
        assert sorted(call.result() for call in calls) == [0, 1]


def test_only_we_see_a_coroutines_error(breakers):
    async def rate():
        raise Down

    old = pybreaker.CircuitBreaker(fail_max=1)
    for protect in old, breakers.protect("rates", failure_threshold=1):
        with pytest.raises(Down):
            asyncio.run(protect(rate)())
    assert (old.current_state, state(breakers.get("rates"))) == ("closed", "open")


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_only_pybreaker_counts_an_exit(breakers, error):
    old, ours = pybreaker.CircuitBreaker(), breakers.get("rates")
    for breaker in old, ours:
        with pytest.raises(error):
            breaker.call(throw, error)
    assert (old.fail_counter, ours.status().failures) == (1, 0)


def test_bare_decorators_names(breakers):
    circuitbreaker.circuit(boom)
    breakers.protect(boom)
    assert "boom" in [each.name for each in circuitbreaker.CircuitBreakerMonitor.get_circuits()]
    assert [each.name for each in breakers.control.statuses()] == ["tests.support.calls.boom"]


def test_a_predicates_arguments_and_the_status(breakers):
    seen, error = [], Down("no")

    def counts(*arguments):
        seen.append(arguments)
        return True

    old = circuitbreaker.CircuitBreaker(1, expected_exception=counts)
    ours = breakers.get("rates", failure_threshold=1, failures=counts)
    fail(old, error=error)
    fail(ours, error=error)
    assert seen == [(Down, error), (error,)]
    assert (old.state, old.last_failure) == ("open", error)
    status = ours.status()
    assert (status.state, status.retry_after, status.last_error) == ("open", 5, "Down")


def test_only_we_limit_probes(breakers, clock, monkeypatch):
    monkeypatch.setattr(circuitbreaker, "monotonic", clock.monotonic)
    old = circuitbreaker.CircuitBreaker(1)
    ours = breakers.get("rates", failure_threshold=1)
    fail(old)
    fail(ours)
    clock.advance(31)
    state_within = old(lambda: old.state)
    assert old(state_within)() == "half_open"  # A second call, while the first has not ended.
    with ours, ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(ours.acquire).exception(), CircuitOpenError)


def test_only_we_refuse_in_call_and_with(breakers):
    old, ours = circuitbreaker.CircuitBreaker(1), breakers.get("rates", failure_threshold=1)
    fail(old, 2)
    assert (old.opened, old.call(str, "ran")) == (True, "ran")
    fail(ours)
    assert outcomes(ours.call, 1, str) == outcomes(succeed, 1, ours) == ["CircuitOpenError"]


def test_only_we_share_a_circuit_by_name(breakers):
    for protect, second in (circuitbreaker.circuit, ""), (breakers.protect, "CircuitOpenError"):
        failing = protect(name="rates", failure_threshold=1)(boom)
        healthy = protect(name="rates", failure_threshold=1)(lambda: "")
        assert outcomes(failing, 1) + outcomes(healthy, 1) == ["Down", second]


@pytest.fixture
def opens(breakers, clock, monkeypatch):
    """Put the same errors through pybreaker, circuitbreaker and ours, and say which opened."""
    monkeypatch.setattr(circuitbreaker, "monotonic", clock.monotonic)

    def run(errors, gap=0, **options):
        first = pybreaker.CircuitBreaker(2, exclude=[KeyError])
        second = circuitbreaker.CircuitBreaker(2, expected_exception=[Down, requests.HTTPError])
        ours = breakers.get("rates", failure_threshold=2, ignore=[KeyError], **options)
        for error in errors:
            clock.advance(gap)
            for breaker in first, second, ours:
                with suppress(Exception):
                    breaker.call(throw, error) if error else breaker.call(str)
        return [each == "open" for each in (first.current_state, second.state, state(ours))]

    return run


def test_an_ignored_error_ends_only_their_run(opens):
    assert opens([Down, KeyError, Down]) == [False, False, True]


def test_only_they_count_a_404(opens, upstream):
    upstream.answer(404)
    error = requests.HTTPError(response=requests.get(upstream.url, timeout=30))
    assert opens([error, error]) == [True, True, False]


@pytest.mark.parametrize(("options", "ours"), [({}, True), ({"failure_rate": None}, False)])
def test_only_we_open_on_a_share(opens, options, ours):
    assert opens([None, Down] * 10, **options) == [False, False, ours]


def test_only_they_add_up_failures_far_apart(opens):
    assert opens([Down, Down], gap=61) == [True, True, False]


@pytest.mark.parametrize(
    ("options", "second"), [({}, 5), ({"reset_timeout": 5}, 10), ({"backoff": 1}, 5)]
)
def test_a_cool_down_that_is_set_grows_unless_it_is_fixed(breakers, clock, options, second):
    ours = breakers.get("rates", failure_threshold=1, jitter=0, **options)
    fail(ours)
    clock.advance(5)
    fail(ours)
    assert rejection(ours).retry_after == second


@pytest.mark.parametrize("old", ["@old_breaker", "@circuit(10)"])
def test_a_trial_in_shadow_mode(load, upstream, breakers, old):
    [source] = blocks("moving.md", "Try it in shadow mode")
    trial = load("from circuitbreaker import circuit\n" + source.replace("@old_breaker", old))
    upstream.answer(500)
    seen = outcomes(trial.rate, 12, upstream.url, "EUR")
    assert (set(seen), upstream.hits) == ({"HTTPError", "CircuitBreakerError"}, 10)
    status = breakers.control.status("rates")
    assert (status.state, status.rejections, status.shadow_rejections) == ("open", 0, 5)
    assert "open" in [entry.action for entry in breakers.control.history("rates")]
    trial.end_trial()
    assert isinstance(rejection(breakers.get("rates")), CircuitOpenError)
