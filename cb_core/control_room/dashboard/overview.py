"""Every breaker at a glance: the list, and the map of which service calls which dependency."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cb_core.circuit.machine import State
from cb_core.control_room.dashboard.breaker import SWITCHES, main_switch, switch
from cb_core.errors import StoreError
from cb_core.features.history import charts
from cb_core.features.shedding import control_room as shedding
from cb_core.features.shedding.operations import known_rules
from cb_core.fleet.codec import utc
from cb_core.fleet.policies import combined
from cb_core.fleet.reports import is_calm
from cb_core.fleet.settings import Mode
from cb_core.operator import switches, wording
from cb_core.operator.context import Operator, matching
from cb_core.operator.request import DashboardRequest, Redirect, Reply, render
from cb_core.util import grouped
from cb_core.worker.status import Status, WorkerStatus, worst_first

PER_PAGE = 100
MOST_NAMED = 8  # Broken breakers, in the headline.
MOST_OVERRIDES = 10  # At the top. The mode's filter has the rest.

MOST_BREAKERS = 20  # On the map. Healthy ones are left out past this, the quietest first.
ROW = 34  # Pixels, as are the rest.
_LETTER = 7.3  # The width of one, in the map's monospaced font.
_PADDING = 20
_GAP = 130  # Between the services on the left and the breakers on the right.


class Health(NamedTuple):
    """How the pages label a breaker, and whether they count it as broken."""

    label: str
    colour: State  # That of a circuit in this state.
    is_intended: bool = False  # A rule or its rate_limit refuses calls, and nothing else is wrong.

    @property
    def is_broken(self) -> bool:
        return self.colour is not State.CLOSED and not self.is_intended

    @classmethod
    def of_state(cls, state: State) -> "Health":
        return cls(wording.STATES[state], state)

    @classmethod
    def of(cls, status: Status) -> "Health":
        if status.overdue and status.state is State.CLOSED:
            return cls("Stuck calls", State.HALF_OPEN)
        if wording.is_limited(status):
            verb = "Would limit" if status.mode is Mode.SHADOW else "Limited"
            label = f"{verb} to {wording.percent(status.admitted, 0)}"
            if not status.admitted and status.mode is not Mode.SHADOW:
                return cls(label, State.OPEN)
            is_intended = status.only_rules_limit and not wording.dissent(status)
            return cls(label, State.HALF_OPEN, is_intended)
        if status.state is State.CLOSED and wording.dissent(status):
            return cls("Partly open", State.HALF_OPEN)
        if status.state is State.CLOSED and status.is_throttled:
            return cls("Throttled", State.HALF_OPEN)
        if status.state is State.CLOSED and status.rate_limit_rejections:
            return cls("At its quota", State.HALF_OPEN, is_intended=True)
        return cls.of_state(status.state)


class Triage(NamedTuple):
    notable: list[Status]  # Worst first.
    calm: list[str]  # The rest: closed, automatic, under no rule, and without failures.
    read: Callable[[Collection[str]], list[Status]]  # Gives the statuses of calm names.


def triage(operator: Operator, *, with_errors: bool) -> Triage:
    """Like `Operator.statuses`, for a page that shows few of many. It parses fewer reports."""
    stored, stale = operator.fetch_reports(None)
    worker, rows = operator.worker, grouped(stored, lambda row: row.name)

    def read(names: Collection[str]) -> list[Status]:
        reports = operator.parse_reports([row for name in names for row in rows[name]], names)
        known = operator.known_names(reports)
        return [operator.status_from(n, reports[n], stale=stale) for n in names if n in known]

    view, now, known = worker.view, worker.now(), operator.known_names(rows)
    with worker.locked():
        switched = {n for n, each in view.settings.items() if each.applies(now)}
        notable = {*switched, *matching([*switched & view.settings.patterns], known)}
        declared = view.policies.items()
        notable.update(n for n, each in declared if combined(each).fields.get("shadow"))
        notable.update(
            name for name, state in worker.states.items() if state.news or state.in_flight
        )
        notable.update(view.tripped_names(), view.damaged_names())
    for rule in known_rules(worker):  # A rule for a name also covers its keys, as in name/key.
        keys = [f"{pattern}/*" for pattern in rule.breakers]
        notable.update(filter(rule.covers, known), matching(keys, known))
    notable.update(row.name for row in stored if not is_calm(row, with_errors))
    calm = sorted(known - notable)
    return Triage(sorted(read(notable), key=worst_first), calm, read)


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

    operator, words = request.operator, request.param("q").casefold().split()
    notable, calm, read = triage(operator, with_errors=bool(words))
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
    sparks = {}
    with suppress(StoreError):
        sparks = {} if stale else charts.sparks(operator, [status.name for status in shown])
    minute = int(operator.worker.store_time() // 60)
    overrides = [status for status in notable if status.mode_actor]
    return render(
        "overview",
        "Circuit breakers",
        rows=[
            (
                status,
                request.url("change", status.name),
                charts.sparkline(sparks.get(status.name, {}), minute),
                main_switch(status),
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
        patterns=switches.switched_patterns(operator.worker),
        rules=known_rules(operator.worker),
        map=service_map(shown),
        stale=stale,
        filters=filters,
        selected=set(selected),
        switches=SWITCHES,
    )


def _submit(request: DashboardRequest, selected: Sequence[str]) -> None:
    # A row's button names its own breaker; the bar below the table takes the ticked ones.
    action, _, name = request.posted("row").partition(":")
    if "unshed" in request.form:
        shedding.end_rule(request)
    elif action == "release" and "*" in name:
        switches.release(request.operator, name, **request.signed)
        request.confirm(action, [name])
    elif name:
        switch(request, action, [name])
    else:
        switch(request, request.posted("action"), selected)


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
    elif status.state is State.CLOSED and not (
        dissenters or status.overdue or wording.is_limited(status)
    ):
        health = Health.of_state(State.CLOSED)
    return Link(service, sum(worker.calls_per_second for worker in workers), health)


def _width(texts: Sequence[str]) -> int:
    """From U+2E80 on, most letters are twice as wide."""
    letters = max(len(text) + sum(letter >= "\u2e80" for letter in text) for text in texts)
    return round(_PADDING + _LETTER * letters)
