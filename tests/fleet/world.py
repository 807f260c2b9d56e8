"""Many real registries on one store and one simulated clock.

The sync, its thread's loop and the callers' waits are the product's own code. Only the threads
and the time under them are the scheduler's.
"""

import copy
import os
import queue
import random
import tempfile
import threading
from contextlib import contextmanager
from itertools import cycle
from math import inf
from types import SimpleNamespace
from unittest import mock

from cb_core import Registry, RejectedError, StateChanged, events
from cb_core.stores import MemoryStore, Store
from cb_core.util.process import chance
from tests.fleet.scheduler import Owner, Queue, Scheduler, Thread

INTERVAL = 0.5
_WRITES = ("write", "publish", "withdraw", "prune")


class Clock:
    """A host's clocks. Neither is anywhere near the store's."""

    def __init__(self, world, skew):
        self._world, self._booted, self.skew = world, abs(skew), skew

    def monotonic(self):
        return self._world.now + self._booted

    def time(self):
        return 1_800_000_000 + self._world.now + self.skew

    def sleep(self, seconds):
        self._world.sleep(seconds)


class Wire(Store):
    """One process's connection. It can be slow, frozen or cut, or lose the reply to a write."""

    def __init__(self, process):
        self.process, self._world = process, process.world
        self._is_connected = False

    def __str__(self):
        return "the simulated store"

    @property
    def address(self):
        return "simulated://"

    def parking(self):
        return self._world.parked

    def _ask(self, method, *arguments):
        world = self._world
        if delay := world.latency + (0 if self._is_connected else world.connecting):
            world.sleep(delay)
        self._is_connected = True
        while world.is_frozen:
            world.sleep(0.1)
        is_refused = world.read_only and method.startswith(_WRITES)
        if self.process.is_cut or world.is_stopped or is_refused:
            raise ConnectionError("refused")
        if method == "write" and world.draw.random() < world.races:
            # Another process has a round between this one's read and its write.
            world.draw.choice(world.live).worker.sync.hurry()
            world.sleep(0)
        world.trips += 1
        answer = getattr(world.store, method)(*arguments)
        world.rows += len(answer) if method == "reports" else 0
        if method == "changes" and world.seconds_per_record:
            world.sleep(world.seconds_per_record * len(answer.records))
        if world.draw.random() < world.lost_replies:
            raise TimeoutError("the reply was lost")
        return answer

    def changes(self, since):
        return self._ask("changes", since)

    def select(self, kinds, keys):
        return self._ask("select", kinds, keys)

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

    def pages(self, partitions, names=None, limit=None):
        return self._ask("pages", partitions, names, limit)

    def write_pages(self, pages, expected=None):
        return self._ask("write_pages", pages, expected)

    def prune_pages(self, now, mixed):
        return self._ask("prune_pages", now, mixed)


class Process(Owner):
    def __init__(self, world, host, service="default", **options):
        self.world, self.host = world, host
        self.is_cut, self.held_until = False, -inf
        clock = Clock(world, random.Random(host).uniform(-7200, 7200))
        self.registry = Registry(Wire(self), host=host, service=service, clock=clock)
        self.registry.subscribe(self._hear)
        self.registry._was_closed = True  # So that the isolation of tests leaves it alone.
        self.worker = self.registry._worker()
        self.breaker = self.registry.get("a", **{**world.policy, **options})
        self.control = self.registry.control

    def _hear(self, event):
        if isinstance(event, StateChanged):
            self.world.announced.append((self.world.now, event))

    def hold(self, seconds):
        """Delay its sync."""
        self.held_until = self.world.now + seconds

    def kill(self):
        """End it without warning, as SIGKILL and `os._exit` do."""
        self.is_alive = False
        self.world.live.remove(self)

    def exit(self):
        self.registry.close()
        self.kill()

    def call(self, fails=False, seconds=0.0):
        """Make a call that ends after `seconds`. Return its permit, or None if it is refused."""
        try:
            permit = self.breaker.acquire()
        except RejectedError:
            return None
        settle = permit.failure if fails else permit.success
        if seconds:
            self.world.at(self.world.now + seconds, lambda: self.world.spawn(self, settle))
        else:
            settle()
        return permit

    @property
    def state(self):
        return self.breaker.status().state


