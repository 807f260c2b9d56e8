import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cb_core import RejectedError, StateChanged
from tests.support.calls import Down, fail, rejection, state, succeed


@pytest.fixture
def half_open(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1)
    fail(breaker)
    clock.advance(5)
    return breaker


def test_reading_the_status_after_the_cool_down_spends_no_probe(half_open):
    assert [state(half_open) for _ in range(3)] == ["half_open"] * 3
    succeed(half_open)
    assert state(half_open) == "closed"


def test_the_cool_down_grows_to_its_cap_and_starts_again_after_closing(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1, backoff=2, max_reset_timeout=61)
    waits = []
    for _ in range(6):
        fail(breaker)
        waits.append(rejection(breaker).retry_after)
        clock.advance(waits[-1])
    assert waits == [5, 10, 20, 40, 61, 61]
    succeed(breaker)
    fail(breaker)
    assert rejection(breaker).retry_after == 5


@pytest.mark.parametrize(
    ("took", "expected"), [(0, [5] * 5), (3, [10, 12, 12, 12, 12]), (25, [10, 20, 40, 60, 60])]
)
def test_by_default_probes_are_as_frequent_as_they_are_cheap(breakers, clock, took, expected):
    breaker, waits = breakers.get("a", failure_threshold=1), []
    fail(breaker)
    for _ in range(5):
        clock.advance(rejection(breaker).retry_after)
        probe = breaker.acquire()
        clock.advance(took)
        probe.failure()
        waits.append(rejection(breaker).retry_after)
    assert waits == expected


def test_a_very_long_outage_does_not_overflow(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1, backoff=100)
    for _ in range(400):
        clock.advance(60)
        fail(breaker)
    assert rejection(breaker).retry_after == 60


def test_the_cap_is_never_below_the_first_cool_down(breakers):
    breaker = breakers.get("a", failure_threshold=1, reset_timeout="5m")
    fail(breaker)
    assert rejection(breaker).retry_after == 300


def test_jitter_only_lengthens(breakers):
    waits = set()
    for number in range(50):
        breaker = breakers.get(f"b{number}", failure_threshold=1, jitter=0.1)
        fail(breaker)
        waits.add(rejection(breaker).retry_after)
    assert len(waits) > 1
    assert 5 <= min(waits) <= max(waits) < 5.5


def test_a_jump_of_the_wall_clock_changes_no_cool_down(make_registry, clock, monkeypatch):
    breakers = make_registry()
    tripped, forced = breakers.get("a", failure_threshold=1), breakers.get("b")
    fail(tripped)
    breakers.control.force_open("b", duration=5)
    monkeypatch.setattr(clock, "time", lambda: time.time() + 3600)
    clock.advance(2)
    assert [rejection(b).retry_after for b in (tripped, forced)] == [3, 3]


def test_of_fifty_callers_one_probes(half_open):
    start, tried, ran = threading.Barrier(50), threading.Barrier(50), []

    def caller(_):
        start.wait(30)
        try:
            with half_open:
                ran.append(True)
                tried.wait(30)
        except RejectedError as error:
            assert error.retry_after > 0
            tried.wait(30)

    with ThreadPoolExecutor(50) as pool:
        list(pool.map(caller, range(50)))
    assert ran == [True]
    assert state(half_open) == "closed"


def test_several_probes_and_several_successes(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1, half_open_max_calls=2, success_threshold=3)
    fail(breaker)
    clock.advance(5)
    first, second = breaker.acquire(), breaker.acquire()
    rejection(breaker)
    first.success()
    second.success()
    assert state(breaker) == "half_open"
    succeed(breaker)
    assert state(breaker) == "closed"


def test_a_hung_probes_lease_expires(half_open, clock):
    hung = half_open.acquire()
    clock.advance(29)
    rejection(half_open)
    clock.advance(1)
    second = half_open.acquire()
    hung.failure()
    assert state(half_open) == "half_open"
    second.success()
    assert state(half_open) == "closed"


@pytest.mark.parametrize(("newer_failed", "expected"), [(False, "closed"), (True, "open")])
def test_a_late_probes_success_counts_unless_a_newer_one_failed(
    half_open, clock, newer_failed, expected
):
    late = half_open.acquire()
    clock.advance(30)
    newer = half_open.acquire()
    if newer_failed:
        newer.failure()
    late.success()
    assert state(half_open) == expected


def test_an_ignored_probe_frees_its_slot(breakers, half_open):
    fail(breakers.get("a", ignore=KeyError), error=KeyError())
    assert state(half_open) == "half_open"
    succeed(half_open)


