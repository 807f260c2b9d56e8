"""One breaker's part in a rehearsal, in this process. Used under the lock.

During a rehearsal the breaker leaves the fleet. It sends no evidence and decides alone, so injected
faults cannot open the circuit of a worker that does not allow them. The fleet's is always real.
"""

from collections.abc import Callable

from cb_core.circuit.policy import Policy
from cb_core.circuit.trip_rules import Outcome
from cb_core.fleet.settings import Fault, Rehearsal
from cb_core.guards import Sampler


class RehearsalState:
    def __init__(self, now: Callable[[], float]) -> None:
        self.ordered: Rehearsal | None = None  # If this worker allows it. It may have ended.
        self.is_on = False  # It lasts until the circuit has closed again.
        self.is_really_failing = False  # The last call that ran went badly.
        self.injected_last_error = False
        self._now = now
        self._sampler = Sampler()

    @property
    def fault(self) -> Fault | None:
        """The one that is being injected now."""
        ordered = self.ordered
        return ordered.fault if ordered and self._now() < ordered.until else None

    def begin_or_end(self, *, is_closed: bool, is_outage: bool) -> bool:
        """Tell whether it did. A real outage, which opens the fleet's circuit, comes first."""
        is_wanted = bool(self.fault) or (self.is_on and not is_closed)
        if self.is_on == (is_wanted and not is_outage):
            return False
        self.is_on, self.is_really_failing = not self.is_on, not is_closed
        return True

    def draw(self, level: str, policy: Policy, *, is_probe: bool) -> Fault | None:
        """Return the fault for a call of that priority, if it is to have one."""
        fault = self.fault
        if fault is None or (is_probe and fault.is_excused(policy)):
            return None  # A made-up answer must not close the circuit.
        return fault if self._sampler.next(level) < fault.share else None

    def shows_failing(self, outcome: Outcome) -> bool | None:
        """Tell whether the dependency itself did badly, or return None if a fault hides that."""
        counts, fault = outcome.counts, self.fault
        if counts.failures:
            return None if self.injected_last_error else True
        is_delayed = counts.slow and fault and fault.latency
        return None if is_delayed or not counts.calls else bool(counts.slow)
