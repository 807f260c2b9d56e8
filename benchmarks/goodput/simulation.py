"""A site and its dependency, which has slots and a queue, and works on for callers who left."""

import random
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from math import inf
from statistics import mean
from typing import Any, NamedTuple

from benchmarks.goodput.contenders import CONTENDERS, REFUSALS, Guard
from benchmarks.goodput.scenes import AFTERWARDS, UNLIMITED, USUAL_CAPACITY, Incident, Scene
from tests.fleet.scheduler import Owner
from tests.fleet.world import simulate

_OTHER_PAGES = 2  # For each request that calls the dependency.
_PATIENCE = 3.0  # Seconds that a request waits for a worker.


class Request(NamedTuple):
    at: float
    duration: float
    calls: bool  # Otherwise it is another page.
    is_unlucky: bool  # It meets one of the incident's errors.


class Result(NamedTuple):
    score: float  # The percentage of the possible.
    reached: float  # The percentage of the incident's calls that were sent,
    refused: float  # and of those that the breaker refused.


class Dependency:
    def __init__(self, world: Any, scene: Scene, incident: Incident) -> None:
        self._world, self._scene, self._incident = world, scene, incident
        self._timeout = scene.timeout(incident)
        self._queue: deque[tuple[float, Callable[[], None]]] = deque()
        self._busy = 0
        self._second, self._used = 0, 0
        self.calls_in_incident = 0
        world.at(scene.before + scene.seconds, self._serve)

    @property
    def _is_on(self) -> bool:
        return bool(0 <= self._world.now - self._scene.before < self._scene.seconds)

    def slots(self, is_on: bool) -> int:
        capacity = self._incident.capacity
        if capacity is None:
            return UNLIMITED
        # Outside the incident it must cope with the usual traffic, whatever the rounding.
        usual = max(
            self._scene.slots(USUAL_CAPACITY),
            int(self._scene.rate * self._scene.latency * 1.25) + 1,
        )
        return self._scene.slots(capacity) if is_on and capacity < USUAL_CAPACITY else usual

    def call(self, request: Request) -> None:
        world, incident, is_on, replies = self._world, self._incident, self._is_on, []
        self.calls_in_incident += is_on
        if is_on and (incident.is_dead or self._is_past_quota()):
            world.sleep(0.002)
            raise ConnectionError

        def enqueue(wake: Callable[[], None]) -> None:
            def reply() -> None:
                replies.append(True)
                wake()

            self._queue.append((request.duration * (incident.slower if is_on else 1), reply))
            self._serve()

        world.sleep(self._timeout, enqueue)
        if not replies:
            raise TimeoutError
        if request.is_unlucky:
            raise ConnectionError

    def _is_past_quota(self) -> bool:
        if self._incident.quota is None:
            return False
        period = max(1.0, 10 / self._scene.rate)
        if (second := int(self._world.now / period)) != self._second:
            self._second, self._used = second, 0
        self._used += 1
        return self._used > round(self._incident.quota * self._scene.rate * period)

    def _serve(self) -> None:
        while self._queue and self._busy < self.slots(self._is_on):
            duration, reply = self._queue.popleft()
            self._busy += 1
            self._world.at(self._world.now + duration, partial(self._finish, reply))

    def _finish(self, reply: Callable[[], None]) -> None:
        self._busy -= 1
        self._serve()
        reply()


class Site:
    """A request takes any free worker, and is lost if none comes free within its patience."""

    def __init__(
        self, world: Any, dependency: Dependency, guards: list[Guard], workers: int
    ) -> None:
        self._world, self._dependency, self._guards = world, dependency, guards
        self._unstarted, self._draw = workers, random.Random(0)
        self._idle: list[Callable[[], None]] = []
        self._backlog: deque[Request] = deque()
        self.served: list[Request] = []
        self.refused: list[Request] = []

    def arrive(self, request: Request) -> None:
        self._backlog.append(request)
        if self._unstarted and (len(self._guards) > 1 or not self._idle):
            self._unstarted -= 1
            self._world.spawn(
                Owner(), self._work, self._guards[self._unstarted % len(self._guards)]
            )
        elif self._idle:
            self._idle.pop(self._draw.randrange(len(self._idle)))()

    def _work(self, guard: Guard) -> None:
        world = self._world
        while True:
            while not self._backlog:
                world.sleep(inf, self._idle.append)
            request = self._backlog.popleft()
            if world.now - request.at <= _PATIENCE:
                self._answer(request, guard)

    def _answer(self, request: Request, guard: Guard) -> None:
        try:
            if request.calls:
                guard(partial(self._dependency.call, request))
            else:
                self._world.sleep(request.duration)
        except REFUSALS:
            self.refused.append(request)
        except OSError:
            pass
        else:
            self.served.append(request)


def _requests(scene: Scene, incident: Incident, seed: int) -> list[Request]:
    draw, now, requests = random.Random(f"{seed} {scene}"), 0.0, []
    pages = 1 + _OTHER_PAGES * incident.has_other_pages
    while now < scene.before + scene.seconds + AFTERWARDS:
        since = now - scene.before
        is_on, calls = 0 <= since < scene.seconds, draw.random() < 1 / pages
        duration = scene.duration(draw) * incident.mix(since, draw) if calls else scene.latency / 2
        requests.append(Request(now, duration, calls, is_on and draw.random() < incident.errors))
        volume = incident.volume(since) * (incident.traffic if is_on else 1)
        now += draw.expovariate(scene.rate * pages * volume)
    return requests


def _possible(requests: list[Request], scene: Scene, incident: Incident, slots: int) -> float:
    """Count what a breaker that knew everything could have served."""
    end, timeout = scene.before + scene.seconds, scene.timeout(incident)
    draw = random.Random(0)
    after = sum(r.at >= end and r.duration < timeout for r in requests)
    during = [r for r in requests if scene.before <= r.at < end]
    others = sum(not r.calls for r in during)
    calls = sum(
        r.calls and not r.is_unlucky and r.duration * incident.slower < timeout for r in during
    )
    spare = scene.workers(incident) - others / scene.seconds * scene.latency / 2
    latency = scene.latency * mean(incident.mix(r.at - scene.before, draw) for r in during)
    rate = min(slots, spare) / (latency * incident.slower)
    rate = min(rate, 0 if incident.is_dead else (incident.quota or inf) * scene.rate)
    return after + others + min(calls, rate * scene.seconds)


def run(
    scene: Scene, incident: Incident, contender: str, seed: int = 0, watch: Any = None
) -> Result:
    requests = _requests(scene, incident, seed)
    with simulate(seed) as world, ExitStack() as stack:
        guards = [CONTENDERS[contender](world, number, stack) for number in range(scene.processes)]
        dependency = Dependency(world, scene, incident)
        site = Site(world, dependency, guards, scene.workers(incident))
        for request in requests:
            world.run(request.at - world.now)
            site.arrive(request)
            if watch:
                watch(world, site, dependency)
        world.run(_PATIENCE + min(scene.timeout(incident), 10 * scene.latency))
    served = sum(request.at >= scene.before for request in site.served)
    offered = sum(r.calls and 0 <= r.at - scene.before < scene.seconds for r in requests)
    possible = _possible(requests, scene, incident, dependency.slots(is_on=True))
    refused = sum(0 <= r.at - scene.before < scene.seconds for r in site.refused)
    return Result(
        score=min(100.0, 100 * served / possible),
        reached=100 * dependency.calls_in_incident / offered,
        refused=100 * refused / offered,
    )
