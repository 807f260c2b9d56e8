"""The commands that show incidents and try out notifications."""

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial

from cb_core.errors import ConfigError
from cb_core.features.incidents import messages
from cb_core.features.incidents.operations import Incident
from cb_core.operator.cli.invocation import Invocation
from cb_core.util.text import quoted


def add_incident_commands(command: Callable[..., ArgumentParser]) -> None:
    sub = command("incidents", "List incidents, newest first.", "*", changes=False)
    sub.add_argument("--period", default="30d", help="such as 1d or 7d (default 30d)")
    sub.add_argument("--limit", default="50", help="how many incidents (default 50)")
    sub.add_argument("--id", help="show this one, as text for a post-mortem")
    command("test-notification", "Send a test message to each NOTIFY URL.", None, changes=False)


def _incidents(cli: Invocation) -> None:
    args = cli.args
    if args.id is not None:
        if not (found := cli.control._incident(args.id)):
            raise ConfigError(f"No incident has the id {quoted(args.id)}.")
        cli.show(found.incident, Incident.as_text)
        return
    incidents = cli.control.incidents(args.names or "*", period=args.period, limit=args.limit)
    cli.require_matches(args.names, [incident.name for incident in incidents])
    cli.show(incidents, partial(_table, cli))


def _table(cli: Invocation, incidents: Sequence[Incident]) -> str:
    rows = [
        (
            *(each.id, each.name, f"{each.started:%Y-%m-%d %H:%M:%S}"),
            messages.duration(each.duration),
            (each.outcome or "ongoing").replace("_", " ") + (", injected" if each.injected else ""),
            *(f"{count:,}" for count in (each.failed, each.refused, each.fallbacks)),
            each.cause,
        )
        for each in incidents
    ]
    head = "ID,NAME,STARTED (UTC),DURATION,STATE,FAILED,REFUSED,FALLBACKS,CAUSE"
    return cli.tables._table(head, rows, empty="No incidents in this time.")


def _test_notification(cli: Invocation) -> None:
    problems = cli.control.send_test_notification()
    lines = (f"{label}: {problem or 'sent'}." for label, problem in problems.items())
    results = [{"receiver": label, "problem": problem} for label, problem in problems.items()]
    cli.show(results, lambda _: "\n".join(lines))
    if failed := sum(map(bool, problems.values())):
        raise ConfigError(f"The test did not reach {failed} of {len(problems)} receivers.")


COMMANDS = {"incidents": _incidents, "test-notification": _test_notification}
