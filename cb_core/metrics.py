"""The metrics: one process's own, which add up over processes, and the whole fleet's."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from cb_core.circuit.counts import EDGES, PER_DECADE
from cb_core.circuit.machine import State
from cb_core.errors import StoreError
from cb_core.features.history import MOST_HOSTS, Recorder, pooled
from cb_core.features.history.layout import TOTALS, Totals, read_page
from cb_core.features.history.operations import catch_up
from cb_core.features.parking.operations import backlog_if_any
from cb_core.features.parking.records import STATES
from cb_core.features.shedding.operations import known_rules
from cb_core.fleet.settings import Mode
from cb_core.operator.context import Operator
from cb_core.util import grouped
from cb_core.worker.status import Status, is_an_outage
from cb_core.worker.wiring import Worker

_BUCKETS = range(PER_DECADE, 6 * PER_DECADE + 1, PER_DECADE // 2)


class Metric(NamedTuple):
    kind: Literal["gauge", "counter", "histogram"]
    unit: str  # As OpenTelemetry writes it.
    help: str


class Sample(NamedTuple):
    metric: str
    labels: Mapping[str, str]
    value: float
    suffix: str = ""  # One of HISTOGRAM_SUFFIXES, for a histogram.


HISTOGRAM_SUFFIXES = ("_bucket", "_count", "_sum")
METRICS = {
    "store_up": Metric("gauge", "{store}", "1 if the store answered."),
    "state": Metric("gauge", "{breaker}", "Breakers in each state: 0 or 1, or more for a group."),
    "mode": Metric("gauge", "{breaker}", "Breakers in each mode."),
    "outages": Metric("gauge", "{breaker}", "Enforcing breakers that real failures have opened."),
    "slots_in_use": Metric("gauge", "{slot}", "Bulkhead slots in use."),
    "calls_in_flight": Metric("gauge", "{call}", "Calls that are running."),
    "overdue_calls": Metric("gauge", "{call}", "Those that have run far longer than usual."),
    "objective_ratio": Metric("gauge", "1", "The availability aimed for."),
    "admitted_ratio": Metric("gauge", "1", "The share of calls that rules and limits let through."),
    "quota_used_ratio": Metric("gauge", "1", "The share of its rate_limit that is in use."),
    "calls": Metric("counter", "{call}", "Attempts, by how they ended."),
    "timeouts": Metric("counter", "{call}", "Attempts that passed their deadline."),
    "retries": Metric("counter", "{call}", "Attempts after a call's first."),
    "fallbacks": Metric("counter", "{call}", "Calls that a fallback answered."),
    "injected": Metric("counter", "{call}", "Failures and refusals that a rehearsal caused."),
    "shadow_rejections": Metric("counter", "{call}", "Calls that shadow mode would have refused."),
    "adaptive_rejections": Metric("counter", "{call}", "Calls that adaptive control shed."),
    "call_duration_seconds": Metric("histogram", "s", "How long attempts took."),
    "parked_calls": Metric("gauge", "{call}", "Calls that are stored."),
    "parked_age_seconds": Metric("gauge", "s", "Of the oldest that is not dead."),
    "shedding_rules": Metric("gauge", "{rule}", "Rules that are shedding load."),
}


def own_samples(operator: Operator) -> Iterator[Sample]:
    """Give this process's counts since it began, and what its next calls would meet."""
    worker = operator.worker
    worker.sync.wait()
    is_up = worker.sync.is_fresh or not worker.store.shared
    yield Sample("store_up", {}, int(is_up))
    with worker.locked():
        states = list(worker.states.values())
    by_label: defaultdict[str, list[Status]] = defaultdict(list)
    recorder = Recorder.of(worker)
    for state in states:
        with worker.locked():  # For one breaker at a time, so that no call waits for long.
            report = state.report()
            status = worker.statuses.of(state.name, [report], stale=not is_up, own=True)
            by_label[recorder.totals().label(state.meter.subject)].append(status)
    with worker.locked():
        totals = {
            label: Totals(each.counts, {**each.latency})
            for label, each in recorder.totals().by_label.items()
        }
    yield from _breakers(by_label, totals)
    if is_up:
        yield from _stored(operator)


