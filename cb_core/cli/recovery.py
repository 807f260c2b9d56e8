"""The commands for parked calls and components."""

import asyncio
import json
import signal
import sys
import time
from argparse import Namespace
from contextlib import ExitStack, closing, suppress
from dataclasses import fields
from math import inf
from typing import Any

from cb_core.cli.common import Write, actor, require_matches, warn_if_private
from cb_core.control import recovery_wording as words
from cb_core.control.exports import as_json
from cb_core.errors import ConfigError, StoreError
from cb_core.parking import arguments as codec
from cb_core.parking.parked import ParkedCall
from cb_core.registry.base import BaseRegistry
from cb_core.replay.replayer import Pace
from cb_core.util import values

POLL_SECONDS = 1.0
PASS_SECONDS = 10.0  # Then a watcher looks again at the breakers that refused it.


def _chosen(breakers: BaseRegistry, arguments: Namespace) -> dict[str, Any]:
    control, names = breakers.control, arguments.names
    if names:
        declared = [function.site.ref for function in breakers._catalog.functions.values()]
        require_matches(control, names, [*declared, *control.backlog()])
    return {"name": names or None, "ids": arguments.ids and ",".join(arguments.ids)}


def _parked(
    breakers: BaseRegistry, arguments: Namespace, out: Write, err: Write, is_terminal: bool
) -> None:
    from cb_core.cli.recovery_tables import RecoveryTables

    control, chosen = breakers.control, _chosen(breakers, arguments)
    backlog, tables = control.backlog(chosen["name"]), RecoveryTables(is_terminal)
    if arguments.backlog:
        out(as_json(backlog) if arguments.json else tables.backlog(backlog))
        return
    calls = control.parked(**chosen, state=arguments.state, limit=arguments.limit)
    if arguments.json:
        out(as_json([_as_dict(call, arguments.arguments) for call in calls]))
    elif arguments.ids or arguments.arguments:
        pages = [tables.call(call, with_arguments=arguments.arguments) for call in calls]
        out("\n\n".join(pages) or "No such call is parked.")
    else:
        out("\n\n".join(filter(None, [tables.backlog(backlog), tables.calls(calls)])))
    if len(calls) == values.read("limit", arguments.limit, values.count):
        err(f"These are the first {len(calls)}. --limit shows more.")


def _as_dict(call: ParkedCall, with_arguments: bool) -> dict[str, Any]:
    shown = {field.name: getattr(call, field.name) for field in fields(call) if field.repr}
    if with_arguments:
        shown.update(args=codec.encode(list(call.args)), kwargs=codec.encode(call.kwargs))
    return shown


def _replay(breakers: BaseRegistry, arguments: Namespace, out: Write, err: Write, _: bool) -> None:
    given = {key: getattr(arguments, key) for key in ("rate", "limit", "duration", "reason")}
    given |= {**_chosen(breakers, arguments), "actor": actor()}
    if not breakers._worker().park_queue.store.durable:
        err("Warning: calls that other processes parked in memory cannot be seen from here.")
    if arguments.watch:
        _watch(breakers, given, arguments.json, out, err)
    else:
        result = breakers.control.replay(**given)
        out(as_json(result) if arguments.json else words.replayed(result))


def _watch(
    breakers: BaseRegistry, given: dict[str, Any], as_lines: bool, out: Write, err: Write
) -> None:
    if given["ids"] or given["limit"]:
        raise ConfigError("--watch takes no --id and no --limit.")
    seconds = values.read("duration", given["duration"], values.duration_or_off)
    until, said, write = time.monotonic() + (seconds or inf), "", err

    def end(*_: object) -> None:
        nonlocal until
        until = -inf  # After the call in hand.

    def goes_on() -> bool:
        return time.monotonic() < until

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        with suppress(ValueError):  # Only the main thread may handle signals.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, end))
        runner = stack.enter_context(closing(asyncio.Runner()))
        pace = Pace()
        while goes_on():
            began, is_busy = time.monotonic(), False
            try:
                one_pass = {**given, "duration": PASS_SECONDS, "watching": goes_on, "pace": pace}
                result = breakers.control._replay(runner, **one_pass)
                is_busy = bool(result.delivered or result.failed)
                line = as_json(result, indent=None) if as_lines else words.replayed(result)
                is_news, write = bool(result.flagged or result.refused) or write is err, out
            except StoreError as error:
                line, write, is_news = f"{error} Trying again.", err, True
            if is_busy or (is_news and line != said):
                write(said := line)
                sys.stdout.flush()
            # A long backlog of calls that cannot be made must not keep the store busy.
            took = time.monotonic() - began
            poll = min(POLL_SECONDS, breakers.control._shortest_pause(since=took))
            rest = 0 if is_busy else min(max(poll, 5 * took), 30)
            wake = time.monotonic() + rest
            while goes_on() and time.monotonic() < wake:
                time.sleep(0.1)


def _move(breakers: BaseRegistry, arguments: Namespace, out: Write, err: Write, _: bool) -> None:
    action, given = arguments.command, _chosen(breakers, arguments)
    if not (arguments.names or arguments.ids):
        raise ConfigError("Name a breaker, give '*' for all of them, or give --id.")
    if action == "discard":
        given["state"] = arguments.state
    count = getattr(breakers.control, action)(**given, actor=actor(), reason=arguments.reason)
    result = {"action": action, "calls": count}
    out(json.dumps(result) if arguments.json else words.moved(action, count))


def _components(
    breakers: BaseRegistry, arguments: Namespace, out: Write, err: Write, is_terminal: bool
) -> None:
    from cb_core.cli.recovery_tables import RecoveryTables

    found = breakers.control.components(arguments.names or "*")
    out(as_json(found) if arguments.json else RecoveryTables(is_terminal).components(found))


def _order(breakers: BaseRegistry, arguments: Namespace, out: Write, err: Write, _: bool) -> None:
    action = arguments.command
    warn_if_private(breakers, err)
    names = getattr(breakers.control, action)(
        arguments.names, actor=actor(), reason=arguments.reason
    )
    result = {"action": action, "names": names}
    out(json.dumps(result) if arguments.json else words.ordered(action, names))


COMMANDS = {
    "parked": _parked,
    "replay": _replay,
    "requeue": _move,
    "discard": _move,
    "components": _components,
    "restart": _order,
    "stop": _order,
}
