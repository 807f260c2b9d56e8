"""The rules of `worker_share`, on a scoreboard without threads."""

import random
from itertools import count

import pytest

from cb_core.circuit.machine import Refusal
from cb_core.guards import Wait
from cb_core.guards.worker_share import Claim

GOES, WAITS, REFUSED = "goes", "waits", "refused"


class Site:
    def __init__(self, seats, clock):
        self.seats, self.clock, self.claims = seats, clock, {}

    def ask(self, worker, name="a", *, reads=False):
        """Begin a call on a worker, or ask again for the one that waits there."""
        claim = self.claims.get(worker) or Claim.make(self.seats[worker], name)
        self.claims[worker] = claim
        answer = None if claim.start_if_calm(0.5) else claim.decide(0.5, may_be_cut=reads)
        if isinstance(answer, Refusal):
            self.claims.pop(worker).end()
            return REFUSED
        if isinstance(answer, Wait):
            return WAITS
        claim.start()
        return GOES

    def end(self, worker, *, succeeded=True):
        self.claims.pop(worker).end(succeeded=succeeded)

    def learn(self, took=0.05, calls=20, name="a"):
        for _ in range(calls):
            assert self.ask(0, name) == GOES
            self.clock.advance(took)
            self.end(0)
        self.clock.advance(took)

    def hang(self, workers):
        for worker in range(workers):
            assert self.ask(worker) == GOES
            self.clock.advance(0.01)
        self.clock.advance(1.1)


@pytest.fixture
def site(seats, clock):
    return Site(seats(4), clock)


@pytest.mark.parametrize(("is_known", "seconds"), [(True, 1.01), (False, 2.51)])
def test_a_call_past_the_share_waits_until_the_others_are_overdue(site, clock, is_known, seconds):
    site.learn(calls=20 * is_known)
    assert [site.ask(n) for n in range(3)] == [GOES, GOES, WAITS]
    clock.advance(seconds - 0.02)
    assert site.ask(2) == WAITS
    clock.advance(0.02)
    assert [site.ask(2), site.ask(3)] == [REFUSED, REFUSED]


def test_a_hiccup_refuses_nobody(site, clock):
    site.learn()
    assert [site.ask(n) for n in range(3)] == [GOES, GOES, WAITS]
    clock.advance(0.8)
    assert site.ask(2) == WAITS
    site.end(0)
    assert site.ask(2) == GOES


def test_a_dependency_that_keeps_answering_gets_every_worker(site, clock):
    site.learn()
    answers = [site.ask(n) for n in range(4)]
    for turn in range(200):
        clock.advance(0.0125)
        if answers[turn % 4] == GOES:
            site.end(turn % 4)
            answers[turn % 4] = site.ask(turn % 4)
        answers = [site.ask(n) if answer == WAITS else answer for n, answer in enumerate(answers)]
        assert REFUSED not in answers
    assert answers == [GOES] * 4


def test_nor_does_one_that_comes_all_at_once_just_after_a_slow_call(site):
    site.learn(took=1.5, calls=1)
    assert site.ask(0) == GOES
    site.clock.advance(1.5)
    site.end(0)
    site.claims = {n: Claim.make(site.seats[n], "a") for n in range(4)}
    assert [site.ask(n) for n in range(4)].count(GOES) <= 3


def test_a_burst_does_not_get_the_last_worker(site, clock):
    site.learn()
    for worker in range(4):
        site.ask(worker)
        clock.advance(0.01)
    site.end(0)
    assert [site.ask(2), site.ask(3), site.ask(0)] == [GOES, GOES, WAITS]


def test_waiting_alone_earns_no_call_the_last_worker(site, clock):
    site.ask(0)
    clock.advance(0.8)
    site.end(0)
    answers = []
    for worker in range(4):
        clock.advance(0.01)
        answers.append(site.ask(worker))
    assert answers == [GOES, GOES, GOES, WAITS]
    clock.advance(1.5)
    assert site.ask(3) == WAITS
    clock.advance(1.5)
    assert site.ask(3) == REFUSED


