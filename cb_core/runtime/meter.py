"""Measure one breaker's calls for the status, the history and metrics. Used under the lock."""

from typing import TYPE_CHECKING

from cb_core.circuit import latency
from cb_core.circuit.policy import Policy
from cb_core.circuit.window import Counts
from cb_core.config.priorities import Priority
from cb_core.history.recorder import Recorder, Subject
from cb_core.runtime.own_totals import OwnTotals
from cb_core.util.process import PerProcess

if TYPE_CHECKING:
    from cb_core.guards.limiter import Limiter


class Meter:
    __slots__ = (
        "_critical",
        "_low",
        "_recorder",
        "_totals",
        "activity",
        "has_priorities",
        "limiter",
        "recent",
        "subject",
    )

    def __init__(self, subject: Subject, recorder: Recorder, totals: PerProcess[OwnTotals]) -> None:
        self.subject = subject
        self.activity = 0  # Grows with everything that is counted.
        self.recent = latency.Recent()
        self.has_priorities = False
        self.limiter: Limiter | None = None  # While the policy is adaptive.
        self._recorder = recorder
        self._totals = totals
        self._low = self._critical = 0

    def note_priority(self, level: Priority) -> None:
        """Count a call that is not normal. Without the lock: only a rule's preview uses this."""
        self.has_priorities = True
        if level is Priority.LOW:
            self._low += 1
        else:
            self._critical += 1

    def calls(self, durations: list[float], at: float, policy: Policy, failures: int = 0) -> Counts:
        """Take in calls that have ended, and return their counts."""
        histogram, limit = latency.histogram(durations), policy.slow_call
        slow = 0 if limit is None else sum(took > limit for took in durations)
        if self.limiter:
            self.limiter.count(durations, failures, at)
        self.recent.add(histogram, at, policy.window / 2)
        counts = Counts(len(durations), failures, slow, seconds=sum(durations))
        return self.note(counts, at, histogram)

    def note(self, counts: Counts, at: float, took: latency.Histogram | None = None) -> Counts:
        self.activity += counts.calls or counts.refused or 1
        self._recorder.count(self.subject, at, counts, took or {})
        self._totals.get().add(self.subject, counts, took or {})
        if not (self._low or self._critical):
            return counts
        low, critical, self._low, self._critical = self._low, self._critical, 0, 0
        return counts._replace(low=low, critical=critical)
