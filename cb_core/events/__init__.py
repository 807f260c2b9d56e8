"""What a listener is told. A success sends nothing, so listening costs a healthy call nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from cb_core.circuit.machine import State
from cb_core.errors import RejectedError


@dataclass(frozen=True, slots=True)
class Event:
    name: str  # The breaker's.
    injected: bool = field(default=False, kw_only=True)  # An operator's rehearsal caused it.


@dataclass(frozen=True, slots=True)
class StateChanged(Event):
    """A circuit opened, began to probe, or closed."""

    old: State
    new: State
    reason: str
    retry_after: float | None  # The cool-down, if it opened.
    last_error: str | None
    shadow: bool
    fleet: bool = False  # The fleet's circuit, which one worker announces; otherwise its own.


@dataclass(frozen=True, slots=True)
class CallFailed(Event):
    """A call counted as a failure. `error` is None if a result was the failure."""

    error: BaseException | None
    description: str
    duration: float


@dataclass(frozen=True, slots=True)
class CallRejected(Event):
    """A call was refused, or in shadow mode would have been."""

    error: RejectedError
    shadow: bool


@dataclass(frozen=True, slots=True)
class CallRetried(Event):
    """A retry is about to start. `error` is None if the last attempt's result was the failure."""

    error: BaseException | None
    retry: int  # 1 for the first.
    delay: float  # The pause before it.


@dataclass(frozen=True, slots=True)
class FallbackUsed(Event):
    """A fallback is about to answer. `error` is None if `last_good` answers a failed result."""

    error: BaseException | None


@dataclass(frozen=True, slots=True)
class SettingsChanged(Event):
    """An operator changed a breaker. Only the process that made the change is told."""

    action: str
    actor: str
    reason: str
    details: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class IncidentStarted(Event):
    """Callers began to be refused. One worker in the fleet is told, once for each incident."""

    id: str
    started: datetime
    cause: str
    last_error: str | None


@dataclass(frozen=True, slots=True)
class IncidentEnded(Event):
    """No caller has been refused for a while. One worker in the fleet is told."""

    id: str
    started: datetime
    cause: str
    last_error: str | None
    ended: datetime
    duration: float
    outcome: str  # "recovered", "overridden" or "no_calls".
    failed: int
    refused: int
    fallbacks: int
