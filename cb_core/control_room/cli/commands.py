"""The commands that show, switch and tune breakers."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from cb_core.circuit import policy
from cb_core.circuit.machine import State
from cb_core.errors import ConfigError, StoreError
from cb_core.features import rehearsals
from cb_core.features.shedding import control_room as shedding
from cb_core.features.shedding.operations import in_words, known_rules
from cb_core.fleet.records import HistoryEntry
from cb_core.fleet.settings import Mode
from cb_core.operator import journal, switches, wording
from cb_core.operator.context import matching
from cb_core.operator.exports import as_json
from cb_core.operator.invocation import AddCommand, Invocation, Row, Write
from cb_core.util import values
from cb_core.util.text import clean_name, covers, hint, quoted, without_port
from cb_core.worker.status import Status

WATCH_SECONDS = 2.0
_MOST_DESCRIBED = 10  # Of the breakers that a command changed, those that get a line.
_PATTERN_HISTORY = 20_000  # Entries searched when the history is asked for by pattern.
_STYLES = {State.OPEN: "bold red", State.HALF_OPEN: "bold yellow", State.CLOSED: "green"}


def add_commands(add: AddCommand) -> None:
    sub = add("list", "List breakers, worst first.", _list, "*")
    sub.add_argument("--watch", action="store_true", help="keep it up to date, until Ctrl-C")
    add("show", "Show a breaker's state, workers and policy.", _list, "+")
    for action, switch in wording.SWITCHES.items():
        sub = add(action.replace("_", "-"), switch.effect, _change, "+", changes=True)
        if switch.timed:
            sub.add_argument("--duration", help="such as 90s, 15m or 2h; otherwise until released")
    sub = add("tune", "Set policy fields over code and settings.", _change, 1, changes=True)
    sub.add_argument("fields", nargs="+", metavar="FIELD=VALUE", help="such as failure_rate=25%%")
    sub = add("untune", "Give fields back to code and settings.", _change, 1, changes=True)
    sub.add_argument("fields", nargs="*", metavar="FIELD", help="all of them if none is named")
    add("remove", "Drop a breaker's mode and tuning, and unlist it.", _change, "+", changes=True)
    sub = add("history", "Show switches and transitions, newest first.", _history, "*")
    sub.add_argument("--limit", default="50", help="how many entries (default 50)")
    sub.add_argument("--operators", action="store_true", help="leave out transitions")


def _list(cli: Invocation) -> None:
    if not getattr(cli.args, "watch", False):
        cli.out(_statuses(cli, cli.err))
        return
    with suppress(KeyboardInterrupt), _screen(cli) as show:
        while True:
            warnings: list[str] = []
            try:
                listed = _statuses(cli, warnings.append)
            except StoreError as error:
                listed = str(error)
            show("\n".join([*warnings, listed]))
            time.sleep(WATCH_SECONDS)


@contextmanager
def _screen(cli: Invocation) -> Iterator[Write]:
    """Give a way to show text: over the last on a terminal, and otherwise after it."""
    from rich.live import Live
    from rich.text import Text

    if not cli.is_terminal:
        yield lambda text: [cli.out(text + "\n"), sys.stdout.flush()]
        return
    with Live(screen=True, auto_refresh=False) as live:
        yield lambda text: live.update(Text.from_ansi(text), refresh=True)


def _statuses(cli: Invocation, warn: Write) -> str:
    args, worker, statuses = cli.args, cli.operator.worker, cli.operator.statuses(cli.patterns)
    cli.require_matches([status.name for status in statuses])
    if warning := wording.staleness(statuses):
        warn(f"Warning: {warning}")
    if args.json:
        single = args.command == "show" and cli.has_one_name
        return as_json(statuses[0] if single else statuses)
    if args.command == "show":
        return "\n\n".join(_page(cli, status) for status in statuses)
    head = "NAME,STATE,MODE,NEXT PROBE,CALLS/S,P50/P99,RECENT CALLS,LAST ERROR"
    table = cli.table(head, map(_row, statuses), empty=f"No breakers in {worker.store}.")
    notes = [f"{s.name}: {wording.stuck(s)}" for s in statuses if s.overdue]
    notes += [f"{s.name}: {wording.limit(s)}" for s in statuses if s.admitted < 1]
    notes += [f"{s.name}: {wording.throttling(s)}" for s in statuses if s.is_throttled]
    notes += [f"{s.name}: Quota: {wording.quota(s)}." for s in statuses if s.policy.rate_limit]
    notes += [f"{s.name}: {rehearsals.in_words(s)}" for s in statuses if s.injection]
    listed = "\n\n".join(filter(None, [table, "\n".join(notes)]))
    for pattern, (mode, author) in switches.switched_patterns(worker).items():
        listed += f"\n{wording.MODES[mode]}: {pattern} and its later names, {author}"
    rules = known_rules(worker)
    return f"{listed}\n\n{shedding.table(cli, rules)}" if rules else listed


def _row(status: Status) -> Row:
    from rich.text import Text

    states = [f"{status.state} {wording.workers(status)}".strip(), wording.dissent(status)]
    states += [f"{status.overdue} stuck"] if status.overdue else []
    states += ["throttled"] if status.is_throttled else []
    is_held_back = status.overdue or status.admitted < 1 or status.is_throttled
    is_troubled = status.state is State.CLOSED and is_held_back
    style = _STYLES[State.HALF_OPEN if is_troubled else status.state]
    return (
        status.name,
        Text("; ".join(filter(None, states)), style),
        status.mode,
        wording.next_probe(status) or "-",
        wording.rate(status.calls_per_second),
        _latency(status) or "-",
        wording.traffic(status),
        status.problem or status.last_error or "-",
    )


def _page(cli: Invocation, status: Status) -> str:
    rules = known_rules(cli.operator.worker)
    facts = {
        "state": f"{status.state}. {wording.summary(status)} {rehearsals.in_words(status)}",
        "since": wording.timestamp(status.since) if status.since else "",
        "mode": f"{status.mode} {wording.mode_author(status)}",
        **{f"rule {r.id}": f"sheds {in_words(r)}" for r in rules if r.covers(status.name)},
        "next probe": wording.next_probe(status),
        "last error": status.last_error or "",
        f"calls in {values.show_duration(status.policy.window)}": wording.traffic(status),
        "p50/p99": _latency(status),
        "running now": wording.in_flight(status),
        "quota": wording.quota(status),
        "slots": wording.slots(status),
        "problem": status.problem or "",
    }
    fields = []
    for name in policy.FIELDS:
        declared, source = wording.untuned_value(status, name)
        if name in status.tuned:
            source = f"tuned; declared {declared}"
        fields.append((name, policy.show_field(name, getattr(status.policy, name)), source))
    workers = [
        (
            *(
                worker.worker,
                worker.service,
                worker.state,
                f"{wording.span(worker.age, whole=True)} ago",
            ),
            "disagrees with the fleet" if worker.disagrees else "ended or idle" * worker.gone,
        )
        for worker in status.workers
    ]
    parts = [status.name, cli.table("", [fact for fact in facts.items() if fact[1]])]
    if workers:
        parts += ["workers", cli.table("", workers)]
    return "\n".join([*parts, "policy", cli.table("", fields)])


def _latency(status: Status) -> str:
    return "" if status.p50 is None else f"{wording.span(status.p50)} / {wording.span(status.p99)}"


def _history(cli: Invocation) -> None:
    names, limit = cli.args.names, values.read("limit", cli.args.limit, values.count)
    read = partial(journal.history, cli.operator, operators_only=cli.args.operators)
    if cli.has_one_name:
        entries = read(names[0], limit=limit)
    else:
        patterns = [clean_name(name, pattern=True) for name in cli.patterns]
        entries = read(limit=_PATTERN_HISTORY if names else limit)
        entries = [each for each in entries if matching(patterns, [each.name])][:limit]
    try:
        cli.require_matches([], [] if entries else names)
    except ConfigError as error:  # A breaker that is gone may simply have no history.
        cli.warn(error)
    head = "TIME,NAME,WHAT,BY,WHY"
    cli.show(entries, lambda _: cli.table(head, map(_history_row, entries), empty="No history."))


def _history_row(entry: HistoryEntry) -> Row:
    why = "; ".join(filter(None, [entry.reason, wording.details(entry)]))
    return wording.timestamp(entry.at), entry.name, entry.action, wording.author(entry), why


def _change(cli: Invocation) -> None:
    """Switch, tune or remove breakers."""
    args, operator, action = cli.args, cli.operator, cli.args.command.replace("-", "_")
    cli.warn_if_private()
    fields = args.fields if action == "untune" else []
    options: dict[str, Any] = _assignments(args.fields) if action == "tune" else {}
    if getattr(args, "duration", None) is not None:
        options["duration"] = args.duration

    known = {status.name: status for status in operator.statuses()}
    given = [clean_name(name, pattern=True) for name in args.names]
    used = {*known, *map(without_port, known)}
    unknown = [name for name in given if "*" not in name and name not in used]
    # A switch may be set ahead of the first call, but there is nothing there to undo.
    if action in ("release", "reset", "untune", "remove"):
        cli.require_matches(known, unknown)
    names = getattr(switches, action)(operator, args.names, *fields, **cli.signed, **options)
    for name in unknown:
        cli.warn(f"no worker has used {name!r}, so it was added.{hint(name, known)}")
    patterns = [name for name in given if "*" in name]
    for pattern in patterns if action not in ("release", "untune", "remove") else ():
        if not any(covers(pattern, name) for name in names):
            cli.warn(f"no breaker matches {pattern!r} yet.{hint(pattern, known)}")
    if action in ("force_close", "release"):
        rules = known_rules(operator.worker)
        shedding.warn_of(cli, [rule for rule in rules if any(map(rule.covers, names))])
    lines: list[str] = []
    if names and not args.json:
        after = {status.name: status for status in operator.statuses(names[:_MOST_DESCRIBED])}
        lines += _describe(action, names, known, after)
        ends_shadow = "shadow" in options and not any(s.policy.shadow for s in after.values())
        if ends_shadow and (overridden := wording.still_overridden(list(after.values()))):
            cli.warn(overridden)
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


def _describe(
    action: str, names: Sequence[str], before: Mapping[str, Status], after: Mapping[str, Status]
) -> Iterator[str]:
    """Say what a command changed, from each breaker's status before and after it."""
    for name in names[:_MOST_DESCRIBED]:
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
    if status.mode_ends_in is None:
        return f"{mode} until released"
    return f"{mode} for {wording.span(status.mode_ends_in, whole=True)}"


def _tuning(old: Status | None, new: Status) -> Iterator[str]:
    was, was_tuned = (old.policy, old.tuned) if old else (new.declared, ())
    for key in sorted(policy.FIELDS):  # Tuning one field can change another's default.
        first, second = (policy.show_field(key, getattr(each, key)) for each in (was, new.policy))
        if first != second:
            yield f"{key} was {first}, now {second}"
        elif (key in was_tuned) != (key in new.tuned):
            yield f"{key} is still {second}"