class World(Scheduler):
    def __init__(self, seed, policy):
        super().__init__()
        self.draw, self.policy = random.Random(seed), policy
        self.store_clock = Clock(self, 0)
        self.store = MemoryStore(self.store_clock)
        self.parked = MemoryStore(self.store_clock).parking()
        self.live, self.announced = [], []
        self.latency = self.connecting = self.seconds_per_record = 0
        self.lost_replies = self.races = self.trips = self.rows = 0
        self.read_only = self.is_frozen = self.is_stopped = False

    def start(self, host="web1", **options):
        self.live.append(Process(self, host, **options))
        return self.live[-1]

    def start_many(self, workers, hosts=1):
        started = [self.start(f"web{1 + n % hosts}") for n in range(workers)]
        self.in_turn(started, workers)
        return started

    def job(self, host="jobs", *, fails=False, lingers=0.0, **options):
        """Make one call in a new process, which ends without warning. Tell whether it ran."""
        job = self.start(host, **options)
        ran = bool(job.call(fails))
        self.at(self.now + lingers, job.kill) if lingers else job.kill()
        return ran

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

    def flush_store(self):
        self.store = MemoryStore(self.store_clock)

    def backup(self):
        """Return a function that restores the store to what it is now."""
        saved = {key: copy.copy(value) for key, value in vars(self.store).items()}
        saved["_clock"] = self.store_clock
        return lambda: vars(self.store).update(
            {k: v if k == "_clock" else copy.copy(v) for k, v in saved.items()}
        )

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

    def new_thread(self, target, name, **_):
        work = target.__self__._target
        if name == "breakerboard-parking":
            return Thread(self, work.__self__._queue.origin.process, target)
        if name != "breakerboard-sync":
            starter = self.current_thread()  # None for the test itself.
            return Thread(self, starter.owner if starter else Owner(), target)
        thread = Thread(self, work.__self__.store.process, target)
        thread.held_until = lambda: thread.owner.held_until
        return thread


@contextmanager
def simulate(seed=0, **policy):
    world, dice = World(seed, policy), random.Random(seed)
    time = SimpleNamespace(monotonic=lambda: world.now, sleep=world.sleep)
    threads = SimpleNamespace(
        Thread=world.new_thread, current_thread=world.current_thread, RLock=threading.RLock
    )
    real_threads = set(threading.enumerate())
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("tempfile.tempdir", folder),
        mock.patch("os.getpid", os.getpid().__int__),  # The system call is a fifth of the time.
        mock.patch.multiple(
            "cb_core.fleet.sync",
            time=time,
            queue=SimpleNamespace(SimpleQueue=lambda: Queue(world), Empty=queue.Empty),
        ),
        mock.patch("cb_core.fleet.round.time", time),
        mock.patch.multiple("cb_core.util.process", time=time, threading=threads),
        mock.patch.multiple(
            "cb_core.features.parking.queue",
            time=time,
            SimpleQueue=lambda: Queue(world),
        ),
        mock.patch(
            "cb_core.util.process.Latch.wait",
            lambda latch, seconds: bool(world.wait_for_futures([latch], seconds).done),
        ),
        mock.patch("cb_core.fleet.reports.new_id", lambda: dice.randbytes(16).hex()),
        mock.patch("cb_core.fleet.records.new_id", lambda: dice.randbytes(16).hex()),
        mock.patch.object(
            events.Announcer,
            "put",
            lambda self, event: events.announce(event, self._listeners),
        ),
        mock.patch.multiple(chance, random=dice.random, sample=dice.sample),
    ):
        try:
            yield world
        finally:
            world.stop()
    # Real threads outlive a killed `Process`, and hundreds of them starve every other test.
    left = [thread.name for thread in set(threading.enumerate()) - real_threads]
    assert not left, f"the scheduler does not run these threads: {left}"
