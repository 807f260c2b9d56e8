"""The commands for parked calls and components."""

import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import fields
from math import inf
from typing import Any

from cb_core.errors import ConfigError, StoreError
from cb_core.features.parking import Parking, arguments
from cb_core.features.parking.records import FLAGGED, ParkedCall
from cb_core.features.parking.replayer import ReplaySession
from cb_core.operator import wording
from cb_core.operator.cli.invocation import Invocation, Write
from cb_core.operator.exports import as_json
from cb_core.operator.statuses import matching, read_patterns
from cb_core.util import values
from cb_core.util.text import hint

# Show how far a long replay has come.

EVERY_SECONDS = 5.0


class SessionWithProgress(ReplaySession):
    """A replayer sets `next_start` as it begins each call, so that is where they are counted."""

    def __init__(self, total: int, now: Callable[[], float], write: Write) -> None:
        self._total, self._now, self._write = total, now, write
        self._tried = 0
        self._began = self._shown = now()
        super().__init__()

    @property
    def next_start(self) -> float:
        return self._next_start

    @next_start.setter
    def next_start(self, moment: float) -> None:
        self._next_start = moment
        if moment > -inf:
            self._show()
            self._tried += 1

    def _show(self) -> None:
        now, tried = self._now(), self._tried
        if tried and now - self._shown >= EVERY_SECONDS:
            self._shown, total = now, max(self._total, tried + 1)  # A call may be tried again.
            left = wording.span((now - self._began) / tried * (total - tried))
            self._write(f"Tried {tried:,} of {wording.parked_calls(total)}; about {left} to go.")


# The commands for parked calls and components.

POLL_SECONDS = 1.0
PASS_SECONDS = 10.0  # Then a watcher looks again at the breakers that refused it.


def _chosen(cli: Invocation) -> dict[str, Any]:
    """Return the `name` and `ids` that select parked calls."""
    control, names, ids = cli.control, cli.args.names, cli.args.ids
    if names:
        declared = [function.breaker_name for function in control.catalog.functions.values()]
        cli.require_matches(names, [*declared, *(each.name for each in control.backlog())])
    return {"name": names or None, "ids": ids and ",".join(ids)}


def _parked(cli: Invocation) -> None:
    args, tables, chosen = cli.args, cli.tables, _chosen(cli)
    backlog = cli.control.backlog(chosen["name"])
    if args.backlog:
        cli.show(backlog, tables.backlog)
        return
    calls = cli.control.parked(**chosen, state=args.state, limit=args.limit)
    if args.json:
        cli.out(as_json([_as_dict(call, args.arguments) for call in calls]))
    elif args.ids or args.arguments:
        pages = [tables.call(call, with_arguments=args.arguments) for call in calls]
        cli.out("\n\n".join(pages) or "No such call is parked.")
    else:
        cli.out("\n\n".join(filter(None, [tables.backlog(backlog), tables.calls(calls)])))
    if len(calls) == values.read("limit", args.limit, values.count):
        cli.err(f"These are the first {len(calls)}. --limit shows more.")


def _as_dict(call: ParkedCall, with_arguments: bool) -> dict[str, Any]:
    shown = {field.name: getattr(call, field.name) for field in fields(call) if field.repr}
    if with_arguments:
        shown.update(args=arguments.encode(list(call.args)), kwargs=arguments.encode(call.kwargs))
    return shown


def _replay(cli: Invocation) -> None:
    given = {key: getattr(cli.args, key) for key in ("rate", "limit", "duration")}
    given |= _chosen(cli) | cli.signed
    if not Parking.of(cli.control.worker).queue.store.durable:
        cli.err("Warning: calls that other processes parked in memory cannot be seen from here.")
    if cli.args.watch:
        _watch(cli, given)
        return
    session = SessionWithProgress(_to_replay(cli, given), cli.control.worker.now, cli.err)
    with closing(session.runner):
        cli.show(cli.control.replay_pass(session, **given), wording.replayed)
    if flagged := cli.control.parked(given["name"], ids=given["ids"], state=FLAGGED, limit=1):
        cli.err(f"Warning: {wording.still_flagged(flagged[0])}")


def _to_replay(cli: Invocation, given: dict[str, Any]) -> int:
    if given["ids"]:
        total = len(given["ids"].replace(",", " ").split())
    else:
        total = sum(each.waiting for each in cli.control.backlog(given["name"]))
    return min(total, values.read("limit", given["limit"] or total or 1, values.count))


def _watch(cli: Invocation, given: dict[str, Any]) -> None:
    if given["ids"] or given["limit"]:
        raise ConfigError("--watch takes no --id and no --limit.")
    seconds = values.read("duration", given["duration"], values.duration_or_off)
    until, last_line, write = time.monotonic() + (seconds or inf), "", cli.err
    given["duration"] = PASS_SECONDS

    def end(*_: object) -> None:
        nonlocal until
        until = -inf  # The running call is finished first.

    def goes_on() -> bool:
        return time.monotonic() < until

    session = ReplaySession(goes_on)
    with ExitStack() as stack, closing(session.runner), suppress(KeyboardInterrupt):
        with suppress(ValueError):  # Only the main thread may handle signals.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, end))
        while goes_on():
            began, is_busy = time.monotonic(), False
            try:
                result = cli.control.replay_pass(session, **given)
                is_busy = bool(result.delivered or result.failed)
                line = as_json(result, indent=None) if cli.args.json else wording.replayed(result)
                is_news, write = bool(result.flagged or result.refused) or write is cli.err, cli.out
            except StoreError as error:
                line, write, is_news = f"{error} Trying again.", cli.err, True
            if is_busy or (is_news and line != last_line):
                write(last_line := line)
                sys.stdout.flush()
            # A long backlog of calls that cannot be made must not keep the store busy.
            took = time.monotonic() - began
            poll = min(POLL_SECONDS, cli.control.shortest_pause(since=took))
            rest = 0 if is_busy else min(max(poll, 5 * took), 30)
            wake = time.monotonic() + rest
            while goes_on() and time.monotonic() < wake:
                time.sleep(0.1)


def _move(cli: Invocation) -> None:
    action, given = cli.args.command, _chosen(cli)
    if not (cli.args.names or cli.args.ids):
        raise ConfigError("Name a breaker, give '*' for all of them, or give --id.")
    if action == "discard":
        given["state"] = cli.args.state
    count = getattr(cli.control, action)(**given, **cli.signed)
    cli.confirm(wording.moved(action, count), action=action, calls=count)


def _components(cli: Invocation) -> None:
    found = cli.control.components(cli.args.names or "*")
    for pattern in read_patterns(cli.args.names) if cli.args.names else ():
        if not matching([pattern], [status.name for status in found]):
            known = [status.name for status in cli.control.components()]
            cli.err(f"Warning: No component matches {pattern!r}.{hint(pattern, known)}")
    cli.show(found, cli.tables.components)


def _order(cli: Invocation) -> None:
    action = cli.args.command
    cli.warn_if_private()
    names = getattr(cli.control, action)(cli.args.names, **cli.signed)
    cli.confirm(wording.ordered(action, names), action=action, names=names)
    if action == "restart" and (stopped := wording.still_stopped(cli.control.components(names))):
        cli.err(f"Warning: {stopped}")


COMMANDS = {
    "parked": _parked,
    "replay": _replay,
    "requeue": _move,
    "discard": _move,
    "components": _components,
    "restart": _order,
    "stop": _order,
}