def fleet_samples(operator: Operator) -> Iterator[Sample]:
    """Give the counts of all workers for all time, from the store."""
    try:
        catch_up(operator)
        pages, statuses = operator.pages([TOTALS]), operator.statuses()
    except StoreError:
        yield Sample("store_up", {}, 0)
        return
    yield Sample("store_up", {}, 1)
    stored = {page.name: read_page(page, Totals.read) for page in pages}
    labelled = _labelled(operator.worker, stored)
    by_label = grouped(statuses, lambda s: s.name if s.name in labelled else pooled(s.group))
    totals = defaultdict[str, Totals](Totals)
    for name, found in stored.items():
        totals[name if name in labelled else pooled("")].add(found.counts, found.latency)
    yield from _breakers(by_label, totals)
    yield from _stored(operator)


def _breakers(
    statuses: Mapping[str, Sequence[Status]], totals: Mapping[str, Totals]
) -> Iterator[Sample]:
    for label, members in statuses.items():
        yield from _gauges({"breaker": label}, members)
    for label in {**statuses, **totals}:
        yield from _counters({"breaker": label}, totals.get(label, Totals()))


def _stored(operator: Operator) -> Iterator[Sample]:
    for backlog in backlog_if_any(operator):
        labels = {"breaker": backlog.name}
        yield Sample("parked_age_seconds", labels, backlog.age or 0)
        for state in STATES:
            yield Sample("parked_calls", {**labels, "state": state}, getattr(backlog, state))
    yield Sample("shedding_rules", {}, len(known_rules(operator.worker)))


def _labelled(worker: Worker, totals: Mapping[str, Totals]) -> set[str]:
    """Choose the labels: every declared name and group, and the hosts that were seen first."""
    with worker.locked():
        named = {name for name, state in worker.states.items() if not state.made_at_run_time}
        named.update(name for name, declared in worker.view.policies.items() if declared)
    named.update(name for name in totals if "*" in name)
    hosts = sorted((each.first, name) for name, each in totals.items() if name not in named)
    return named | {name for _, name in hosts[:MOST_HOSTS]}


def _gauges(labels: dict[str, str], statuses: Sequence[Status]) -> Iterator[Sample]:
    seen = Counter([*(s.state for s in statuses), *(s.mode for s in statuses)])
    for metric, kinds in (("state", State), ("mode", Mode)):
        for kind in kinds:
            yield Sample(metric, {**labels, metric: str(kind)}, seen[kind])
    yield Sample("outages", labels, sum(map(is_an_outage, statuses)))
    yield Sample("slots_in_use", labels, sum(status.slots_in_use for status in statuses))
    yield Sample("calls_in_flight", labels, sum(status.in_flight for status in statuses))
    yield Sample("overdue_calls", labels, sum(status.overdue for status in statuses))
    yield Sample("objective_ratio", labels, max(status.policy.objective for status in statuses))
    yield Sample("admitted_ratio", labels, min(status.admitted for status in statuses))
    if used := [status.quota_used for status in statuses if status.quota_used is not None]:
        yield Sample("quota_used_ratio", labels, max(used))


def _counters(labels: dict[str, str], total: Totals) -> Iterator[Sample]:
    counts = total.counts
    for outcome, count in {
        "success": counts.good,
        "failure": counts.failures,
        "throttled": counts.throttled,
        "circuit_open": counts.refused - counts.full - counts.shed - counts.over_quota,
        "bulkhead_full": counts.full,
        "shed": counts.shed,
        "rate_limited": counts.over_quota,
    }.items():
        yield Sample("calls", {**labels, "outcome": outcome}, count)
    for metric, count in {
        "timeouts": counts.timeouts,
        "retries": counts.retries,
        "fallbacks": counts.fallbacks,
        "injected": counts.injected,
        "shadow_rejections": counts.shadowed,
        "adaptive_rejections": counts.limited,
    }.items():
        yield Sample(metric, labels, count)
    buckets = {
        f"{EDGES[edge]:.3g}": sum(n for at, n in total.latency.items() if at <= edge)
        for edge in _BUCKETS
    }
    buckets["+Inf"] = sum(total.latency.values())
    for edge, count in buckets.items():
        yield Sample("call_duration_seconds", {**labels, "le": edge}, count, "_bucket")
    yield Sample("call_duration_seconds", labels, buckets["+Inf"], "_count")
    yield Sample("call_duration_seconds", labels, counts.seconds, "_sum")
