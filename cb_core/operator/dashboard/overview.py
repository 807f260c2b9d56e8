"""Every breaker at a glance."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cb_core.circuit.machine import State
from cb_core.errors import StoreError
from cb_core.features.history.layout import Spark
from cb_core.features.parking import Parking
from cb_core.fleet.codec import utc
from cb_core.fleet.settings import Mode
from cb_core.operator import wording
from cb_core.operator.dashboard import charts, switching
from cb_core.operator.dashboard.request import DashboardRequest, Health, Redirect, Reply
from cb_core.util import grouped
from cb_core.worker.status import Status, WorkerStatus

# Lay out the map of which service calls which dependency: services left, breakers right.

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


# Every breaker at a glance.

PER_PAGE = 100
MOST_NAMED = 8  # Broken breakers, in the headline.
MOST_OVERRIDES = 10  # At the top. The mode's filter has the rest.


class Searchable(NamedTuple):
    """What searching and filtering need of a breaker."""

    name: str
    state: State
    mode: Mode
    last_error: str | None


def overview(request: DashboardRequest) -> Reply:
    # The script sends all the ticks in one field, a line for each.
    selected = re.findall("[^\r\n]+", "\n".join(request.form.getlist("_selected_action")))
    if request.is_post and request.attempt(_submit, request, selected):
        return Redirect(request.url("changelist") + request.here().rstrip("?"))

    words = request.param("q").casefold().split()
    notable, calm, read = request.control.overview(with_errors=bool(words))
    notable.sort(key=lambda status: not Health.of(status).is_broken)
    broken = [status for status in notable if Health.of(status).is_broken]
    everything = [Searchable(s.name, s.state, s.mode, s.last_error) for s in notable]
    everything += [Searchable(name, State.CLOSED, Mode.AUTO, None) for name in calm]
    found = [
        line
        for line in everything
        if all(word in f"{line.name} {line.last_error or ''}".casefold() for word in words)
    ]
    filters = [
        _filter(request, "state", wording.STATES, found),
        _filter(request, "mode", wording.MODES, found),
    ]
    for key in ("state", "mode"):
        if wanted := request.param(key).casefold():
            found = [line for line in found if getattr(line, key) == wanted]
    size = max(1, len(found)) if request.param("all") else PER_PAGE
    last = max(1, -(-len(found) // size))
    page = request.param("p")
    number = min(max(1, int(page[:9])), last) if page.isdecimal() else 1
    names = dict.fromkeys(line.name for line in found[(number - 1) * size : number * size])
    shown = [status for status in notable if status.name in names]
    shown += read(dict.fromkeys(name for name in calm if name in names))

    stale = wording.staleness(shown or notable or read(calm[:1]))
    sparks: Mapping[str, Spark] = {}
    with suppress(StoreError):
        sparks = {} if stale else request.control.sparklines([status.name for status in shown])
    backlog = [] if stale else request.control.backlog_if_any()
    unreplayed = []
    with suppress(StoreError):
        unreplayed = request.control.unreplayed(backlog)
    minute = int(request.control.worker.store_time() // 60)
    overrides = [status for status in notable if status.mode_actor]
    return request.render(
        "overview",
        "Circuit breakers",
        rows=[
            (
                status,
                request.url("change", status.name),
                charts.sparkline(sparks.get(status.name, {}), minute),
                switching.main_switch(status),
            )
            for status in shown
        ],
        paging={"number": number, "last": last, "first": (number - 1) * size + 1, "of": len(found)},
        total=len(everything),
        broken=broken,
        today=request.when(utc(60 * minute), "%Y-%m-%d"),
        most_named=MOST_NAMED,
        overrides=overrides[:MOST_OVERRIDES],
        more_overrides=len(overrides[MOST_OVERRIDES:]),
        patterns=request.control.cached_patterns(),
        rules=request.control.cached_rules(),
        backlog=backlog,
        unreplayed=unreplayed,
        replayer_warning=Parking.of(request.control.worker).replayers.warning,
        failing_components=[] if stale else request.control.failing_components(),
        map=service_map(shown),
        stale=stale,
        filters=filters,
        selected=set(selected),
        switches=switching.ACTIONS,
    )


def _submit(request: DashboardRequest, selected: Sequence[str]) -> None:
    # A row's button names its own breaker; the bar below the table takes the ticked ones.
    action, _, name = request.posted("row").partition(":")
    if "unshed" in request.form:
        switching.end_rule(request)
    elif action == "release" and "*" in name:
        request.control.release(name, **request.signed)
        request.confirm(action, [name])
    elif name:
        switching.switch(request, action, [name])
    else:
        switching.switch(request, request.posted("action"), selected)


def _filter(
    request: DashboardRequest, key: str, labels: Mapping[Any, str], lines: Sequence[Searchable]
) -> dict[str, Any]:
    counts = Counter(getattr(line, key) for line in lines)
    counts[""] = len(lines)
    chosen = request.param(key).casefold()
    choices = [
        (label, counts[value], request.here(**{"p": "", key: value}), value == chosen)
        for value, label in {"": "All", **labels}.items()
    ]
    return {"key": key, "chosen": chosen, "choices": choices}
