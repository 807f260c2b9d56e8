"""The one way to change a breaker from outside. Every change is audited."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from math import inf
from typing import Any, TypeVar
from uuid import uuid4

from cb_core import policy, values
from cb_core.circuit import State
from cb_core.errors import ConfigError, StoreError
from cb_core.events import SettingsChanged, StateChanged
from cb_core.fleet import records
from cb_core.fleet.records import (
    BREAKER,
    CIRCUIT,
    NO_SETTINGS,
    SETTINGS,
    HistoryEntry,
    Mode,
    WorkerReport,
)
from cb_core.options import NEED_LEAVE
from cb_core.process import locked
from cb_core.status import Status, worst_first
from cb_core.stores.base import JournalEntry, Report, StoreBusyError
from cb_core.text import clean_name, clean_note, matches, quoted, scrub
from cb_core.worker import Worker

log = logging.getLogger("breakerboard")

Row = TypeVar("Row", Report, JournalEntry)
T = TypeVar("T")

Names = str | Iterable[str]  # A name, a pattern with `*`, or several of either.
Duration = float | str | timedelta | None
# Takes a breaker's stored settings and the store's time. None deletes the breaker.
Edit = Callable[[Mapping[str, Any], float], Mapping[str, Any] | None]

_MODE_KEYS = ("mode", "since", "until", "actor", "reason")


class Control:
    """Each method waits for the store, and raises `StoreError` if it does not answer.

    A change applies to all the breakers named or to none, and returns their names.
    """

    def __init__(self, find: Callable[[], Worker]) -> None:
        self._find = find

    def force_open(
        self, name: Names, *, duration: Duration = None, actor: str = "", reason: str = ""
    ) -> list[str]:
        """Refuse every call, until released or for `duration`."""
        return self._set_mode(name, "force_open", Mode.FORCED_OPEN, duration, actor, reason)

    def force_close(
        self, name: Names, *, duration: Duration = None, actor: str = "", reason: str = ""
    ) -> list[str]:
        """Let every call through, however many fail."""
        return self._set_mode(name, "force_close", Mode.FORCED_CLOSED, duration, actor, reason)

    def shadow(
        self, name: Names, *, duration: Duration = None, actor: str = "", reason: str = ""
    ) -> list[str]:
        """Run the circuit and count what it would refuse, but refuse nothing."""
        return self._set_mode(name, "shadow", Mode.SHADOW, duration, actor, reason)

    def release(self, name: Names, *, actor: str = "", reason: str = "") -> list[str]:
        """Go back to automatic mode."""
        return self._set_mode(name, "release", Mode.AUTO, None, actor, reason)

    def reset(self, name: Names, *, actor: str = "", reason: str = "") -> list[str]:
        """Close every worker's circuit and forget its calls. The mode and the tuning stay."""
        token = uuid4().hex
        return self._change(name, "reset", lambda old, _: {**old, "reset": token}, actor, reason)

    def tune(self, name: Names, *, actor: str = "", reason: str = "", **fields: Any) -> list[str]:
        """Set policy fields over whatever code and settings say."""
        if not fields:
            raise ConfigError("There is nothing to tune: give a field, such as failure_rate=50%.")
        return self._retune(name, "tune", fields, (), actor, reason)

    def untune(self, name: Names, *fields: str, actor: str = "", reason: str = "") -> list[str]:
        """Give the fields, or all of them, back to code and settings."""
        return self._retune(name, "untune", {}, fields or None, actor, reason)

    def add(self, name: str, *, actor: str = "", reason: str = "", **fields: Any) -> list[str]:
        """List a breaker ahead of its first call, tuned if fields are given."""
        return self._retune(clean_name(name), "add", fields, (), actor, reason)

    def remove(self, name: Names, *, actor: str = "", reason: str = "") -> list[str]:
        """Drop a breaker's mode and tuning, and unlist it unless code still uses it."""
        return self._change(name, "remove", lambda *_: None, actor, reason)

    def statuses(self, name: Names = "*") -> list[Status]:
        """Return the status across all workers of each known breaker, worst first.

        If the store has answered before and does not now, they are marked as stale.
        """
        worker, patterns = self._find(), _patterns(name)
        names = None if any("*" in pattern for pattern in patterns) else patterns
        try:
            stored, stale = (
                worker.sync.run(lambda: _stored_reports(worker, names), briefly=True),
                False,
            )
        except StoreError:
            if worker.view.pulled_at == -inf:
                raise
            stored, stale = [], True
        reports = _by_name(worker, stored)
        found = _matching(patterns, _known(worker, reports))
        statuses = (worker.status(key, reports[key], stale=stale) for key in found)
        return sorted(statuses, key=worst_first)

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
            return [*own, *worker.store.journal(key, most, operators_only)]

        rows = {entry.id: entry for entry in worker.sync.run(read, briefly=True)}
        entries = _readable(list(rows.values()), HistoryEntry.read, "history entry")
        # A worker's own transitions reach the store a little late.
        return sorted(entries, key=lambda entry: entry.at, reverse=True)[:most]

    def _set_mode(
        self, name: Names, action: str, mode: Mode, duration: Duration, actor: str, reason: str
    ) -> list[str]:
        seconds = None if duration is None else values.read("duration", duration, values.duration)
        actor, reason = _signature(actor, reason)

        def edit(old: Mapping[str, Any], now: float) -> Mapping[str, Any]:
            until = None if seconds is None else now + seconds
            return {**old, **dict(zip(_MODE_KEYS, (mode, now, until, actor, reason), strict=True))}

        details = {} if seconds is None else {"duration": seconds}
        return self._change(name, action, edit, actor, reason, details)

    def _retune(
        self,
        name: Names,
        action: str,
        tune: Mapping[str, Any],
        untune: Sequence[str] | None,
        actor: str,
        reason: str,
    ) -> list[str]:
        """Set some fields and drop others, or with `untune=None` all others, in one write."""
        given = policy.fields_as_json(policy.read_fields(tune))
        dropped = list(values.known_keys(dict.fromkeys(untune or (), ...), policy.FIELDS, "option"))

        def edit(old: Mapping[str, Any], _: float) -> Mapping[str, Any]:
            before = {} if untune is None else old.get("tuning", {})
            kept = {key: value for key, value in before.items() if key not in dropped}
            return {**old, "tuning": {**kept, **given}}

        details = {**given, "untuned": dropped} if dropped else given
        needs = [guard for guard in NEED_LEAVE if given.get(guard)]
        return self._change(name, action, edit, actor, reason, details, needs)

    def _change(
        self,
        name: Names,
        action: str,
        edit: Edit,
        actor: str,
        reason: str,
        details: Mapping[str, Any] | None = None,
        needs: Sequence[str] = (),
    ) -> list[str]:
        worker, patterns = self._find(), _patterns(name)
        actor, reason = _signature(actor, reason)
        audit = {"action": action, "actor": actor, "reason": reason, "details": details or {}}
        names = worker.sync.run(lambda: _write(worker, patterns, edit, audit, needs))
        for key in names:
            log.info("Breaker %r: %s by %s%s", key, action, actor, f" ({reason})" if reason else "")
            worker.listeners.emit(SettingsChanged(key, action, actor, reason, details or {}))
            if cell := worker.cells.get(key):
                cell.announce()
        return names


