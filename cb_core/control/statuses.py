"""See every breaker as it is now, and what was done to it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from math import inf
from typing import NamedTuple, TypeVar

from cb_core.calls.catalog import Catalog
from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.records import SHEDDING, HistoryEntry, Mode, WorkerReport
from cb_core.runtime.status import Status, worst_first
from cb_core.runtime.worker import Worker
from cb_core.stores.base import JournalEntry, Report
from cb_core.util import values
from cb_core.util.text import clean_name, clean_note, matches, quoted, scrub

log = logging.getLogger("breakerboard")

Row = TypeVar("Row", Report, JournalEntry)
T = TypeVar("T")

Names = str | Iterable[str]  # A name, a pattern with `*`, or several of either.
Duration = float | str | timedelta | None


class Skim(NamedTuple):
    notable: list[Status]  # Worst first.
    calm: list[str]  # The rest: closed, automatic, and without failures.
    read: Callable[[Collection[str]], list[Status]]


class Statuses:
    def __init__(self, find: Callable[[], Worker], catalog: Catalog, seen_at: float = inf) -> None:
        self._find = find
        self._catalog = catalog
        # The newest edition that the operator's page showed. A later change is not overwritten.
        self._seen_at = seen_at
        self._first_read: float | None = None  # The same, for the page that is being drawn.

    def statuses(self, name: Names = "*") -> list[Status]:
        """Return the status across all workers of each known breaker, worst first.

        If the store has answered before and does not now, they are marked as stale.
        """
        return self._survey(name)[0]

    def _survey(self, name: Names) -> tuple[list[Status], dict[str, list[WorkerReport]]]:
        worker, patterns = self._find(), read_patterns(name)
        stored, stale = self._fetch(None if any("*" in p for p in patterns) else patterns)
        reports = by_name(worker, stored)
        found = matching(patterns, known_names(worker, reports))
        statuses = (worker.statuses.of(key, reports[key], stale=stale) for key in found)
        return sorted(statuses, key=worst_first), reports

    def _fetch(self, names: Sequence[str] | None) -> tuple[Sequence[Report], bool]:
        """Return the reports, and whether the store has stopped answering."""
        worker = self._find()
        try:
            return worker.sync.run(lambda: stored_reports(worker, names), briefly=True), False
        except StoreError:
            if worker.view.pulled_at == -inf:
                raise
            return [], True
        finally:
            self._note_reading()

    def _note_reading(self) -> None:
        view = self._find().view
        if self._first_read is None:
            with view.locked():
                settings = [each.edition for each in view.settings.values()]
                others = [each.edition for each in view.rules.values()]
                others += [each.edition for each in view.orders.values()]
                self._first_read = max([0.0, *settings, *others])

    def _skim(self, *, with_errors: bool) -> Skim:
        """Like `statuses`, for a page that shows few of many. It reads fewer reports."""
        worker = self._find()
        stored, stale = self._fetch(None)
        rows = defaultdict(list)
        for row in stored:
            rows[row.name].append(row)

        def read(names: Collection[str]) -> list[Status]:
            reports = by_name(worker, [row for name in names for row in rows[name]], names)
            known = known_names(worker, reports)
            return [worker.statuses.of(n, reports[n], stale=stale) for n in names if n in known]

        view, now = worker.view, worker.now()
        with worker.locked():
            notable = {
                *(
                    name
                    for name, each in view.settings.items()
                    if each.mode_at(now) is not Mode.AUTO
                ),
                *(name for name, cell in worker.states.items() if cell.news),
                *view.tripped_names(),
                *view.damaged_names(),
            }
        notable.update(row.name for row in stored if not WorkerReport.is_calm(row, with_errors))
        calm = sorted(known_names(worker, rows) - notable)
        return Skim(sorted(read(notable), key=worst_first), calm, read)

    def status(self, name: str) -> Status | None:
        """Return one breaker's status across all workers, or None if it is not known."""
        return next(iter(self.statuses(clean_name(name))), None)

    def history(
        self, name: str | None = None, *, limit: int = 100, operators_only: bool = False
    ) -> list[HistoryEntry]:
        """Return operators' actions and transitions, newest first."""
        worker = self._find()
        key = None if name is None else clean_name(name)
        most = values.read("limit", limit, values.count)

        def read() -> list[JournalEntry]:
            unsent = [] if operators_only else worker.publisher.unsent()
            own = [entry for entry in reversed(unsent) if key in (None, entry.name)]
            rules = worker.store.journal(SHEDDING, most, True) if key else ()
            return [*own, *worker.store.journal(key, most, operators_only), *rules]

        rows = {entry.id: entry for entry in worker.sync.run(read, briefly=True)}
        entries = _readable(list(rows.values()), HistoryEntry.read, "history entry")
        entries = [entry for entry in entries if key is None or is_about(entry, key)]
        # A worker's own transitions reach the store a little late.
        return sorted(entries, key=lambda entry: entry.at, reverse=True)[:most]


def is_about(entry: HistoryEntry, name: str) -> bool:
    patterns = entry.details.get("breakers")
    if entry.name == SHEDDING != name and isinstance(patterns, list):
        return any(matches(str(pattern), name) for pattern in patterns)
    return entry.name == name


def signature(actor: str, reason: str) -> tuple[str, str]:
    return clean_note("actor", actor or "") or "code", clean_note("reason", reason or "")


def read_patterns(names: Names) -> list[str]:
    several = isinstance(names, Iterable) and not isinstance(names, str | bytes)
    patterns = [clean_name(name, pattern=True) for name in (names if several else [names])]
    if not patterns:
        raise ConfigError("No breaker was named.")
    return patterns


def matching(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if any(matches(pattern, name) for pattern in patterns)]


def stored_reports(worker: Worker, names: Sequence[str] | None = None) -> Sequence[Report]:
    return worker.store.reports(worker.store_time(), names)


def by_name(
    worker: Worker, stored: Sequence[Report], names: Collection[str] | None = None
) -> defaultdict[str, list[WorkerReport]]:
    """Read the other workers' reports, and take this worker's from memory, which is newer."""
    publisher, offset = worker.publisher, worker.view.offset
    own = publisher.worker
    others = [report for report in stored if report.worker != own]
    reports = _readable(others, lambda report: WorkerReport.read(report, offset), "report")
    with worker.locked():
        cells = [
            worker.states[n]
            for n in worker.states.keys() & (worker.states if names is None else names)
        ]
    reports += [publisher.report(cell) for cell in cells if cell.activity()]
    grouped = defaultdict(list)
    for report in reports:
        grouped[report.name].append(report)
    return grouped


def known_names(worker: Worker, reported: Iterable[str]) -> set[str]:
    view = worker.view
    with worker.locked():
        switched = (name for name, settings in view.settings.items() if not settings.removed)
        stored = (*view.declarations, *switched, *view.tripped_names(), *view.damaged_names())
        return {*worker.states, *stored, *reported}


def _readable(rows: Sequence[Row], read: Callable[[Row], T], kind: str) -> list[T]:
    found = []
    for row in rows:
        try:
            found.append(read(row))
        except ValueError as error:
            log.error(
                "Breaker %s: a stored %s is damaged: %s. It is skipped.",
                *(quoted(row.name), kind, scrub(str(error)).rstrip(".")),
            )
    return found
