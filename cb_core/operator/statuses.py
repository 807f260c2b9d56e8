"""See every breaker as it is now, and what was done to it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from math import inf
from typing import Any, NamedTuple, TypeVar

from cb_core.errors import ConfigError, StoreError
from cb_core.events import SettingsChanged
from cb_core.features.catalog import Catalog
from cb_core.features.shedding.rules import SHEDDING
from cb_core.fleet.codec import utc
from cb_core.fleet.records import HistoryEntry, journal_entry
from cb_core.fleet.reports import WorkerReport
from cb_core.stores.base import JournalEntry, Report
from cb_core.util import grouped, values
from cb_core.util.logs import log
from cb_core.util.text import clean_name, clean_note, covers, matches, quoted, scrub
from cb_core.util.values import YEAR
from cb_core.worker.status import Status, worst_first
from cb_core.worker.wiring import Worker

# History entries for timed switches, rules and rehearsals that have run out.
# No process is sure to be running at that moment, so nobody writes them: they are worked out from
# the operators' entries when the history is read.

EXPIRE = "expire"
_MODES = {"force_open": "forced open", "force_close": "forced closed", "shadow": "shadow mode"}
_REHEARSING = {"inject": "the rehearsal", "uninject": ""}
_SETTING_AN_END = {*_MODES, *_REHEARSING, "release", "remove", "shed", "reshed", "unshed"}


def expiries(entries: Iterable[HistoryEntry], now: datetime) -> list[HistoryEntry]:
    """Return an entry for each timed change that no operator replaced before its end."""
    ended = []
    pending: dict[tuple[str, str], HistoryEntry] = {}  # By breaker and rule.
    for entry in sorted(entries, key=lambda entry: entry.at):
        if entry.action not in _SETTING_AN_END:
            continue
        rehearsal = entry.name, "rehearsal"
        if entry.action == "remove" and (cut := pending.pop(rehearsal, None)):
            ended += [cut] if cut.at <= entry.at else []
        is_rehearsal = entry.action in _REHEARSING
        key = rehearsal if is_rehearsal else (entry.name, str(entry.details.get("rule")))
        earlier, seconds = pending.pop(key, None), entry.details.get("duration")
        if earlier and earlier.at <= entry.at:
            ended.append(earlier)
        elif earlier and entry.action == "reshed" and "duration" not in entry.details:
            pending[key] = _expiry(entry, earlier.at)
        if isinstance(seconds, int | float) and 0 < seconds <= YEAR:
            pending[key] = _expiry(entry, entry.at + timedelta(seconds=seconds))
    return [*ended, *(entry for entry in pending.values() if entry.at <= now)]


def _expiry(entry: HistoryEntry, at: datetime) -> HistoryEntry:
    reason = (
        f"{(_MODES | _REHEARSING).get(entry.action, 'the rule')}, set by {entry.actor}, has ended"
    )
    details = {key: value for key, value in entry.details.items() if key != "duration"}
    return replace(entry, at=at, action=EXPIRE, actor="", reason=reason, details=details, worker="")


# See every breaker as it is now, and what was done to it.

Stored = TypeVar("Stored", Report, JournalEntry)
T = TypeVar("T")

Names = str | Iterable[str]  # A name, a pattern with `*`, or several of either.
Duration = float | str | timedelta | None


class ConflictError(ConfigError):
    """Someone else has changed it since the operator looked. The message names each change."""


class Audit(NamedTuple):
    """Who made a change, and why. It is recorded in the history, the log and an event."""

    action: str
    actor: str
    reason: str

    @classmethod
    def read(cls, action: str, actor: str, reason: str) -> "Audit":
        actor = clean_note("actor", actor or "") or "code"
        return cls(action, actor, clean_note("reason", reason or ""))

    def entry(self, worker: Worker, name: str, now: float, **more: Any) -> JournalEntry:
        return journal_entry(name, now, worker=worker.identity.worker, **self._asdict(), **more)

    def emit(self, worker: Worker, name: str, details: Mapping[str, Any]) -> None:
        worker.listeners.emit(SettingsChanged(name, *self, details))

    def __str__(self) -> str:
        return f"{self.action} by {self.actor}" + (f" ({self.reason})" if self.reason else "")


class Statuses:
    def __init__(self, find: Callable[[], Worker], catalog: Catalog) -> None:
        self._find = find
        self._catalog = catalog

    def statuses(self, name: Names = "*") -> list[Status]:
        """Return the status across all workers of each known breaker, worst first.

        If the store has answered before and does not now, they are marked as stale.
        """
        return self._survey(name)[0]

    def _survey(self, name: Names) -> tuple[list[Status], dict[str, list[WorkerReport]]]:
        """Return the statuses, and the workers' reports that they were made from."""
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
        """Called after each read of the store, for a subclass that must know what it has shown."""

    def _seen_at(self, name: str) -> float:
        """Return the timestamp after which a change is not to be overwritten, as a page asks."""
        return inf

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
            found = worker.store.journal(key, most, operators_only)
            # A breaker that was known when its pattern was switched has an entry of its own.
            moments = {entry.at for entry in found}
            wider = [
                entry
                for pattern in (worker.view.settings.patterns_for(key) if key else ())
                for entry in worker.store.journal(pattern, most, True)
                if entry.at not in moments
            ]
            # A timed switch may lie beyond the limit, and its end within it.
            is_cut = len(found) == most and not operators_only
            return [
                *own,
                *found,
                *wider,
                *rules,
                *(worker.store.journal(key, most, True) if is_cut else ()),
            ]

        rows = {entry.id: entry for entry in worker.sync.run(read, briefly=True)}
        entries = _readable(list(rows.values()), HistoryEntry.read, "history entry")
        if not operators_only:
            entries += expiries(entries[::-1], utc(worker.store_time()))
        entries = [entry for entry in entries if key is None or is_about(entry, key)]
        # A worker's own transitions reach the store a little late.
        return sorted(entries, key=lambda entry: entry.at, reverse=True)[:most]

    def _has_callers(self, name: str) -> bool:
        with suppress(StoreError):
            status = self.status(name)
            return bool(status and status.rejections)
        return False

    def _last_success(self, name: str) -> float:
        worker = self._find()
        stored: Sequence[Report] = ()
        with suppress(StoreError):
            if not worker.sync.is_cut_off:
                stored = worker.sync.run(lambda: stored_reports(worker, [name]), briefly=True)
        reports = by_name(worker, stored, [name])[name]
        return max((report.last_success for report in reports), default=-inf) + worker.view.offset


