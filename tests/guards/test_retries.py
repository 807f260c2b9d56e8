import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from cb_core import CallRetried, CallTimeoutError, CircuitOpenError, ConfigError
from tests.guards.test_timeouts import abandon
from tests.support.calls import Down, boom, eventually, fail


@pytest.fixture(params=["blocking", "async"])
def protect(request, breakers):
    """Protect work that raises or returns each of the outcomes in turn."""

    def protect(outcomes, **options):
        def work():
            outcome = outcomes.pop(0)
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome

        async def async_work():
            return work()

        if request.param == "blocking":
            return breakers.protect("a", **options)(work)
        protected = breakers.protect("a", **options)(async_work)
        return lambda: asyncio.run(protected())

    return protect


def pauses(events):
    return [event.delay for event in events if isinstance(event, CallRetried)]


def test_failures_are_retried_after_growing_pauses(breakers, protect, events, clock):
    errors = [Down(n) for n in range(3)]
    assert protect([*errors, "ok"], retries=3, retry_delay=1)() == "ok"
    retried = [(e.error, e.retry) for e in events if isinstance(e, CallRetried)]
    assert retried == list(zip(errors, (1, 2, 3), strict=True))
    for pause, longest in zip(pauses(events), (1, 2, 4), strict=True):
        assert longest / 2 <= pause < longest
    assert clock.monotonic() == pytest.approx(sum(pauses(events)))
    status = breakers.get("a").status()
    assert (status.calls, status.failures, status.retries) == (4, 3, 3)


def test_the_caller_gets_the_last_error_untouched(protect):
    outcomes = [Down(1), last := Down(2), "never"]
    with pytest.raises(Down) as caught:
        protect(outcomes, retries=1)()
    assert (caught.value, last.__context__, outcomes) == (last, None, ["never"])


def test_four_retries_at_a_threshold_of_two_make_two_calls(protect, events, clock):
    outcomes = [Down(1), second := Down(2), "never"]
    with pytest.raises(Down) as caught:
        protect(outcomes, retries=4, failure_threshold=2)()
    assert (caught.value, outcomes) == (second, ["never"])
    assert pauses(events) == [clock.monotonic()]


@pytest.mark.parametrize("outcome", [Down(), "bad"])
def test_a_refused_retry_gives_the_last_outcome_and_no_plain_fallback(
    breakers, protect, clock, outcome
):
    clock.sleep = lambda _: breakers.control.force_open("a")
    call = protect([outcome], retries=1, is_failure=bool, fallback=boom)
    try:
        got = call()
    except Down as error:
        got = error
    assert got is outcome
    assert breakers.get("a").status().retries == 0


def test_only_counted_failures_are_retried(breakers, protect):
    outcomes = [KeyError(), "bad", "good", SystemExit(), "never"]
    call = protect(outcomes, retries=3, ignore=KeyError, is_failure=lambda result: result == "bad")
    with pytest.raises(KeyError):
        call()
    assert call() == "good"
    with pytest.raises(SystemExit):
        call()
    breakers.control.force_open("a")
    with pytest.raises(CircuitOpenError):
        call()
    assert breakers.get("a").status().retries == 1


def test_a_fallback_answers_once_after_the_last_attempt(breakers, protect):
    call = protect([Down(1), Down(2)], retries=1, fallback={Down: str})
    assert (call(), breakers.get("a").status().fallbacks) == ("2", 1)


def test_a_failed_probe_is_not_retried(breakers, protect, clock):
    outcomes = [Down(), "never"]
    call = protect(outcomes, retries=3, failure_threshold=1)
    fail(breakers.get("a"))
    clock.advance(5)
    with pytest.raises(Down):
        call()
    assert outcomes == ["never"]


@pytest.mark.parametrize(("budget", "attempts"), [("20%", 1200), (0, 1010), ("off", 4000)])
def test_the_budget_limits_a_storm(breakers, budget, attempts):
    call = breakers.protect("a", retries=3, retry_delay=0, retry_budget=budget)(boom)
    breakers.control.force_close("a")
    for _ in range(1000):
        with suppress(Down):
            call()
    assert breakers.get("a").status().calls == attempts


def test_a_spent_budget_comes_back(breakers, clock):
    breaker = breakers.get("a", retries=20, retry_delay=0)
    breakers.control.force_close("a")
    for pause, retries in [(0, 20), (0, 20), (10, 40)]:
        clock.advance(pause)
        with suppress(Down):
            breaker.call(boom)
        assert breaker.status().retries == retries


@pytest.mark.parametrize(("header", "least"), [("3", 3), ("junk", 0), ("-1", 0), ("11", None)])
def test_retry_after_is_obeyed_or_ends_the_retries(protect, events, header, least):
    error = Down()
    error.response = SimpleNamespace(status_code=503, headers={"retry-after": header})
    with suppress(Down):
        protect([error, "ok"], retries=1)()
    assert [int(pause) for pause in pauses(events)] == ([] if least is None else [least])


def test_a_slot_is_free_during_the_pause(breakers, protect, clock):
    seen = []
    clock.sleep = lambda _: seen.append(breakers.get("a").status().slots_in_use)
    assert protect([Down(), "ok"], retries=1, max_concurrent=1)() == "ok"
    assert seen == [0]


def test_no_retry_starts_while_an_abandoned_attempt_runs(breakers, blocked):
    breaker = breakers.get("a", timeout="50ms", retries=3, failure_threshold=None)
    abandon(breaker, blocked)
    assert len(blocked.entered) == 1


def test_a_timed_out_attempt_that_has_ended_is_retried(breakers, blocked, clock):
    def end_it(_):
        blocked.gate.set()
        breakers.control.tune("a", timeout=60)
        eventually(lambda: breaker.status().slots_in_use == 0)

    breaker, clock.sleep = breakers.get("a", timeout="50ms", retries=1, max_concurrent=1), end_it
    assert (breaker.call(blocked), breaker.status().retries) == ("late", 1)


def test_each_attempt_of_a_coroutine_has_its_own_deadline(breakers):
    breaker = breakers.get("a", timeout="1ms", retries=2)
    with pytest.raises(CallTimeoutError):
        asyncio.run(breaker.call_async(asyncio.sleep, 60))
    assert breaker.status().timeouts == 3


def test_settings_never_make_work_run_twice_without_the_codes_leave(make_registry):
    breakers = make_registry(defaults={"retries": 1}, breakers={"a": {"retries": 2}})
    for options, calls in [({}, 1), ({"retries": 0}, 4), ({}, 5)]:
        with pytest.raises(Down):
            breakers.get("a", **options).call(boom)
        assert breakers.get("a").status().calls == calls


def test_the_operator_turns_retries_on_and_off(breakers, protect):
    call = protect(["warm", Down(), "ok", Down(), "never"], retries=0)
    call()
    breakers.control.tune("a", retries="1")
    assert call() == "ok"
    breakers.control.tune("a", retries="off")
    with pytest.raises(Down):
        call()


def test_what_cannot_run_again_refuses_retries(breakers):
    breaker = breakers.get("a", retries=1)
    with pytest.raises(ConfigError, match="cannot be run again"), breaker:
        pytest.fail("the block ran")
    with pytest.raises(ConfigError, match="cannot be run again"):
        asyncio.run(breaker.__aenter__())
    with pytest.raises(ConfigError, match="a generator"):
        breakers.protect("a", retries=1)(lambda: (yield))


def test_celerys_time_limit_is_not_retried(protect):
    with pytest.raises(SoftTimeLimitExceeded):
        protect([SoftTimeLimitExceeded(), "again"], retries=1)()
