"""Callers that wait for their turns side by side, on the fake clock."""

import heapq
import types

import pytest

from cb_core import CircuitOpenError, RateLimitedError, RejectedError
from cb_core.util.event_loops import Waits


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
