"""The command, the page and `doctor`'s check of the exposure."""

from collections.abc import Iterator
from datetime import timedelta

from cb_core.errors import ConfigError
from cb_core.features.exposure.operations import Exposure, exposure
from cb_core.operator import wording
from cb_core.operator.context import Operator
from cb_core.operator.exports import json_file
from cb_core.operator.invocation import AddCommand, Finding, Invocation, Row
from cb_core.operator.request import DashboardRequest, Reply, Tab, render
from cb_core.util import grouped
from cb_core.worker.callers import VIEW

MOST_ROWS = 500  # On the page.
PERIODS = {"10m": "10 minutes", "1d": "Day", "7d": "7 days", "30d": "30 days"}
TIMEOUTS = {True: "yes", False: "none", None: "unknown"}
NOTHING = "No view, task or command has called a breaker in this time."

_BUSY = 20  # Requests, since yesterday began.
_MENDED_AFTER = timedelta(minutes=10)  # Of calls that all have a timeout.
_MOST_NAMED = 3  # Breakers, in one finding.


def share(row: Exposure) -> str:
    return wording.percent(row.time_share, 0)


def add_commands(add: AddCommand) -> None:
    sub = add("exposure", "Show which views and jobs each dependency can take down.", _list, "*")
    sub.add_argument("--period", default="7d", help="such as 10m or 30d (default 7d)")


def _list(cli: Invocation) -> None:
    found = exposure(cli.operator, cli.patterns, period=cli.args.period)
    cli.require_matches([row.name for row in found])
    head = "CALLER,BREAKER,RUNS,CALLS,TIME,TIMEOUT,FAILED,REFUSED,LAST SEEN (UTC),TO MEND"
    has_services = len({row.service for row in found}) > 1
    rows = (_cells(row, has_services=has_services) for row in found)
    cli.show(found, lambda _: cli.table(head, rows, empty=NOTHING))


def _cells(row: Exposure, *, has_services: bool) -> Row:
    caller = f"{row.kind} {row.caller}" + (f" ({row.service})" if has_services else "")
    return (
        *(caller, row.name, f"{row.runs:,}", f"{row.calls:,}", share(row)),
        *(TIMEOUTS[row.has_timeout], row.when_failed or "-", row.when_refused or "-"),
        f"{row.last_problem or row.last_call:%Y-%m-%d %H:%M}",
        row.advice or "-",
    )


def _is_busy_without_a_timeout(row: Exposure) -> bool:
    is_mended = not row.last_problem or row.last_call - row.last_problem > _MENDED_AFTER
    return row.kind == VIEW and row.runs >= _BUSY and row.has_timeout is False and not is_mended


def _views_without_timeouts(operator: Operator) -> Iterator[Finding]:
    exposed = filter(_is_busy_without_a_timeout, exposure(operator, period="1d"))
    for view, its in grouped(exposed, lambda row: row.caller).items():
        names = list(dict.fromkeys(row.name for row in its))
        yield Finding(
            "timeout",
            view,
            f"This view calls {wording.some(names, _MOST_NAMED)} with no timeout, so a hang there "
            f"holds its workers. {its[0].advice}",
        )


def _page(request: DashboardRequest) -> Reply:
    name, period = request.param("name") or "*", request.param("period") or "7d"
    try:
        rows, problem = exposure(request.operator, name, period=period), ""
    except ConfigError as error:
        rows, problem = [], str(error)
    if request.param("format").casefold() == "json":
        return json_file({"error": problem}, 400) if problem else json_file(rows)
    has_services = len({row.service for row in rows}) > 1
    return render(
        "exposure", "Exposure", rows=rows, problem=problem, period=period, has_services=has_services
    )


TABS = {"exposure": Tab("Exposure", _page)}
CHECKS = [_views_without_timeouts]
