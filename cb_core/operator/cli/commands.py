"""Carry out a command."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from cb_core.circuit import policy
from cb_core.circuit.machine import State
from cb_core.errors import ConfigError, StoreError
from cb_core.features.history import commands
from cb_core.features.incidents.commands import COMMANDS as INCIDENT_COMMANDS
from cb_core.features.parking.commands import COMMANDS
from cb_core.features.rehearsals.commands import inject, uninject
from cb_core.features.shedding.operations import DEFAULT_TERMS
from cb_core.features.shedding.rules import TERMS, Rule, read_terms
from cb_core.fleet.settings import Mode
from cb_core.operator import wording
from cb_core.operator.cli.invocation import Invocation, Write
from cb_core.operator.exports import as_csv, as_json
from cb_core.operator.overview import OperatorControl
from cb_core.operator.statuses import matching
from cb_core.registry.base import BaseRegistry
from cb_core.util import values
from cb_core.util.text import clean_name, covers, hint, quoted, without_port
from cb_core.worker.status import Status

# Say what a command changed, from each breaker's status before and after it.

MOST = 10  # Breakers that get a line.


def describe_changes(
    action: str, names: Sequence[str], before: Mapping[str, Status], after: Mapping[str, Status]
) -> Iterator[str]:
    for name in names[:MOST]:
        old, new = before.get(name), after.get(name)
        if new is None:
            yield f"{name}: no longer listed."
        elif not new.stale:
            changes = [*_switch(action, old, new), *_tuning(old, new)]
            yield f"{name}: {'; '.join(changes) or 'its policy is as it was'}."


def _switch(action: str, old: Status | None, new: Status) -> Iterator[str]:
    mode = _mode(new)
    if old and old.mode is not new.mode:
        yield f"was {wording.MODES[old.mode].lower()}, now {mode}"
    elif action not in ("tune", "untune", "reset"):
        yield f"still {mode}" if old else f"now {mode}"
    if action == "reset":
        was, now = (wording.STATES[each.state].lower() for each in (old or new, new))
        yield f"the circuit is still {now}" if was == now else f"the circuit was {was}, now {now}"
    elif action == "release" and new.state is not State.CLOSED:
        yield f"the circuit is {wording.STATES[new.state].lower()}"


def _mode(status: Status) -> str:
    mode = wording.MODES[status.mode].lower()
    if status.mode is Mode.AUTO:
        return mode
    if not status.mode_actor:
        return f"{mode} {wording.mode_author(status)}"
    ends_in = status.mode_ends_in
    return f"{mode} until released" if ends_in is None else f"{mode} for {wording.span(ends_in)}"


def _tuning(old: Status | None, new: Status) -> Iterator[str]:
    was, was_tuned = (old.policy, old.tuned) if old else (new.declared, ())
    for key in sorted(policy.FIELDS):  # Tuning one field can change another's default.
        first, second = (policy.show_field(key, getattr(each, key)) for each in (was, new.policy))
        if first != second:
            yield f"{key} was {first}, now {second}"
        elif (key in was_tuned) != (key in new.tuned):
            yield f"{key} is still {second}"


# Carry out a command.

WATCH_SECONDS = 2.0
_PATTERN_HISTORY = 20_000  # Entries searched when the history is asked for by pattern.


def run(
    breakers: BaseRegistry, arguments: Namespace, out: Write, err: Write, is_terminal: bool
) -> None:
    """Carry out a command. It raises `ConfigError` or `StoreError` with a message for the user."""
    cli = Invocation(OperatorControl(breakers.control), arguments, out, err, is_terminal)
    _COMMANDS.get(arguments.command, _change)(cli)


def _list(cli: Invocation) -> None:
    if not getattr(cli.args, "watch", False):
        cli.out(_statuses(cli, cli.err))
        return
    with suppress(KeyboardInterrupt), cli.tables.screen(cli.out) as show:
        while True:
            warnings: list[str] = []
            try:
                listed = _statuses(cli, warnings.append)
            except StoreError as error:
                listed = str(error)
            show("\n".join([*warnings, listed]))
            time.sleep(WATCH_SECONDS)


def _statuses(cli: Invocation, warn: Write) -> str:
    args, control, tables = cli.args, cli.control, cli.tables
    statuses = control.statuses(args.names or "*")
    cli.require_matches(args.names, [status.name for status in statuses])
    if warning := wording.staleness(statuses):
        warn(f"Warning: {warning}")
    if args.json:
        single = args.command == "show" and cli.has_one_name
        return as_json(statuses[0] if single else statuses)
    rules = control.cached_rules()
    if args.command == "show":
        return "\n\n".join(tables.page(status, rules) for status in statuses)
    listed = tables.statuses(statuses) if statuses else f"No breakers in {control.worker.store}."
    for pattern, (mode, author) in control.cached_patterns().items():
        listed += f"\n{wording.MODES[mode]}: {pattern} and its later names, {author}"
    return f"{listed}\n\n{tables.rules(rules)}" if rules else listed


def _history(cli: Invocation) -> None:
    names, limit = cli.args.names, values.read("limit", cli.args.limit, values.count)
    if cli.has_one_name:
        entries = cli.control.history(names[0], limit=limit, operators_only=cli.args.operators)
    else:
        patterns = [clean_name(name, pattern=True) for name in names]
        searched = _PATTERN_HISTORY if patterns else limit
        entries = cli.control.history(limit=searched, operators_only=cli.args.operators)
        entries = [each for each in entries if matching(patterns or ["*"], [each.name])][:limit]
    if not entries:
        cli.warn_if_unknown()
    cli.show(entries, cli.tables.history)


def _failures(cli: Invocation) -> None:
    groups = cli.control.failures(cli.args.names or "*")
    cli.require_matches(cli.args.names, [group.name for group in groups])
    cli.show(groups, cli.tables.failures)


def _report(cli: Invocation) -> None:
    args = cli.args
    if args.json and args.csv:
        raise ConfigError("Give --json or --csv, not both.")
    rows = cli.control.report(args.names or "*", period=args.period, until=args.until)
    cli.require_matches(args.names, [row.name for row in rows])
    cli.show(rows, (lambda rows: as_csv(rows).rstrip("\n")) if args.csv else cli.tables.report)


def _shed(cli: Invocation) -> None:
    args, control, action = cli.args, cli.control, cli.args.command
    terms = {key: value for key in TERMS if (value := getattr(args, key)) is not None}
    given = {k: ",".join(v) if isinstance(v, list) else v for k, v in terms.items()}
    if action == "shed" and args.preview:
        values.read("duration", args.duration, values.duration_or_off)
        cli.show(control.preview(read_terms({**DEFAULT_TERMS, **given})), cli.tables.preview)
        return
    cli.warn_if_private()
    given |= cli.signed
    if args.duration is not None:
        given["duration"] = args.duration
    rule = control.shed(**given) if action == "shed" else control.reshed(args.id, **given)
    cli.show(rule, partial(wording.rule_changed, action))
    for warning in control.rule_warnings(rule):
        cli.err(f"Warning: {warning}")


def _unshed(cli: Invocation) -> None:
    cli.warn_if_private()
    cli.show(cli.control.unshed(cli.args.id, **cli.signed), partial(wording.rule_changed, "unshed"))
    _warn_of_rules(cli.control.cached_rules()[:3], cli.err)


def _warn_of_rules(rules: Sequence[Rule], err: Write) -> None:
    for rule in rules:
        err(f"Warning: the rule {rule.id} still sheds {wording.rule(rule)}.")


def _change(cli: Invocation) -> None:
    """Switch, tune or remove breakers."""
    args, control, action = cli.args, cli.control, cli.args.command.replace("-", "_")
    cli.warn_if_private()
    fields = args.fields if action == "untune" else []
    options: dict[str, Any] = _assignments(args.fields) if action == "tune" else {}
    if getattr(args, "duration", None) is not None:
        options["duration"] = args.duration

    known = {status.name: status for status in control.statuses()}
    given = [clean_name(name, pattern=True) for name in args.names]
    used = {*known, *map(without_port, known)}
    unknown = [name for name in given if "*" not in name and name not in used]
    # A switch may be set ahead of the first call, but there is nothing there to undo.
    if action in ("release", "reset", "untune", "remove"):
        cli.require_matches(unknown, known)
    names = getattr(control, action)(args.names, *fields, **cli.signed, **options)
    for name in unknown:
        cli.err(f"Warning: no worker has used {name!r}, so it was added.{hint(name, known)}")
    patterns = [name for name in given if "*" in name]
    for pattern in patterns if action not in ("release", "untune", "remove") else ():
        if not any(covers(pattern, name) for name in names):
            cli.err(f"Warning: no breaker matches {pattern!r} yet.{hint(pattern, known)}")
    if action in ("force_close", "release"):
        rules = control.cached_rules()
        _warn_of_rules([rule for rule in rules if any(map(rule.covers, names))], cli.err)
    lines: list[str] = []
    if names and not args.json:
        after = {status.name: status for status in control.statuses(names[:MOST])}
        lines += describe_changes(action, names, known, after)
        ends_shadow = "shadow" in options and not any(s.policy.shadow for s in after.values())
        if ends_shadow and (overridden := wording.still_overridden(list(after.values()))):
            cli.err(f"Warning: {overridden}")
    cli.confirm(
        "\n".join([*lines, wording.changed(action, names or patterns)]), action=action, names=names
    )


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


def _doctor(cli: Invocation) -> None:
    from cb_core.operator.cli.doctor import doctor  # It loads the HTTP clients' core.

    doctor(cli)


_COMMANDS: dict[str, Callable[[Invocation], None]] = {
    "list": _list,
    "show": _list,
    "history": _history,
    "failures": _failures,
    "report": _report,
    "suggest": commands.suggest,
    "inject": inject,
    "uninject": uninject,
    "export": commands.export,
    "doctor": _doctor,
    "rules": lambda cli: cli.show(cli.control.rules(), cli.tables.rules),
    "shed": _shed,
    "reshed": _shed,
    "unshed": _unshed,
    **INCIDENT_COMMANDS,
    **COMMANDS,
}
