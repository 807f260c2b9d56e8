"""A registry's insides: this process's breakers, wired to the store."""

import atexit
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import inf
from typing import NamedTuple
from uuid import uuid4
from weakref import WeakSet

from cb_core.circuit.policy import Policy
from cb_core.config.declaration import NO_DECLARATION, NO_LAYER, Declaration, Layer
from cb_core.events.listeners import Listeners
from cb_core.fleet import declarations
from cb_core.fleet.announcer import Announcer
from cb_core.fleet.circuit_writer import CircuitWriter
from cb_core.fleet.coordinator import ANSWERED, Coordinator
from cb_core.fleet.declarations import Declared
from cb_core.fleet.fleet_circuit import NO_FLEET
from cb_core.fleet.local_copy import LocalCopy
from cb_core.fleet.probes import Probes
from cb_core.fleet.publisher import Publisher
from cb_core.fleet.records import (
    BREAKER,
    CIRCUIT,
    NO_SETTINGS,
    ORDER,
    RULE,
    SETTINGS,
    Mode,
    Origins,
    Settings,
    WorkerReport,
)
from cb_core.fleet.rounds import Stage
from cb_core.fleet.sync import Sync
from cb_core.fleet.view import View
from cb_core.history import intervals
from cb_core.history.recorder import Recorder, Subject
from cb_core.parking.park_queue import ParkQueue
from cb_core.runtime.context import WorkerContext
from cb_core.runtime.runtime_names import RuntimeNames
from cb_core.runtime.state import BreakerState
from cb_core.runtime.status import Picture, Status, combine
from cb_core.stores import Store
from cb_core.supervision.supervisor import Supervisor
from cb_core.util.clock import Clock
from cb_core.util.logs import Warnings
from cb_core.util.process import locked
from cb_core.util.text import matches

# A process that may be about to end gives its listeners this long to hear of a transition.
_ANNOUNCING_SECONDS = 0.1

_workers: WeakSet["Worker"] = WeakSet()


@atexit.register
def _flush_at_exit() -> None:
    for worker in list(_workers):
        worker.retire()


def _forget_the_parents_calls() -> None:
    for worker in list(_workers):
        for cell in worker.states.values():
            cell.lane.durations.clear()
            cell.lane.refused.clear()
            cell.lane.shut()  # So that its first call starts its own sync.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_calls)


class Override(NamedTuple):
    """A mode that a test has set, in this process alone."""

    patterns: Sequence[str]
    mode: Mode


