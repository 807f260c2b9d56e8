"""Hold a real breaker to a model that keeps every call in a list."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from cb_core import Registry, RejectedError
from cb_core.testing import FakeClock

pytestmark = pytest.mark.slow

# Time moves in whole seconds, and the window is too short for two seconds to share a bucket.
WINDOW, RESET, CAP, LEASE = 8, 2, 6, 4


class Model:
    def __init__(self, threshold, budget, rate, minimum, probes, needed):
        vars(self).update(locals())
        self.now = 0
        self.close()

    def close(self):
        self.era, self.calls, self.retry_at, self.failed_probes = object(), [], None, 0

    def open(self):
        self.era, self.leases, self.good = object(), {}, 0
        self.retry_at = self.now + min(CAP, RESET * 2**self.failed_probes)
        self.failed_probes += 1

    @property
    def state(self):
        if self.retry_at is None:
            return "closed"
        return "open" if self.now < self.retry_at else "half_open"

    def admit(self):
        if self.state == "open":
            return None
        lease = None
        if self.state == "half_open":
            live = {key: end for key, end in self.leases.items() if self.now < end}
            if len(live) >= self.probes:
                return None
            lease = object()
            self.leases = {**live, lease: self.now + LEASE}
        return self.era, lease, self.now

    def settle(self, ticket, outcome):
        era, lease, started = ticket
        if era is not self.era:
            return
        if lease:
            held = self.leases.pop(lease, None) is not None
            self.good += outcome == "success"
            if outcome == "failure" and held:
                self.open()
            elif self.good >= self.needed:
                self.close()
        elif outcome != "ignore":
            self.calls.append((started, self.now, outcome == "failure"))
            if self.should_open():
                self.open()

    def should_open(self):
        run, previous_end = 0, None
        for started, ended, failed in self.calls:
            after_gap = run and started - previous_end > WINDOW
            run, previous_end = (0 if not failed else 1 if after_gap else run + 1), ended
        recent = [failed for _, ended, failed in self.calls if self.now - ended <= WINDOW]
        if not recent[-1] and len(recent) != self.minimum:
            return False
        return (
            (self.threshold and run >= self.threshold)
            or (self.budget and sum(recent) >= self.budget)
            or (
                self.rate and len(recent) >= self.minimum and sum(recent) / len(recent) >= self.rate
            )
        )


outcomes = st.sampled_from(["success", "failure", "failure", "ignore"])


class CircuitMachine(RuleBasedStateMachine):
    @initialize(
        threshold=st.none() | st.integers(1, 4),
        budget=st.none() | st.integers(1, 5),
        rate=st.sampled_from([None, 0.25, 0.5, 1]),
        minimum=st.integers(1, 6),
        probes=st.integers(1, 2),
        needed=st.integers(1, 2),
    )
    def declare(self, **policy):
        self.model, self.clock, self.running = Model(**policy), FakeClock(), []
        self.registry = Registry(clock=self.clock)
        self.breaker = self.registry.get(
            "a",
            failure_threshold=policy["threshold"],
            failure_budget=policy["budget"],
            failure_rate=policy["rate"],
            minimum_calls=policy["minimum"],
            half_open_max_calls=policy["probes"],
            success_threshold=policy["needed"],
            window=WINDOW,
            reset_timeout=RESET,
            max_reset_timeout=CAP,
            probe_timeout=LEASE,
            hung_after=None,  # The model knows a call only when it ends.
            jitter=0,
        )

    @rule()
    def start(self):
        ticket = self.model.admit()
        try:
            self.running.append((self.breaker.acquire(), ticket))
        except RejectedError:
            assert ticket is None
        else:
            assert ticket is not None

    @precondition(lambda self: self.running)
    @rule(which=st.integers(0, 9), outcome=outcomes)
    def finish(self, which, outcome):
        permit, ticket = self.running.pop(which % len(self.running))
        getattr(permit, outcome)()
        self.model.settle(ticket, outcome)

    @rule(several=st.lists(outcomes, min_size=1, max_size=4))
    def call(self, several):
        for outcome in several:
            before = len(self.running)
            self.start()
            if len(self.running) > before:
                self.finish(before, outcome)

    @rule(seconds=st.sampled_from([1, 1, 2, 3, 4, 6, 9]))
    def wait(self, seconds):
        self.clock.advance(seconds)
        self.model.now += seconds

    @precondition(lambda self: self.model.failed_probes > 1)
    @rule()
    def reset(self):
        self.registry.control.reset("a")
        self.model.close()

    @invariant()
    def agrees(self):
        status, model = self.breaker.status(), self.model
        assert status.state == model.state
        if model.state == "open":
            assert status.retry_after == model.retry_at - model.now


TestCircuit = CircuitMachine.TestCase
TestCircuit.settings = settings(max_examples=300, stateful_step_count=60)