def test_a_slowdown_keeps_to_the_share_and_never_becomes_usual(site, clock):
    site.learn()
    for _ in range(500):
        assert [site.ask(0), site.ask(1)] == [GOES, GOES]
        clock.advance(2)
        assert site.ask(2) == REFUSED
        site.end(0)
        site.end(1)


def test_a_harmless_slowdown_does_become_usual(site, clock):
    site.learn()
    site.learn(took=2, calls=40)
    assert [site.ask(0), site.ask(1)] == [GOES, GOES]
    clock.advance(2)
    assert site.ask(2) != REFUSED


def test_a_slow_start_is_soon_forgotten(site):
    site.learn(took=4, calls=5)
    site.learn(calls=60)
    site.hang(2)
    assert site.ask(2) == REFUSED


def test_timeouts_at_the_start_do_not_become_usual(site, clock):
    for _ in range(20):
        site.ask(0)
        clock.advance(60)
        site.end(0, succeeded=False)
    site.hang(2)
    clock.advance(1.5)
    assert site.ask(2) == REFUSED


def test_long_calls_are_not_made_to_wait_for_each_other(site, clock):
    site.learn(took=20)
    assert [site.ask(n) for n in range(4)] == [GOES] * 4


def test_a_read_probes_with_a_time_limit_until_one_succeeds(site, clock):
    site.learn()
    site.hang(2)
    for _ in range(20):
        assert site.ask(2, reads=True) == REFUSED
        clock.advance(3.1)
        assert [site.ask(2, reads=True), site.ask(3, reads=True)] == [GOES, REFUSED]
        assert site.claims[2].cut_after == 1
        clock.advance(1)
        site.end(2, succeeded=False)
    clock.advance(3.1)
    for is_probe in (True, False, False):  # The stuck calls never return.
        assert site.ask(2, reads=True) == GOES
        assert bool(site.claims[2].cut_after) is is_probe
        clock.advance(0.05)
        site.end(2)


def test_a_probe_that_cannot_be_cut_never_takes_the_last_worker(site, clock):
    site.learn()
    site.hang(2)
    clock.advance(15)
    assert site.ask(2) == REFUSED
    clock.advance(5)
    assert site.ask(2) == GOES
    assert site.claims[2].cut_after is None
    clock.advance(10_000)
    assert site.ask(3) == REFUSED


def test_after_healing_a_second_hang_leaves_a_worker(site, clock):
    site.learn()
    site.hang(2)
    clock.advance(20)
    site.ask(2)
    site.end(2)
    assert [site.ask(2), site.ask(3)] == [GOES, WAITS]
    clock.advance(1.1)
    assert site.ask(3) == REFUSED


def test_a_nested_call_and_an_ended_request_hold_nothing_more(site, clock):
    site.learn()
    site.hang(2)
    assert Claim.make(site.seats[0], "a") is None
    site.seats[0].clear()
    assert site.ask(2) == GOES


@pytest.mark.parametrize("gap", [0, 5])
def test_two_dependencies_that_hang_leave_a_worker(site, clock, gap):
    site.learn()
    site.learn(name="b")
    site.hang(2) if gap else [site.ask(0), site.ask(1)]
    assert [site.ask(2, "b"), site.ask(3, "b")] == [GOES, WAITS]
    clock.advance(1.1)
    assert [site.ask(3, "b"), site.ask(3, "a"), site.ask(3, "c")] == [REFUSED, REFUSED, GOES]


def test_beside_healthy_long_calls_one_slow_call_refuses_nobody(site, clock):
    site.learn(took=20)
    site.learn(name="b")
    assert [site.ask(0), site.ask(1), site.ask(2, "b")] == [GOES] * 3
    clock.advance(2)
    assert site.ask(3, "b") == WAITS
    clock.advance(1.1)
    assert site.ask(3, "b") == GOES


