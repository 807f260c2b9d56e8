"""A registry's insides: this process's breakers, wired to the store."""

import atexit
from collections.abc import Mapping, Sequence
from weakref import WeakSet

from cb_core.cell import Cell, Surroundings
from cb_core.clock import Clock
from cb_core.fleet.publisher import Publisher
from cb_core.fleet.records import BREAKER, NO_SETTINGS, SETTINGS, Settings, WorkerReport
from cb_core.fleet.sync import Sync
from cb_core.fleet.view import View
from cb_core.listeners import Listeners
from cb_core.options import NO_DECLARATION, NO_LAYER, Declaration, Layer
from cb_core.process import locked
from cb_core.runtime_names import RuntimeNames
from cb_core.status import Status, combine
from cb_core.stores import Store

_workers: WeakSet["Worker"] = WeakSet()


@atexit.register
def _flush_at_exit() -> None:
    # A process that made no call, such as most management commands, leaves the store alone.
    for worker in list(_workers):
        if worker.sync.is_running:
            worker.sync.close()


class Worker:
    def __init__(
        self,
        store: Store,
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
        self.now = clock.monotonic
        self.listeners = listeners
        self.cells: dict[str, Cell] = {}
        self.view = View(store, clock, self._on_settings)
        self.publisher = Publisher(store, self.view, self.now, self.cells, host, service)
        self.sync = Sync(
            store, self.now, self.view.pull, self.publisher.push, sync_interval, max_store_wait
        )
        self.runtime_names = RuntimeNames(self.cells, self._new_cell, self.view, max_breakers)
        self._around = Surroundings(self.now, defaults, self.sync, listeners, self.publisher.note)
        self._layers = layers
        for name in layers:
            self.declare(name)
        _workers.add(self)

    def declare(self, name: str, declaration: Declaration = NO_DECLARATION) -> Cell:
        """Return the name's cell, which from now on is never dropped."""
        with locked():
            cell = self.cells.get(name) or self._new_cell(name)
            cell.declare(declaration)
            cell.made_at_run_time = False
            return cell

    def _new_cell(self, name: str) -> Cell:
        cell = self.cells[name] = Cell(name, self._around, self._layers.get(name, NO_LAYER))
        cell.adopt(self.view.settings.get(name, NO_SETTINGS))
        return cell

    def _on_settings(self, name: str, settings: Settings) -> None:
        if cell := self.cells.get(name):
            cell.adopt(settings)

    def own_status(self, cell: Cell) -> Status:
        """Return what a call in this process would meet."""
        self.sync.wait()
        with locked():
            status = self.status(cell.name, [self.publisher.report(cell)])
        cell.announce()
        return status

    def status(self, name: str, reports: Sequence[WorkerReport]) -> Status:
        view = self.view
        with locked():
            cell = self.cells.get(name)
            declared = cell.declared if cell else view.declared.get(name)
            if declared is None:
                newest = max(reports, key=lambda report: report.at, default=None)
                declared = newest.declared if newest else None
            if declared is None:
                declared = self._around.defaults.policy
            settings = view.settings.get(name, NO_SETTINGS)
            problem = view.damaged.get((SETTINGS, name)) or view.damaged.get((BREAKER, name))
        return combine(name, declared, settings, reports, problem, self.now(), view.offset)