def _write(
    worker: Worker,
    patterns: Sequence[str],
    edit: Edit,
    audit: Mapping[str, Any],
    needs: Sequence[str],
) -> list[str]:
    """Make a change, on the sync thread, from a view that has just been refreshed."""
    view = worker.view
    names = {pattern for pattern in patterns if "*" not in pattern}
    if wildcards := [pattern for pattern in patterns if "*" in pattern]:
        known = _known(worker, _by_name(worker, _stored_reports(worker)))
        for pattern in wildcards:
            if not (found := _matching([pattern], known)):
                raise ConfigError(f"No breaker matches {pattern!r}.")
            names.update(found)
    if needs:
        _require_leave(worker, sorted(names), needs)

    now = worker.now() + view.offset
    data: dict[tuple[str, str], str | None] = {}
    for name in sorted(names):
        old = view.settings.get(name, NO_SETTINGS)
        settings = edit({k: v for k, v in old.stored.items() if k != "removed"}, now)
        kept = {"removed": True, "reset": old.reset} if settings is None else settings
        data[SETTINGS, name] = json.dumps(
            {**kept, "edition": records.next_edition(old.edition, now)}
        )
        if (CIRCUIT, name) in view.damaged:
            data[CIRCUIT, name] = None
        if settings is None:
            data[BREAKER, name] = None
        elif name not in view.declared or (BREAKER, name) in view.damaged:
            data[BREAKER, name] = "{}"
    entries = [
        records.journal_entry(name, now, worker=worker.publisher.worker, **audit)
        for name in sorted(names)
    ]
    before = {name: view.circuit(name) for name in sorted(names)}
    if not view.write(data, entries):
        raise StoreBusyError("others kept changing the same breakers")
    for name, fleet in before.items():
        if not fleet.is_closed and view.circuit(name).is_closed:
            shadow = view.settings[name].mode_at(worker.now()) is Mode.SHADOW
            transition = (fleet.circuit.state, State.CLOSED, "an operator reset it")
            worker.announcer.put(StateChanged(name, *transition, None, None, shadow, fleet=True))
    return sorted(names)