def refusals(site, seconds, rate, duration):
    """Send visitors at random, and return the share of their calls that is refused."""
    draw, began, ends, queued, made, refused = random.Random(1), site.clock.monotonic(), {}, 0, 0, 0
    for tick in count():
        site.clock.advance(0.01)
        now, is_arriving = site.clock.monotonic(), tick < 100 * seconds
        queued += is_arriving and draw.random() < rate / 100
        for worker in range(len(site.seats)):
            if ends.get(worker, now + 1) <= now:
                del ends[worker]
                site.end(worker)
            is_new = queued and worker not in site.claims
            queued, made = queued - bool(is_new), made + bool(is_new)
            if is_new or (worker in site.claims and worker not in ends):
                answer = site.ask(worker)
                refused += answer == REFUSED
                ends |= {worker: now + duration(draw)} if answer == GOES else {}
        if not (is_arriving or queued or site.claims):
            assert now - began < seconds + 30
            return refused / made
    return None


@pytest.mark.parametrize(("slow", "at_first"), [(0.02, 0.12), (0.1, 0.12), (0.2, 0.6)])
def test_a_mix_of_quick_and_slow_calls_is_soon_usual(site, slow, at_first):
    site.learn()
    mix = lambda draw: 3 if draw.random() < slow else 0.02  # noqa: E731
    assert refusals(site, 40, 4, mix) < at_first
    assert refusals(site, 300, 4, mix) < 0.005


def test_a_slowdown_with_some_quick_calls_does_not_become_usual(site, clock):
    site.learn(calls=500)
    refusals(site, 120, 30, lambda draw: draw.lognormvariate(0.7, 1))
    site.hang(2)
    clock.advance(1)
    assert site.ask(2) == REFUSED


def test_one_outlier_does_not_become_usual(site, clock):
    site.learn(calls=100)
    site.ask(1)
    site.learn(calls=160)
    site.end(1)
    site.learn(calls=5)
    site.hang(2)
    assert site.ask(2) == REFUSED


def test_long_calls_that_quick_ones_have_overtaken_refuse_nobody(site):
    site.learn()
    for worker in (1, 2):
        assert site.ask(worker) == GOES
        site.learn(calls=100)


def test_transfers_refuse_nobody_until_they_stall(site, clock):
    site.learn()
    transfers = [site.claims[worker] for worker in (1, 2) if site.ask(worker) == GOES]
    for _ in range(50):
        clock.advance(0.1)
        for transfer in transfers:
            transfer.note_data()
    assert site.ask(0) == GOES
    clock.advance(3)
    site.end(0)
    assert site.ask(0) == REFUSED


def test_a_body_that_stalls_at_its_start_is_a_hang(site, clock):
    site.learn()
    for worker in range(2):
        site.ask(worker)
        site.claims[worker].note_data()
    assert site.ask(2) == WAITS
    clock.advance(1.1)
    assert site.ask(2) == REFUSED


def enter_route(seat, view):
    seat.view = view
    claim = Claim.make(seat, "site", is_route=True)
    answer = claim.decide(0.5, may_be_cut=False)
    claim.start()
    return claim, answer


def test_a_stuck_view_does_not_hold_back_the_routes_other_views(site, clock):
    _stuck = [enter_route(seat, "export") for seat in site.seats[:2]]
    clock.advance(3)
    assert enter_route(site.seats[2], "home")[1] is None
    assert isinstance(enter_route(site.seats[3], "export")[1], Refusal)


@pytest.mark.parametrize("enforces", [True, False])
def test_a_view_that_is_stuck_in_a_dependency_is_left_to_its_breaker(site, clock, enforces):
    _stuck = [
        (enter_route(seat, "home"), Claim.make(seat, "a", enforces=enforces))
        for seat in site.seats[:2]
    ]
    clock.advance(3)
    assert isinstance(enter_route(site.seats[2], "home")[1], Refusal) is not enforces
