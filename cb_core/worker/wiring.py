"""A registry's parts in this process, and the seam by which features join them."""

import atexit
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast
from weakref import WeakSet

from cb_core.circuit.declaration import Declaration
from cb_core.events import Announcer, Listeners, StateChanged
from cb_core.fleet.bugs import BugTrap
from cb_core.fleet.circuit_writer import CircuitWriter
from cb_core.fleet.coordinator import Coordinator
from cb_core.fleet.local_copy import LocalCopy
from cb_core.fleet.probes import Probes
from cb_core.fleet.publisher import Publisher
from cb_core.fleet.reports import Identity, Reports, WorkerReport
from cb_core.fleet.round import Round
from cb_core.fleet.settings import Settings
from cb_core.fleet.sync import DEFAULT_WAITS, Link, Stage, Sync
from cb_core.fleet.view import View
from cb_core.stores import MemoryStore, Store
from cb_core.util.clock import Clock
from cb_core.util.process import PerProcess, after_fork, per_process_lock
from cb_core.util.text import REQUEST_QUEUE
from cb_core.worker import deadlines
from cb_core.worker.context import WorkerContext
from cb_core.worker.meter import Entry, Interval, Ledger, Subject
from cb_core.worker.state import BreakerState
from cb_core.worker.table import RuntimeNames, StateTable

if TYPE_CHECKING:
    from cb_core.worker.status import Status, StatusReader

# A process that may be about to end gives its listeners this long to hear of a transition.
_ANNOUNCING_SECONDS = 0.1


class Config(NamedTuple):
    """The arguments of `Registry`, once they are checked."""

    store: Store
    park_store: Store
    clock: Clock
    service: str
    host: str
    defaults: Declaration
    entries: Mapping[str, Declaration]  # For each name and pattern in the settings.
    sync_interval: float
    max_store_wait: float | None
    max_breakers: int
    max_queue_time: float | None
    receivers: Any  # Of notifications.
    allows_injection: bool
    error_text: bool


class Feature:
    """A feature's part in one worker. It overrides the hooks that it needs.

    It is made once the worker is whole, and may then have the view `keep` its own kind of record.
    A bug in a hook is logged, and stops nothing else.
    """

    def __init__(self, worker: "Worker") -> None:
        self.worker = worker

    @classmethod
    def of(cls, worker: "Worker") -> Self:
        return cast(Self, worker.features[cls])

    def on_record(self, kind: str, name: str) -> None:
        """A record has changed in the view. Called under the lock, like the next two."""

    def on_transition(self, change: StateChanged) -> None:
        """This worker's own circuit has moved."""

    def on_entry(self, entry: Entry) -> None:
        """Take in an entry of the ledger."""

    def on_report(self, report: WorkerReport) -> None:
        """This worker is about to publish a report."""

    def on_alert(self, name: str, text: str) -> None:
        """Another feature has found something wrong with a breaker, which people should hear of."""

    def run(self, stage: Stage) -> None:
        """Do its share of a round of the sync. A store's error may pass."""

    def read_for_statuses(self, names: Sequence[str] | None) -> None:
        """An operator is about to ask of these breakers, or of all. Called on the sync thread."""

    def describe(self, status: "Status", reports: Reports) -> "Status":
        """Add what it knows to a breaker's status."""
        return status

    def inherit(self, old: Self) -> None:
        """Take over what code has said to its part in another worker."""

    def close(self, *, flushes: bool) -> None:
        """The worker is closing. If it `flushes`, a last round of the sync follows."""

    def closed(self) -> None:
        """No more rounds are coming, unless a later call starts them again."""