class Worker:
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
        max_store_wait: float,
        max_breakers: int,
    ) -> None:
        self.store = store
        self.clock = clock
        self.locked = locked
        self.now = now = clock.monotonic
        self.listeners = listeners
        self.states: dict[str, BreakerState] = {}
        self.view = view = View(store, clock, locked, sync_interval, self._on_change, self.states)
        self._local_copy = LocalCopy(store, host, clock, view, sync_interval)
        self.sync = sync = Sync(store, now, locked, self, sync_interval, max_store_wait)
        self.runtime_names = RuntimeNames(self.states, self._new_cell, view, max_breakers)
        self.announcer = Announcer(listeners)
        self.recorder = Recorder(store, view, now, max_breakers, self._drain)
        self.park_queue = ParkQueue(park_store, self.store_time)
        self.supervisor = Supervisor(store, view, clock, lambda: self.publisher.worker, service)
        self._service = service
        ledger = CircuitWriter(
            store,
            view,
            now,
            lambda: self.publisher.worker,
            self._fleet_policy,
            self.announcer.put,
            lambda name, start, end: self.note_interval(name, intervals.OPEN, start, end),
        )
        self._judge = Coordinator(ledger, sync_interval, sync.wake_at)
        self._probes = Probes(ledger, sync, host, self._would_probe)
        self.publisher: Publisher = Publisher(
            store, view, now, self.states, self._judge, host, service
        )
        self._around = WorkerContext(
            now,
            defaults,
            sync,
            listeners,
            self.publisher.note,
            self._probes if store.shared else None,
            clock,
            Warnings(),
            uuid4().hex,
            lambda: f"{store.identity}\n{host}\n",
            self.recorder,
            [],
        )
        self._layers = layers
        self.overwritten: dict[str, Settings] = {}  # What a test's end puts back.
        self._overrides: list[list[Override]] = []  # Those of each home that it serves.
        for name in layers:
            self.declare(name)
        _workers.add(self)

    def store_time(self) -> float:
        return self.now() + self.view.offset

    def declare(self, name: str, declaration: Declaration = NO_DECLARATION) -> BreakerState:
        """Return the name's cell, which from now on is never dropped."""
        with locked():
            cell = self.states.get(name) or self._new_cell(name)
            cell.declare(declaration)
            if cell.made_at_run_time:
                cell.subject = Subject(name)
            return cell

    def policy_of(self, declaration: Declaration) -> Policy:
        """Return the policy for a call that has no breaker."""
        code = {key: value for key, (value, _) in declaration.fields.items()}
        return Policy(**{**self._around.defaults.policy, **code})

    def wants_lease(self, name: str, may_probe: bool) -> bool:
        """Prepare for a call. The answer is for `sync.wait`."""
        return may_probe and self.store.shared and self._probes.want(name)

    def retire(self) -> None:
        """Close. One that made no call, as in most management commands, leaves the store alone."""
        self.supervisor.close()
        if self.sync.is_running:
            self.close()

    def close(self) -> None:
        self.sync.close()
        if self.park_queue.origin is not self.store:
            self.park_queue.origin.close()
        self.finish()

    def _new_cell(self, name: str) -> BreakerState:
        cell = self.states[name] = BreakerState(
            name, self._around, self._layers.get(name, NO_LAYER)
        )
        self._give_others_options(cell)
        cell.adopt(self._settings(name), self.view.circuit(name))
        return cell

    def _give_others_options(self, cell: BreakerState) -> None:
        services = self.view.declarations.get(cell.name, {})
        cell.inherit(declarations.from_others(services, self._service))

    def _declared_by_fleet(self, name: str) -> Declared:
        return declarations.combined(self.view.declarations.get(name, {}))

    def _on_change(self, kind: str, name: str) -> None:
        if kind == RULE:
            rules = self.view.rules.values()
            self._around.rules[:] = [
                each for each in rules if self.now() < each.until and each.rule.binds(self._service)
            ]
            for each_cell in list(self.states.values()):
                each_cell.lane.shut()
        elif kind == BREAKER and (cell := self.states.get(name)):
            self._give_others_options(cell)
        elif kind != ORDER and (cell := self.states.get(name)):
            fleet = self.view.circuit(name)
            if kind == SETTINGS:
                cell.adopt(self._settings(name), fleet)
            else:
                cell.follow(fleet)
            if fleet.is_closed and cell.activity():
                # Look again just after the verdict that may be coming.
                self.sync.wake_at(fleet.asked_at + (ANSWERED + 0.2) * self.sync.interval)

    def note_interval(self, name: str, kind: str, start: float, end: float) -> None:
        cell = self.states.get(name)
        self.recorder.interval(cell.subject if cell else Subject(name), kind, start, end)

    def _drain(self) -> None:
        with locked():
            cells = [c for c in self.states.values() if c.lane.durations or c.lane.refused]
        for cell in cells:
            cell.drain()

    def _would_probe(self, name: str) -> bool:
        cell = self.states.get(name)
        return cell is None or cell.would_probe()

    def _fleet_policy(self, name: str) -> Policy:
        """Return the policy of the latest declaration in any worker, as the operator tuned it."""
        cell, declared = self.states.get(name), self._declared_by_fleet(name)
        is_listed = bool(self.view.declarations.get(name))
        if cell and (not is_listed or declared.fields == cell.declared.fields):
            return cell.policy
        tuning = self.view.settings.get(name, NO_SETTINGS).tuning
        return Policy(
            **{**(declared.fields if is_listed else self._around.defaults.policy), **tuning}
        )

    # For users' tests.

    def add_overrides(self, overrides: list[Override]) -> None:
        self._overrides.append(overrides)
        if overrides:
            self.adopt_settings()

    def adopt_settings(self) -> None:
        with locked():
            for name, cell in self.states.items():
                cell.adopt(self._settings(name), self.view.circuit(name))

    def inherit(self, old: "Worker") -> None:
        """Take over what code has said to another worker, and none of its state."""
        self.park_queue.around_replay, self._overrides = (
            old.park_queue.around_replay,
            old._overrides,
        )
        for name, cell in old.states.items():
            if not cell.made_at_run_time:
                self.declare(name, cell.declaration)
        self.adopt_settings()

    def _settings(self, name: str) -> Settings:
        settings = self.view.settings.get(name, NO_SETTINGS)
        for patterns, mode in chain(*self._overrides):
            if any(matches(pattern, name) for pattern in patterns):
                settings = replace(
                    settings, mode=mode, until=inf, actor="tests", reason="in a test"
                )
        return settings

    # The sync's chores.

    def pull(self, *, whole: bool) -> None:
        self.view.pull(whole=whole)

    def serve(self) -> None:
        if self.store.shared:
            self.view.correct_dates()
            self._probes.serve()

    def push(self, stage: Stage) -> None:
        leaving = stage >= Stage.LEAVING
        if stage is Stage.ROUTINE:
            self.view.recheck()
        self.view.put_back(self.publisher.worker)
        if leaving:
            self._probes.serve(leaving=True)
        self.publisher.push(stage, hold=4 * self.sync.interval)
        self._judge.run(leaving=leaving, last=stage is Stage.LAST)
        if leaving and not self._judge.is_asking:
            self.publisher.push(stage, hold=0)
        self.supervisor.publish()
        if stage is not Stage.FLUSH:
            self.recorder.tend(leaving=stage >= Stage.OUTCOMES)
        self.publisher.tidy(stage)
        if stage is Stage.OUTCOMES and self.announcer.is_busy:
            self.announcer.finish(_ANNOUNCING_SECONDS)

    def save_copy(self) -> None:
        self._local_copy.save()

    def consult_copy(self) -> None:
        self._local_copy.consult()

    def linger(self) -> float:
        return ANSWERED * self.sync.interval if self._judge.is_asking else 0.0

    def finish(self) -> None:
        self.announcer.finish()

    # Statuses.

    def own_status(self, cell: BreakerState) -> Status:
        """Return what a call in this process would meet."""
        self.sync.wait()
        with locked():
            stale = self.store.shared and not self.sync.is_fresh
            status = self.status(cell.name, [self.publisher.report(cell)], stale=stale, own=True)
        cell.announce()
        return status

    def status(
        self, name: str, reports: Sequence[WorkerReport], *, stale: bool, own: bool = False
    ) -> Status:
        view = self.view
        with locked():
            problems = (view.damaged.get((kind, name)) for kind in (SETTINGS, BREAKER, CIRCUIT))
            declared = self._declared(name, reports, own)
            picture = Picture(
                name,
                declared.fields,
                declared.origins,
                self._settings(name),
                (NO_FLEET if own else view.circuit(name)) if self.store.shared else None,
                reports,
                next(filter(None, problems), None),
                stale,
                view.pulled_at,
            )
        return combine(picture, self.now(), view.offset)

    def _declared(self, name: str, reports: Sequence[WorkerReport], own: bool) -> Declared:
        if cell := self.states.get(name):
            return cell.untuned if own else cell.declared.under(self._declared_by_fleet(name))
        if self.view.declarations.get(name):
            return self._declared_by_fleet(name)
        newest = max(reports, key=lambda report: report.at, default=None)
        if newest and newest.declared is not None:
            return Declared(newest.declared, newest.origins)
        defaults = self._around.defaults.policy
        return Declared(defaults, Origins(sources=dict.fromkeys(defaults, "defaults")))
