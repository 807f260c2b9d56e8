"""The page of failures, and the availability report."""

from cb_core.errors import ConfigError, StoreError
from cb_core.operator import exports
from cb_core.operator.dashboard import monitoring
from cb_core.operator.dashboard.request import DashboardRequest, Reply
from cb_core.operator.exports import File

MOST_GROUPS = 500
PERIODS = {"1h": "Hour", "1d": "Day", "7d": "7 days", "30d": "30 days"}
_CSV_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Disposition": 'attachment; filename="availability.csv"',
}


def failures(request: DashboardRequest) -> Reply:
    words = request.param("q").casefold().split()
    groups = [
        g
        for g in request.control.failures()
        if all(word in f"{g.name} {g.type} {g.place} {g.sample}".casefold() for word in words)
    ]
    return request.render("failures", "Failures", groups=groups[:MOST_GROUPS], total=len(groups))


def report(request: DashboardRequest) -> Reply:
    names = [name for name in request.param("name").split(",") if name.strip()] or ["*"]
    if request.param("name").casefold() == "all":  # As the box suggests.
        names = ["*"]
    period, until = request.param("period") or "30d", request.param("until") or None
    form, problem = request.param("format").lower(), ""
    is_file = form in ("csv", "json")
    is_for_a_program = is_file and "text/html" not in request.accept  # A person gets the form back.
    try:
        rows = request.control.report(names, period=period, until=until)
    except ConfigError as error:
        if is_for_a_program:
            return monitoring.failed(error, 400)
        rows, problem = [], str(error)
    except StoreError as error:
        if is_for_a_program:
            return monitoring.failed(error, 503)
        raise
    if is_file and not rows and (problem or request.param("name")):
        if is_for_a_program:
            return monitoring.failed(ConfigError("No breaker matches that name."), 404)
        form = ""
    if form == "json":
        return File(exports.as_json(rows), "application/json")
    if form == "csv":
        content = exports.as_csv(rows).encode("utf-8-sig")  # Excel needs the byte order mark.
        return File(content, "text/csv; charset=utf-8", headers=_CSV_HEADERS)
    return request.render(
        "report", "Availability", rows=rows, problem=problem, period=period, periods=PERIODS
    )
