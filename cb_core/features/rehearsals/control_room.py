"""The commands `inject` and `uninject`, and the form on a breaker's page."""

from typing import Any

from cb_core.features.rehearsals import in_words, inject, is_known_to_be_allowed, uninject
from cb_core.operator import wording
from cb_core.operator.invocation import AddCommand, Invocation
from cb_core.operator.request import DashboardRequest, Forbidden
from cb_core.worker.wiring import Worker


def add_commands(add: AddCommand) -> None:
    sub = add("inject", "Rehearse a fault in a share of the calls.", _inject, "+", changes=True)
    sub.add_argument("--error", help="an HTTP status, or a name such as TimeoutError")
    sub.add_argument("--latency", help="a delay before the call, such as 2s")
    sub.add_argument("--share", default="100%", help="of the calls (default 100%%)")
    sub.add_argument("--duration", required=True, help="such as 90s or 15m")
    add("uninject", "End a rehearsal.", _uninject, "+", changes=True)


def _inject(cli: Invocation) -> None:
    cli.warn_if_private()
    cli.require_matches([])
    fault = {key: getattr(cli.args, key) for key in ("error", "latency", "share", "duration")}
    names = inject(cli.operator, cli.args.names, **fault, **cli.signed)
    lines = [f"{status.name}: {in_words(status)}" for status in cli.operator.statuses(names)]
    cli.confirm("\n".join(lines), action="inject", names=names)


def _uninject(cli: Invocation) -> None:
    cli.warn_if_private()
    cli.require_matches([])
    names = uninject(cli.operator, cli.args.names, **cli.signed)
    cli.confirm(wording.changed("uninject", names), action="uninject", names=names)


def in_force(worker: Worker) -> dict[str, str]:
    """Describe each breaker's rehearsal, as the worker last read them."""
    now = worker.now()
    with worker.locked():
        found = {name: each.rehearsal_at(now) for name, each in worker.view.settings.items()}
    return {
        name: f"{each.fault}, {wording.signed(each.actor, each.until - now, '', each.reason)}"
        for name, each in sorted(found.items())
        if each and not each.is_a_tests
    }


def may_begin(request: DashboardRequest) -> bool:
    # In this order, a project that has no rehearsals is never asked about their permission.
    return is_known_to_be_allowed(request.operator.worker) and request.may_inject()


def begin(request: DashboardRequest, name: str) -> None:
    if not may_begin(request):
        raise Forbidden
    given: dict[str, Any] = {key: request.posted(key) for key in ("error", "latency", "duration")}
    given["share"] = request.posted("share") or 1
    request.confirm("inject", inject(request.operator, name, **given, **request.signed))


def end(request: DashboardRequest, name: str) -> None:
    request.confirm("uninject", uninject(request.operator, name, **request.signed))
