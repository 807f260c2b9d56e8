import pytest

from tests.support.calls import Down, fail, rejection, state, succeed


def slow(breaker, clock, seconds, times=1):
    for _ in range(times):
        with breaker:
            clock.advance(seconds)


def test_a_number_of_failures_is_taken_literally_however_busy(breakers):
    breaker = breakers.get("a", failure_threshold=3)
    succeed(breaker, 100)
    fail(breaker, 2)
    assert state(breaker) == "closed"
    fail(breaker)
    assert "3 failures in a row" in str(rejection(breaker))


def test_an_ignored_outcome_does_not_end_the_run(breakers):
    breaker = breakers.get("a", failure_threshold=2, ignore=KeyError)
    fail(breaker)
    fail(breaker, error=KeyError())
    assert state(breaker) == "closed"
    fail(breaker)
    assert state(breaker) == "open"


def test_a_success_ends_the_run(breakers):
    breaker = breakers.get("a", failure_threshold=2)
    fail(breaker)
    succeed(breaker)
    fail(breaker)
    assert state(breaker) == "closed"


@pytest.mark.parametrize(("gap", "expected"), [(60, "open"), (61, "closed")])
def test_a_quiet_gap_longer_than_the_window_ends_the_run(breakers, clock, gap, expected):
    breaker = breakers.get("a", failure_threshold=2)
    fail(breaker)
    clock.advance(gap)
    fail(breaker)
    assert state(breaker) == expected


def test_time_inside_a_slow_failure_is_no_gap(breakers, clock):
    breaker = breakers.get("a", failure_threshold=2)
    for _ in range(2):
        with pytest.raises(Down), breaker:
            clock.advance(90)
            raise Down
    assert state(breaker) == "open"


@pytest.mark.parametrize(("successes", "expected"), [(19, "open"), (20, "closed")])
def test_auto_opens_on_five_at_once_only_when_not_busy(breakers, successes, expected):
    breaker = breakers.get("a")
    succeed(breaker, successes)
    fail(breaker, 4)
    assert state(breaker) == "closed"
    fail(breaker)
    assert state(breaker) == expected


def test_a_busy_run_must_last_a_second(breakers, clock):
    breaker = breakers.get("a")
    succeed(breaker, 50)
    clock.advance(5)  # The run is timed from its first failure, not from the last success.
    fail(breaker, 5)
    clock.advance(0.75)
    fail(breaker)
    assert state(breaker) == "closed"
    clock.advance(0.25)
    fail(breaker)
    assert state(breaker) == "open"


def test_a_run_of_slow_failures_is_timed_from_the_last_success(breakers, clock):
    breaker = breakers.get("a")
    permits = [breaker.acquire() for _ in range(5)]
    clock.advance(3)
    succeed(breaker, 50)
    for permit in permits:
        permit.failure()
    assert state(breaker) == "closed"


def test_a_busy_breaker_holds_its_rules_just_after_closing(breakers, clock):
    breaker = breakers.get("a")
    fail(breaker, 5)
    for _ in range(20):
        rejection(breaker)  # Refused calls make it busy.
    clock.advance(5)
    slow(breaker, clock, 2)  # The hold is twice this probe.
    fail(breaker, 30)
    clock.advance(3.5)
    fail(breaker)
    assert state(breaker) == "closed"
    clock.advance(0.5)
    fail(breaker)
    assert state(breaker) == "open"


@pytest.mark.parametrize("order", [(fail, succeed), (succeed, fail)])
def test_the_rate_is_judged_by_the_call_that_fills_the_window(breakers, order):
    breaker = breakers.get("a")
    for call in (order * 10)[:-1]:
        call(breaker)
    assert state(breaker) == "closed"
    order[-1](breaker)
    assert "10 of 20 calls failed in 1m" in str(rejection(breaker))


def test_the_last_ten_seconds_show_a_brownout_that_the_window_hides(breakers, clock):
    breaker = breakers.get("a", failure_threshold=None)
    succeed(breaker, 1000)
    clock.advance(11)
    succeed(breaker, 50)
    fail(breaker, 49)
    assert state(breaker) == "closed"
    fail(breaker)
    assert "50 of 100 calls failed in 10s" in str(rejection(breaker))


def test_old_successes_leaving_do_not_open_it_on_a_success(breakers, clock):
    breaker = breakers.get("a", failure_threshold=None)
    succeed(breaker, 100)
    clock.advance(30)
    fail(breaker, 30)
    clock.advance(31)
    succeed(breaker)
    assert state(breaker) == "closed"


def test_successes_count_when_they_happened_not_when_they_were_folded(breakers, clock):
    breaker = breakers.get("a")
    succeed(breaker, 50)
    clock.advance(61)
    assert breaker.status().calls == 0


@pytest.mark.parametrize(("gap", "expected"), [(29, "open"), (31, "closed")])
def test_the_budget_counts_failures_in_the_window(breakers, clock, gap, expected):
    breaker = breakers.get("a", failure_budget=3)
    fail(breaker)
    for _ in range(2):
        succeed(breaker, 30)
        clock.advance(gap)
        fail(breaker)
    assert state(breaker) == expected


def test_slow_successes_open_it_at_once(breakers, clock):
    nap = breakers.protect("a", slow_call="100ms", minimum_calls=4)(clock.advance)
    for seconds in (0, 0, 0, 0.125, 0.125, 0.125):
        nap(seconds)
    assert "3 of 6 calls in 1m took over 0.1s" in str(rejection(breakers.get("a")))


def test_a_slow_probe_has_not_shown_a_recovery(breakers, clock):
    breaker = breakers.get("a", slow_call=1, minimum_calls=1)
    slow(breaker, clock, 2)
    clock.advance(5)
    slow(breaker, clock, 2)
    assert "the probe was slow" in str(rejection(breaker))


def test_none_turns_a_rule_off(breakers, clock):
    breaker = breakers.get(
        "a", failure_threshold=None, failure_rate="off", slow_call=1, slow_call_rate=None
    )
    fail(breaker, 200)
    slow(breaker, clock, 2, times=50)
    assert state(breaker) == "closed"
