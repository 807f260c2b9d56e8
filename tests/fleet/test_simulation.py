"""Seeded fleets of 1 to 200 workers on 1 to 20 hosts, with default settings and a bad day.

Each seed draws a fleet and takes it through every scene. SEEDS=1000 runs more of them, and
SEEDS=500:1000 a part.
"""

import logging
import os

import pytest

from cb_core import Mode, State
from tests.fleet.world import simulate

pytestmark = pytest.mark.slow

SEEDS = range(*map(int, os.environ.get("SEEDS", "24").split(":")))
RATE = 50  # Calls a second, in the whole fleet.
LEASE = 30


class Fleet:
    """Traffic and faults for a world. `errors` gives a worker's share of failing calls."""

    def __init__(self, world):
        self.world, draw = world, world.draw
        workers = round(200 ** draw.random() if draw.random() < 0.9 else draw.uniform(100, 200))
        self.hosts = [f"web{n}" for n in range(draw.randint(1, min(20, workers)))]
        for n in range(workers):
            world.start(self.hosts[n % len(self.hosts)])
        self.errors = lambda process: 0
        self.probes, self.most_probes, self.refused = [], 0, []
        self.kills = True
        world.lost_replies, world.races = draw.choice([0, 0.002, 0.02]), draw.choice([0, 0.3])
        self._every(1 / RATE, self._call)
        self._every(1, lambda: draw.choice(world.live).hold(draw.uniform(0, 1.5)))
        self._every(8, self._replace_a_worker)

    def _every(self, seconds, action):
        def step():
            action()
            self._every(seconds, action)

        self.world.at(self.world.now + self.world.draw.expovariate(1 / seconds), step)

    def _replace_a_worker(self):
        if self.kills:
            dead = self.world.draw.choice(self.world.live)
            dead.kill()
            self.world.start(dead.host)

    def _call(self):
        process = self.world.draw.choice(self.world.live)
        self.world.spawn(process, self._call_in, process)

    def _call_in(self, process):
        world, draw = self.world, self.world.draw
        fails = draw.random() < self.errors(process)
        seconds = draw.expovariate(draw.choice([200, 20]) if fails else 20)
        permit = process.call(fails, seconds)
        if permit is None:
            self.refused.append(process)
        elif self._is_the_fleets_probe(process, permit):
            self.probes = [(p, end) for p, end in self.probes if p.is_alive and end > world.now]
            self.probes.append((process, world.now + seconds))
            self.most_probes = max(self.most_probes, len(self.probes))

    @staticmethod
    def _is_the_fleets_probe(process, permit):
        # A worker that has just failed to reach the store is, by design, on its own.
        follows = permit.admission in permit.state.local._leases
        return follows and not process.worker.sync.is_cut_off

    def is_open(self):
        return self.world.fleet_said()[-1:] in (["open"], ["half_open"])


def scattered_errors(fleet, world):
    share = world.draw.uniform(0.01, 0.3) if world.draw.random() < 0.5 else 0.3
    fleet.errors = lambda process: share
    world.run(15)
    assert world.fleet_said() == [], f"{share:.0%} scattered errors opened it"


def a_sick_host(fleet, world):
    # With one host, it is a worker that is sick.
    sick = world.draw.choice(world.live)
    by_host = len(fleet.hosts) > 1
    fleet.errors = lambda process: process.host == sick.host if by_host else process is sick
    world.run(15)
    assert world.fleet_said() == [], "one sick host opened it"


def an_outage(fleet, world):
    share = world.draw.choice([0.7, 1])
    fleet.errors = lambda process: share
    assert world.run(20, until=fleet.is_open), f"{share:.0%} errors did not open it"
    restore = world.backup()
    for _ in range(2):
        world.run(world.draw.uniform(2, 8))
        world.draw.choice([restore, world.flush_store, bool])()
    world.run(3)

    fleet.errors = lambda process: 0

    def has_recovered():
        fleet.refused.clear()
        world.run(3)
        return not fleet.refused and world.status().state is State.CLOSED

    # At worst: the longest cool-down, and the leases of two killed holders.
    assert any(has_recovered() for _ in range((66 + 2 * LEASE) // 3)), "it is stuck open"
    # It may close unprobed if the store lost the opening before anyone alive had heard of it.
    assert fleet.most_probes == 1 or "half_open" not in world.fleet_said()
    assert fleet.most_probes <= 1


def a_store_reset(fleet, world):
    draw, fleet.kills = world.draw, False
    faults, world.lost_replies, world.races = (world.lost_replies, world.races), 0, 0
    restores, newest = [world.flush_store], None
    for action in draw.choices(["force_open", "force_close", "shadow", "release"], k=3):
        restores.append(world.backup())
        world.run(draw.uniform(0, 1))
        knower = draw.choice(world.live)
        getattr(knower.control, action)("a", reason=str(world.now))
        newest = knower.control.status("a").mode
    world.lost_replies, world.races = faults
    # At once, so that perhaps only the operator's own process knows the newest.
    world.run(draw.choice([0, 1]))
    draw.choice(restores)()
    world.run(6)
    assert world.status().mode is newest
    fleet.refused.clear()
    world.run(1)
    assert bool(fleet.refused) == (newest is Mode.FORCED_OPEN)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_bad_day(seed, caplog):
    caplog.set_level(logging.CRITICAL, "breakerboard")
    with simulate(seed) as world:
        fleet = Fleet(world)
        world.run(12)
        scattered_errors(fleet, world)
        if len(world.live) > 1:
            a_sick_host(fleet, world)
        an_outage(fleet, world)
        a_store_reset(fleet, world)


@pytest.mark.parametrize("quiet", [30, 59.4, 59.9, 60.1, 60.3, 60.6, 62])
def test_a_call_is_reported_however_near_the_syncs_end_it_comes(world, quiet):
    worker = world.start()
    world.in_turn([worker], 4)
    world.run(quiet)
    worker.call()
    world.run(70)
    assert world.start().control.report("a")[0].calls == 5
