"""Every breaker at a glance."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cb_core.circuit.machine import State
from cb_core.control import wording
from cb_core.control.shedding import known_rules
from cb_core.dashboard import charts, switching
from cb_core.dashboard.request import Desk, Redirect, Reply
from cb_core.errors import StoreError
from cb_core.fleet.records import Mode
from cb_core.history.account import Spark
from cb_core.runtime.status import Status, WorkerStatus

PER_PAGE = 100
MOST_SERVICES = 12  # Columns of the grid.
MOST_OVERRIDES = 10  # At the top. The mode's filter has the rest.


class Line(NamedTuple):
    """What searching and filtering need of a breaker."""

    name: str
    state: State
    mode: Mode
    last_error: str | None


class Use(NamedTuple):
    """One service's calls to one breaker."""

    calls_per_second: float
    error_share: float | None
    state: State


def overview(desk: Desk) -> Reply:
    selected = desk.form.getlist("_selected_action")
    if desk.is_post and _press(desk, selected):
        return Redirect(desk.url("changelist") + desk.here().rstrip("?"))

    words = desk.asked("q").casefold().split()
    notable, calm, read = desk.control._skim(with_errors=bool(words))
    everything = [
        *(Line(status.name, status.state, status.mode, status.last_error) for status in notable),
        *(Line(name, State.CLOSED, Mode.AUTO, None) for name in calm),
    ]
    found = [
        line
        for line in everything
        if all(word in f"{line.name} {line.last_error or ''}".casefold() for word in words)
    ]
    filters = [
        _filter(desk, "state", wording.STATES, found),
        _filter(desk, "mode", wording.MODES, found),
    ]
    for key in ("state", "mode"):
        if wanted := desk.asked(key).casefold():
            found = [line for line in found if getattr(line, key) == wanted]
    size = max(1, len(found)) if desk.asked("all") else PER_PAGE
    last = max(1, -(-len(found) // size))
    number = min(max(1, int(desk.asked("p")[:9])), last) if desk.asked("p").isdecimal() else 1
    names = dict.fromkeys(line.name for line in found[(number - 1) * size : number * size])
    shown = [status for status in notable if status.name in names]
    shown += read(dict.fromkeys(name for name in calm if name in names))

    stale = wording.staleness(shown or notable or read(calm[:1]))
    sparks: Mapping[str, Spark] = {}
    with suppress(StoreError):
        sparks = {} if stale else desk.control._sparks([status.name for status in shown])
    minute = int(desk.control._store_time() // 60)
    rules = known_rules(desk.breakers._worker())
    overrides = [status for status in notable if status.mode is not Mode.AUTO]
    return desk.render(
        "overview",
        "Circuit breakers",
        rows=[
            (
                status,
                desk.url("change", status.name),
                charts.sparkline(sparks.get(status.name, {}), minute),
                switching.likely_switches(status),
            )
            for status in shown
        ],
        paging={"number": number, "last": last, "first": (number - 1) * size + 1, "of": len(found)},
        total=len(everything),
        states=Counter(line.state for line in everything),
        overrides=overrides[:MOST_OVERRIDES],
        more_overrides=len(overrides[MOST_OVERRIDES:]),
        rules=rules,
        backlog=[] if stale else desk.control._own_backlog(),
        ailing=[] if stale else desk.control._ailing(),
        grid=_grid(shown),
        stale=stale,
        filters=filters,
        selected=set(selected),
    )


def _press(desk: Desk, selected: Sequence[str]) -> bool:
    if "unshed" in desk.form:
        return switching.end_rule(desk)
    # A row's button names its own breaker; the bar above the table takes the ticked ones.
    action, _, name = desk.posted("row").partition(":")
    if name:
        return switching.switch(desk, action, [name])
    return switching.switch(desk, desk.posted("action"), selected)


def _filter(
    desk: Desk, key: str, labels: Mapping[Any, str], lines: Sequence[Line]
) -> dict[str, Any]:
    counts = Counter(getattr(line, key) for line in lines)
    counts[""] = len(lines)
    chosen = desk.asked(key).casefold()
    choices = [
        (label, counts[value], desk.here(**{"p": "", key: value}), value == chosen)
        for value, label in {"": "All", **labels}.items()
    ]
    return {"key": key, "chosen": chosen, "choices": choices}


def _grid(statuses: Sequence[Status]) -> dict[str, Any]:
    """Say which service calls which dependency."""
    rows = []
    busiest: defaultdict[str, float] = defaultdict(float)
    for status in statuses:
        workers: defaultdict[str, list[WorkerStatus]] = defaultdict(list)
        for worker in status.workers:
            workers[worker.service].append(worker)
            busiest[worker.service] += worker.calls_per_second
        if workers:
            rows.append((status.name, {key: _use(status, ws) for key, ws in workers.items()}))
    services = sorted(busiest, key=busiest.__getitem__, reverse=True)
    return {
        "services": sorted(services[:MOST_SERVICES]),
        "more": len(services[MOST_SERVICES:]),
        "rows": rows,
    }


def _use(status: Status, workers: Sequence[WorkerStatus]) -> Use:
    rate = sum(worker.calls_per_second for worker in workers)
    failing = sum(worker.calls_per_second * (worker.error_share or 0) for worker in workers)
    is_cut_off = all(worker.disagrees for worker in workers) and status.state is State.CLOSED
    return Use(rate, failing / rate if rate else None, State.OPEN if is_cut_off else status.state)
