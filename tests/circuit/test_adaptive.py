"""Adaptive control as a pure function."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cb_core.features.adaptive.limit import Cause, Limit, Load, Usual, decide, during_outage
from cb_core.features.adaptive.limiter import LimitRecord
from cb_core.fleet import codec
from cb_core.worker.ambient import Priority

CALM = Limit(Usual(calls=6000, latency=0.1, spread=0.2, mean=0.1, longest=0.2, rate=100))


def load(good=0, latency=0.1, *, late=0, failed=0, offered=100, **more):
    made = Load(offered=offered, **more)
    made.count([latency] * round(good), [latency] * round(late), round(failed))
    return made


def play(limit, seconds, answer):
    """`answer` gives a second's load from the calls that are let through, of 100."""
    waited, elapsed = Load(), 0
    for _ in range(seconds):
        waited.add(answer(100 * limit.share))
        elapsed += 1
        if decided := decide(limit, waited, elapsed):
            limit, waited, elapsed = decided, Load(), 0
    return limit


def test_nothing_is_limited_before_the_usual_is_known():
    limit = play(Limit(), 1, lambda _: load(10))
    assert play(limit, 1, lambda _: load(9, 9.0)).cause is Cause.NONE


@pytest.mark.parametrize("harmless", [load(100, 0.3), load(70, failed=30), load(900, offered=900)])
def test_a_harmless_change_is_never_limited_and_becomes_usual(harmless):
    limit = CALM
    for _ in range(100):
        limit = decide(limit, harmless, 30)
        assert limit.cause is Cause.NONE
    assert limit.usual.latency == pytest.approx(harmless.latency, rel=0.05)
    assert limit.usual.errors == pytest.approx(harmless.error_share, abs=0.02)


def test_a_queue_is_held_near_its_capacity_and_is_not_learned():
    queue, shares = [0.0], []

    def answer(calls):
        served = min(40, queue[0] + calls)
        queue[0] += calls - served
        shares.append(served / 40)
        return load(served, 0.1 + queue[0] / 40)

    limit = play(CALM, 120, answer)
    assert sum(shares) / len(shares) > 0.9 and queue[0] < 40
    assert limit.usual == CALM.usual
    assert play(limit, 10, load).cause is Cause.NONE


def test_it_says_why_in_plain_words():
    limit = decide(CALM, load(80, 1.9), 1)
    assert limit.reason == "replies take 1.9 s, usually 0.1 s"
    assert 0.3 < limit.share < 0.6


@pytest.mark.parametrize(
    ("times", "on_a_loop", "refuses"), [(40, 0, True), (40, 100, False), (6, 0, False)]
)
def test_slowness_at_any_load_is_refused_only_if_it_ties_up_workers(times, on_a_loop, refuses):
    limit = play(CALM, 200, lambda calls: load(calls, 0.1 * times, on_a_loop=on_a_loop))
    assert limit.share < 0.1 if refuses else limit.share == 1
    assert play(limit, 12, load).cause is Cause.NONE


def test_slowness_without_errors_becomes_usual_in_the_end():
    limit = play(CALM, 800, lambda calls: load(calls, 4.0))
    assert limit.usual.latency == 0.1
    assert play(limit, 3000, lambda calls: load(calls, 4.0)).cause is Cause.NONE


def test_a_quota_is_used_up_and_most_calls_succeed():
    limit = play(CALM, 30, lambda calls: load(min(calls, 20), failed=max(0, calls - 20)))
    assert 0.2 < limit.share < 0.4
    assert limit.reason == "80% of calls failed with more, usually 0%"
    assert play(limit, 3, load).cause is Cause.NONE


def test_errors_that_do_not_depend_on_load_are_let_through():
    shares = []
    play(CALM, 120, lambda calls: shares.append(calls) or load(0.25 * calls, failed=0.75 * calls))
    assert sum(shares) / len(shares) > 95


def test_one_hung_call_begins_a_limit_that_the_next_good_ones_end():
    limit = decide(CALM, load(0, 10.0, late=1, offered=1), 10)
    assert limit.share < 0.5
    assert decide(limit, load(3), 1).cause is Cause.NONE
    quiet = CALM._replace(usual=CALM.usual._replace(rate=0.01))
    assert not (decide(quiet, load(0, 10.0, late=1, offered=1), 100) or quiet).cause


@pytest.mark.parametrize(
    ("rate", "expected"), [(90, [0.5, 1, 1]), (50, [0, 0.5, 1]), (5, [0, 0, 0.25])]
)
def test_low_calls_are_refused_first_and_critical_ones_last(rate, expected):
    limit = CALM._replace(cause=Cause.LATENCY, rate=rate, offered=100, low=0.2, critical=0.2)
    assert [limit.share_for(level) for level in Priority] == pytest.approx(expected)


durations = st.lists(st.sampled_from([0, 1e-6, 0.05, 0.1, 0.9, 30, 1e5]), max_size=3)
stretches = st.tuples(
    durations, durations, *[st.sampled_from([0, 1, 7, 40])] * 3, st.sampled_from([0.05, 1, 20, 1e6])
)


@given(st.sampled_from([Limit(), CALM]), st.lists(stretches, max_size=12))
def test_whatever_it_is_shown_it_gives_a_share_that_survives_the_store(limit, steps):
    for good, late, times, failed, offered, seconds in steps:
        shown = Load(offered=offered)
        shown.count(good * times, late * times, failed)
        limit = decide(limit, shown, seconds) or during_outage(limit)
        assert 0 <= limit.admitted <= limit.share <= 1 and limit.running >= 1
        assert all(map(math.isfinite, (*limit.usual, *limit[2:])))
        assert bool(limit.reason) == (limit.admitted < 1)
        stored = codec.dump(codec.write(LimitRecord("a", limit, 1, False, "w", 1, 1)))
        assert LimitRecord.read(codec.load(stored), 0).limit == limit


@pytest.mark.parametrize(
    "damaged", [{"limit": 1}, {"limit": {"rate": "x"}}, {"limit": {"cause": "latency"}}]
)
def test_a_damaged_record_limits_nothing(damaged):
    assert LimitRecord.read(damaged, 0).limit == Limit()
