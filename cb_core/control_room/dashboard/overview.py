"""Every breaker at a glance: the headline, the list and its filters."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cb_core.circuit.machine import State
from cb_core.control_room.dashboard.breaker import SWITCHES, main_switch, switch
from cb_core.control_room.dashboard.call_map import call_map, on_the_map
from cb_core.control_room.dashboard.health import Health
from cb_core.errors import StoreError
from cb_core.features.exposure.operations import stored_callers
from cb_core.features.history import charts
from cb_core.features.history.layout import DAY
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
from cb_core.worker.status import Status, worst_first

PER_PAGE = 100
MOST_NAMED = 8  # Broken breakers, in the headline.
MOST_OVERRIDES = 10  # At the top. The mode's filter has the rest.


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
    sparks, callers = {}, {}
    with suppress(StoreError):
        if not stale:
            sparks = charts.sparks(operator, [status.name for status in shown])
        if not stale and (drawn := on_the_map(shown)):
            since = operator.worker.store_time() - DAY
            callers = stored_callers(operator, [status.name for status in drawn], since)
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
        map=call_map(shown, callers),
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
