"""The commands and pages of the history: failures, availability and suggested values."""

import csv
import io
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import astuple, fields
from datetime import datetime
from typing import Any

from cb_core.circuit.policy import show_field
from cb_core.errors import ConfigError, StoreError
from cb_core.features.history.availability import Availability, Period
from cb_core.features.history.charts import charts
from cb_core.features.history.operations import FailureGroup, failures, report, series
from cb_core.features.history.suggest import Suggestion, suggest
from cb_core.operator import wording
from cb_core.operator.context import matching, read_patterns
from cb_core.operator.exports import File, as_json, failed, json_file
from cb_core.operator.invocation import AddCommand, Invocation, Row
from cb_core.operator.request import DashboardRequest, Reply, Tab, render
from cb_core.util import values
from cb_core.worker.status import Status

MOST_GROUPS = 500
PERIODS = {"1h": "Hour", "1d": "Day", "7d": "7 days", "30d": "30 days"}
_CSV_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Disposition": 'attachment; filename="availability.csv"',
}


def budget(left: float | None) -> str:
    if left is None or left >= 0:
        return wording.percent(left, 0)
    return f"none; {float(f'{1 - left:.3g}'):,g} times spent"


def asides(report: Availability) -> list[str]:
    """Say what the report's figures leave out: shadow mode's evidence, and rehearsals."""
    counts = {
        "would have been refused in shadow mode": report.shadow_rejections,
        "failed in rehearsals, and spent no budget": report.injected,
        "got a 429": report.throttled,
    }
    return wording.counted(counts)


def _as_csv(rows: Sequence[Availability]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(Availability))
    writer.writerows(map(_csv_value, astuple(row)) for row in rows)
    return text.getvalue()


def _csv_value(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, float):
        return round(value, 9)
    # A spreadsheet would run it as a formula, also after a ";" where that is the separator.
    if isinstance(value, str):
        return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", value)
    return value


def add_commands(add: AddCommand) -> None:
    add("failures", "Show failures by type and place.", _failures, "*")
    sub = add("report", "Show availability and error budgets.", _report, "*")
    sub.add_argument("--period", default="30d", help="such as 1h, 1d or 7d (default 30d)")
    sub.add_argument("--until", help="its end, such as 2030-01-31T14:00 in UTC; otherwise now")
    sub.add_argument("--csv", action="store_true", help="print CSV")
    add("suggest", "Propose thresholds from the history, with reasons.", _suggest, "*")
    add("export", "Print the operators' tuning as settings to commit.", _export, "*")


def _failures(cli: Invocation) -> None:
    groups = failures(cli.operator, cli.patterns)
    cli.require_matches([group.name for group in groups])
    head = "NAME,COUNT,TYPE,PLACE,FIRST,LAST,SAMPLE"
    cli.show(groups, lambda _: cli.table(head, map(_failure_row, groups), empty="No failures."))


def _failure_row(group: FailureGroup) -> Row:
    seen = map(wording.timestamp, (group.first_seen, group.last_seen))
    return group.name, str(group.count), group.type, group.place, *seen, group.sample


def _report(cli: Invocation) -> None:
    args = cli.args
    if args.json and args.csv:
        raise ConfigError("Give --json or --csv, not both.")
    rows = report(cli.operator, cli.patterns, period=args.period, until=args.until)
    cli.require_matches([row.name for row in rows])
    cli.show(rows, lambda _: _as_csv(rows).rstrip("\n") if args.csv else _report_table(cli, rows))


def _report_table(cli: Invocation, report: Sequence[Availability]) -> str:
    if not report:
        return "No breakers."
    rows = [
        (
            *(row.name, str(row.calls), wording.percent(row.availability, 3)),
            wording.percent(row.availability_with_fallbacks, 3),
            *(values.show_share(row.objective), budget(row.budget_left)),
            ("" if row.is_complete else "over ") + wording.span(60 * row.minutes_open),
            *(wording.span(60 * row.minutes_allowed), str(row.incidents)),
            wording.span(row.mean_time_to_recover),
        )
        for row in report
    ]
    head = "NAME,CALLS,AVAILABLE,WITH FALLBACKS,OBJECTIVE,BUDGET LEFT,OPEN,ALLOWED,INCIDENTS,MTTR"
    period = f"From {wording.timestamp(report[0].since)} to {wording.timestamp(report[0].until)}"
    notes = [f"{row.name}: {aside}." for row in report for aside in asides(row)]
    return "\n".join([period, cli.table(head, rows), *notes])


