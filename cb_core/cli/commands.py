"""The commands behind `breakerboard`, `manage.py breakers` and `flask breakers`."""

import getpass
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from cb_core import policy, values, wording
from cb_core.control import Control
from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.records import HistoryEntry
from cb_core.home import Home
from cb_core.registry import Registry
from cb_core.status import Status
from cb_core.stores import SQLiteStore, Store, open_store
from cb_core.text import clean_name, matches, nearest, quoted

Write = Callable[[str], object]

DESCRIPTION = "See and switch circuit breakers. A change reaches every worker within a second."
_NAME_HELP = "a breaker's name, or a pattern with * such as 'webhooks/*'"
_PATTERN_HISTORY = 20_000  # Entries searched when the history is asked for by pattern.


def add_commands(parser: ArgumentParser) -> list[ArgumentParser]:
    """Add the commands to `parser`, and return their own parsers."""
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = []

    def command(name: str, text: str, names: str | int, *, changes: bool) -> ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.add_argument("names", nargs=names, metavar="NAME", help=_NAME_HELP)
        if changes:
            sub.add_argument("--reason", default="", help="why, for the history")
        sub.add_argument("--json", action="store_true", help="print JSON")
        parsers.append(sub)
        return sub

    command("list", "List breakers, worst first.", "*", changes=False)
    command("show", "Show a breaker's state, workers and policy.", "+", changes=False)
    for action, switch in wording.SWITCHES.items():
        sub = command(action.replace("_", "-"), switch.effect, "+", changes=True)
        if switch.timed:
            sub.add_argument("--duration", help="such as 90s, 15m or 2h; otherwise until released")
    sub = command("tune", "Set policy fields over code and settings.", 1, changes=True)
    sub.add_argument("fields", nargs="+", metavar="FIELD=VALUE", help="such as failure_rate=25%%")
    sub = command("untune", "Give fields back to code and settings.", 1, changes=True)
    sub.add_argument("fields", nargs="*", metavar="FIELD", help="all of them if none is named")
    command("remove", "Drop a breaker's mode and tuning, and unlist it.", "+", changes=True)
    sub = command("history", "Show switches and transitions, newest first.", "*", changes=False)
    sub.add_argument("--limit", default="50", help="how many entries (default 50)")
    sub.add_argument("--operators", action="store_true", help="leave out transitions")
    return parsers


def run(breakers: Home, arguments: Namespace, out: Write, err: Write) -> None:
    """Carry out a command. It raises `ConfigError` or `StoreError` with a message for the user."""
    control = breakers.control
    if arguments.command == "history":
        entries = _history(control, arguments)
        out(_json(entries) if arguments.json else _history_table(entries))
    elif arguments.command in ("list", "show"):
        statuses = control.statuses(arguments.names or "*")
        _require_matches(control, arguments.names, statuses)
        if warning := wording.staleness(statuses):
            err(f"Warning: {warning}")
        if arguments.json:
            single = arguments.command == "show" and _is_one_name(arguments.names)
            out(_json(statuses[0] if single else statuses))
        elif arguments.command == "show":
            out("\n\n".join(map(_page, statuses)))
        else:
            out(_status_table(statuses) if statuses else f"No breakers in {_store(breakers)}.")
    else:
        if not breakers._worker().store.shared:
            err(f"Warning: {_store(breakers)} reaches no other process.")
        _change(control, arguments, out, err)


