"""Callers that wait for their turns side by side, on the fake clock."""

import heapq
import types

import pytest

from cb_core import CircuitOpenError, RateLimitedError, RejectedError
from cb_core.features.quotas import keeper
from cb_core.features.quotas.pace import Pace
from cb_core.features.quotas.stock import Stock
from cb_core.stores.base import StoreBusyError
from cb_core.util.event_loops import Waits
from tests.quotas.fleet import Fleet


class Scheduled(Waits):
    @types.coroutine
    def sleep(self, source, seconds):
        yield seconds


def side_by_side(breaker, clock, callers, work=lambda permit: permit.success()):
    """Return for each caller when it ran or was refused, and the refusal's type."""
    began, ends = clock.monotonic(), {}
    due = [(began + n / 1000, n, breaker._site.admit(Scheduled())) for n in range(callers)]
    while due:
        at, number, steps = heapq.heappop(due)
        clock.advance(max(0, at - clock.monotonic()))
        try:
            heapq.heappush(due, (at + steps.send(None), number, steps))
        except StopIteration as admitted:
            ends[number] = at - began, None
            work(admitted.value)
        except RejectedError as error:
            ends[number] = at - began, type(error)
    return [ends[number] for number in range(callers)]


@pytest.mark.parametrize(
    ("limit", "max_wait", "callers", "served"), [("2/3s", 10, 14, 8), ("10/s", 4.5, 100, 50)]
)
def test_they_go_in_order_and_one_whose_turn_is_too_late_is_refused_at_once(
    breakers, clock, limit, max_wait, callers, served
):
    ends = side_by_side(breakers.get("api", rate_limit=limit, max_wait=max_wait), clock, callers)
    assert [kind for _, kind in ends] == [None] * served + [RateLimitedError] * (callers - served)
    assert max(at for at, kind in ends if kind) < 0.11


@pytest.mark.parametrize(("calls", "period"), [(1, 1), (2, 1), (10, 1), (300, 60)])
def test_a_lone_caller_that_may_wait_a_period_is_never_refused(breakers, calls, period):
    breaker = breakers.get("api", rate_limit=f"{calls}/{period}s", max_wait=period)
    assert [breaker.call(int) for _ in range(4 * calls)] == [0] * 4 * calls


@pytest.mark.parametrize("how", ["by failures", "by an operator"])
def test_none_runs_once_the_circuit_has_opened(breakers, clock, how):
    breaker = breakers.get("api", rate_limit="1/2s", max_wait="30s", failure_threshold=2)
    ran = []

    def work(permit):
        ran.append(permit)
        permit.failure() if how == "by failures" else permit.success()
        if len(ran) == 2 and how == "by an operator":
            breakers.control.force_open("api")

    ends = side_by_side(breaker, clock, 3, work)
    assert [kind for _, kind in ends] == [None, None, CircuitOpenError]


def test_a_long_period_does_not_lengthen_the_wait(breakers, clock):
    breaker = breakers.get("api", rate_limit="300/d", max_wait="1s")
    for _ in range(300):
        breaker.call(int)
    clock.advance(86390)  # The next turn is at least 10 s away.
    began = clock.monotonic()
    pytest.raises(RateLimitedError, breaker.call, int)
    assert clock.monotonic() - began < 1.2


def test_under_auto_a_burst_is_not_refused_before_it_has_asked_for_the_unused_turns():
    stock = Stock("api", "worker", 1, "auto", None)
    stock.ledger.pace = Pace(hit_at=99, paused_until=100, resumed_at=100, start=50, ceiling=52)
    stock.waiting = [101 + n / 1000 for n in range(50)]
    assert stock.turn_in_line(101, stock.waiting[8], 0) <= 101
    assert stock.turn_in_line(101, stock.waiting[49], 0) > 101.5


def test_while_another_program_locks_the_store_each_worker_keeps_its_share(monkeypatch):
    def locked(pages, expected=None):
        raise StoreBusyError("it is locked")

    fleet = Fleet("20/s", 2).run(15, [20, 20])
    monkeypatch.setattr(keeper, "_PATIENCE", 1e-9)
    monkeypatch.setattr(fleet.store, "write_pages", locked)
    assert 15 * 10 < len(fleet.run(20, [20, 20]).run(10, [20, 20]).sent) < 23 * 10