def _require_leave(worker: Worker, names: Sequence[str], guards: Sequence[str]) -> None:
    """Refuse to tune a guard that would do nothing. A name that no code uses yet may have any."""
    reports = _by_name(worker, _stored_reports(worker, names))
    for name in names:
        said = [report.allows for report in reports[name]]
        if worker.view.declared.get(name) is not None:
            said.append(worker.view.allows[name])
        if cell := worker.cells.get(name):
            said.append(cell.declaration.allows)
        for guard in guards:
            if said and not any(guard in allows for allows in said):
                raise ConfigError(
                    f"Cannot tune {guard} on breaker {name!r}: none of its call sites allows it. "
                    f"{NEED_LEAVE[guard]}, so the code must name {guard}= first. A route cannot."
                )


def _signature(actor: str, reason: str) -> tuple[str, str]:
    return clean_note("actor", actor or "") or "code", clean_note("reason", reason or "")


def _patterns(names: Names) -> list[str]:
    several = isinstance(names, Iterable) and not isinstance(names, str | bytes)
    patterns = [clean_name(name, pattern=True) for name in (names if several else [names])]
    if not patterns:
        raise ConfigError("No breaker was named.")
    return patterns


def _matching(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if any(matches(pattern, name) for pattern in patterns)]


def _stored_reports(worker: Worker, names: Sequence[str] | None = None) -> Sequence[Report]:
    return worker.store.reports(worker.now() + worker.view.offset, names)


def _by_name(worker: Worker, stored: Sequence[Report]) -> defaultdict[str, list[WorkerReport]]:
    """Read the other workers' reports, and take this worker's from memory, which is newer."""
    publisher, offset = worker.publisher, worker.view.offset
    own = publisher.worker
    others = [report for report in stored if report.worker != own]
    reports = _readable(others, lambda report: WorkerReport.read(report, offset), "report")
    with locked():
        cells = list(worker.cells.values())
    reports += [publisher.report(cell) for cell in cells if cell.activity()]
    grouped = defaultdict(list)
    for report in reports:
        grouped[report.name].append(report)
    return grouped


def _known(worker: Worker, reported: Iterable[str]) -> set[str]:
    view = worker.view
    with locked():
        switched = (name for name, settings in view.settings.items() if not settings.removed)
        stored = (*view.declared, *switched, *view.tripped_names(), *view.damaged_names())
        return {*worker.cells, *stored, *reported}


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
