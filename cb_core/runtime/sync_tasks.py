"""What a worker does in each round of the sync: read the store, serve probes, then report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from cb_core.fleet.announcer import Announcer
from cb_core.fleet.bugs import BugTrap
from cb_core.fleet.coordinator import ANSWERED, Coordinator
from cb_core.fleet.local_copy import LocalCopy
from cb_core.fleet.probes import Probes
from cb_core.fleet.publisher import Publisher
from cb_core.fleet.rounds import Stage
from cb_core.fleet.view import View
from cb_core.history.recorder import Recorder
from cb_core.incidents.monitor import Monitor
from cb_core.parking.locations import Locations
from cb_core.parking.replayers import Replayers
from cb_core.runtime.state_table import StateTable
from cb_core.supervision.supervisor import Supervisor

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
