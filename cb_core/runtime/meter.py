"""Measure one breaker's calls for the status and the history. Used under the lock."""

from cb_core.circuit import latency
from cb_core.circuit.policy import Policy
from cb_core.circuit.window import Counts
from cb_core.config.priorities import Priority
from cb_core.runtime.configured import Configured
from cb_core.runtime.fast_path import count


class Meter:
    __slots__ = ("_critical", "_low", "_of", "activity", "has_priorities", "recent")

    def __init__(self, of: Configured) -> None:
        self.activity = 0  # Grows with everything that is counted.
        self.recent = latency.Recent()
        # The healthy call's own path does not look at priorities, so with them it is not taken.
        self.has_priorities = False
        self._of = of
        self._low = self._critical = 0

    def rank(self, level: Priority) -> None:
        """Count a call that is not normal. Without the lock: only a rule's preview uses this."""
        self.has_priorities = True
        if level is Priority.LOW:
            self._low += 1
        else:
            self._critical += 1

    def calls(self, durations: list[float], at: float, policy: Policy, failures: int = 0) -> Counts:
        """Take in calls that have ended, and return their counts."""
        took, counts = latency.histogram(durations), count(durations, policy.slow_call)
        self.recent.add(took, at, policy.window / 2)
        return self.note(counts._replace(failures=failures) if failures else counts, at, took)

    def note(self, counts: Counts, at: float, took: latency.Histogram | None = None) -> Counts:
        self.activity += counts.calls or counts.refused or 1
        self._of.around.recorder.count(self._of.subject, at, counts, took or {})
        if not (self._low or self._critical):
            return counts
        low, critical, self._low, self._critical = self._low, self._critical, 0, 0
        return counts._replace(low=low, critical=critical)