class Worker:
    def __init__(
        self, config: Config, listeners: Listeners, features: Iterable[type[Feature]]
    ) -> None:
        self.config, self.listeners = config, listeners
        self.store = store = config.store
        self.clock, self.now = config.clock, config.clock.monotonic
        # One lock guards all of a registry's state. A healthy call does not take it, and it is
        # never held during I/O or user code. Only the garbage collector takes another registry's
        # under it, and that runs on one thread at a time. A memory store shares it.
        self.locked = store.locked if isinstance(store, MemoryStore) else per_process_lock()
        self.identity = Identity(config.host, config.service)
        self.states: dict[str, BreakerState] = {}
        self.features: dict[type[Feature], Feature] = {}
        self.overwritten: dict[str, Settings] = {}  # What a test's end puts back.
        self._trap = BugTrap("a feature")

        self.announcer = Announcer(listeners, self.locked)
        self.ledger = Ledger(self._on_entry)
        self.view = View(store, self.clock, self.locked, config.sync_interval, self.states)
        self.writer = CircuitWriter(
            self.view,
            self.identity,
            self.states,
            config.defaults.fields,
            self.announcer.put,
            self.note_interval,
        )
        link = PerProcess(self._new_link).get
        self._probes = Probes(self.writer, link)
        coordinator = Coordinator(self.writer, link)
        self.publisher = Publisher(
            self.view, self.identity, self.states, coordinator, self._on_report
        )
        local_copy = LocalCopy(self.view, config.host, self.clock)
        work = Round(
            self.view, link, local_copy, self._probes, self.publisher, coordinator, self._run
        )
        self.sync = Sync(store, self.now, self.locked, config.sync_interval, link, work)
        self.context = self._new_context()
        self.table = StateTable(
            self.states, self.context, self.view, config.entries, config.service
        )
        self.runtime_names = RuntimeNames(self.states, self.table, self.view, config.max_breakers)
        self.view.listeners += [self.table.on_record, self._on_record]
        self.sync.after_round.append(self.table.renew_fast_paths)

        for feature in features:
            self.features[feature] = feature(self)
        for name in config.entries:
            if "*" not in name:
                self.table.declare(name)
        if config.max_queue_time:  # A visitor can forge a wait, so by default it pages nobody.
            fields = {"alert": False}
            self.table.declare(REQUEST_QUEUE, Declaration(fields, {"alert": "max_queue_time"}))
        _workers.add(self)

    def _new_link(self) -> Link:
        wait = self.config.max_store_wait
        return Link(
            self.store, self.now, self.locked, DEFAULT_WAITS if wait is None else (wait, wait)
        )

    def _new_context(self) -> WorkerContext:
        config = self.config
        return WorkerContext(
            clock=self.clock,
            now=self.now,
            locked=self.locked,
            defaults=config.defaults,
            sync=self.sync,
            probes=self._probes if self.store.shared else None,
            ledger=self.ledger,
            listeners=self.listeners,
            on_transition=self._on_transition,
            sign=self.identity.sign,
            host_key=lambda: f"{config.store.identity}\n{config.host}\n",
            allows_injection=config.allows_injection,
            error_text=config.error_text,
        )

    @cached_property
    def statuses(self) -> "StatusReader":
        from cb_core.worker.status import StatusReader  # Most workers never need it.

        return StatusReader(self.states, self.table, self.context, self.view, self._describe)

    def store_time(self) -> float:
        return self.view.clock.time()

    def wants_lease(self, name: str, may_probe: bool) -> bool:
        """Ask for the probe's lease if this call could use it. The answer is for `sync.refresh`."""
        return may_probe and self.store.shared and self._probes.want(name)

    def note_interval(self, name: str, kind: str, start: float, end: float) -> None:
        with self.locked():
            state = self.states.get(name)
            self.ledger.add(
                Interval(state.meter.subject if state else Subject(name), kind, start, end)
            )

    def inherit(self, old: "Worker") -> None:
        """Take over what code has said to another worker, and none of its state."""
        for kind in old.features.keys() & self.features.keys():
            self.features[kind].inherit(old.features[kind])
        self.table.overrides, self.table.is_current = old.table.overrides, old.table.is_current
        for name, state in list(old.states.items()):
            if not state.made_at_run_time:
                self.table.declare(name, state.declaration)
        self.table.adopt_settings()

    def retire(self) -> None:
        """Close. One that made no call, as in most management commands, leaves the store alone."""
        self.close(flushes=self.sync.is_running)

    def close(self, *, flushes: bool = True) -> None:
        self._tell(lambda feature: feature.close(flushes=flushes))
        if flushes:
            self.sync.close()
        self._tell(lambda feature: feature.closed())
        if flushes:
            self.announcer.finish()

    # Telling the features.

    def alert(self, name: str, text: str) -> None:
        self._tell(lambda feature: feature.on_alert(name, text))

    def _tell(self, hook: Callable[[Feature], None]) -> None:
        for feature in self.features.values():
            with self._trap:
                hook(feature)

    def _on_record(self, kind: str, name: str) -> None:
        self._tell(lambda feature: feature.on_record(kind, name))

    def _on_transition(self, change: StateChanged) -> None:
        self.publisher.note(change)
        self._tell(lambda feature: feature.on_transition(change))

    def _on_entry(self, entry: Entry) -> None:
        self._tell(lambda feature: feature.on_entry(entry))

    def _on_report(self, report: WorkerReport) -> None:
        self._tell(lambda feature: feature.on_report(report))

    def _run(self, stage: Stage) -> None:
        self._tell(lambda feature: feature.run(stage))
        if stage is Stage.OUTCOMES and self.announcer.is_busy:
            self.announcer.finish(_ANNOUNCING_SECONDS)

    def _describe(self, status: "Status", reports: Reports) -> "Status":
        for feature in self.features.values():
            status = feature.describe(status, reports)
        return status


_workers: WeakSet[Worker] = WeakSet()


@atexit.register
def _flush_at_exit() -> None:
    for worker in list(_workers):
        worker.retire()


def _all_states() -> list[BreakerState]:
    return [state for worker in list(_workers) for state in list(worker.states.values())]


@after_fork
def _forget_the_parents_calls() -> None:
    for state in _all_states():
        state.forget_calls()  # So that the child's first call starts its own sync, too.


def shut_fast_paths() -> None:
    for state in _all_states():
        state.fast_path.shut()


deadlines.on_first_use.append(shut_fast_paths)
