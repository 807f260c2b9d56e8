"""History entries for timed switches, rules and rehearsals that have run out.

No process is sure to be running at that moment, so nobody writes them: they are worked out from
the operators' entries when the history is read.
"""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from cb_core.fleet.records import HistoryEntry
from cb_core.util.values import YEAR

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
