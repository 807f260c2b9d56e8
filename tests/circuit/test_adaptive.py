"""The rule of adaptive control, as a pure function."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cb_core.features.adaptive.fleet import FleetLimit
from cb_core.features.adaptive.limit import Limit, Load, decide
from cb_core.fleet import codec

CALM = Limit(usual=0.1)


def load(good, latency=0.1, *, failed=0, after=0.0, refused=0):
    made = Load.of([latency] * good, [after] * failed)
    return made._replace(admitted=good + failed, refused=refused)


def play(limit, *latencies, refused=0, workers=1):
    """Judge a step of 10 s for each latency, at 100 replies a second."""
    for latency in latencies:
        limit = decide(limit, load(1000, latency, refused=refused), 10, workers)
    return limit


@pytest.fixture
def testing():
    return play(CALM, 0.5, 1, 2)


def test_the_first_twenty_calls_say_what_is_usual():
    assert decide(Limit(), load(19, 3.0), 60) is None
    assert decide(Limit(), load(20, 3.0), 60) == Limit(usual=3.0)


def test_a_step_up_in_latency_is_never_limited_and_becomes_usual():
    limit = play(CALM, 1.5)  # The step that the change falls in has both kinds of calls.
    for _ in range(100):
        limit = play(limit, 4.0)
        assert not limit.at_once
    assert limit == Limit(usual=pytest.approx(4.0, rel=0.01))


def test_latency_that_keeps_rising_is_tested_with_a_quarter_fewer_calls(testing):
    assert (testing.at_once, testing.has_helped) == (0.75 * 200, False)


def test_a_few_calls_at_once_are_not_tested_for_being_slow():
    limit = CALM
    for latency in (0.5, 1, 2, 4, 8):
        limit = decide(limit, load(20, latency), 20)
        assert not limit.at_once


def test_a_test_that_does_not_help_ends_after_two_steps(testing):
    assert play(testing, 2, refused=300).is_refusing
    ended = play(testing, 2, 2, refused=300)
    assert (ended.at_once, ended.admitted) == (0, 1)
    assert not play(ended, *[2] * 20).at_once


def test_quicker_replies_are_no_help_if_nothing_was_refused(testing):
    assert not play(testing, 1.2, 1.2).at_once


def test_while_it_helps_it_cuts_down_to_the_aim_and_does_not_learn_the_queue(testing):
    limit = testing
    for _ in range(50):
        limit = play(limit, limit.at_once / 100, refused=1500)
    assert 0.7 * limit.aim < limit.latency < 1.2 * limit.aim
    assert (limit.usual, limit.admitted) == (testing.usual, 0.4)


def test_it_says_why_in_plain_words():
    limit = Limit(usual=0.1, latency=1.9, admitted=0.4)
    assert limit.reason == "replies take 1.9 s, usually 0.1 s"
    assert limit._replace(quick_steps=1).reason.startswith("replies are quick again")
    assert CALM.reason == ""


def test_it_ends_after_four_steps_with_nothing_to_refuse(testing):
    assert play(testing, 0.1, 0.1, 0.1).at_once
    assert play(testing, 0.1, 0.1, 0.1, 0.1) == Limit(testing.usual)


def test_it_ends_after_a_minute_without_calls(testing):
    assert decide(testing, Load(), 50) is None
    assert decide(testing, Load(), 80) == Limit(testing.usual)


def test_timeouts_begin_a_test_at_once_and_keep_the_aim_under_them():
    limit = decide(CALM, load(20, 0.3, failed=20, after=0.6), 1)
    assert (limit.at_once, limit.aim) == pytest.approx((9, 0.3))


def test_a_few_calls_at_once_are_tested_only_if_they_keep_timing_out():
    timeouts = load(0, failed=5, after=1.0)
    once = decide(CALM, timeouts, 1)
    assert not once.at_once and not decide(play(once, 0.1), timeouts, 1).at_once
    assert decide(once, timeouts, 1).at_once


def test_errors_that_take_as_long_as_successes_are_no_timeouts():
    assert not decide(CALM, load(50, 0.6, failed=50, after=0.6), 1).at_once


def test_timeouts_at_any_load_are_tested_only_once():
    shown, limit, limited = load(60, 0.1, failed=40, after=1.0, refused=20), CALM, []
    for _ in range(20):
        limit = decide(limit, shown, 1)
        limited.append(limit.at_once > 0)
    assert limited == [True] * 2 + [False] * 18


def test_workers_that_run_one_call_each_pause_between_them():
    limit = play(CALM, 0.5, 1, 2, workers=200)
    assert (limit.at_once, limit.pause) == (1, 0.5)
    assert play(limit, 0.1, 0.1, 0.1, refused=100, workers=200).pause == 0


durations = st.lists(st.sampled_from([0, 1e-6, 0.05, 0.1, 0.9, 30, 1e5]), max_size=3)
counts = st.sampled_from([0, 1, 7, 40])
steps = st.tuples(durations, durations, counts, counts, st.sampled_from([0.5, 1, 20, 1e6]))


@given(st.sampled_from([Limit(), CALM]), st.sampled_from([1, 64]), st.lists(steps, max_size=12))
def test_whatever_it_is_shown_a_call_can_run_and_the_limit_survives_the_store(
    limit, workers, shown
):
    for good, failed, times, refused, seconds in shown:
        calls = Load.of(good * times, failed * times)._replace(admitted=times, refused=refused)
        limit = decide(limit, calls, seconds, workers) or limit
        assert all(map(math.isfinite, limit)) and 0 <= limit.admitted <= 1
        assert limit.at_once >= 1 or (limit.at_once, limit.pause, limit.admitted) == (0, 0, 1)
        stored = codec.dump(codec.write(FleetLimit("step", limit)))
        assert FleetLimit.read(codec.load(stored), 0).limit == limit


@pytest.mark.parametrize(
    "stored",
    [
        {"step": "a", "limit": 1},
        {"step": "a", "limit": {"usual": "x"}},
        {"step": "a", "limit": {"usual": 0.1, "admitted": 7}},
        {"id": "a", "limit": {"usual": {"latency": 0.1}, "cause": "latency", "rate": 3}},
    ],
)
def test_a_record_that_cannot_be_read_limits_nothing(stored):
    assert FleetLimit.read(stored, 0) == FleetLimit()
