"""The parts of a worker that each of its breakers uses, and the guards that features add."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from cb_core.circuit.counts import Recent
from cb_core.circuit.declaration import Declaration
from cb_core.circuit.machine import Refusal
from cb_core.events import Listeners, StateChanged
from cb_core.fleet.circuits import FleetCircuit
from cb_core.fleet.probes import Probes
from cb_core.fleet.reports import WorkerReport
from cb_core.fleet.sync import Sync
from cb_core.guards import Guarded, Sampler
from cb_core.util.clock import Clock
from cb_core.util.event_loops import Waits
from cb_core.util.logs import Warnings
from cb_core.util.process import Locked, new_id
from cb_core.worker.in_flight import InFlight
from cb_core.worker.meter import Batch, Ledger


class Gate(Protocol):
    """Is asked before the circuit, under the lock. `names` are a breaker's own and its parent's."""

    def applies(self, names: list[str], latency: Recent, now: float) -> bool:
        """Tell whether it may refuse some of the breaker's calls, which shuts the fast path."""

    def refusal(
        self, names: list[str], latency: Recent, permit: Guarded, sampler: Sampler
    ) -> Refusal | None:
        """The sampler is the breaker's own, for choosing a share of its calls."""


class Limiter(Protocol):
    """One adaptive breaker's guard, which is asked after its circuit. Used under the lock."""

    @property
    def is_limiting(self) -> bool: ...

    @property
    def is_alert(self) -> bool:
        """Tell whether the fleet should hear of each call soon."""

    @property
    def slow(self) -> float:
        """A success that takes longer should be counted at once."""

    def admit(self, permit: Guarded, in_flight: InFlight) -> Refusal | None: ...
    def count(self, batch: Batch) -> None: ...
    def circuit_moved(self, now: float, *, is_open: bool) -> None: ...
    def follow(self, fleet: FleetCircuit) -> None: ...
    def add_to(self, report: WorkerReport) -> None: ...


class Quotas(Protocol):
    """Gives out the turns under each `rate_limit`. Its methods take an attempt's permit."""

    def take_at_once(self, permit: Any) -> bool: ...

    async def take(
        self, waits: Waits, permit: Any, max_wait: float, left: float
    ) -> Refusal | float:
        """Return the seconds until the attempt's turn, or why it has none."""

    def note_reply(self, permit: Any, outcome: object, *, is_429: bool) -> None: ...


@dataclass(eq=False, repr=False, slots=True)
class WorkerContext:
    clock: Clock
    now: Callable[[], float]
    locked: Locked
    defaults: Declaration
    sync: Sync
    probes: Probes | None  # None: the store is not shared, so there is no fleet.
    ledger: Ledger
    listeners: Listeners
    on_transition: Callable[[StateChanged], None]
    sign: Callable[[WorkerReport], None]  # Adds the worker's identity.
    host_key: Callable[[], str]  # Equal in the workers that share a host's slots.
    allows_injection: bool
    error_text: bool  # Failures are recorded with their exceptions' texts.
    warnings: Warnings = field(default_factory=Warnings)
    cache_scope: str = field(default_factory=new_id)  # Keeps `last_good` results to this registry.
    # Features set these.
    gates: list[Gate] = field(default_factory=list)
    new_limiter: Callable[[], Limiter] | None = None
    quotas: Callable[[], Quotas] = field(init=False)
