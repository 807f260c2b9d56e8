"""Carry out a command."""

import json
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cb_core.circuit import policy
from cb_core.cli import recovery
from cb_core.cli.common import Write, actor, require_matches, warn_if_private
from cb_core.control import Control, wording
from cb_core.control.exports import as_csv, as_json
from cb_core.control.shedding import DEFAULT_TERMS, known_rules
from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.records import HistoryEntry
from cb_core.fleet.shed_rule import TERMS, Rule, read_terms
from cb_core.registry.base import BaseRegistry
from cb_core.util import values
from cb_core.util.text import clean_name, hint, matches, quoted

if TYPE_CHECKING:
    from cb_core.cli.tables import Tables

READS = ("list", "show", "history", "rules", "failures", "report")
WATCH_SECONDS = 2.0
_PATTERN_HISTORY = 20_000  # Entries searched when the history is asked for by pattern.


def run(
    breakers: BaseRegistry, arguments: Namespace, out: Write, err: Write, is_terminal: bool
) -> None:
    """Carry out a command. It raises `ConfigError` or `StoreError` with a message for the user."""
    command = arguments.command
    if command in recovery.COMMANDS:
        recovery.COMMANDS[command](breakers, arguments, out, err, is_terminal)
        return
    if command in READS or getattr(arguments, "preview", False):
        from cb_core.cli.tables import Tables  # Rich is slow to import, and a switch needs none.

        _show(breakers, arguments, out, err, Tables(is_terminal))
        return
    warn_if_private(breakers, err)
    (_shed if command.endswith("shed") else _change)(breakers.control, arguments, out, err)


def _show(
    breakers: BaseRegistry, arguments: Namespace, out: Write, err: Write, tables: "Tables"
) -> None:
    control, command = breakers.control, arguments.command
    if getattr(arguments, "watch", False):
        _watch(breakers, arguments, out, tables)
    elif command in ("list", "show"):
        out(_statuses(breakers, arguments, err, tables))
    elif command == "history":
        entries = _history(control, arguments)
        out(as_json(entries) if arguments.json else tables.history(entries))
    elif command == "rules":
        rules = control.rules()
        out(as_json(rules) if arguments.json else tables.rules(rules))
    elif command == "failures":
        groups = control.failures(arguments.names or "*")
        require_matches(control, arguments.names, groups)
        out(as_json(groups) if arguments.json else tables.failures(groups))
    elif command == "report":
        out(_report(control, arguments, tables))
    else:
        values.read("duration", arguments.duration, values.duration_or_off)
        preview = control._preview(read_terms({**DEFAULT_TERMS, **_terms(arguments)}))
        out(as_json(preview) if arguments.json else tables.preview(preview))


def _statuses(breakers: BaseRegistry, arguments: Namespace, err: Write, tables: "Tables") -> str:
    statuses = breakers.control.statuses(arguments.names or "*")
    require_matches(breakers.control, arguments.names, statuses)
    if warning := wording.staleness(statuses):
        err(f"Warning: {warning}")
    if arguments.json:
        single = arguments.command == "show" and _is_one_name(arguments.names)
        return as_json(statuses[0] if single else statuses)
    rules = known_rules(breakers._worker())
    if arguments.command == "show":
        return "\n\n".join(tables.page(status, rules) for status in statuses)
    store = breakers._worker().store
    listed = tables.statuses(statuses) if statuses else f"No breakers in {store}."
    return f"{listed}\n\n{tables.rules(rules)}" if rules else listed


def _watch(breakers: BaseRegistry, arguments: Namespace, out: Write, tables: "Tables") -> None:
    with suppress(KeyboardInterrupt), tables.screen(out) as show:
        while True:
            warnings: list[str] = []
            try:
                listed = _statuses(breakers, arguments, warnings.append, tables)
            except StoreError as error:
                listed = str(error)
            show("\n".join([*warnings, listed]))
            time.sleep(WATCH_SECONDS)


def _report(control: Control, arguments: Namespace, tables: "Tables") -> str:
    if arguments.json and arguments.csv:
        raise ConfigError("Give --json or --csv, not both.")
    rows = control.report(arguments.names or "*", period=arguments.period, until=arguments.until)
    require_matches(control, arguments.names, rows)
    if arguments.csv:
        return as_csv(rows).rstrip("\n")
    return as_json(rows) if arguments.json else tables.report(rows)


def _terms(arguments: Namespace) -> dict[str, Any]:
    given = {key: getattr(arguments, key) for key in TERMS}
    return {k: ",".join(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}


def _shed(control: Control, arguments: Namespace, out: Write, err: Write) -> None:
    action, signed = arguments.command, {"actor": actor(), "reason": arguments.reason}
    if action == "unshed":
        rule = control.unshed(arguments.id, **signed)
    else:
        given = _terms(arguments) | signed
        if arguments.duration is not None:
            given["duration"] = arguments.duration
        rule = control.shed(**given) if action == "shed" else control.reshed(arguments.id, **given)
    out(as_json(rule) if arguments.json else wording.rule_changed(action, rule))
    if action == "unshed":
        _warn_of_rules(known_rules(control._find())[:3], err)
    else:
        for warning in control._warnings(rule):
            err(f"Warning: {warning}")


def _warn_of_rules(rules: Sequence[Rule], err: Write) -> None:
    for rule in rules:
        err(f"Warning: the rule {rule.id} still sheds {wording.rule(rule)}.")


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
        require_matches(control, unknown, statuses)
    names = getattr(control, action)(
        arguments.names, *fields, actor=actor(), reason=arguments.reason, **options
    )
    for name in unknown:
        err(f"Warning: no worker has used {name!r}, so it was added.{hint(name, known)}")
    if action in ("force_close", "release"):
        rules = known_rules(control._find())
        _warn_of_rules([rule for rule in rules if any(map(rule.covers, names))], err)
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
