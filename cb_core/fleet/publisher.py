"""Tell the store about this worker: its breakers, their state and their transitions."""

import os
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import NamedTuple, Protocol

from cb_core.circuit.machine import State
from cb_core.circuit.policy import Policy
from cb_core.events import StateChanged
from cb_core.features.adaptive import limit_entry
from cb_core.fleet import records
from cb_core.fleet.coordinator import Coordinator
from cb_core.fleet.declarer import Declarer
from cb_core.fleet.link import Stage
from cb_core.fleet.policies import Declared
from cb_core.fleet.records import HEARTBEAT_SECONDS, Mode, WorkerReport
from cb_core.fleet.reports import compacted
from cb_core.fleet.view import MOST_KEYS, View
from cb_core.stores.base import JournalEntry, RecordRefusedError, Store
from cb_core.util import grouped
from cb_core.util.logs import Warnings
from cb_core.util.process import PerProcess, chance, new_id

PRUNE_SECONDS = 600.0
_PRUNING_SHARE = 0.04  # Of new processes prune the store before their first call returns.
JOURNAL_SECONDS = 30 * 86400.0  # Transitions are kept for this long,
JOURNAL_ENTRIES = 10_000  # and up to this many.
_BATCH = 12  # Breakers that one round reports, if it runs on a caller's thread.
_BACKLOG = 1000  # Transitions that wait for a store that is down. The log has them all.


class Source(Protocol):
    """What the publisher needs of a live breaker."""

    name: str
    declared: Declared
    policy: Policy
    news: int  # Grows with each failure, transition and reset, and when a coordinator polls.

    @property
    def made_at_run_time(self) -> bool: ...

    def activity(self) -> int:
        """Return a number that grows with every call."""

    def slots_in_use(self) -> int: ...

    def report(self) -> WorkerReport: ...


class _Note(NamedTuple):
    change: StateChanged
    entry: JournalEntry  # Its time moves to the store's clock when it is sent.


class _ProcessState:
    def __init__(self) -> None:
        # A process id alone comes round again, above all in containers.
        self.id = f"{os.getpid()}-{new_id()[:6]}"
        self.backlog: deque[_Note] = deque(maxlen=_BACKLOG)
        self.sent: dict[str, tuple[int, int]] = {}  # Each report's news and activity.
        self.present: set[str] = set()  # Reports that do not say that this worker has gone.
        self.limited: set[str] = set()  # By this worker alone, as the history last heard.
        self.resets = self.next_batch = 0
        self.began = inf  # At its first round.
        self.sent_as_new: set[str] = set()
        self.refused: dict[str, float] = {}  # Names the store cannot hold, and when last tried.
        self.prunes_early = chance.random() < _PRUNING_SHARE
        self.last_heartbeat = -inf
        self.last_pruned = -inf


