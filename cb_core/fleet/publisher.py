"""Tell the store about this worker: its breakers, their state and their transitions."""

import os
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf
from typing import Any, Protocol
from uuid import uuid4

from cb_core.events import StateChanged
from cb_core.fleet import records
from cb_core.fleet.records import BREAKER, WorkerReport
from cb_core.fleet.view import View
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
    made_at_run_time: bool
    news: int  # Grows with each failure, transition and reset.

    def activity(self) -> int:
        """Return a number that grows with every call."""

    def report(self) -> WorkerReport: ...


class _Process:
    def __init__(self) -> None:
        # A process id alone comes round again, above all in containers.
        self.id = f"{os.getpid()}-{uuid4().hex[:6]}"
        self.backlog: deque[JournalEntry] = deque(maxlen=_BACKLOG)
        self.sent: dict[str, tuple[int, int]] = {}  # Each report's news and activity.
        self.last_heartbeat = -inf
        self.last_pruned = -inf


class Publisher:
    def __init__(
        self,
        store: Store,
        view: View,
        now: Callable[[], float],
        sources: Mapping[str, Source],
        host: str,
        service: str,
    ) -> None:
        self._store = store
        self._view = view
        self._now = now
        self._sources = sources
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
        """Keep a transition for the journal."""
        details = {"old": change.old, "last_error": change.last_error, "shadow": change.shadow}
        # Its time moves to the store's clock when it is sent: that clock may not be known yet.
        entry = records.journal_entry(
            change.name,
            self._now(),
            action=change.new,
            reason=change.reason,
            worker=self.worker,
            details=details,
        )
        self._process.get().backlog.append(entry)

    def push(self, flush: bool) -> None:
        """Write what is due, or with `flush` all that is new. What fails is due again."""
        with locked():
            sources = dict(self._sources)
        self._declare(sources)
        self._publish(sources, flush)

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
        data: dict[tuple[str, str], str | None] = {
            (BREAKER, name): records.write_declared(declared)
            for name, declared in unannounced.items()
            if stored.get(name) != declared
        }
        if not data or self._view.write(data):
            self._announced.update(unannounced)

    def _publish(self, sources: Mapping[str, Source], flush: bool) -> None:
        process, now, offset = self._process.get(), self._now(), self._view.offset
        if dropped := list(process.sent.keys() - sources.keys()):
            self._store.withdraw(self.worker, dropped)
            for name in dropped:
                del process.sent[name]

        heartbeat = flush or now - process.last_heartbeat >= HEARTBEAT_SECONDS
        due = {}
        for name, source in sources.items():
            news, activity = process.sent.get(name, (0, 0))
            if source.news != news or (heartbeat and source.activity() != activity):
                due[name] = (source.news, source.activity())
        with locked():
            backlog = list(process.backlog)
        if not due and not backlog:
            return
        self._store.publish(
            [self.report(sources[name]).write(offset) for name in due],
            [entry._replace(at=entry.at + offset) for entry in backlog],
        )
        process.sent.update(due)
        if heartbeat:
            process.last_heartbeat = now
        sent = set(backlog)
        with locked():
            while process.backlog and process.backlog[0] in sent:
                process.backlog.popleft()

        if now - process.last_pruned >= PRUNE_SECONDS:
            self._store.prune(now + offset, now + offset - JOURNAL_SECONDS, JOURNAL_ENTRIES)
            process.last_pruned = now
