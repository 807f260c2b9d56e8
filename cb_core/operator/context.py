"""The `Operator`, which is every operation's first argument, and how it sees the breakers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from math import inf
from typing import Any, Protocol, Self, TypeVar

from cb_core.circuit.outcomes import without_text
from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.reports import Reports, WorkerReport
from cb_core.stores.base import JournalEntry, Page, Report
from cb_core.util import grouped
from cb_core.util.logs import log
from cb_core.util.text import clean_name, matches, quoted, scrub
from cb_core.worker.status import Status, worst_first
from cb_core.worker.wiring import Worker

Stored = TypeVar("Stored", Report, JournalEntry)
T = TypeVar("T")

Names = str | Iterable[str]  # A name, a pattern with `*`, or several of either.
Duration = float | str | timedelta | None
ReportsByName = defaultdict[str, list[WorkerReport]]


class ConflictError(ConfigError):
    """Someone else has changed it since the operator looked. The message names each change."""


class Breakers(Protocol):
    """A `Registry`, Django's `breakers` or the Flask extension."""

    _catalog: Any

    def _worker(self) -> Worker: ...


@dataclass(eq=False, repr=False)
class Operator:
    """Whoever is looking at the breakers or changing them.

    One is made for each call of `Control`, each command, each request and each scrape.
    """

    worker: Worker
    catalog: Any  # The program's `Catalog`, which only features look into.
    may_see_texts: Callable[[], bool] = lambda: True  # Of errors. They may hold customers' data.
    # The rest is for a page. It must not overwrite a change that its operator has not seen.
    is_on_a_page: bool = False
    seen_at: float = inf  # The `shown_at` of the page whose form was sent.
    shown_at: float | None = None  # The timestamp of the newest change, at the first read.
    skipped: list[str] = field(default_factory=list)  # What was ticked but left alone, and why.

    @classmethod
    def of(cls, breakers: Breakers, **options: Any) -> Self:
        return cls(breakers._worker(), breakers._catalog, **options)

    def statuses(self, name: Names = "*") -> list[Status]:
        """Return the status across all workers of each known breaker, worst first.

        If the store has answered before and does not now, they are marked as stale.
        """
        return self.survey(name)[0]

    def status(self, name: str) -> Status | None:
        """Return one breaker's status across all workers, or None if it is not known."""
        return next(iter(self.statuses(clean_name(name))), None)

    def survey(self, name: Names) -> tuple[list[Status], ReportsByName]:
        """Return the statuses, and the workers' reports that they were made from."""
        patterns = read_patterns(name)
        stored, stale = self.fetch_reports(_exact(patterns))
        reports = self.parse_reports(stored)
        found = matching(patterns, self.known_names(reports))
        statuses = (self.status_from(key, reports[key], stale=stale) for key in found)
        return sorted(statuses, key=worst_first), reports

    def fetch_reports(self, names: Sequence[str] | None) -> tuple[Sequence[Report], bool]:
        """Return the reports, and whether the store has stopped answering."""
        try:
            return self.worker.sync.run(lambda: self._stored_reports(names), briefly=True), False
        except StoreError:
            if self.worker.view.pulled_at == -inf:
                raise
            return [], True
        finally:
            self.note_reading()

    def read_reports(self, names: Sequence[str] | None = None) -> ReportsByName:
        """For a change, which is made on the sync's thread and must not go by a stale view."""
        return self.parse_reports(self._stored_reports(names))

    def _stored_reports(self, names: Sequence[str] | None) -> Sequence[Report]:
        for feature in self.worker.features.values():
            feature.read_for_statuses(names)
        return self.worker.store.reports(self.worker.store_time(), names)

    def parse_reports(
        self, stored: Sequence[Report], names: Collection[str] | None = None
    ) -> ReportsByName:
        """Read the other workers' reports, and take this worker's from memory, which is newer."""
        worker = self.worker
        others = [report for report in stored if report.worker != worker.identity.worker]
        reports = readable(others, partial(WorkerReport.read, offset=worker.view.offset), "report")
        with worker.locked():
            wanted = worker.states.keys() & (worker.states if names is None else names)
            states = [worker.states[name] for name in wanted]
        reports += [state.report() for state in states if state.activity() or state.in_flight]
        return grouped(reports, lambda report: report.name)

    def known_names(self, reported: Iterable[str]) -> set[str]:
        view = self.worker.view
        with view.locked():
            switched = (name for name, settings in view.settings.items() if not settings.removed)
            stored = (*view.policies, *switched, *view.tripped_names(), *view.damaged_names())
            return {*self.worker.states, *stored, *reported} - view.settings.patterns

    def status_from(self, name: str, reports: Reports, *, stale: bool) -> Status:
        status = self.worker.statuses.of(name, reports, stale=stale)
        if not (status.last_error or any(each.last_error for each in status.workers)):
            return status
        return replace(self.permitted(status), workers=tuple(map(self.permitted, status.workers)))

    def pages(self, partitions: Sequence[str], patterns: Sequence[str] = ("*",)) -> list[Page]:
        """Return the store's pages whose names fit."""
        store, names = self.worker.store, _exact(patterns)
        pages = self.worker.sync.run(lambda: store.pages(partitions, names), briefly=True)
        if names is not None:
            return list(pages)
        wanted = set(matching(patterns, {page.name for page in pages}))
        return [page for page in pages if page.name in wanted]

    def note_reading(self) -> None:
        """Call it after a read of anything that a form can change."""
        if self.is_on_a_page and self.shown_at is None:
            self.shown_at = self.worker.view.newest_switch()

    def error_text(self, description: str) -> str:
        """Return as much of an error as they may see. Never call it on the sync's thread."""
        bare = without_text(description)
        return description if bare == description or self.may_see_texts() else bare

    def permitted(self, record: T) -> T:
        """Return a dataclass with as much of its `last_error` as they may see."""
        shown: Any = record
        error = shown.last_error and self.error_text(shown.last_error)
        return record if error == shown.last_error else replace(shown, last_error=error)


def read_patterns(names: Names) -> list[str]:
    several = isinstance(names, Iterable) and not isinstance(names, str | bytes)
    patterns = [clean_name(name, pattern=True) for name in (names if several else [names])]
    if not patterns:
        raise ConfigError("No breaker was named.")
    return patterns


def matching(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if any(matches(pattern, name) for pattern in patterns)]


def _exact(patterns: Sequence[str]) -> Sequence[str] | None:
    """Return the names to ask the store for, or None for all."""
    return None if any("*" in pattern for pattern in patterns) else patterns


def readable(rows: Sequence[Stored], read: Callable[[Stored], T], kind: str) -> list[T]:
    found = []
    for row in rows:
        try:
            found.append(read(row))
        except ValueError as error:
            name, why = quoted(row.name), scrub(str(error)).rstrip(".")
            log.error("Breaker %s: a stored %s is damaged: %s. It is skipped.", name, kind, why)
    return found
