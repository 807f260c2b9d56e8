"""The commands `inject` and `uninject`."""

from cb_core.features import rehearsals
from cb_core.operator import wording
from cb_core.operator.cli.invocation import Invocation


def inject(cli: Invocation) -> None:
    args, control = cli.args, cli.control
    cli.warn_if_private()
    cli.require_matches(args.names, [])
    fault = {key: getattr(args, key) for key in ("error", "latency", "share", "duration")}
    names = control.inject(args.names, **fault, **cli.signed)
    lines = [f"{status.name}: {rehearsals.in_words(status)}" for status in control.statuses(names)]
    cli.confirm("\n".join(lines), action="inject", names=names)


def uninject(cli: Invocation) -> None:
    cli.warn_if_private()
    cli.require_matches(cli.args.names, [])
    names = cli.control.uninject(cli.args.names, **cli.signed)
    cli.confirm(wording.changed("uninject", names), action="uninject", names=names)
