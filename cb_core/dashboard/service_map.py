"""Lay out the map of which service calls which dependency: services left, breakers right."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cb_core.circuit.machine import State
from cb_core.control import wording
from cb_core.dashboard.health import Health
from cb_core.runtime.status import Status, WorkerStatus
from cb_core.util.grouping import grouped

MOST_BREAKERS = 20  # Healthy ones are left out past this, the quietest first.
ROW = 34  # Pixels, as are the rest.
_LETTER = 7.3  # The width of one, in the map's monospaced font.
_PADDING = 20
_GAP = 130  # Between the columns.


class Link(NamedTuple):
    """One service's calls to one breaker."""

    service: str
    calls_per_second: float
    health: Health

    @property
    def words(self) -> str:
        return f"{wording.rate(self.calls_per_second)}/s from {self.service}"


class Dependency(NamedTuple):
    name: str
    y: float
    health: Health
    links: list[Link]
    caption: str


class ServiceMap(NamedTuple):
    services: dict[str, float]  # Each one's y.
    dependencies: list[Dependency]
    left_out: int
    service_width: int
    dependency_x: int
    dependency_width: int
    width: int
    height: int


def service_map(statuses: Sequence[Status]) -> ServiceMap | None:
    """Return None if no worker has called any of them lately."""
    called = sorted(
        (status for status in statuses if status.workers),
        key=lambda status: (not Health.of(status).is_broken, -status.calls_per_second),
    )
    if not called:
        return None
    most = max(MOST_BREAKERS, sum(Health.of(status).is_broken for status in called))
    # Not by traffic, or the map would be redrawn in another order with each refresh.
    drawn = sorted(called[:most], key=lambda each: (not Health.of(each).is_broken, each.name))
    dependencies = [_dependency(status, ROW * (row + 0.5)) for row, status in enumerate(drawn)]
    targets = defaultdict(list)
    for each in dependencies:
        for link in each.links:
            targets[link.service].append(each.y)
    # In the order of what they call, so that few lines cross.
    order = sorted(targets, key=lambda name: (sum(targets[name]) / len(targets[name]), name))
    height = ROW * max(len(drawn), len(order))
    services = {name: height * (row + 0.5) // len(order) for row, name in enumerate(order)}
    left, right = _width(order), _width([status.name for status in drawn])
    width = left + _GAP + right + _width([each.caption for each in dependencies])
    left_out = len(called) - len(drawn)
    return ServiceMap(services, dependencies, left_out, left, left + _GAP, right, width, height)


def _dependency(status: Status, y: float) -> Dependency:
    health, by_service = Health.of(status), grouped(status.workers, lambda worker: worker.service)
    links = [_link(status, service, by_service[service]) for service in sorted(by_service)]
    callers = [
        link.words + ("" if link.health == health else f" ({link.health.label.lower()})")
        for link in links
    ]
    return Dependency(status.name, y, health, links, f"{health.label}: {', '.join(callers)}")


def _link(status: Status, service: str, workers: Sequence[WorkerStatus]) -> Link:
    health, dissenters = Health.of(status), sum(worker.disagrees for worker in workers)
    if status.state is State.CLOSED and dissenters == len(workers):
        health = Health.of_state(State.OPEN)
    elif status.state is State.CLOSED and not (dissenters or wording.is_limited(status)):
        health = Health.of_state(State.CLOSED)
    return Link(service, sum(worker.calls_per_second for worker in workers), health)


def _width(texts: Sequence[str]) -> int:
    """From U+2E80 on, most letters are twice as wide."""
    letters = max(len(text) + sum(letter >= "\u2e80" for letter in text) for text in texts)
    return round(_PADDING + _LETTER * letters)
