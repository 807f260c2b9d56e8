"""What the commands print. Every cell is a `Text`, so that nobody's words are read as markup."""

import io
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from cb_core.circuit import policy
from cb_core.circuit.machine import State
from cb_core.features import rehearsals
from cb_core.features.components.operations import ComponentStatus
from cb_core.features.history.availability import Availability
from cb_core.features.history.operations import FailureGroup
from cb_core.features.history.suggest import Suggestion
from cb_core.features.parking.records import Backlog, ParkedCall
from cb_core.features.shedding.operations import Preview
from cb_core.features.shedding.rules import Rule
from cb_core.fleet.records import HistoryEntry
from cb_core.operator import wording
from cb_core.util import values
from cb_core.worker.status import Status

TableRow = Sequence[str | Text]

_STYLES = {State.OPEN: "bold red", State.HALF_OPEN: "bold yellow", State.CLOSED: "green"}
_UNWRAPPED = 100_000  # For a pipe, where each row is one line.


class Tables:
    def __init__(self, is_terminal: bool) -> None:
        self._is_terminal = is_terminal

    @contextmanager
    def screen(self, out: Callable[[str], object]) -> Iterator[Callable[[str], object]]:
        """Give a way to show text: over the last on a terminal, and otherwise after it."""
        if not self._is_terminal:
            yield lambda text: [out(text + "\n"), sys.stdout.flush()]
            return
        with Live(screen=True, auto_refresh=False) as live:
            yield lambda text: live.update(Text.from_ansi(text), refresh=True)

    def statuses(self, statuses: Sequence[Status]) -> str:
        rows: list[TableRow] = [
            (
                status.name,
                _state(status),
                status.mode,
                wording.next_probe(status) or "-",
                wording.rate(status.calls_per_second),
                _latency(status) or "-",
                wording.traffic(status),
                status.problem or status.last_error or "-",
            )
            for status in statuses
        ]
        head = "NAME,STATE,MODE,NEXT PROBE,CALLS/S,P50/P99,RECENT CALLS,LAST ERROR"
        limits = [
            f"{status.name}: {wording.limit(status)}" for status in statuses if status.admitted < 1
        ]
        limits += [f"{s.name}: {rehearsals.in_words(s)}" for s in statuses if s.injection]
        return "\n\n".join(filter(None, [self._table(head, rows), "\n".join(limits)]))

    def page(self, status: Status, rules: Sequence[Rule]) -> str:
        facts = {
            "state": f"{status.state}. {wording.summary(status)} {rehearsals.in_words(status)}",
            "since": _timestamp(status.since) if status.since else "",
            "mode": f"{status.mode} {wording.mode_author(status)}",
            **{f"rule {r.id}": f"sheds {wording.rule(r)}" for r in rules if r.covers(status.name)},
            "next probe": wording.next_probe(status),
            "last error": status.last_error or "",
            f"calls in {values.show_duration(status.policy.window)}": wording.traffic(status),
            "p50/p99": _latency(status),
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
                *(worker.worker, worker.service, worker.state, f"{wording.span(worker.age)} ago"),
                "disagrees with the fleet" if worker.disagrees else "ended or idle" * worker.gone,
            )
            for worker in status.workers
        ]
        parts = [status.name, self._table("", [fact for fact in facts.items() if fact[1]])]
        if workers:
            parts += ["workers", self._table("", workers)]
        return "\n".join([*parts, "policy", self._table("", fields)])

    def suggestion(self, suggestion: Suggestion, now: policy.Policy) -> str:
        rows = [
            (
                *(key, policy.show_field(key, getattr(now, key)), policy.show_field(key, value)),
                suggestion.reasons[key],
            )
            for key, value in suggestion.fields.items()
        ]
        return self._table("FIELD,NOW,SUGGESTED,WHY", rows)

    def history(self, entries: Sequence[HistoryEntry]) -> str:
        rows = [
            (
                *(_timestamp(entry.at), entry.name, entry.action, wording.author(entry)),
                "; ".join(filter(None, [entry.reason, wording.details(entry)])),
            )
            for entry in entries
        ]
        return self._table("TIME,NAME,WHAT,BY,WHY", rows, empty="No history.")

    def rules(self, rules: Sequence[Rule]) -> str:
        rows = [(rule.id, wording.rule(rule), wording.rule_author(rule)) for rule in rules]
        return self._table("RULE,SHEDS,SET", rows, empty="No rule is shedding load.")

    def preview(self, preview: Preview) -> str:
        rows = [
            (
                hit.name + (" (shadow: nothing is refused)" if hit.is_shadow else ""),
                *(", ".join(hit.services) or "-", wording.rate(hit.calls_per_second)),
                wording.took(hit.p50),
            )
            for hit in preview.hits
        ]
        rate = wording.rate(preview.shed_per_second)
        total = f"It would refuse about {rate} calls a second: {preview.terms}."
        table = self._table("NAME,SERVICES,CALLS/S THAT FIT,P50", rows)
        return "\n".join(filter(None, [table, *preview.warnings, total]))

    def failures(self, groups: Sequence[FailureGroup]) -> str:
        rows = []
        for g in groups:
            seen = map(_timestamp, (g.first_seen, g.last_seen))
            rows.append((g.name, str(g.count), g.type, g.place, *seen, g.sample))
        return self._table("NAME,COUNT,TYPE,PLACE,FIRST,LAST,SAMPLE", rows, empty="No failures.")

    def report(self, report: Sequence[Availability]) -> str:
        if not report:
            return "No breakers."
        rows = [
            (
                *(row.name, str(row.calls), wording.percent(row.availability, 3)),
                wording.percent(row.availability_with_fallbacks, 3),
                *(values.show_share(row.objective), wording.budget(row.budget_left)),
                ("" if row.is_complete else "over ") + wording.length(60 * row.minutes_open),
                *(wording.length(60 * row.minutes_allowed), str(row.incidents)),
                wording.length(row.mean_time_to_recover),
            )
            for row in report
        ]
        head = (
            "NAME,CALLS,AVAILABLE,WITH FALLBACKS,OBJECTIVE,BUDGET LEFT,OPEN,ALLOWED,INCIDENTS,MTTR"
        )
        period = f"From {_timestamp(report[0].since)} to {_timestamp(report[0].until)}"
        asides = [f"{row.name}: {aside}." for row in report for aside in wording.asides(row)]
        return "\n".join([period, self._table(head, rows), *asides])

    def backlog(self, backlog: Sequence[Backlog]) -> str:
        rows = [
            (b.name, str(b.waiting), str(b.flagged), str(b.dead), wording.length(b.age))
            for b in backlog
        ]
        return self._table("NAME,WAITING,FLAGGED,DEAD,OLDEST", rows, empty="No call is parked.")

    def calls(self, calls: Sequence[ParkedCall]) -> str:
        rows = [
            (
                *(call.id, call.name, call.function, call.state, _timestamp(call.parked_at)),
                str(call.attempts),
                call.problem or (call.errors[-1][1] if call.errors else "-"),
            )
            for call in calls
        ]
        return self._table("ID,NAME,FUNCTION,STATE,PARKED,FAILED REPLAYS,LAST ERROR", rows)

    def call(self, call: ParkedCall, *, with_arguments: bool) -> str:
        facts = [
            ("breaker", call.name),
            ("function", call.function),
            *(("argument", text) for text in call._arguments() if with_arguments),
            ("state", f"{call.state}. {call.problem}" if call.problem else call.state),
            ("failed replays", str(call.attempts)),
            *((_timestamp(at), text) for at, text in call.errors),
        ]
        return f"{call.id}\n{self._table('', facts)}"

    def components(self, statuses: Sequence[ComponentStatus]) -> str:
        rows: list[TableRow] = [
            (
                *(status.name, status.parent or "-", status.state, wording.component(status)),
                str(sum(worker.restarts for worker in status.workers)),
                wording.last_error(status) or "-",
            )
            for status in statuses
        ]
        head = "NAME,PARENT,STATE,WORKERS,RESTARTS,LAST ERROR"
        return self._table(head, rows, empty="No components.")

    def _table(self, head: str, rows: Sequence[TableRow], empty: str = "") -> str:
        """`head` has the titles, between commas. A table without them is indented."""
        if not rows:
            return empty
        titles = head.split(",") if head else [""] * len(rows[0])
        width = shutil.get_terminal_size().columns
        # No number or word is split, and the first column, which is typed next, stays whole.
        least = [
            max(len(word) for cell in column for word in ["", *str(cell).split()])
            for column in zip(titles, *rows, strict=True)
        ]
        least[0] = max(len(str(row[0])) for row in [titles, *rows])
        if head and self._is_terminal and sum(least) + 2 * len(least) + 10 > width:
            return "\n".join(map(partial(_card, titles, width), rows))
        table = Table(box=None, show_header=bool(head), padding=(0, 0, 0, 2), pad_edge=not head)
        for title, narrowest in zip(titles, least, strict=True):
            table.add_column(title, overflow="fold", min_width=min(narrowest, width // 2))
        for row in rows:
            table.add_row(*(cell if isinstance(cell, Text) else Text(cell) for cell in row))
        text = io.StringIO()
        Console(
            file=text,
            force_terminal=self._is_terminal,
            width=width if self._is_terminal else _UNWRAPPED,
            height=100,
        ).print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _card(titles: Sequence[str], width: int, row: TableRow) -> str:
    """A row, for a terminal that is too narrow for the table."""
    pairs = zip(titles[1:], map(str, row[1:]), strict=True)
    facts = " | ".join(f"{title.lower()}: {cell}" for title, cell in pairs if cell != "-")
    lines = textwrap.wrap(facts, max(20, width - 2), break_long_words=False)
    return "\n  ".join([str(row[0]), *lines])


def _state(status: Status) -> Text:
    parts = [f"{status.state} {wording.workers(status)}".strip(), wording.dissent(status)]
    style = _STYLES[State.HALF_OPEN if wording.is_limited(status) else status.state]
    return Text("; ".join(filter(None, parts)), style)


def _latency(status: Status) -> str:
    return "" if status.p50 is None else f"{wording.took(status.p50)} / {wording.took(status.p99)}"


def _timestamp(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"
