"""What a cell needs from its worker."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cb_core.config.declaration import Layer
from cb_core.events import StateChanged
from cb_core.events.listeners import Listeners
from cb_core.fleet.probes import Probes
from cb_core.fleet.shed_rule import StoredRule
from cb_core.fleet.sync import Sync
from cb_core.guards.host_slots import HostSlots
from cb_core.guards.state import Guards
from cb_core.history.recorder import Recorder
from cb_core.util.clock import Clock
from cb_core.util.logs import Warnings


class WorkerContext(NamedTuple):
    now: Callable[[], float]
    defaults: Layer
    sync: Sync
    listeners: Listeners
    journal: Callable[[StateChanged], None]
    probes: Probes | None  # None: the store is not shared, so there is no fleet.
    clock: Clock
    warnings: Warnings
    scope: str  # Unlike any other worker's in this process.
    host_key: Callable[[], str]  # Equal in the workers that share a host's slots.
    recorder: Recorder
    rules: list[StoredRule]  # Those that bind this worker's service.

    def new_guards(self, name: str, made_at_run_time: bool) -> Guards:
        warn = partial(self.warnings.once, HostSlots)
        return Guards(name, HostSlots(lambda: self.host_key() + name, made_at_run_time, warn))
