"""Tell the store about this worker: its breakers, their state and their transitions."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple, Protocol
from uuid import uuid4

from cb_core.circuit import State
from cb_core.events import StateChanged
from cb_core.fleet import records
from cb_core.fleet.judge import Judge
from cb_core.fleet.records import BREAKER, Origins, WorkerReport
from cb_core.fleet.rounds import Stage
from cb_core.fleet.view import View
from cb_core.policy import Policy
from cb_core.process import PerProcess, locked
from cb_core.stores.base import JournalEntry, Store

HEARTBEAT_SECONDS = 5.0  # Between the reports of a healthy breaker.
PRUNE_SECONDS = 600.0
JOURNAL_SECONDS = 30 * 86400.0  # Transitions are kept for this long,
JOURNAL_ENTRIES = 10_000  # and up to this many.
_BACKLOG = 1000  # Transitions that wait for a store that is down. The log has them all.


class Source(Protocol):
    """What the publisher needs of a live breaker."""

    name: str
    declared: Mapping[str, Any]
    origins: Origins
    policy: Policy
    news: int  # Grows with each failure, transition and reset, and when a judge asks.

    @property
    def made_at_run_time(self) -> bool: ...

    def activity(self) -> int:
        """Return a number that grows with every call."""

    def slots_in_use(self) -> int: ...

    def report(self) -> WorkerReport: ...


class _Note(NamedTuple):
    change: StateChanged
    entry: JournalEntry  # Its time moves to the store's clock when it is sent.


class _Process:
    def __init__(self) -> None:
        # A process id alone comes round again, above all in containers.
        self.id = f"{os.getpid()}-{uuid4().hex[:6]}"
        self.backlog: deque[_Note] = deque(maxlen=_BACKLOG)
        self.sent: dict[str, tuple[int, int]] = {}  # Each report's news and activity.
        self.present: set[str] = set()  # Reports that do not say that this worker has gone.
        self.resets = 0
        self.last_heartbeat = -inf
        self.last_pruned = -inf


class Publisher:
    def __init__(
        self,
        store: Store,
        view: View,
        now: Callable[[], float],
        sources: Mapping[str, Source],
        judge: Judge,
        host: str,
        service: str,
    ) -> None:
        self._store = store
        self._view = view
        self._now = now
        self._sources = sources
        self._judge = judge
        self._host = host
        self._service = service
        self._process = PerProcess(_Process)
        self._announced: dict[str, Mapping[str, Any]] = {}

    @property
    def worker(self) -> str:
        return f"{self._host}:{self._process.get().id}"

    def report(self, source: Source) -> WorkerReport:
        return replace(source.report(), worker=self.worker, host=self._host, service=self._service)

    def note(self, change: StateChanged) -> None:
        """Keep a transition of an own circuit for the journal."""
        entry = records.transition_entry(change, self._now(), self.worker)
        self._process.get().backlog.append(_Note(change, entry))

    def unsent(self, older_than: float = 0.0) -> list[JournalEntry]:
        """Return the kept transitions, oldest first.

        An own circuit's opening is dropped if the fleet's follows: one outage makes one entry.
        """
        backlog, now = self._process.get().backlog, self._now()
        with locked():
            for note in [note for note in backlog if self._is_superseded(note)]:
                backlog.remove(note)
            entries = [note.entry for note in backlog if now - note.entry.at >= older_than]
        return [entry._replace(at=entry.at + self._view.offset) for entry in entries]

    def _is_superseded(self, note: _Note) -> bool:
        source = self._sources.get(note.change.name)
        if note.change.old is not State.CLOSED or not (source and source.policy.shared):
            return False
        fleet = self._view.circuit(note.change.name)
        # It has opened since, and may even have closed again.
        return not fleet.is_closed or fleet.circuit.since > note.entry.at

    def push(self, stage: Stage, hold: float) -> None:
        """Write what is due. What fails is due again. Transitions wait `hold` for the fleet's."""
        with locked():
            sources = dict(self._sources)
        self._declare(sources)
        self._publish(sources, stage, self.unsent(hold if self._store.shared else 0))

    def _declare(self, sources: Mapping[str, Source]) -> None:
        # A declaration is announced once. In a rolling deploy the newest wins, and the old
        # workers do not write theirs back.
        stored = self._view.declared
        unannounced = {
            name: source.declared
            for name, source in sources.items()
            if not source.made_at_run_time
            and (stored.get(name) is None or self._announced.get(name) is not source.declared)
        }
        origins = {name: sources[name].origins for name in unannounced}
        data: dict[tuple[str, str], str | None] = {
            (BREAKER, name): records.write_declared(declared, origins[name])
            for name, declared in unannounced.items()
            if (stored.get(name), self._view.origins.get(name)) != (declared, origins[name])
        }
        if not data or self._view.write(data):
            self._announced.update(unannounced)

    def _publish(
        self, sources: Mapping[str, Source], stage: Stage, entries: Sequence[JournalEntry]
    ) -> None:
        process, now, offset = self._process.get(), self._now(), self._view.offset
        if dropped := list(process.sent.keys() - sources.keys()):
            self._store.withdraw(self.worker, dropped)
            for name in dropped:
                del process.sent[name]
                process.present.discard(name)
                self._judge.forget(name)

        gone, resets = stage >= Stage.LEAVING, self._view.resets
        heartbeat = stage > Stage.ROUTINE or now - process.last_heartbeat >= HEARTBEAT_SECONDS
        again = process.present if gone or resets != process.resets else ()
        due = {}
        for name, source in sources.items():
            news, activity = process.sent.get(name, (0, 0))
            # The fleet must know at once who is calling, or a sick worker would seem to be alone.
            is_busy = source.activity() != activity or source.slots_in_use() > 0
            is_due = (heartbeat or name not in process.present) and is_busy
            if is_due or source.news != news or name in again:
                due[name] = (source.news, source.activity())
        if not due and not entries:
            return
        reports = [replace(self.report(sources[name]), gone=gone) for name in due]
        self._store.publish([r.write(offset, sources[r.name].policy) for r in reports], entries)
        process.sent.update(due)
        process.present = set() if gone else process.present | due.keys()
        process.resets = resets
        if heartbeat:
            process.last_heartbeat = now
        for report in reports:
            self._judge.note(report)
        sent = {entry.id for entry in entries}
        with locked():
            while process.backlog and process.backlog[0].entry.id in sent:
                process.backlog.popleft()

        if now - process.last_pruned >= PRUNE_SECONDS:
            self._store.prune(now + offset, now + offset - JOURNAL_SECONDS, JOURNAL_ENTRIES)
            process.last_pruned = now
