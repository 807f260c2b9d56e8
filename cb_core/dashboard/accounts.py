"""The register of failures and the availability report."""

from cb_core.control import exports
from cb_core.control.exports import File
from cb_core.dashboard import monitoring
from cb_core.dashboard.request import Desk, Reply
from cb_core.errors import ConfigError, StoreError

MOST_GROUPS = 500
PERIODS = {"1h": "Hour", "1d": "Day", "7d": "7 days", "30d": "30 days"}


def failures(desk: Desk) -> Reply:
    words = desk.asked("q").casefold().split()
    groups = [
        group
        for group in desk.control.failures()
        if all(
            w in f"{group.name} {group.type} {group.place} {group.sample}".casefold() for w in words
        )
    ]
    return desk.render("failures", "Failures", groups=groups[:MOST_GROUPS], total=len(groups))


def report(desk: Desk) -> Reply:
    pattern, period = (
        [name for name in desk.asked("name").split(",") if name.strip()] or ["*"],
        desk.asked("period") or "30d",
    )
    form, problem = desk.asked("format").lower(), ""
    is_file = form in ("csv", "json")
    try:
        rows = desk.control.report(pattern, period=period, until=desk.asked("until") or None)
    except ConfigError as error:
        if is_file:
            return monitoring.failed(error, 400)
        rows, problem = [], str(error)
    except StoreError as error:
        if is_file:
            return monitoring.failed(error, 503)
        raise
    if is_file and desk.asked("name") and not rows:
        return monitoring.failed(ConfigError("No breaker matches that name."), 404)
    if form == "json":
        return File(exports.as_json(rows), "application/json")
    if form == "csv":
        saved = {"Content-Disposition": 'attachment; filename="availability.csv"'}
        # With the mark by which Excel knows UTF-8.
        content = exports.as_csv(rows).encode("utf-8-sig")
        return File(
            content, "text/csv; charset=utf-8", headers={"Cache-Control": "no-store", **saved}
        )
    return desk.render(
        "report", "Availability", rows=rows, problem=problem, period=period, periods=PERIODS
    )