def is_about(entry: HistoryEntry, name: str) -> bool:
    patterns = entry.details.get("breakers")
    if entry.name == SHEDDING != name and isinstance(patterns, list):
        return any(covers(str(pattern), name) for pattern in patterns)
    return covers(entry.name, name)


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
    own, offset = worker.identity.worker, worker.view.offset
    others = [report for report in stored if report.worker != own]
    reports = _readable(others, lambda report: WorkerReport.read(report, offset), "report")
    with worker.locked():
        wanted = worker.states.keys() & (worker.states if names is None else names)
        states = [worker.states[name] for name in wanted]
    reports += [state.report() for state in states if state.activity()]
    return grouped(reports, lambda report: report.name)


def known_names(worker: Worker, reported: Iterable[str]) -> set[str]:
    view = worker.view
    with worker.locked():
        switched = (name for name, settings in view.settings.items() if not settings.removed)
        stored = (*view.policies, *switched, *view.tripped_names(), *view.damaged_names())
        return {*worker.states, *stored, *reported} - view.settings.patterns


def _readable(rows: Sequence[Stored], read: Callable[[Stored], T], kind: str) -> list[T]:
    found = []
    for row in rows:
        try:
            found.append(read(row))
        except ValueError as error:
            name, why = quoted(row.name), scrub(str(error)).rstrip(".")
            log.error("Breaker %s: a stored %s is damaged: %s. It is skipped.", name, kind, why)
    return found
