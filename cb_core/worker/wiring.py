"""A registry's parts in this process, and how they are wired together."""

import atexit
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from cb_core.circuit.declaration import Layer
from cb_core.circuit.machine import State
from cb_core.events import Announcer, Event, IncidentStarted, Listeners, StateChanged
from cb_core.features.components.supervisor import Supervisor
from cb_core.features.history import Recorder, layout
from cb_core.features.incidents import Monitor
from cb_core.features.incidents.context import IncidentContext
from cb_core.features.parking.presence import Locations, Replayers
from cb_core.features.parking.queue import ParkQueue
from cb_core.fleet.bugs import BugTrap
from cb_core.fleet.circuit_writer import CircuitWriter
from cb_core.fleet.coordinator import ANSWERED, Coordinator
from cb_core.fleet.link import Stage
from cb_core.fleet.local_copy import LocalCopy
from cb_core.fleet.probes import Probes
from cb_core.fleet.publisher import Publisher
from cb_core.fleet.records import CIRCUIT, Settings
from cb_core.fleet.sync import DEFAULT_WAITS, Sync
from cb_core.fleet.view import OPERATORS_KINDS, View
from cb_core.stores import MemoryStore, Store
from cb_core.util.clock import Clock, SystemClock
from cb_core.util.logs import Warnings
from cb_core.util.process import PerProcess, new_id, per_process_lock
from cb_core.worker import deadlines
from cb_core.worker.context import WorkerContext
from cb_core.worker.meter import OwnTotals
from cb_core.worker.state import BreakerState
from cb_core.worker.table import RuntimeNames, StateTable

if TYPE_CHECKING:
    from cb_core.features.incidents.receivers import Receivers
    from cb_core.worker.status import StatusReader

# What a worker does in each round of the sync: read the store, serve probes, then report.

# A process that may be about to end gives its listeners this long to hear of a transition.
_ANNOUNCING_SECONDS = 0.1


@dataclass(eq=False, repr=False)
class SyncTasks:
    is_shared: bool
    interval: float
    view: View
    local_copy: LocalCopy
    table: StateTable
    probes: Probes
    publisher: Publisher
    coordinator: Coordinator
    supervisor: Supervisor
    park_locations: Locations
    replayers: Replayers
    recorder: Recorder
    announcer: Announcer
    incidents: Monitor

    def __post_init__(self) -> None:
        self._trap = BugTrap("a part of the sync")

    def renew(self) -> bool:
        return self.table.renew_fast_paths()

    def serve(self) -> None:
        if self.is_shared:
            self.view.correct_dates()
            self.probes.serve()

    def push(self, stage: Stage) -> None:
        leaving = stage >= Stage.LEAVING
        if stage is Stage.ROUTINE:
            self.view.recheck()
        self.view.put_back(self.publisher.worker)
        if leaving:
            self.probes.serve(leaving=True)
        self.publisher.push(stage, hold=4 * self.interval)
        self.coordinator.run(leaving=leaving, last=stage is Stage.LAST)
        if leaving and not self.coordinator.is_polling:
            self.publisher.push(stage, hold=0)
        for part in self._side_work(stage):
            with self._trap:
                part()

    def _side_work(self, stage: Stage) -> Iterator[Callable[[], object]]:
        """Give the parts that the fleet's circuits can do without."""
        yield self.supervisor.publish
        yield self.park_locations.publish
        yield self.replayers.publish_and_check
        if stage is Stage.ROUTINE:
            yield self.park_locations.start_check
        if stage is not Stage.FLUSH:
            yield partial(self.recorder.send_and_fold, leaving=stage >= Stage.OUTCOMES)
        yield partial(self.publisher.prune, stage)
        yield partial(self.incidents.run, stage)
        if stage is Stage.OUTCOMES and self.announcer.is_busy:
            yield partial(self.announcer.finish, _ANNOUNCING_SECONDS)

    def linger(self) -> float:
        return ANSWERED * self.interval if self.coordinator.is_polling else 0.0


# A registry's parts in this process, and how they are wired together.

_workers: WeakSet["Worker"] = WeakSet()


@atexit.register
def _flush_at_exit() -> None:
    for worker in list(_workers):
        worker.retire()


def _forget_the_parents_calls() -> None:
    for worker in list(_workers):
        for state in worker.states.values():
            path = state.fast_path
            path.durations, path.failures, path.refused = [], [], []
            path.shut()  # So that the child's first call starts its own sync.


def _shut_fast_paths() -> None:
    for worker in list(_workers):
        for state in list(worker.states.values()):
            state.fast_path.shut()


deadlines.on_first_use.append(_shut_fast_paths)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_calls)


