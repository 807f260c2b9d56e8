"""The commands and the page that show supervised components, and restart and stop them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from cb_core.errors import ConfigError, StoreError
from cb_core.features.components import operations
from cb_core.features.components.lifecycle import RESTARTING, STOPPED
from cb_core.features.components.operations import ComponentStatus, ComponentWorker, components
from cb_core.operator import wording
from cb_core.operator.context import Operator, matching, read_patterns
from cb_core.operator.invocation import AddCommand, Invocation, Row
from cb_core.operator.request import DashboardRequest, Redirect, Reply, Tab, render
from cb_core.util.text import clean_name, hint

_ORDERS = {"restart": operations.restart, "stop": operations.stop}


def summary(status: ComponentStatus) -> str:
    """Say what its workers report, or who stopped it."""
    if status.stopped_by:
        return f"by {status.stopped_by}" + (f": {status.reason}" if status.reason else "")
    if status.state == STOPPED and all(w.is_behind or w.state != STOPPED for w in status.workers):
        return status.reason  # Its parent is why.
    states = Counter("not used since the order" if w.is_behind else w.state for w in status.workers)
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    return counts or "no worker has used it lately"


def in_worker(worker: ComponentWorker) -> str:
    if worker.is_behind:
        return f"{worker.state}; obeys the last order at its next use"
    if worker.retry_after is not None:
        wait = worker.retry_after
        when = f"in {wording.span(wait, whole=True)}" if wait else "at its next use"
        return f"{worker.state} {when}"
    return f"{worker.state}: {worker.reason}" if worker.reason else worker.state


def last_error(status: ComponentStatus) -> str:
    failed = [worker for worker in status.workers if worker.last_error]
    return max(failed, key=lambda worker: worker.since).last_error or "" if failed else ""


def _ordered(action: str, names: list[str]) -> str:
    return f"{wording.changed(action, names)} Each worker obeys at its next use."


def _still_stopped(statuses: Sequence[ComponentStatus]) -> str:
    """After a restart, name the components that a stopped parent keeps from running."""
    return " ".join(
        f"The component {status.name} cannot run yet: {status.reason}."
        for status in statuses
        if status.state == STOPPED and not status.stopped_by
    )


def add_commands(add: AddCommand) -> None:
    add("components", "Show supervised components in every worker.", _list, "*")
    add("restart", "Have every worker rebuild a component.", _order, "+", changes=True)
    add("stop", "Have every worker stop a component, until restart.", _order, "+", changes=True)


def _list(cli: Invocation) -> None:
    found = components(cli.operator, cli.patterns)
    for pattern in read_patterns(cli.args.names) if cli.args.names else ():
        if not matching([pattern], [status.name for status in found]):
            known = [status.name for status in components(cli.operator)]
            cli.warn(f"No component matches {pattern!r}.{hint(pattern, known)}")
    head = "NAME,PARENT,STATE,WORKERS,RESTARTS,LAST ERROR"
    cli.show(found, lambda _: cli.table(head, map(_row, found), empty="No components."))


def _row(status: ComponentStatus) -> Row:
    restarts, error = sum(each.restarts for each in status.workers), last_error(status) or "-"
    return status.name, status.parent or "-", status.state, summary(status), str(restarts), error


def _order(cli: Invocation) -> None:
    action = cli.args.command
    cli.warn_if_private()
    names = _ORDERS[action](cli.operator, cli.args.names, **cli.signed)
    cli.confirm(_ordered(action, names), action=action, names=names)
    if action == "restart" and (stopped := _still_stopped(components(cli.operator, names))):
        cli.warn(stopped)


def _page(request: DashboardRequest) -> Reply:
    if request.is_post and request.attempt(_press, request):
        return Redirect(request.url("components"))
    statuses = components(request.operator)
    parents = {status.name: status.parent for status in statuses}
    rows = [(status, len(operations.lineage(parents, status.name)) - 1) for status in statuses]
    return render("components", "Components", rows=rows, entries=request.recent(_ORDERS))


def _press(request: DashboardRequest) -> None:
    action, _, name = request.posted("row").partition(":")
    if action not in _ORDERS:
        raise ConfigError("Press Restart or Stop beside a component.")
    names = _ORDERS[action](request.operator, clean_name(name), **request.signed)
    stopped = ""
    with suppress(StoreError):  # The order has been given, whether or not it can be checked.
        stopped = _still_stopped(components(request.operator, names))
    request.flash("warning" if stopped else "success", stopped or _ordered(action, names))


def failing(operator: Operator) -> list[ComponentStatus]:
    """For the overview. It never raises, and a program that supervises nothing makes no query."""
    with suppress(StoreError):
        found = components(operator) if operator.catalog.components else []
        return [status for status in found if status.state in (STOPPED, RESTARTING)]
    return []


TABS = {"components": Tab("Components", _page)}