def main(
    argv: Sequence[str] | None = None, breakers: Home | None = None, prog: str = "breakerboard"
) -> int:
    """Run a command line, on `breakers` or else on the store that `--store` names."""
    parser = ArgumentParser(prog=prog, description=DESCRIPTION)
    parsers = add_commands(parser)
    if breakers is None:
        parser.add_argument("--store", metavar="URL", help="such as redis://host:6379/0")
        for sub in parsers:
            sub.add_argument("--store", metavar="URL", dest="late_store", help="as above")
    arguments = parser.parse_args(argv)
    try:
        if breakers is None:
            store = arguments.late_store or arguments.store
            breakers = Registry(_existing(store or parser.error("--store is required")))
        run(breakers, arguments, print, lambda line: print(line, file=sys.stderr))
    except (ConfigError, StoreError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


def _existing(url: str) -> Store:
    """Refuse a mistyped path, where a switch would succeed in a new file that no worker reads."""
    store = open_store(url)
    if isinstance(store, SQLiteStore) and not store._exists():
        raise ConfigError(f"There is no file for {store}. Give the path that the workers use.")
    return store


def _change(control: Control, arguments: Namespace, out: Write, err: Write) -> None:
    action = arguments.command.replace("-", "_")
    fields: list[str] = []
    options: dict[str, Any] = {}
    if action == "tune":
        options = _assignments(arguments.fields)
    elif action == "untune":
        fields = arguments.fields
    elif getattr(arguments, "duration", None) is not None:
        options = {"duration": arguments.duration}

    statuses = control.statuses()
    known = [status.name for status in statuses]
    unknown = [
        name
        for name in (clean_name(name, pattern=True) for name in arguments.names)
        if "*" not in name and name not in known
    ]
    # A switch may be set ahead of the first call, but there is nothing there to undo.
    if action in ("release", "reset", "untune", "remove"):
        _require_matches(control, unknown, statuses)
    names = getattr(control, action)(
        arguments.names, *fields, actor=_actor(), reason=arguments.reason, **options
    )
    for name in unknown:
        err(f"Warning: no worker has used {name!r}, so it was added.{_hint(name, known)}")
    result = {"action": action, "names": names}
    out(json.dumps(result) if arguments.json else wording.changed(action, names))


def _assignments(given: Sequence[str]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for text in given:
        key, equals, value = text.partition("=")
        if not equals:
            raise ConfigError(f"Expected FIELD=VALUE with no spaces, not {quoted(text)}.")
        ((field, value),) = values.known_keys({key: value}, policy.FIELDS, "option").items()
        if field in fields:
            raise ConfigError(f"The option {field} is given twice.")
        fields[field] = value
    return fields


def _history(control: Control, arguments: Namespace) -> list[HistoryEntry]:
    limit = values.read("limit", arguments.limit, values.count)
    if _is_one_name(arguments.names):
        return control.history(arguments.names[0], limit=limit, operators_only=arguments.operators)
    patterns = [clean_name(name, pattern=True) for name in arguments.names]
    entries = control.history(
        limit=_PATTERN_HISTORY if patterns else limit, operators_only=arguments.operators
    )
    wanted = patterns or ["*"]
    return [e for e in entries if any(matches(pattern, e.name) for pattern in wanted)][:limit]


def _is_one_name(names: Sequence[str]) -> bool:
    return len(names) == 1 and "*" not in names[0]


def _require_matches(control: Control, names: Sequence[str], statuses: Sequence[Status]) -> None:
    for pattern in (clean_name(name, pattern=True) for name in names):
        if not any(matches(pattern, status.name) for status in statuses):
            known = [status.name for status in control.statuses()]
            raise ConfigError(f"No breaker matches {pattern!r}.{_hint(pattern, known)}")


def _hint(name: str, known: Sequence[str]) -> str:
    closest = nearest(name, known, cutoff=0.6)
    return f" Did you mean {closest!r}?" if closest else ""


def _store(breakers: Home) -> str:
    return str(breakers._worker().store)


def _actor() -> str:
    try:
        return f"{getpass.getuser()} (command line)"
    except (KeyError, OSError):  # A container's user may have no name.
        return "command line"


def _json(value: Status | Sequence[Status] | Sequence[HistoryEntry]) -> str:
    def plain(item: object) -> object:
        if isinstance(item, datetime):
            return item.isoformat()
        return sorted(item) if isinstance(item, frozenset) else asdict(item)  # type: ignore[call-overload]

    return json.dumps(value, default=plain, indent=2)


def _table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _status_table(statuses: Sequence[Status]) -> str:
    rows = [
        (
            status.name,
            f"{status.state} {wording.workers(status)}".strip()
            + (f"; {wording.dissent(status)}" if wording.dissent(status) else ""),
            status.mode,
            wording.next_probe(status) or "-",
            wording.traffic(status),
            status.problem or status.last_error or "-",
        )
        for status in statuses
    ]
    return _table([("NAME", "STATE", "MODE", "NEXT PROBE", "RECENT CALLS", "LAST ERROR"), *rows])


def _page(status: Status) -> str:
    facts = {
        "state": f"{status.state}. {wording.summary(status)}",
        "since": _moment(status.since) if status.since else "",
        "mode": f"{status.mode} {wording.override(status)}",
        "next probe": wording.next_probe(status),
        "last error": status.last_error or "",
        f"calls in {values.show_duration(status.policy.window)}": wording.traffic(status),
        "slots": wording.slots(status),
        "problem": status.problem or "",
    }
    fields = [
        (
            name,
            policy.show_field(name, getattr(status.policy, name)),
            f"tuned; declared {policy.show_field(name, getattr(status.declared, name))}"
            if name in status.tuned
            else "",
        )
        for name in policy.FIELDS
    ]
    workers = [
        (
            *(worker.worker, worker.service, worker.state, f"{wording.span(worker.age)} ago"),
            "disagrees with the fleet" if worker.disagrees else "",
        )
        for worker in status.workers
    ]
    parts = [status.name, _table([fact for fact in facts.items() if fact[1]], "  ")]
    if workers:
        parts += ["workers", _table(workers, "  ")]
    return "\n".join([*parts, "policy", _table(fields, "  ")])


def _history_table(entries: Sequence[HistoryEntry]) -> str:
    rows = [
        (
            _moment(entry.at),
            entry.name,
            entry.action,
            wording.author(entry),
            "; ".join(filter(None, [entry.reason, wording.details(entry)])),
        )
        for entry in entries
    ]
    return _table([("TIME", "NAME", "WHAT", "BY", "WHY"), *rows]) if rows else "No history."


def _moment(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"