class Worker:
    table: StateTable
    publisher: Publisher

    def __init__(
        self,
        store: Store,
        park_store: Store,
        clock: Clock,
        listeners: Listeners,
        *,
        service: str,
        host: str,
        defaults: Layer,
        layers: Mapping[str, Layer],
        sync_interval: float,
        max_store_wait: float | None,
        max_breakers: int,
        receivers: "Receivers | None" = None,
        allows_injection: bool = False,
        error_text: bool = False,
    ) -> None:
        self.store = store
        self.clock = clock
        self.now = now = clock.monotonic
        self.listeners = listeners
        # One lock guards all of a registry's state. A healthy call does not take it, and it is
        # never held during I/O or user code. Only the garbage collector takes another registry's
        # under it, and that runs on one thread at a time. A memory store shares it.
        self.locked = locked = (
            store.locked if isinstance(store, MemoryStore) else per_process_lock()
        )
        self.states: dict[str, BreakerState] = {}
        self.overwritten: dict[str, Settings] = {}  # What a test's end puts back.
        self.park_queue = ParkQueue(
            park_store, self.store_time, locked, sync_interval, max_store_wait or 0
        )
        self.park_locations = Locations(
            store, park_store, service, self.store_time, lambda: self.park_queue.last_parked
        )
        self.announcer = Announcer(listeners, locked)
        self._trap = BugTrap("tracking incidents")

        # Lambdas stand for the parts that are made further down.
        self.view = view = View(
            store,
            clock,
            locked,
            sync_interval,
            self._on_change,
            self.states,
        )
        waits = DEFAULT_WAITS if max_store_wait is None else (max_store_wait, max_store_wait)
        self.sync = sync = Sync(store, now, locked, sync_interval, *waits)
        self.recorder = Recorder(store, view, now, max_breakers, lambda: self.table.drain())
        self.supervisor = Supervisor(
            store, view, clock, lambda: self.publisher.worker, service, error_text
        )
        writer = CircuitWriter(
            store,
            view,
            now,
            lambda: self.publisher.worker,
            lambda name: self.table.fleet_policy(name),
            self.announcer.put,
            lambda name, start, end: self.table.note_interval(name, layout.OPEN, start, end),
        )
        coordinator = Coordinator(writer, sync_interval, sync.wake_at)
        self._probes = Probes(writer, sync, host, lambda name: self.table.would_probe(name))
        self.incidents = Monitor(
            IncidentContext(
                store,
                view,
                sync,
                self.recorder,
                self.states,
                lambda name, parent: self.table.settings(name, parent),
                now,
                self._announce_incident,
            ),
            receivers,
            # An alarm goes by the real clock.
            lambda: (
                isinstance(clock, SystemClock)
                and bool(store.blocking or receivers or not listeners.is_empty)
            ),
        )
        self.replayers = Replayers(
            self.park_locations, sync, locked, self.incidents.note_unreplayed
        )
        self.park_queue.on_parked = self.replayers.note_parked
        publisher = Publisher(store, view, now, self.states, coordinator, host, service)
        self.publisher, publisher.on_report = (
            publisher,
            self._trap.around(self.incidents.note_report),
        )
        self.context = context = WorkerContext(
            now=now,
            locked=locked,
            defaults=defaults,
            sync=sync,
            listeners=listeners,
            journal=self._on_transition,
            probes=self._probes if store.shared else None,
            clock=clock,
            warnings=Warnings(),
            cache_scope=new_id(),
            host_key=lambda: f"{store.identity}\n{host}\n",
            recorder=self.recorder,
            totals=PerProcess(OwnTotals),
            rules=[],
            allows_injection=allows_injection,
            error_text=error_text,
        )
        self.table = table = StateTable(self.states, context, view, layers, service)
        self.runtime_names = RuntimeNames(self.states, table, view, max_breakers)
        sync.tasks = SyncTasks(
            store.shared,
            sync_interval,
            view,
            LocalCopy(store, host, clock, view, sync_interval),
            table,
            self._probes,
            self.publisher,
            coordinator,
            self.supervisor,
            self.park_locations,
            self.replayers,
            self.recorder,
            self.announcer,
            self.incidents,
        )
        for name in layers:
            if "*" not in name:
                table.declare(name)
        _workers.add(self)

    def _on_change(self, kind: str, name: str) -> None:
        self.table.on_change(kind, name)
        with self._trap:
            if kind == CIRCUIT:
                self.incidents.note_fleet_circuit(name)
            elif kind in OPERATORS_KINDS:
                self.incidents.note_switch()

    def _on_transition(self, change: StateChanged) -> None:
        self.publisher.note(change)
        with self._trap:
            self.incidents.note_transition(change.name)
        if change.old is State.CLOSED and not self.store.blocking:
            self.listeners.expect_opening(change.name)

    def _announce_incident(self, event: Event) -> None:
        """With a memory store, a start follows its opening on the caller's thread."""
        is_held = isinstance(event, IncidentStarted) and self.listeners.hold(event)
        if not (is_held or self.listeners.is_empty):
            self.announcer.put(event)

    @cached_property
    def statuses(self) -> "StatusReader":
        from cb_core.worker.status import StatusReader  # Most workers never need it.

        parts = (self.states, self.table, self.context, self.view, self.publisher)
        return StatusReader(*parts, self.store.shared)

    def store_time(self) -> float:
        return self.now() + self.view.offset

    def wants_lease(self, name: str, may_probe: bool) -> bool:
        """Ask for the probe's lease if this call could use it. The answer is for `sync.wait`."""
        return may_probe and self.store.shared and self._probes.want(name)

    def inherit(self, old: "Worker") -> None:
        """Take over what code has said to another worker, and none of its state."""
        self.park_queue.around_replay = old.park_queue.around_replay
        self.table.overrides, self.table.is_current = old.table.overrides, old.table.is_current
        for name, state in list(old.states.items()):
            if not state.made_at_run_time:
                self.table.declare(name, state.declaration)
        self.table.adopt_settings()

    def retire(self) -> None:
        """Close. One that made no call, as in most management commands, leaves the store alone."""
        self.supervisor.close()
        self.park_queue.close()
        if self.sync.is_running:
            self.close()
        elif not self.store.blocking:
            self.incidents.deliver()
        self.incidents.stop()

    def close(self) -> None:
        self.replayers.finish()
        with self._trap:
            self.incidents.deliver()
        self.park_queue.close()
        self.sync.close()
        self.incidents.stop()
        if self.park_queue.origin is not self.store:
            self.park_queue.origin.close()
        self.announcer.finish()