@dataclass(eq=False, repr=False)
class Publisher:
    store: Store
    view: View
    now: Callable[[], float]
    sources: Mapping[str, Source]
    coordinator: Coordinator
    host: str
    service: str

    def __post_init__(self) -> None:
        self._process = PerProcess(_ProcessState)
        self._declarer = Declarer(self.store, self.view, self.now, self.service)
        self._warnings = Warnings()
        # Is shown each report that is made, with its breaker's activity.
        self.on_report: Callable[[WorkerReport, int], None] = lambda *_: None

    @property
    def worker(self) -> str:
        return f"{self.host}:{self._process.get().id}"

    def report(self, source: Source) -> WorkerReport:
        report = source.report()
        report.worker, report.host, report.service = self.worker, self.host, self.service
        self.on_report(report, source.activity())
        return report

    def note(self, change: StateChanged) -> None:
        """Keep a transition of this worker's circuit for the journal."""
        entry = records.transition_entry(change, self.now(), self.worker)
        self._process.get().backlog.append(_Note(change, entry))

    def unsent(self, older_than: float = 0.0) -> list[JournalEntry]:
        """Return the kept transitions, oldest first.

        This worker's opening is dropped if the fleet's follows: one outage makes one entry.
        """
        backlog, now = self._process.get().backlog, self.now()
        with self.view.locked():
            for note in [note for note in backlog if self._is_superseded(note)]:
                backlog.remove(note)
            entries = [note.entry for note in backlog if now - note.entry.at >= older_than]
        return [entry._replace(at=entry.at + self.view.offset) for entry in entries]

    def _is_superseded(self, note: _Note) -> bool:
        source = self.sources.get(note.change.name)
        if note.change.old is not State.CLOSED or not (source and source.policy.shared):
            return False
        fleet = self.view.circuit(note.change.name)
        # It has opened since, and may even have closed again.
        return not fleet.is_closed or fleet.circuit.since > note.entry.at

    def push(self, stage: Stage, hold: float) -> None:
        """Write what is due. What fails is due again. Transitions wait `hold` for the fleet's."""
        process, now = self._process.get(), self.now()
        process.began = min(process.began, now)
        with self.view.locked():
            sources = dict(self.sources)
        self._withdraw(process, process.sent.keys() - sources.keys())
        process.refused = {n: at for n, at in process.refused.items() if now - at < PRUNE_SECONDS}
        for name in process.refused:
            sources.pop(name, None)

        if stage is Stage.ROUTINE and not self.store.blocking and len(sources) > _BATCH:
            # A caller is running this round. The rest can wait: an operator's read flushes first.
            start = process.next_batch if process.next_batch < len(sources) else 0
            sources = dict(islice(sources.items(), start, start + _BATCH))
            process.next_batch, process.last_heartbeat = start + _BATCH, -inf
        active = self._publish(sources, stage, hold if self.store.shared else 0)
        own = {name: each.declared for name, each in sources.items() if not each.made_at_run_time}
        if stage >= Stage.LEAVING and self.view.is_partial and len(own) > MOST_KEYS:
            self.view.pull(everything=True)
        due = self._declarer.due(own, active)
        self._write_each(due, lambda some: self._declarer.declare({n: own[n] for n in some}))

    def prune(self, stage: Stage) -> None:
        """Now and then, delete and merge what no longer matters in the store."""
        process, now, offset = self._process.get(), self.now(), self.view.offset
        if not process.sent or now - process.last_pruned < PRUNE_SECONDS:
            return
        if stage is Stage.OUTCOMES and not process.prunes_early:
            return
        with self.view.locked():
            called = {name: self.sources[name] for name in process.sent if name in self.sources}
        if process.prunes_early and (names := sorted(process.sent_as_new & called.keys())):
            rows = grouped(self.store.reports(now + offset, names), lambda row: row.name)
            for name in names:
                if changes := compacted(rows[name], called[name].policy, now, offset):
                    self.store.publish(changes, [])
        self.store.prune(now + offset, now + offset - JOURNAL_SECONDS, JOURNAL_ENTRIES)
        process.last_pruned = now

    def _withdraw(self, process: _ProcessState, names: Collection[str]) -> None:
        if names:
            self.store.withdraw(self.worker, list(names))
        for name in names:
            del process.sent[name]
            process.present.discard(name)
            process.limited.discard(name)
            process.sent_as_new.discard(name)
            self.coordinator.forget(name)

    def _publish(self, sources: Mapping[str, Source], stage: Stage, hold: float) -> Collection[str]:
        """Send the reports that are due, and return their names."""
        process, now, offset = self._process.get(), self.now(), self.view.offset
        gone, resets = stage >= Stage.LEAVING, self.view.resets
        is_new = now - process.began < HEARTBEAT_SECONDS
        heartbeat = stage > Stage.ROUTINE or now - process.last_heartbeat >= HEARTBEAT_SECONDS
        again = set() if is_new else set(process.sent_as_new)
        again.update(process.present if gone or resets != process.resets else ())
        due, entries = {}, self.unsent(hold)
        for name, source in sources.items():
            news, activity = process.sent.get(name, (0, 0))
            # The fleet must know at once who is calling, or a failing worker would seem alone.
            is_due = (heartbeat or name not in process.present) and (
                source.activity() != activity or source.slots_in_use() > 0
            )
            if is_due or source.news != news or name in again:
                due[name] = (source.news, source.activity())
        if not due and not entries:
            return ()
        reports = {name: self.report(sources[name]) for name in due}
        for report in reports.values():
            report.gone, report.is_new = gone, is_new
        limit_changes = self._own_limit_changes(reports, sources)
        entries += limit_changes

        def publish(names: Collection[str]) -> None:
            rows = [reports[n].write(offset, sources[n].policy) for n in names if n in reports]
            self.store.publish(rows, [entry for entry in entries if entry.name in names])

        self._write_each(sorted({*due, *(entry.name for entry in entries)}), publish)
        process.sent.update(due)
        process.limited ^= {entry.name for entry in limit_changes}
        process.present = set() if gone else process.present | due.keys()
        process.sent_as_new = process.sent_as_new | due.keys() if is_new else set()
        process.resets = resets
        if heartbeat:
            process.last_heartbeat = now
        for name in reports.keys() - process.refused.keys():
            self.coordinator.note(reports[name])
        sent = {entry.id for entry in entries}
        with self.view.locked():
            while process.backlog and process.backlog[0].entry.id in sent:
                process.backlog.popleft()
        return due.keys()

    def _own_limit_changes(
        self, reports: Mapping[str, WorkerReport], sources: Mapping[str, Source]
    ) -> list[JournalEntry]:
        """Note adaptive limits that began or ended. The keeper of a fleet's limit notes that."""
        limited, now, entries = self._process.get().limited, self.now(), []
        for name, report in reports.items():
            limit = report.own_load.own_limit if report.own_load and report.tally is None else None
            if limit is None:
                limited.discard(name)
            elif bool(limit.cause) != (name in limited):
                mode = self.view.settings_of(name).mode_under(sources[name].policy, now)
                at = now + self.view.offset
                entries.append(
                    limit_entry(name, limit, at, self.worker, shadow=mode is Mode.SHADOW)
                )
        return entries

    def _write_each(self, names: Sequence[str], write: Callable[[Collection[str]], None]) -> None:
        """Write for all the names at once. One that the store cannot hold stops no other."""
        try:
            if names:
                write(dict.fromkeys(names))
        except RecordRefusedError as error:
            if half := len(names) // 2:
                self._write_each(names[:half], write)
                self._write_each(names[half:], write)
                return
            self._process.get().refused[names[0]] = self.now()
            self._warnings.once(
                names[0],
                f"Breaker {names[0]!r} cannot be kept in {self.store} ({error}). Each worker "
                "protects it alone, and it has no history. Rename it, or convert the tables to "
                "a character set that has its letters, such as utf8mb4.",
            )
