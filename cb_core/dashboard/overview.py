"""Every breaker at a glance."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cb_core.circuit.machine import State
from cb_core.control import wording
from cb_core.dashboard import charts, switching
from cb_core.dashboard.health import Health
from cb_core.dashboard.request import DashboardRequest, Redirect, Reply
from cb_core.dashboard.service_map import service_map
from cb_core.errors import StoreError
from cb_core.fleet.records import Mode
from cb_core.history.layout import Spark
from cb_core.stores.json_fields import utc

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
        replayer_warning=request.control.worker.replayers.warning,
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
