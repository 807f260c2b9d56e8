"""Circuit breakers that an operator can see and switch in every worker."""

from cb_core.breaker import Breaker
from cb_core.circuit import State
from cb_core.control import Control
from cb_core.errors import CircuitOpenError, ConfigError, RejectedError, StoreError, find_rejection
from cb_core.events import (
    CallFailed,
    CallRejected,
    Event,
    FallbackUsed,
    SettingsChanged,
    StateChanged,
)
from cb_core.fleet.records import HistoryEntry, Mode
from cb_core.permit import Permit
from cb_core.policy import Policy
from cb_core.registry import Registry
from cb_core.status import Status, WorkerStatus

__all__ = [
    "Breaker",
    "CallFailed",
    "CallRejected",
    "CircuitOpenError",
    "ConfigError",
    "Control",
    "Event",
    "FallbackUsed",
    "HistoryEntry",
    "Mode",
    "Permit",
    "Policy",
    "Registry",
    "RejectedError",
    "SettingsChanged",
    "State",
    "StateChanged",
    "Status",
    "StoreError",
    "WorkerStatus",
    "find_rejection",
]