def _suggest(cli: Invocation) -> None:
    statuses = sorted(_fresh_statuses(cli), key=lambda status: status.name)
    suggestions = [suggest(cli.operator, status.name) for status in statuses]
    if cli.args.json:
        cli.out(as_json(suggestions[0] if cli.has_one_name else suggestions))
        return
    pages = [_suggestion_text(cli, *pair) for pair in zip(suggestions, statuses, strict=True)]
    cli.out("\n\n".join(pages) or f"No breakers in {cli.operator.worker.store}.")


def _suggestion_text(cli: Invocation, suggestion: Suggestion, status: Status) -> str:
    changes = [
        f"{key}={show_field(key, value)}"
        for key, value in suggestion.fields.items()
        if key not in suggestion.needs_code and value != getattr(status.policy, key)
    ]
    command = shlex.join(["tune", *["--"] * status.name.startswith("-"), status.name, *changes])
    rows = [
        (
            key,
            show_field(key, getattr(status.policy, key)),
            show_field(key, value),
            suggestion.reasons[key],
        )
        for key, value in suggestion.fields.items()
    ]
    parts = [
        f"{status.name}: {suggestion.summary}",
        cli.table("FIELD,NOW,SUGGESTED,WHY", rows),
        f"To apply them: {command}" if changes else "",
    ]
    return "\n".join(filter(None, parts))


def _export(cli: Invocation) -> None:
    _fresh_statuses(cli)
    view = cli.operator.worker.view
    with view.locked():
        tuned = {name: each.tuning for name, each in view.settings.items() if each.tuning}
    # Only text and whole numbers, so that it is both Python and JSON.
    settings = {
        name: {
            key: value if type(value) is int else show_field(key, value)
            for key, value in sorted(tuned[name].items())
        }
        for name in sorted(matching(read_patterns(cli.patterns), tuned))
    }
    cli.out(json.dumps(settings, indent=4, ensure_ascii=False))
    if not cli.args.json:
        advice = "Merge this into the BREAKERS setting. Once that is deployed, untune them."
        cli.err(advice if settings else "Nothing is tuned.")


def _fresh_statuses(cli: Invocation) -> Sequence[Status]:
    statuses = cli.operator.statuses(cli.patterns)
    cli.require_matches([status.name for status in statuses])
    if any(status.stale for status in statuses):
        raise StoreError(f"Cannot use {cli.operator.worker.store}: it is not answering.")
    return statuses


def _failures_page(request: DashboardRequest) -> Reply:
    words = request.param("q").casefold().split()
    groups = [
        g
        for g in failures(request.operator)
        if all(word in f"{g.name} {g.type} {g.place} {g.sample}".casefold() for word in words)
    ]
    return render("failures", "Failures", groups=groups[:MOST_GROUPS], total=len(groups))


def _report_page(request: DashboardRequest) -> Reply:
    names = [name for name in request.param("name").split(",") if name.strip()] or ["*"]
    if request.param("name").casefold() == "all":  # As the box suggests.
        names = ["*"]
    period, until = request.param("period") or "30d", request.param("until") or None
    form, problem = request.param("format").lower(), ""
    is_file = form in ("csv", "json")
    is_for_a_program = is_file and "text/html" not in request.accept  # A person gets the form back.
    try:
        rows = report(request.operator, names, period=period, until=until)
    except ConfigError as error:
        if is_for_a_program:
            return failed(error, 400)
        rows, problem = [], str(error)
    except StoreError as error:
        if is_for_a_program:
            return failed(error, 503)
        raise
    if is_file and not rows and (problem or request.param("name")):
        if is_for_a_program:
            return failed(ConfigError("No breaker matches that name."), 404)
        form = ""
    if form == "json":
        return json_file(rows)
    if form == "csv":
        content = _as_csv(rows).encode("utf-8-sig")  # Excel needs the byte order mark.
        return File(content, "text/csv; charset=utf-8", headers=_CSV_HEADERS)
    return render(
        "report", "Availability", rows=rows, problem=problem, period=period, periods=PERIODS
    )


def of_breaker(request: DashboardRequest, name: str, seconds: float) -> dict[str, Any]:
    """Return what a breaker's page shows of its history."""
    operator = request.operator
    period = Period.ending(None, seconds, operator.worker.store_time())
    return {
        "failures": failures(operator, name),
        "report": next(iter(report(operator, name, period=seconds)), None),
        "charts": charts(period, series(operator, name, period.partitions)),
        # It reads weeks of history, and a refresh does not show it.
        "suggestion": None if request.is_live else suggest(operator, name),
    }


TABS = {"failures": Tab("Failures", _failures_page), "report": Tab("Availability", _report_page)}
