"""Seeded days of a small, mixed fleet. The product's promises are checked after every step.

SEEDS=1000 runs more of them, and SEEDS=500:1000 a part.
"""

import logging
import os
from contextlib import suppress
from itertools import count, islice
from math import inf

import pytest

from cb_core import Parked, park
from cb_core.stores.base import Revision
from tests.fleet.world import simulate

pytestmark = pytest.mark.slow

SEEDS = range(*map(int, os.environ.get("SEEDS", "24").split(":")))
STEPS = 6
THRESHOLD = 8  # The shop declares it. Billing declares nothing.
LONGEST_COOL_DOWN = 66
MODES = {"force_open": "forced_open", "force_close": "forced_closed", "release": "auto"}


class Down(Exception):
    pass


class Fleet:
    """Web workers and forked jobs that send orders to one dependency, and what should be true."""

    def __init__(self, world):
        self.world, self.draw = world, world.draw
        world.latency = self.draw.choice([0, 0.002])
        self.hosts = ["web1", "web2"][: self.draw.randint(1, 2)]
        self.fails = lambda: False
        self.numbers, self.turns = count(), count()
        self.parked, self.delivered = {}, set()
        self.poison, self.garbled = set(), set()  # Orders that raise, or get an unreadable reply.
        self.mode, self.mode_ends, self.tuned = "auto", inf, set()
        self.may_be_open = False
        self.stepped_back = 0  # By the store's clock. Dead workers' reports seem that much younger.
        self.workers = [self.start(self.draw.choice(self.hosts)) for _ in range(3)]
        self.traffic(6, "workers")

    def start(self, host, service="shop"):
        options = {"failure_threshold": THRESHOLD} if service == "shop" else {}
        process = self.world.start(host, service=service, **options)
        process.send = process.registry.protect(
            "a", fallback=park(name="send", max_age=None), is_failure=lambda reply: reply["error"]
        )(lambda order: self._answer(order))
        return process

    def _answer(self, order):
        if self.fails() or order in self.poison:
            raise Down
        if order in self.garbled:
            return "<html>502</html>"
        self.delivered.add(order)
        return {"error": False}

    def call(self, process):
        """Return "good", "failed" or "refused"."""
        order = next(self.numbers)
        with suppress(Down):
            if isinstance(result := process.send(order), Parked):
                self.parked[order] = result.id
                return "refused"
            return "good"
        return "failed"

    def job(self):
        job = self.start(self.hosts[0])
        outcome = self.call(job)
        self.world.at(self.world.now + 2, job.kill) if outcome == "failed" else job.kill()
        return outcome

    def traffic(self, calls, callers, gap=0.25):
        outcomes = []
        for n in islice(self.turns, calls):
            is_job = callers == "jobs" or (callers == "both" and n % 2)
            outcomes.append(self.job() if is_job else self.call(self.workers[n % 3]))
            self.world.run(gap)
        return outcomes

    def any_callers(self):
        return self.draw.choice(["workers", "jobs", "both"])

    def operate(self, action, **arguments):
        operator = self.world.start("laptop", service="operator")
        getattr(operator.control, action)("a", **arguments)
        operator.kill()
        if action in MODES:
            self.mode = MODES[action]
            self.mode_ends = self.world.now + arguments.get("duration", inf)
        else:
            self.tuned |= arguments.keys()

    def switch(self, action, **arguments):
        self.operate(action, **arguments)
        self.world.run(1)
        self.traffic(3, "workers")

    def release(self):
        if self.mode != "auto":
            self.switch("release")

    def is_open(self):
        return self.world.status().state != "closed"

    def trip(self, callers):
        self.release()
        self.traffic(12, "workers", gap=0.1)  # Workers that call seldom are waited for longer.
        self.fails, self.may_be_open = lambda: True, True
        # One host's failures may wait up to a window for another host that calls seldom.
        on_two_hosts = callers != "jobs" and len({worker.host for worker in self.workers}) > 1
        seconds = (15 if on_two_hosts else 75) + self.stepped_back
        opened = any(self.traffic(4, callers) and self.is_open() for _ in range(seconds))
        assert opened, f"an outage seen by {callers} did not open it"
        self.fails = lambda: False

    def recover(self, callers):
        for _ in range(LONGEST_COOL_DOWN // 3):
            if self.traffic(3, callers, gap=1) == ["good"] * 3:
                self.may_be_open = False
                return
        pytest.fail(f"a healthy dependency is not called again by {callers}")

    def prune(self):
        newcomer = self.start("web1")
        self.call(newcomer)
        self.world.run(1)
        newcomer.kill()

    def replay(self):
        replayer = self.start("web1")
        replayer.control.replay()
        replayer.kill()

    # The promises.

    def check(self):
        self.world.run(1)
        if self.mode_ends < self.world.now + 10:  # So that it does not end during the check.
            self.world.run(max(0, self.mode_ends - self.world.now) + 1)
            self.mode, self.mode_ends = "auto", inf
        if self.may_be_open and self.mode == "auto":
            self.recover(self.any_callers())

        newcomer = self.start(self.draw.choice([*self.hosts, "new host"]))
        for process in (*self.workers, newcomer):
            status = process.breaker.status()
            assert (status.mode, {*status.tuned}) == (self.mode, self.tuned), "a switch is lost"
            assert status.policy.failure_threshold == THRESHOLD, "the declared policy is lost"
            expected = "refused" if self.mode == "forced_open" else "good"
            assert self.call(process) == expected, f"a call is not {expected} in {self.mode} mode"
        newcomer.kill()

        for order, id in self.parked.items():
            assert order in self.delivered or self.world.parked.get(id), "a parked call is lost"


def noise(fleet, world):
    fleet.release()
    calls, said = count(), world.fleet_said()
    fleet.fails = lambda: next(calls) % 10 == 0
    assert "refused" not in fleet.traffic(100, fleet.any_callers(), gap=0.1), "noise opened it"
    fleet.fails = lambda: False
    world.run(2)
    assert world.fleet_said() == said, "noise opened it"


def an_outage(fleet, world):
    callers = fleet.any_callers()
    fleet.trip(callers)
    fleet.fails = lambda: True
    fleet.traffic(fleet.draw.randrange(20), callers, gap=1)
    fleet.fails = lambda: False
    fleet.recover(callers)


def one_worker_sees_the_outage(fleet, world):
    fleet.release()
    fleet.traffic(3, "workers")
    world.run(61 + fleet.stepped_back)
    failing, quiet, _ = fleet.workers
    fleet.call(quiet)
    world.run(0.05)  # Two workers' calls at one instant have no order that their clocks agree on.
    fleet.fails, fleet.may_be_open, said = lambda: True, True, len(world.fleet_said())
    for _ in range(15 * 5):
        fleet.call(failing)
        world.run(0.2)
    fleet.fails = lambda: False
    assert "open" in world.fleet_said()[said:], "a quiet worker kept it closed"


def a_worker_sleeps_through_a_recovery(fleet, world):
    sleeper = fleet.start(fleet.hosts[0])
    fleet.trip("workers")
    fleet.call(sleeper)
    world.run(61)
    fleet.recover("workers")
    world.run(fleet.draw.choice([11, 70, 24 * 60]) * 60)
    fleet.prune()
    fleet.workers.pop().kill()
    fleet.workers.insert(0, sleeper)
    assert set(fleet.traffic(9, "workers")) == {"good"}, "an outage that was over came back"


def all_is_quiet(fleet, world):
    world.run(fleet.draw.choice([2, 11, 70, 8 * 24 * 60]) * 60)
    fleet.prune()


def a_switch(fleet, world):
    action = fleet.draw.choice(["force_open", "force_open", "force_close"])
    fleet.switch(action, **fleet.draw.choice([{}, {"duration": 300}]))


def another_service_deploys(fleet, world):
    billing = fleet.start("billing1", service="billing")
    fleet.call(billing)
    world.run(1)
    assert world.status().policy.failure_threshold == THRESHOLD, "the declared policy is lost"
    billing.kill()


def the_store_is_flushed(fleet, world):
    fleet.switch("force_open")
    world.flush_store()
    if fleet.draw.random() < 0.7:
        fleet.operate("tune", **{fleet.draw.choice(["hung_after", "probe_timeout"]): 25})


def a_record_is_damaged(fleet, world):
    fleet.switch("force_open")
    (record,) = [r for r in world.store.changes(Revision()).records if r.kind == "settings"]
    world.store.write([record._replace(data=fleet.draw.choice(["?", '{"mode": 1}']))], [])


def a_failover(fleet, world):
    promote_the_replica = world.backup()
    fleet.switch(fleet.draw.choice(list(MODES)))
    fault = fleet.draw.choice(["is_stopped", "is_frozen", "read_only"])
    setattr(world, fault, True)
    fleet.traffic(fleet.draw.randrange(20), "both")
    promote_the_replica()
    setattr(world, fault, False)
    world.run(1)


def workers_restart_without_the_store(fleet, world):
    fleet.switch("force_open")
    fault = fleet.draw.choice(["is_stopped", "is_frozen"])
    setattr(world, fault, True)
    for worker in fleet.workers:
        worker.kill()
    world.run(fleet.draw.uniform(0, 120))
    fleet.workers = [fleet.start(worker.host) for worker in fleet.workers]
    assert set(fleet.traffic(3, "workers")) == {"refused"}, "a restart lifted a forced opening"
    setattr(world, fault, False)


def the_stores_clock_steps(fleet, world):
    if fleet.draw.random() < 0.5:
        fleet.trip(fleet.any_callers())
    fleet.traffic(3, "workers")
    step = fleet.draw.choice([-3600, -30, 30, 3600])
    world.store_clock.skew += step
    fleet.stepped_back += 30 * (step == -30)
    fleet.mode_ends -= max(0, step)  # A timed switch ends by the store's clock.


def a_replayer_meets_poison(fleet, world):
    fleet.switch("force_open")
    known = set(fleet.parked)
    fleet.traffic(20, "workers", gap=0.05)
    fleet.draw.choice([fleet.poison, fleet.garbled]).update(fleet.parked.keys() - known)
    fleet.switch("release")
    if fleet.may_be_open:
        fleet.recover("workers")
    world.run(61)
    replayer = fleet.start("web1")
    for _ in range(8):
        replayer.control.replay()
        world.run(3)
    replayer.kill()
    assert set(fleet.traffic(6, "both")) == {"good"}, "poison refused customers"


ALL_STEPS = [
    *(noise, an_outage, one_worker_sees_the_outage, a_worker_sleeps_through_a_recovery),
    *(all_is_quiet, a_switch, another_service_deploys, the_store_is_flushed, a_record_is_damaged),
    *(a_failover, workers_restart_without_the_store, the_stores_clock_steps),
    a_replayer_meets_poison,
]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold_after_every_step(seed, caplog):
    caplog.set_level(logging.CRITICAL, "breakerboard")
    with simulate(seed) as world:
        fleet = Fleet(world)
        for step in world.draw.choices(ALL_STEPS, k=STEPS):
            print(f"{world.now:.0f} s: {step.__name__}")
            step(fleet, world)
            fleet.check()

        fleet.release()
        fleet.recover("workers")
        # A replay gives up after five failures in a row, and puts those at the back.
        for _ in range(2 + len(fleet.poison | fleet.garbled) // 5):
            fleet.replay()
            fleet.traffic(3, "workers", gap=10)
        fleet.check()
        healthy = fleet.parked.keys() - fleet.poison - fleet.garbled
        assert healthy <= fleet.delivered, "a healthy parked call is not delivered"
