"""The overview's map of which view, task or command calls which dependency.

Where none of a service's callers is known, or there is no room for it, the service stands in.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cb_core.circuit.machine import State
from cb_core.control_room.dashboard.health import Health
from cb_core.features.history.callers import Caller, Callers
from cb_core.operator import wording
from cb_core.util import grouped
from cb_core.worker.callers import VIEW
from cb_core.worker.status import Status, WorkerStatus

MOST_BREAKERS = 20  # Healthy ones are left out past this, the quietest first.
MOST_CALLERS = 20  # Those of broken breakers come first, and then the busiest.
ROW = 34  # Pixels, as are the rest.
_LETTER = 7.3  # The width of one, in the map's monospaced font.
_PADDING = 20
_GAP = 130  # Between the callers on the left and the breakers on the right.
_LONGEST_NAME = 40  # Of a caller, in letters.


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
    lines: dict[str, Health]  # By the label that each comes from.
    caption: str


class CallMap(NamedTuple):
    callers: dict[str, float]  # Each label's y.
    dependencies: list[Dependency]
    left_out: int
    caller_width: int
    dependency_x: int
    dependency_width: int
    width: int
    height: int


def on_the_map(statuses: Sequence[Status]) -> list[Status]:
    called = sorted(
        (status for status in statuses if status.workers),
        key=lambda status: (not Health.of(status).is_broken, -status.calls_per_second),
    )
    most = max(MOST_BREAKERS, sum(Health.of(status).is_broken for status in called))
    # Not by traffic, or the map would be redrawn in another order with each refresh.
    return sorted(called[:most], key=lambda each: (not Health.of(each).is_broken, each.name))


def call_map(statuses: Sequence[Status], callers: Mapping[str, Callers]) -> CallMap | None:
    """Return None if no worker has called any of them lately."""
    if not (drawn := on_the_map(statuses)):
        return None
    labels = _labels(drawn, callers)
    dependencies = [
        _dependency(status, ROW * (row + 0.5), callers.get(status.name, {}), labels)
        for row, status in enumerate(drawn)
    ]
    targets = defaultdict(list)
    for each in dependencies:
        for label in each.lines:
            targets[label].append(each.y)
    # In the order of what they call, so that few lines cross.
    order = sorted(targets, key=lambda label: (sum(targets[label]) / len(targets[label]), label))
    height = ROW * max(len(drawn), len(order))
    places = {label: height * (row + 0.5) // len(order) for row, label in enumerate(order)}
    dependencies = [each._replace(y=each.y * height // (ROW * len(drawn))) for each in dependencies]
    left, right = _width(order), _width([status.name for status in drawn])
    width = left + _GAP + right + _width([each.caption for each in dependencies])
    left_out = sum(bool(status.workers) for status in statuses) - len(drawn)
    return CallMap(places, dependencies, left_out, left, left + _GAP, right, width, height)


def _labels(drawn: Sequence[Status], callers: Mapping[str, Callers]) -> dict[Caller, str]:
    """Choose the callers that there is room for."""
    calls, at_risk = Counter[Caller](), set[Caller]()
    for status in drawn:
        its = callers.get(status.name, {})
        calls.update({caller: calling.calls for caller, calling in its.items()})
        at_risk.update(its if Health.of(status).is_broken else ())
    chosen = sorted(calls, key=lambda each: (each not in at_risk, -calls[each], each))
    has_services = len({caller.service for caller in chosen}) > 1
    return {caller: _label(caller, has_services=has_services) for caller in chosen[:MOST_CALLERS]}


def _label(caller: Caller, *, has_services: bool) -> str:
    service, kind, name = caller
    name = name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
    name = name if kind == VIEW else f"{kind} {name}"
    return f"{service}: {name}" if has_services else name


def _dependency(
    status: Status, y: float, callers: Callers, labels: Mapping[Caller, str]
) -> Dependency:
    health, by_service = Health.of(status), grouped(status.workers, lambda worker: worker.service)
    links = [_link(status, service, by_service[service]) for service in sorted(by_service)]
    lines: dict[str, Health] = {}
    for link in links:
        its = [labels.get(caller) for caller in callers if caller.service == link.service]
        lines |= {label or f"service {link.service}": link.health for label in its or [None]}
    words = [
        link.words + ("" if link.health == health else f" ({link.health.label.lower()})")
        for link in links
    ]
    return Dependency(status.name, y, health, lines, f"{health.label}: {', '.join(words)}")


def _link(status: Status, service: str, workers: Sequence[WorkerStatus]) -> Link:
    health, dissenters = Health.of(status), sum(worker.disagrees for worker in workers)
    if status.state is State.CLOSED and dissenters == len(workers):
        health = Health.of_state(State.OPEN)
    elif status.state is State.CLOSED and not (
        dissenters or status.overdue or wording.is_limited(status)
    ):
        health = Health.of_state(State.CLOSED)
    return Link(service, sum(worker.calls_per_second for worker in workers), health)


def _width(texts: Sequence[str]) -> int:
    """From U+2E80 on, most letters are twice as wide."""
    letters = max(len(text) + sum(letter >= "\u2e80" for letter in text) for text in texts)
    return round(_PADDING + _LETTER * letters)
