"""The history of what operators did and how circuits moved: sign an entry, and read them back."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from cb_core.events import SettingsChanged
from cb_core.fleet.codec import utc
from cb_core.fleet.records import HistoryEntry, journal_entry
from cb_core.operator.context import Operator, readable
from cb_core.operator.wording import EXPIRE
from cb_core.stores.base import JournalEntry
from cb_core.util import values
from cb_core.util.text import clean_name, clean_note, covers
from cb_core.worker.wiring import Worker

# The name of the entries about rules, which list their breakers' patterns in their details.
SHEDDING = "(load shedding)"
_MODES = {"force_open": "forced open", "force_close": "forced closed", "shadow": "shadow mode"}
_REHEARSING = {"inject": "the rehearsal", "uninject": ""}
_SETTING_AN_END = {*_MODES, *_REHEARSING, "release", "remove", "shed", "reshed", "unshed"}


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


def history(
    operator: Operator, name: str | None = None, *, limit: int = 100, operators_only: bool = False
) -> list[HistoryEntry]:
    """Return operators' actions and transitions, newest first."""
    worker = operator.worker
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
        earlier = worker.store.journal(key, most, True) if is_cut else ()
        return [*own, *found, *wider, *rules, *earlier]

    rows = {entry.id: entry for entry in worker.sync.run(read, briefly=True)}
    entries = readable(list(rows.values()), HistoryEntry.read, "history entry")
    if not operators_only:
        entries += _expiries(entries[::-1], utc(worker.store_time()))
    entries = [entry for entry in entries if key is None or is_about(entry, key)]
    # A worker's own transitions reach the store a little late.
    entries.sort(key=lambda entry: entry.at, reverse=True)
    return [_permitted(operator, entry) for entry in entries[:most]]


def is_about(entry: HistoryEntry, name: str) -> bool:
    patterns = entry.details.get("breakers")
    if entry.name == SHEDDING != name and isinstance(patterns, list):
        return any(covers(str(pattern), name) for pattern in patterns)
    return covers(entry.name, name)


def _permitted(operator: Operator, entry: HistoryEntry) -> HistoryEntry:
    if not (error := entry.details.get("last_error")):
        return entry
    return replace(entry, details={**entry.details, "last_error": operator.error_text(str(error))})


def _expiries(entries: Iterable[HistoryEntry], now: datetime) -> list[HistoryEntry]:
    """Return an entry for each timed change that no operator replaced before its end.

    No process is sure to be running at that moment, so nobody writes such entries.
    """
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
        if isinstance(seconds, int | float) and 0 < seconds <= values.YEAR:
            pending[key] = _expiry(entry, entry.at + timedelta(seconds=seconds))
    return [*ended, *(entry for entry in pending.values() if entry.at <= now)]


def _expiry(entry: HistoryEntry, at: datetime) -> HistoryEntry:
    what = (_MODES | _REHEARSING).get(entry.action, "the rule")
    reason = f"{what}, set by {entry.actor}, has ended"
    details = {key: value for key, value in entry.details.items() if key != "duration"}
    return replace(entry, at=at, action=EXPIRE, actor="", reason=reason, details=details, worker="")