def test_a_cancelled_probe_frees_its_slot(half_open):
    async def main():
        task = asyncio.create_task(half_open.call_async(asyncio.Event().wait))
        await asyncio.sleep(0)
        rejection(half_open)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert state(half_open) == "half_open"
    succeed(half_open)


def test_a_predicates_bug_is_logged_and_frees_the_slot(breakers, half_open, caplog):
    assert breakers.get("a", is_failure=lambda _: 1 / 0).call(lambda: "result") == "result"
    fail(breakers.get("a", failures=lambda _: 1 / 0))
    assert caplog.text.count("ZeroDivisionError at " + __file__) == 2
    assert state(half_open) == "half_open"
    succeed(half_open)


def test_late_outcomes_from_before_the_trip_move_nothing(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1)
    early = [breaker.acquire() for _ in range(3)]
    fail(breaker)
    early[0].success()
    assert state(breaker) == "open"
    clock.advance(5)
    early[1].success()
    assert state(breaker) == "half_open"
    succeed(breaker)
    early[2].failure()
    assert state(breaker) == "closed"
    assert breaker.status().calls == 5


def test_a_decorated_call_that_outlives_the_trip_is_counted_and_moves_nothing(breakers):
    breaker = breakers.get("a", failure_threshold=1)
    succeed(breaker)
    breakers.protect("a")(lambda: fail(breaker))()
    assert (state(breaker), breaker.status().calls) == ("open", 3)


def test_a_call_site_can_decline_to_be_the_probe(breakers, half_open):
    rejection(breakers.get("a", probe=False))
    succeed(half_open)
    succeed(breakers.get("a", probe=False))


def test_a_call_inside_a_probe_is_part_of_it(half_open):
    with pytest.raises(Down), half_open, half_open:
        raise Down
    assert rejection(half_open).reason == "it is open (the probe failed)"


def test_a_nested_success_does_not_end_the_probe(half_open):
    with half_open:
        succeed(half_open)
        assert state(half_open) == "half_open"
    assert state(half_open) == "closed"


@pytest.mark.parametrize(("successes", "expected"), [(0, "open"), (1, "closed")])
def test_a_probe_that_hides_only_failures_has_failed(half_open, successes, expected):
    with half_open:
        fail(half_open)
        succeed(half_open, successes)
    assert state(half_open) == expected


def test_traffic_ramps_up_after_closing(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1, ramp_up=8)
    succeed(breaker, 10)  # A new breaker has no ramp.
    fail(breaker)
    clock.advance(5)
    succeed(breaker)
    admitted = []
    for _ in range(5):
        admitted.append(0)
        for _ in range(100):
            with suppress(RejectedError), breaker:
                admitted[-1] += 1
        clock.advance(2)
    assert admitted == pytest.approx([10, 25, 50, 75, 100], abs=1)


def test_each_transition_is_one_event_and_one_log_line(breakers, events, clock, caplog):
    caplog.set_level("INFO", "breakerboard")
    breaker = breakers.get("a", failure_threshold=1)
    fail(breaker)
    rejection(breaker)
    clock.advance(5)
    succeed(breaker, 3)
    changes = [(e.old, e.new, e.retry_after) for e in events if isinstance(e, StateChanged)]
    assert changes == [
        ("closed", "open", 5),
        ("open", "half_open", None),
        ("half_open", "closed", None),
    ]
    assert caplog.messages == [
        "Breaker 'a' opened: a call failed. Next probe in 5.0 s. Last error: Down",
        "Breaker 'a' is half-open: the cool-down ended.",
        "Breaker 'a' closed: the probe succeeded.",
    ]


def test_a_probe_that_turns_its_failure_into_an_ignored_error_has_failed(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1, ignore=KeyError)
    fail(breaker)
    clock.advance(5)
    with pytest.raises(KeyError), breaker:
        fail(breaker)
        raise KeyError
    assert state(breaker) == "open"


def test_a_call_inside_one_that_the_ramp_admitted_is_admitted(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1, ramp_up=60)
    fail(breaker)
    clock.advance(5)
    succeed(breaker)
    with breaker:
        succeed(breaker, 3)
    rejection(breaker)


def test_a_listener_that_is_aborted_gives_the_probe_back(breakers, half_open):
    @breakers.subscribe
    def abort(event):
        if isinstance(event, StateChanged) and event.new == "half_open":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        half_open.call(int)
    succeed(half_open)
    assert state(half_open) == "closed"
