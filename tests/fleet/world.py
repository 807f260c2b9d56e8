"""Many real registries on one store and one fake clock, with the sync thread's part played by hand.

Everything but the thread is the product's own code. `World` runs events in time order, so a seed
fixes the whole run.
"""

import copy
import heapq
import random
from contextlib import contextmanager
from itertools import count, cycle
from math import inf
from unittest import mock

from cb_core import Registry, RejectedError, StateChanged, StoreError
from cb_core.fleet import announcer
from cb_core.fleet.rounds import Rounds, Stage
from cb_core.process import chance
from cb_core.stores import MemoryStore, Store

INTERVAL = 0.5
MAX_WAIT = 0.25


class HandSync(Rounds):
    """Keeps the promises of `Sync` to its callers, with rounds that the world schedules."""

    is_running = False

    def wait(self, for_lease=False):
        health = self._link.get().health
        if (for_lease or not self.is_fresh) and not health.down:
            if self.process.held_until <= self._now() + MAX_WAIT:
                self.process.round()
            else:
                health.down = True
                self.hurry()

    def hurry(self):
        self.process.schedule(self._now() + 0.002)

    def run(self, job, briefly=False):
        try:
            self._refresh()
            return job()
        except OSError as error:
            raise StoreError(str(error)) from None


class Clock:
    """A host's clocks. Neither is anywhere near the store's."""

    def __init__(self, world, skew):
        self._world, self._skew = world, skew

    def monotonic(self):
        return self._world.now + abs(self._skew)

    def time(self):
        return 1_800_000_000 + self._world.now + self._skew


class Wire(Store):
    """One process's connection. It can be cut, or lose the reply to a write that landed."""

    def __init__(self, process):
        self._process, self._world = process, process.world

    def _ask(self, method, *arguments):
        world = self._world
        if self._process.is_cut or (world.read_only and method.startswith(("write", "publish"))):
            raise ConnectionError("refused")
        if method == "write" and world.draw.random() < world.races:
            world.draw.choice(world.live).round()  # Between this process's read and its write.
        world.trips += 1
        answer = getattr(world.store, method)(*arguments)
        world.rows += len(answer) if method == "reports" else 0
        if world.draw.random() < world.lost_replies:
            raise TimeoutError("the reply was lost")
        return answer

    def changes(self, since):
        return self._ask("changes", since)

    def write(self, records, entries):
        return self._ask("write", records, entries)

    def publish(self, reports, entries):
        return self._ask("publish", reports, entries)

    def withdraw(self, worker, names):
        return self._ask("withdraw", worker, names)

    def reports(self, now, names=None):
        return self._ask("reports", now, names)

    def journal(self, name, limit, audit_only):
        return self._ask("journal", name, limit, audit_only)

    def prune(self, now, before, keep):
        return self._ask("prune", now, before, keep)

    def pages(self, shelves, names=None, limit=None):
        return self._ask("pages", shelves, names, limit)

    def write_pages(self, pages, expected=None):
        return self._ask("write_pages", pages, expected)

    def prune_pages(self, now, mixed):
        return self._ask("prune_pages", now, mixed)


