"""Circuit breakers that an operator can see and switch in every worker."""

from importlib import import_module
from typing import TYPE_CHECKING

from cb_core.calls.breaker import Breaker
from cb_core.calls.last_good import last_good
from cb_core.calls.permit import Permit
from cb_core.circuit.libraries import find_rejection
from cb_core.circuit.machine import State
from cb_core.circuit.policy import Policy
from cb_core.errors import (
    BulkheadFullError,
    CallTimeoutError,
    CircuitOpenError,
    ComponentUnavailableError,
    ConfigError,
    LoadShedError,
    ParkError,
    RateLimitedError,
    RejectedError,
    StoreError,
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
from cb_core.features.components import Component
from cb_core.features.components.plan import ESCALATE, RESTART, RESUME, STOP
from cb_core.features.parking import Parked, idempotency_key, park
from cb_core.features.shedding.rules import Rule
from cb_core.fleet.records import HistoryEntry
from cb_core.fleet.settings import Mode
from cb_core.registry import Registry
from cb_core.worker.ambient import priority

if TYPE_CHECKING:
    from cb_core.control import Control
    from cb_core.features.components.operations import ComponentStatus, ComponentWorker
    from cb_core.features.exposure.operations import Exposure
    from cb_core.features.history.availability import Availability
    from cb_core.features.history.operations import FailureGroup
    from cb_core.features.history.suggest import Suggestion
    from cb_core.features.incidents.operations import Incident
    from cb_core.features.parking.records import Backlog, ParkedCall, Replayed
    from cb_core.worker.status import Status, WorkerStatus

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
    "Exposure",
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
    "RateLimitedError",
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
    "Availability": "features.history.availability",
    "Backlog": "features.parking.records",
    "ComponentStatus": "features.components.operations",
    "ComponentWorker": "features.components.operations",
    "Control": "control",
    "Exposure": "features.exposure.operations",
    "FailureGroup": "features.history.operations",
    "Incident": "features.incidents.operations",
    "ParkedCall": "features.parking.records",
    "Replayed": "features.parking.records",
    "Status": "worker.status",
    "Suggestion": "features.history.suggest",
    "WorkerStatus": "worker.status",
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
