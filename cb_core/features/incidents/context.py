"""What incidents need of the worker that they run in."""

from collections.abc import Callable, Mapping
from math import inf
from typing import NamedTuple, Protocol

from cb_core.events import Event
from cb_core.features.history import Recorder
from cb_core.fleet.records import Documents
from cb_core.fleet.reports import LiveBreaker, WorkerReport
from cb_core.fleet.settings import Mode, Settings
from cb_core.fleet.sync import Sync
from cb_core.fleet.view import View
from cb_core.stores.base import Store

INCIDENT = "incident"  # The kind of record that holds a breaker's latest incident.
OUTBOX = "outbox"  # The kind that holds the messages for one receiver of notifications.


class Breaker(LiveBreaker, Protocol):
    parent: str

    @property
    def mode(self) -> Mode: ...


class OwnCircuit(NamedTuple):
    """This worker's latest report on a breaker that has been refusing calls."""

    report: WorkerReport
    activity: int
    limited: float  # When adaptive control last refused calls,
    reason: str  # and why.


class IncidentContext(NamedTuple):
    store: Store
    view: View
    sync: Sync
    recorder: Recorder
    breakers: Mapping[str, Breaker]
    settings: Callable[[str, str], Settings]  # Of a name, and its parent if it is a key.
    now: Callable[[], float]
    announce: Callable[[Event], None]
    incidents: Documents
    outboxes: Documents

    def store_time(self) -> float:
        return self.now() + self.view.offset

    def last_success(self, name: str) -> float:
        """Return when a call is last known to have succeeded, on the store's clock."""
        with self.view.locked():
            breaker, fleet = self.breakers.get(name), self.view.circuit(name)
            here = breaker.report().last_success if breaker else -inf
        # The fleet's circuit has a time of closing only if a probe closed it.
        return max(here, fleet.circuit.since if fleet.is_closed else -inf) + self.view.offset
