"""Tell the store about this worker: its breakers, their state and their transitions."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import NamedTuple

from cb_core.circuit.machine import State
from cb_core.events import StateChanged
from cb_core.fleet import policies, records, reports
from cb_core.fleet.coordinator import Coordinator
from cb_core.fleet.policies import UNKNOWN_SERVICE, ServicePolicy, weight
from cb_core.fleet.records import BREAKER
from cb_core.fleet.reports import HEARTBEAT_SECONDS, Identity, LiveBreaker, WorkerReport, compacted
from cb_core.fleet.sync import Stage
from cb_core.fleet.view import MOST_KEYS, View
from cb_core.stores.base import JournalEntry, RecordRefusedError
from cb_core.util import grouped
from cb_core.util.logs import Warnings
from cb_core.util.process import PerProcess, chance

_UNUSED_SECONDS = 600.0  # Options that no worker has had for this long are gone from the code.
_LOOK_SECONDS = 60.0  # Between two checks for such options.
_RETIRED_SECONDS = 86400.0  # A service that has not called for this long has its entry dropped.
_SEEN_SECONDS = 3600.0  # How often a service that shares a breaker says that it is still calling.


@dataclass(eq=False, repr=False)
class _Policies:
    """Keeps this service's entry in each breaker's record up to date."""

    view: View
    service: str

    def __post_init__(self) -> None:
        self.store, self.now = self.view.store, self.view.clock.now
        self._announced: dict[str, ServicePolicy] = {}
        self._looked_at = -inf

    def due(self, own: Mapping[str, ServicePolicy], active: Collection[str]) -> list[str]:
        """Return the names to declare. `active` ones have just been called."""
        listed = self.view.policies
        unsure = [
            name
            for name, declared in own.items()
            if self._announced.get(name) is not declared or name in active or not listed.get(name)
        ]
        if self.view.is_partial and len(unsure) > MOST_KEYS:
            return []
        due = {name for name in unsure if self._should_replace(name, own[name])}
        self._announced.update({name: own[name] for name in unsure if name not in due})
        called = {name: own[name] for name in active if name in own}
        due.update(name for name, declared in called.items() if self._is_unseen(name, declared))
        return sorted(due | self._abandoned(called))

    def _should_replace(self, name: str, declared: ServicePolicy) -> bool:
        entry = self._entry(name)
        if entry is None:
            return True
        if entry.says_the_same(declared):
            return False
        if weight(entry.options) != weight(declared.options):
            return weight(entry.options) < weight(declared.options)
        # In a rolling deploy the newest wins, and the old workers do not write theirs back.
        return self._announced.get(name) is not declared

    def _abandoned(self, own: Mapping[str, ServicePolicy]) -> set[str]:
        """Return the names whose stored options a deploy has dropped."""
        now, offset = self.now(), self.view.offset
        weights = {
            name: weight(entry.options)
            for name, declared in own.items()
            if (entry := self._entry(name))
            and abs(now + offset - entry.at) >= _UNUSED_SECONDS
            and weight(entry.options) > weight(declared.options)
        }
        if not weights or now - self._looked_at < _LOOK_SECONDS:
            return set()
        names, self._looked_at = set(weights), now
        for report in reports.read_reports(self.store.reports(now + offset, sorted(names)), offset):
            is_named = self.service in self.view.policies[report.name]
            is_ours = report.service == self.service or not is_named
            has_them = weight(report.options) >= weights[report.name]
            if is_ours and has_them and now - report.at < _UNUSED_SECONDS:
                names.discard(report.name)
        return names

    def _is_unseen(self, name: str, declared: ServicePolicy) -> bool:
        services, now = self.view.policies.get(name, {}), self.now() + self.view.offset
        entry = services.get(self.service)
        if len(services) < 2 or entry is None or not entry.says_the_same(declared):
            return False
        return abs(now - entry.seen) >= _SEEN_SECONDS

    def declare(self, own: Mapping[str, ServicePolicy]) -> None:
        data: dict[tuple[str, str], str | None] = {}
        now = self.now() + self.view.offset
        for name, declared in own.items():
            listed = self.view.policies.get(name, {})
            services = {
                # A service that has a breaker to itself does not say when it calls.
                service: each if len(listed) > 1 else each._replace(seen=now)
                for service, each in listed.items()
                if service != UNKNOWN_SERVICE
                and (len(listed) == 1 or now - each.seen < _RETIRED_SECONDS)
            }
            entry = listed.get(self.service)
            latest = max((each.at for each in listed.values()), default=0)
            at = records.next_timestamp(latest, now)
            if entry and entry.says_the_same(declared):
                at = entry.at
            services[self.service] = declared._replace(at=at, seen=now)
            data[BREAKER, name] = policies.write(services)
        if self.view.write(data):
            self._announced.update(own)

    def _entry(self, name: str) -> ServicePolicy | None:
        services = self.view.policies.get(name, {})
        return services.get(self.service) or services.get(UNKNOWN_SERVICE)


PRUNE_SECONDS = 600.0
_PRUNING_SHARE = 0.04  # Of new processes prune the store before their first call returns.
JOURNAL_SECONDS = 30 * 86400.0  # Transitions are kept for this long,
JOURNAL_ENTRIES = 10_000  # and up to this many.
_BATCH = 12  # Breakers that one round reports, if it runs on a caller's thread.
_BACKLOG = 1000  # Transitions that wait for a store that is down. The log has them all.


class _Note(NamedTuple):
    change: StateChanged
    entry: JournalEntry  # Its time moves to the store's clock when it is sent.


class _ProcessState:
    def __init__(self) -> None:
        self.backlog: deque[_Note] = deque(maxlen=_BACKLOG)
        self.sent: dict[str, tuple[int, int]] = {}  # Each report's news and activity.
        self.present: set[str] = set()  # Reports that do not say that this worker has gone.
        self.resets = self.next_batch = 0
        self.began = inf  # At its first round.
        self.sent_as_new: set[str] = set()
        self.refused: dict[str, float] = {}  # Names the store cannot hold, and when last tried.
        self.prunes_early = chance.random() < _PRUNING_SHARE
        self.last_heartbeat = -inf
        self.last_pruned = -inf


@dataclass(eq=False, repr=False)
class Publisher:
    view: View
    identity: Identity
    breakers: Mapping[str, LiveBreaker]
    coordinator: Coordinator
    on_report: Callable[[WorkerReport], None]  # Is shown each report that is about to be sent.

    def __post_init__(self) -> None:
        self.store, self.now = self.view.store, self.view.clock.now
        self._process = PerProcess(_ProcessState)
        self._policies = _Policies(self.view, self.identity.service)
        self._warnings = Warnings()

    def note(self, change: StateChanged) -> None:
        """Keep a transition of this worker's circuit for the journal."""
        entry = records.transition_entry(change, self.now(), self.identity.worker)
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
        breaker = self.breakers.get(note.change.name)
        if note.change.old is not State.CLOSED or not (breaker and breaker.policy.shared):
            return False
        fleet = self.view.circuit(note.change.name)
        # It has opened since, and may even have closed again.
        return not fleet.is_closed or fleet.circuit.since > note.entry.at

    def push(self, stage: Stage, hold: float) -> None:
        """Write what is due. What fails is due again. Transitions wait `hold` for the fleet's."""
        process, now = self._process.get(), self.now()
        process.began = min(process.began, now)
        with self.view.locked():
            breakers = dict(self.breakers)
        self._withdraw(process, process.sent.keys() - breakers.keys())
        process.refused = {n: at for n, at in process.refused.items() if now - at < PRUNE_SECONDS}
        for name in process.refused:
            breakers.pop(name, None)

        if stage is Stage.ROUTINE and not self.store.blocking and len(breakers) > _BATCH:
            # A caller is running this round. The rest can wait: an operator's read flushes first.
            start = process.next_batch if process.next_batch < len(breakers) else 0
            breakers = dict(islice(breakers.items(), start, start + _BATCH))
            process.next_batch, process.last_heartbeat = start + _BATCH, -inf
        active = self._publish(breakers, stage, hold if self.store.shared else 0)
        own = {name: each.declared for name, each in breakers.items() if not each.made_at_run_time}
        if stage >= Stage.LEAVING and self.view.is_partial and len(own) > MOST_KEYS:
            self.view.pull(everything=True)
        due = self._policies.due(own, active)
        self._write_each(due, lambda some: self._policies.declare({n: own[n] for n in some}))

    def prune(self, stage: Stage) -> None:
        """Now and then, delete and merge what no longer matters in the store."""
        process, now, offset = self._process.get(), self.now(), self.view.offset
        if not process.sent or now - process.last_pruned < PRUNE_SECONDS:
            return
        if stage is Stage.OUTCOMES and not process.prunes_early:
            return
        with self.view.locked():
            called = {name: self.breakers[name] for name in process.sent if name in self.breakers}
        if process.prunes_early and (names := sorted(process.sent_as_new & called.keys())):
            rows = grouped(self.store.reports(now + offset, names), lambda row: row.name)
            for name in names:
                if changes := compacted(rows[name], called[name].policy, now, offset):
                    self.store.publish(changes, [])
        self.store.prune(now + offset, now + offset - JOURNAL_SECONDS, JOURNAL_ENTRIES)
        process.last_pruned = now

    def _withdraw(self, process: _ProcessState, names: Collection[str]) -> None:
        if names:
            self.store.withdraw(self.identity.worker, list(names))
        for name in names:
            del process.sent[name]
            process.present.discard(name)
            process.sent_as_new.discard(name)
            self.coordinator.forget(name)

    def _publish(
        self, breakers: Mapping[str, LiveBreaker], stage: Stage, hold: float
    ) -> Collection[str]:
        """Send the reports that are due, and return their names."""
        process, now, offset = self._process.get(), self.now(), self.view.offset
        gone, resets = stage >= Stage.LEAVING, self.view.resets
        is_new = now - process.began < HEARTBEAT_SECONDS
        heartbeat = stage > Stage.ROUTINE or now - process.last_heartbeat >= HEARTBEAT_SECONDS
        again = set() if is_new else set(process.sent_as_new)
        again.update(process.present if gone or resets != process.resets else ())
        due, entries = {}, self.unsent(hold)
        for name, breaker in breakers.items():
            breaker.watch_calls()
            news, activity = process.sent.get(name, (0, 0))
            # The fleet must know at once who is calling, or a failing worker would seem alone.
            is_due = (heartbeat or name not in process.present) and (
                breaker.activity() != activity or breaker.is_busy()
            )
            if is_due or breaker.news != news or name in again:
                due[name] = (breaker.news, breaker.activity())
        if not due and not entries:
            return ()
        reports = {name: breakers[name].report() for name in due}
        for report in reports.values():
            report.gone, report.is_new = gone, is_new
            self.on_report(report)

        def publish(names: Collection[str]) -> None:
            rows = [reports[n].write(offset, breakers[n].policy) for n in names if n in reports]
            self.store.publish(rows, [entry for entry in entries if entry.name in names])

        self._write_each(sorted({*due, *(entry.name for entry in entries)}), publish)
        process.sent.update(due)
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
