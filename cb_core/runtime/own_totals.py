"""What this process has counted since it began, for metrics. Used under the lock."""

from cb_core.circuit.latency import Histogram
from cb_core.circuit.window import Counts
from cb_core.history.layout import Totals
from cb_core.history.recorder import Subject, pooled

MOST_HOSTS = 100  # Names made at run time that get a label of their own.


class OwnTotals:
    """It outlives the breakers that make room for others, so that no counter falls."""

    def __init__(self) -> None:
        self.by_label: dict[str, Totals] = {}
        self._hosts: set[str] = set()

    def label(self, subject: Subject) -> str:
        name, group = subject
        if group == "" and len(self._hosts) < MOST_HOSTS:
            self._hosts.add(name)
        return name if group is None or name in self._hosts else pooled(group)

    def add(self, subject: Subject, counts: Counts, took: Histogram) -> None:
        label = self.label(subject)
        if label not in self.by_label:
            self.by_label[label] = Totals()
        self.by_label[label].add(counts, took)
