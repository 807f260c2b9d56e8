"""The commands and the page that show incidents, and the checks of notifications."""

from collections.abc import Iterator
from functools import partial

from cb_core.errors import ConfigError
from cb_core.features.history.charts import charts
from cb_core.features.incidents import Monitor, messages
from cb_core.features.incidents.operations import Incident, by_id, incidents, send_test_notification
from cb_core.operator import wording
from cb_core.operator.context import Operator
from cb_core.operator.invocation import AddCommand, Finding, Invocation, Row
from cb_core.operator.request import DashboardRequest, Reply, Tab, render
from cb_core.util.text import quoted

MOST_INCIDENTS = 200
_MOST_NAMED = 3  # Hurt callers, in a line of the list.
PERIODS = {"1d": "Day", "7d": "7 days", "30d": "30 days", "90d": "90 days"}


def add_commands(add: AddCommand) -> None:
    sub = add("incidents", "List incidents, newest first.", _list, "*")
    sub.add_argument("--period", default="30d", help="such as 1d or 7d (default 30d)")
    sub.add_argument("--limit", default="50", help="how many incidents (default 50)")
    sub.add_argument("--id", help="show this one, as text for a post-mortem")
    add("test-notification", "Send a test message to each NOTIFY URL.", _test_notification)


def _list(cli: Invocation) -> None:
    args = cli.args
    if args.id is not None:
        if not (one := by_id(cli.operator, args.id)):
            raise ConfigError(f"No incident has the id {quoted(args.id)}.")
        cli.show(one.incident, Incident.as_text)
        return
    found = incidents(cli.operator, cli.patterns, period=args.period, limit=args.limit)
    cli.require_matches([incident.name for incident in found])
    head = "ID,NAME,STARTED (UTC),DURATION,STATE,FAILED,REFUSED,FALLBACKS,HURT,CAUSE"
    cli.show(found, lambda _: cli.table(head, map(_row, found), empty="No incidents in this time."))


def _row(each: Incident) -> Row:
    return (
        *(each.id, each.name, f"{each.started:%Y-%m-%d %H:%M:%S}", wording.span(each.duration)),
        (each.outcome or "ongoing").replace("_", " ") + (", injected" if each.injected else ""),
        *(f"{count:,}" for count in (each.failed, each.refused, each.fallbacks)),
        wording.some(list(map(str, each.hurt)), _MOST_NAMED) or "-",
        each.cause,
    )


def _test_notification(cli: Invocation) -> None:
    problems = send_test_notification(cli.operator)
    lines = (f"{label}: {problem or 'sent'}." for label, problem in problems.items())
    results = [{"receiver": label, "problem": problem} for label, problem in problems.items()]
    cli.show(results, lambda _: "\n".join(lines))
    if failed := sum(map(bool, problems.values())):
        raise ConfigError(f"The test did not reach {failed} of {len(problems)} receivers.")


def _receivers(operator: Operator) -> Iterator[Finding]:
    monitor = Monitor.of(operator.worker)
    for receiver in monitor.receivers.all if monitor.receivers else ():
        try:
            receiver.check()
        except ConfigError as error:
            yield Finding("notify", receiver.label, str(error))
    for label, problem in monitor.delivery_problems().items():
        advice = "Check the URL and each of its channels or addresses with `test-notification`."
        yield Finding("notify", label, f"Notifications: {problem}. {advice}")


def _page(request: DashboardRequest) -> Reply:
    reply, problem = partial(render, "incidents", outcomes=messages.OUTCOMES), ""
    if id := request.param("id"):
        if found := by_id(request.operator, id):
            title, here = (
                f"Incident: {found.incident.name}",
                ("Incidents", request.url("incidents")),
            )
            return reply(title, here, incident=found.incident, charts=charts(*found.series))
        problem = "There is no such incident. Incidents are kept for 92 days."
    name, period = request.param("name") or "*", request.param("period") or "30d"
    try:
        rows = incidents(request.operator, name, period=period, limit=MOST_INCIDENTS)
    except ConfigError as error:
        rows, problem = None, str(error)
    return reply("Incidents", incident=None, rows=rows, problem=problem, period=period)


TABS = {"incidents": Tab("Incidents", _page)}
CHECKS = [_receivers]
