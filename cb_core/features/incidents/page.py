"""The list of incidents, and one incident with its chart and its text for a post-mortem."""

from cb_core.errors import ConfigError
from cb_core.features.incidents import messages
from cb_core.operator.dashboard.charts import charts
from cb_core.operator.dashboard.request import DashboardRequest, Html, Reply

MOST_INCIDENTS = 200
PERIODS = {"1d": "Day", "7d": "7 days", "30d": "30 days", "90d": "90 days"}


def incidents(request: DashboardRequest) -> Reply:
    problem = ""
    if id := request.param("id"):
        if found := request.control._incident(id):
            title = f"Incident: {found.incident.name}"
            return _render(request, title, incident=found.incident, charts=charts(*found.series))
        problem = "There is no such incident. Incidents are kept for 92 days."
    period = request.param("period") or "30d"
    try:
        name = request.param("name") or "*"
        rows = request.control.incidents(name, period=period, limit=MOST_INCIDENTS)
    except ConfigError as error:
        rows, problem = None, str(error)
    choices = {"period": period, "periods": PERIODS, "most": MOST_INCIDENTS}
    return _render(request, "Incidents", incident=None, rows=rows, problem=problem, **choices)


def _render(request: DashboardRequest, title: str, **context: object) -> Html:
    parent = ("Incidents", request.url("incidents")) if context["incident"] else None
    return request.render("incidents", title, parent, messages=messages, **context)
