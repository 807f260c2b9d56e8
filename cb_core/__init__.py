"""Circuit breakers that an operator can see and switch in every worker."""

from importlib import import_module
from typing import TYPE_CHECKING

from cb_core.calls.breaker import Breaker
from cb_core.circuit.machine import State
from cb_core.circuit.policy import Policy
from cb_core.config.priorities import priority
from cb_core.errors import (
    BulkheadFullError,
    CallTimeoutError,
    CircuitOpenError,
    ComponentUnavailableError,
    ConfigError,
    LoadShedError,
    ParkError,
    RejectedError,
    StoreError,
    find_rejection,
)
from cb_core.events import (
    CallFailed,
    CallRejected,
    CallRetried,
    Event,
    FallbackUsed,
    IncidentEnded,
    IncidentStarted,
    SettingsChanged,
    StateChanged,
)
from cb_core.fleet.records import HistoryEntry, Mode
from cb_core.fleet.shed_rule import Rule
from cb_core.guards.last_good import last_good
from cb_core.parking.park import Parked, idempotency_key, park
from cb_core.registry import Registry
from cb_core.runtime.permit import Permit
from cb_core.supervision.component import Component
from cb_core.supervision.plan import ESCALATE, RESTART, RESUME, STOP

if TYPE_CHECKING:
    from cb_core.control import Control
    from cb_core.control.components import ComponentStatus, ComponentWorker
    from cb_core.control.incidents import Incident
    from cb_core.control.reports import FailureGroup
    from cb_core.control.suggest import Suggestion
    from cb_core.history.availability import Availability
    from cb_core.parking.parked import Backlog, ParkedCall
    from cb_core.replay.replayed import Replayed
    from cb_core.runtime.status import Status, WorkerStatus

__all__ = [
    "ESCALATE",
    "RESTART",
    "RESUME",
    "STOP",
    "Availability",
    "Backlog",
    "Breaker",
    "BulkheadFullError",
    "CallFailed",
    "CallRejected",
    "CallRetried",
    "CallTimeoutError",
    "CircuitOpenError",
    "Component",
    "ComponentStatus",
    "ComponentUnavailableError",
    "ComponentWorker",
    "ConfigError",
    "Control",
    "Event",
    "FailureGroup",
    "FallbackUsed",
    "HistoryEntry",
    "Incident",
    "IncidentEnded",
    "IncidentStarted",
    "LoadShedError",
    "Mode",
    "ParkError",
    "Parked",
    "ParkedCall",
    "Permit",
    "Policy",
    "Registry",
    "RejectedError",
    "Replayed",
    "Rule",
    "SettingsChanged",
    "State",
    "StateChanged",
    "Status",
    "StoreError",
    "Suggestion",
    "WorkerStatus",
    "find_rejection",
    "idempotency_key",
    "last_good",
    "park",
    "priority",
]

# What operators read. A program that only protects calls never loads these modules.
_ON_DEMAND = {
    "Availability": "history.availability",
    "Backlog": "parking.parked",
    "ComponentStatus": "control.components",
    "ComponentWorker": "control.components",
    "Control": "control",
    "FailureGroup": "control.reports",
    "Incident": "control.incidents",
    "ParkedCall": "parking.parked",
    "Replayed": "replay.replayed",
    "Status": "runtime.status",
    "Suggestion": "control.suggest",
    "WorkerStatus": "runtime.status",
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