class Process:
    def __init__(self, world, host, **options):
        self.world, self.host = world, host
        self.is_alive, self.is_cut, self.held_until = True, False, -inf
        self._due, self._in_round = inf, False
        skew = random.Random(host).uniform(-7200, 7200)
        self.registry = Registry(Wire(self), host=host, clock=Clock(world, skew))
        self.registry.subscribe(self._hear)
        self.worker = self.registry._worker()
        self.worker.sync.process = self
        self.breaker = self.registry.get("a", **{**world.policy, **options})
        self.control = self.registry.control

    def _hear(self, event):
        if isinstance(event, StateChanged):
            self.world.announced.append((self.world.now, event))

    def schedule(self, moment):
        moment = self.world.now + max(0, moment - self.worker.now())
        if moment < self._due:
            self._due = moment
            self.world.at(moment, lambda: self._due == moment and self._wake())

    def _wake(self):
        self._due = inf
        if self.held_until > self.worker.now():
            self.schedule(self.held_until + 1e-6)
        else:
            self.round()

    def round(self, stage=Stage.ROUTINE):
        if self.is_alive and not self._in_round:
            self._in_round, self._due, sync = True, inf, self.worker.sync
            sync._round(stage)
            self._in_round = False
            self.schedule(min(self.worker.now() + INTERVAL, sync._link.get().wake + 1e-6))

    def hold(self, seconds):
        """Delay its sync."""
        self.held_until = self.worker.now() + seconds

    def kill(self):
        self.is_alive = False
        self.world.live.remove(self)

    def exit(self):
        self.round(Stage.LEAVING)
        if seconds := self.worker.linger():
            self.held_until = inf
            self.world.run(seconds)
            self.round(Stage.LAST)
        self.kill()

    def call(self, fails=False, seconds=0.0):
        """Make a call that ends after `seconds`. Return its permit, or None if it is refused."""
        try:
            permit = self.breaker.acquire()
        except RejectedError:
            return None
        settle = permit.failure if fails else permit.success
        if seconds:
            self.world.at(self.world.now + seconds, lambda: self.is_alive and settle())
        else:
            settle()
        return permit

    @property
    def state(self):
        return self.breaker.status().state


class World:
    def __init__(self, seed, policy):
        self.draw, self.policy, self.now = random.Random(seed), policy, 0.0
        self.store = MemoryStore(Clock(self, 0))
        self.live, self.announced = [], []
        self.lost_replies = self.races = self.trips = self.rows = 0
        self.read_only = False
        self._events, self._order = [], count()

    def start(self, host="web1", **options):
        self.live.append(Process(self, host, **options))
        return self.live[-1]

    def start_many(self, workers, hosts=1):
        started = [self.start(f"web{1 + n % hosts}") for n in range(workers)]
        self.in_turn(started, workers)
        return started

    def in_turn(self, workers, calls, *, gap=0.25, fails=False, seconds=0.0):
        """Have the workers call in turn, and return those whose calls were let through."""
        through = []
        for n, process in zip(range(calls), cycle(workers)):
            if process.call(fails(n, process) if callable(fails) else fails, seconds):
                through.append(process)
            self.run(gap)
        return through

    def trip(self, workers):
        """Fail until the fleet's circuit opens, and let every worker hear of it."""
        for process in workers * 2:
            process.call(fails=True)
        assert self.run(2, until=lambda: self.fleet_said()[-1:] == ["open"])
        self.run(INTERVAL)

    def at(self, moment, action):
        heapq.heappush(self._events, (moment, next(self._order), action))

    def run(self, seconds, until=None):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            moment, _, action = heapq.heappop(self._events)
            self.now = max(self.now, moment)
            action()
            if until and until():
                return True
        self.now = end
        return False

    def flush_store(self):
        self.store = MemoryStore(Clock(self, 0))

    def backup(self):
        """Return a function that restores the store to what it is now."""
        saved = {key: copy.copy(value) for key, value in vars(self.store).items()}
        return lambda: vars(self.store).update({k: copy.copy(v) for k, v in saved.items()})

    def fleet_said(self):
        return [event.new for _, event in self.announced if event.fleet]

    def status(self):
        """Return what a new process is told."""
        reader = self.start("reader")
        faults, self.lost_replies, self.races = (self.lost_replies, self.races), 0, 0
        status = reader.control.status("a")
        self.lost_replies, self.races = faults
        reader.kill()
        return status


@contextmanager
def simulate(seed=0, **policy):
    luck = random.Random(seed)
    with (
        mock.patch("cb_core.worker.Sync", HandSync),
        mock.patch.object(
            announcer.Announcer,
            "put",
            lambda self, event: announcer.announce(event, self._listeners),
        ),
        mock.patch.multiple(chance, random=luck.random, sample=luck.sample),
    ):
        yield World(seed, policy)
