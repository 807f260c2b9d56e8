"""What a breaker's state leaves to the fast path must not change what the circuit does."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest

from cb_core import LoadShedError, RejectedError, StateChanged, features, priority
from cb_core.circuit.counts import quantile
from cb_core.circuit.machine import Refusal
from cb_core.worker.state import BreakerState
from cb_core.worker.wiring import Feature
from tests.support.calls import Down, boom, eventually, fail, succeed

POLICIES = [
    {},
    {"failure_threshold": 2},
    {"failure_threshold": 1},
    {"failure_rate": 0.3, "failure_threshold": None, "minimum_calls": 5},
    {"failure_budget": 150},
]


def play(breakers, clock, policy, seed):
    """Return the number of the call at which the circuit opened, and the counts by then."""
    draw, opened = random.Random(seed), []
    breakers.subscribe(lambda event: isinstance(event, StateChanged) and opened.append(event))
    call = breakers.protect("a", **policy)(lambda fails: fails and boom())
    failed = False
    for number in range(6000):
        clock.advance(2**-10)  # Exact, so that both plays see the same intervals.
        # A calm start, lone failures that grow more frequent, and in the end any.
        may_fail = number > 400 and (number > 3000 or not failed)
        failed = may_fail and draw.random() < number / 3500
        with suppress(Down):
            call(failed)
        if opened:
            break
    status = breakers.get("a").status()
    return number, opened[0].reason, status.calls, status.failures


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_buffered_failures_open_the_circuit_at_the_same_call(make_registry, clock, policy, seed):
    buffered = play(make_registry(), clock, policy, seed)
    with mock.patch.object(BreakerState, "_buffer_failure", return_value=False):
        assert buffered == play(make_registry(), clock, policy, seed)


def test_a_lone_failure_on_a_busy_breaker_is_buffered_and_still_reported(breakers, events):
    breaker = breakers.get("a")
    fail(breaker)  # The first is sent to the store at once.
    succeed(breaker, 200)
    breaker.status()
    succeed(breaker)
    fail(breaker)
    assert (len(breaker._site.ref.fast_path.failures), len(events)) == (1, 2)
    assert breaker.status().failures == 2


@pytest.fixture
def quiet(make_registry, tmp_path):
    """A registry on a real store, whose breaker "a" is past a process's first calls."""
    breakers = make_registry(f"sqlite:///{tmp_path}/store.db")
    succeed(breakers.get("a"), 5)
    return breakers


def next_call_is_fast(breakers, clock):
    """Let two seconds pass, and the sync thread finish a round."""
    worker = breakers._worker()
    clock.advance(2)
    renew = mock.Mock(wraps=worker.table.renew_fast_paths)
    with mock.patch.object(worker.sync, "after_round", [renew]):
        eventually(lambda: worker.sync.hurry() or renew.call_count >= 2)
    return clock.monotonic() < worker.states["a"].fast_path.plain_until


@mock.patch("cb_core.worker.ambient.blocks_are_used", False)
def test_the_sync_keeps_a_quiet_breakers_fast_path_open_until_a_switch(quiet, clock, make_registry):
    assert next_call_is_fast(quiet, clock)
    make_registry(quiet._arguments["store"]).control.force_open("a")
    assert not next_call_is_fast(quiet, clock)
    with pytest.raises(RejectedError):
        succeed(quiet.get("a"))


@mock.patch("cb_core.worker.ambient.blocks_are_used", False)
def test_it_does_not_outlast_a_timed_switch(quiet, clock):
    quiet.control.force_close("a", duration=3)
    succeed(quiet.get("a"))
    assert next_call_is_fast(quiet, clock)
    assert not next_call_is_fast(quiet, clock)


@mock.patch("cb_core.worker.ambient.blocks_are_used", False)
def test_it_does_not_hide_a_quiet_breakers_priorities(quiet, clock):
    with priority("low"):
        assert not next_call_is_fast(quiet, clock)


def test_a_busy_registry_does_not_hold_up_another(make_registry):
    busy, other = make_registry(), make_registry()
    with ThreadPoolExecutor(1) as threads, busy._worker().locked():
        threads.submit(fail, other.get("a")).result(30)
    assert other.get("a").status().failures == 1


class SlowGate(Feature):
    """A whole feature: it refuses the calls of a breaker that has had a slow one."""

    def __init__(self, worker):
        super().__init__(worker)
        worker.context.gates.append(self)

    def applies(self, names, latency, now):
        return True

    def refusal(self, names, latency, permit, sampler):
        is_slow = (quantile(latency.all(), 1) or 0) > 1
        return Refusal("it is slow", kind="shed") if is_slow else None


def test_a_feature_joins_through_one_list(make_registry, clock, monkeypatch):
    monkeypatch.setitem(sys.modules, "slow_gate", SimpleNamespace(FEATURE=SlowGate))
    monkeypatch.setattr(features, "MODULES", [*features.MODULES, "slow_gate"])
    breaker = make_registry().get("a", max_concurrent=1)
    breaker.call(clock.advance, 0.5)
    with breaker:
        clock.advance(2)
    with pytest.raises(LoadShedError, match="it is slow"):
        succeed(breaker)
    assert (breaker.status().shed, breaker.status().slots_in_use) == (1, 0)
