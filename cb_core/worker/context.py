"""The parts of a worker that each of its breakers uses."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from cb_core.circuit.counts import Recent
from cb_core.circuit.declaration import Layer
from cb_core.events import Listeners, StateChanged
from cb_core.features.history import Recorder
from cb_core.features.shedding import Shedder
from cb_core.fleet.probes import Probes
from cb_core.fleet.shed_rule import StoredRule
from cb_core.fleet.sync import Sync
from cb_core.guards.bulkhead import HostSlots
from cb_core.guards.chain import Guards
from cb_core.util.clock import Clock
from cb_core.util.logs import Warnings
from cb_core.util.process import Locked, PerProcess
from cb_core.worker.meter import OwnTotals

if TYPE_CHECKING:
    from cb_core.features.adaptive.limiter import Limiter


class WorkerContext(NamedTuple):
    now: Callable[[], float]
    locked: Locked
    defaults: Layer
    sync: Sync
    listeners: Listeners
    journal: Callable[[StateChanged], None]
    probes: Probes | None  # None: the store is not shared, so there is no fleet.
    clock: Clock
    warnings: Warnings
    cache_scope: str  # Keeps `last_good` results apart from other registries'.
    host_key: Callable[[], str]  # Equal in the workers that share a host's slots.
    recorder: Recorder
    totals: PerProcess[OwnTotals]
    rules: list[StoredRule]  # The shedding rules that apply to this worker's service.
    allows_injection: bool = False
    error_text: bool = False  # Failures are recorded with their exceptions' texts.

    def offset(self) -> float:
        """Return the store's clock minus this process's."""
        return self.recorder.view.offset

    def new_limiter(self) -> "Limiter":
        from cb_core.features.adaptive.limiter import Limiter  # Only `adaptive` needs it.

        return Limiter(self.now, lambda: self.sync.is_cut_off)

    def new_guards(
        self,
        name: str,
        names: Callable[[], list[str]],
        recent: Recent,
        made_at_run_time: bool,
    ) -> Guards:
        warn = partial(self.warnings.once, HostSlots)
        host_slots = HostSlots(lambda: self.host_key() + name, made_at_run_time, warn)
        return Guards(
            name, Shedder(names, self.rules, recent, self.locked), host_slots, self.locked
        )
