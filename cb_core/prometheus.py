"""The fleet's figures for Prometheus. They come from the store, so any worker can serve them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from cb_core.circuit import latency
from cb_core.circuit.machine import State
from cb_core.control import HasControl
from cb_core.control.operator import OperatorControl
from cb_core.errors import StoreError
from cb_core.fleet.records import Mode
from cb_core.history.layout import Totals, read_page
from cb_core.history.recorder import pooled
from cb_core.parking.notes import STATES
from cb_core.parking.parked import Backlog
from cb_core.runtime.status import Status
from cb_core.runtime.worker import Worker
from cb_core.stores import json_fields
from cb_core.stores.base import Page
from cb_core.util.grouping import grouped

__all__ = ["BreakerCollector"]

MOST_HOSTS = 100  # Names made at run time that get a label of their own.
_BUCKETS = range(latency.PER_DECADE, 6 * latency.PER_DECADE + 1, latency.PER_DECADE // 2)


class BreakerCollector(Collector):
    def __init__(self, breakers: HasControl) -> None:
        self._breakers = breakers

    def describe(self) -> list[Metric]:
        return []  # Or registering it would ask the store.

    def collect(self) -> Iterator[Metric]:
        control = OperatorControl(self._breakers.control)
        try:
            pages, statuses = control.all_time_totals(), control.statuses()
        except StoreError:
            yield _up(False)
            return
        yield _up(True)
        labelled = _labelled(control.worker, pages)
        by_label = grouped(statuses, lambda s: s.name if s.name in labelled else pooled(s.group))
        totals = defaultdict(Totals, {label: Totals() for label in by_label})
        for page in pages:
            label = page.name if page.name in labelled else pooled("")
            found = read_page(page, Totals.read)
            totals[label].add(found.counts, found.latency)
        yield from _gauges(by_label)
        yield from _counters(totals)
        yield from _parked(control.backlog_if_any())
        text = "Rules that are shedding load."
        yield GaugeMetricFamily("breakerboard_shedding_rules", text, len(control.cached_rules()))


def _labelled(worker: Worker, pages: Sequence[Page]) -> set[str]:
    """Choose the labels: every declared name and group, and the hosts that were seen first."""
    with worker.locked():
        named = {name for name, state in worker.states.items() if not state.made_at_run_time}
        named.update(name for name, declared in worker.view.declarations.items() if declared)
    named.update(page.name for page in pages if "*" in page.name)
    hosts = sorted(
        (read_page(page, lambda fields: json_fields.number(fields, "first", 0)), page.name)
        for page in pages
        if page.name not in named
    )
    return named | {name for _, name in hosts[:MOST_HOSTS]}


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"breakerboard_{name}", text, labels=["breaker", *labels])


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"breakerboard_{name}", text, labels=["breaker", *labels])


def _up(is_up: bool) -> Metric:
    return GaugeMetricFamily("breakerboard_store_up", "1 if the store answered.", int(is_up))


def _gauges(by_label: dict[str, list[Status]]) -> Iterator[Metric]:
    states = _gauge("state", "Breakers in each state: 0 or 1, or more for a group.", "state")
    modes = _gauge("mode", "Breakers in each mode.", "mode")
    slots = _gauge("slots_in_use", "Bulkhead slots in use, in all workers.")
    objective = _gauge("objective_ratio", "The availability aimed for.")
    for label, statuses in by_label.items():
        seen = Counter([*(s.state for s in statuses), *(s.mode for s in statuses)])
        for family, kinds in ((states, State), (modes, Mode)):
            for kind in kinds:
                family.add_metric([label, str(kind)], seen[kind])
        slots.add_metric([label], sum(status.slots_in_use for status in statuses))
        objective.add_metric([label], max(status.policy.objective for status in statuses))
    yield from (states, modes, slots, objective)


def _parked(backlog: Sequence[Backlog]) -> Iterator[Metric]:
    calls = _gauge("parked_calls", "Calls that are stored.", "state")
    age = _gauge("parked_age_seconds", "Of the oldest that is not dead.")
    for each in backlog:
        age.add_metric([each.name], each.age or 0)
        for state in STATES:
            calls.add_metric([each.name, state], getattr(each, state))
    if backlog:
        yield from (calls, age)


def _counters(totals: dict[str, Totals]) -> Iterator[Metric]:
    calls = _counter("calls", "Attempts, by how they ended.", "outcome")
    others = {
        "timeouts": _counter("timeouts", "Attempts that passed their deadline."),
        "retries": _counter("retries", "Attempts after a call's first."),
        "fallbacks": _counter("fallbacks", "Calls that a fallback answered."),
    }
    durations = HistogramMetricFamily(
        "breakerboard_call_duration_seconds", "How long attempts took.", labels=["breaker"]
    )
    for label, total in totals.items():
        counts = total.counts
        for outcome, count in {
            "success": counts.good,
            "failure": counts.failures,
            "circuit_open": counts.refused - counts.full - counts.shed,
            "bulkhead_full": counts.full,
            "shed": counts.shed,
        }.items():
            calls.add_metric([label, outcome], count)
        for field, family in others.items():
            family.add_metric([label], getattr(counts, field))
        buckets = [
            (f"{latency.EDGES[edge]:.3g}", sum(n for at, n in total.latency.items() if at <= edge))
            for edge in _BUCKETS
        ]
        durations.add_metric(
            [label], [*buckets, ("+Inf", sum(total.latency.values()))], counts.seconds
        )
    yield from (calls, *others.values(), durations)
