"""Who calls a breaker, and which share of their calls the operators' rules refuse.

A status and a rule's preview both go by this, so they agree with each other.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cb_core.config.priorities import Priority
from cb_core.fleet.records import WorkerReport
from cb_core.fleet.shed_rule import Rule, StoredRule


class Caller(NamedTuple):
    """One worker's calls of one priority, or what a service's code says of calls to come."""

    names: Sequence[str]  # The breaker's and, for a key, its parent's. A rule can mean either.
    service: str
    priority: Priority
    per_second: float  # Refused calls included.
    latency: Mapping[int, int]

    def is_hit_by(self, stored: StoredRule) -> bool:
        rule = stored.rule
        is_named = self.priority in rule.priorities and rule.binds(self.service)
        return is_named and stored.applies_to(self.names, self.latency)


def callers(
    name: str,
    reports: Sequence[WorkerReport],
    declared: Mapping[str, Collection[str]],
    now: float,
    window: float,
) -> list[Caller]:
    """Go by the window's calls, or else by earlier ones, or else by what code has declared.

    `declared` has each service that declares the breaker, with what its call sites opt in to.
    """
    names = [name, *{report.group for report in reports if report.is_keyed}]
    seen = [
        Caller(
            names,
            report.service,
            level,
            report.rate(now, calls) if now - report.at <= window else 0.0,
            report.latency,
        )
        for report in reports
        for level, calls in _by_priority(report).items()
        if calls > 0
    ]
    if seen:
        return [caller for caller in seen if caller.per_second] or seen
    services = {report.service: report.origins.allows for report in reports} | dict(declared)
    return [
        Caller(names, service, level, 0.0, {})
        for service, allows in (services or {"": ()}).items()
        for level in [each for each in Priority if each in allows] or [Priority.NORMAL]
    ]


def shedding(everyone: Sequence[Caller], rules: Sequence[StoredRule]) -> tuple[float, list[Rule]]:
    """Return the share of the calls that gets past the rules, and the rules that refuse some."""
    offered = passed = 0.0
    refusing: dict[str, Rule] = {}
    for caller in everyone:
        weight, share = caller.per_second or 1.0, 0.0  # Idle callers count alike.
        if hits := [each.rule for each in rules if caller.is_hit_by(each)]:
            strongest = max(hits, key=lambda rule: rule.share)
            refusing[strongest.id], share = strongest, strongest.share
        offered += weight
        passed += weight * (1 - share)
    return passed / offered, [refusing[id] for id in sorted(refusing)]


def _by_priority(report: WorkerReport) -> dict[Priority, float]:
    counts = report.counts
    normal = counts.calls + counts.refused - counts.low - counts.critical
    return {Priority.LOW: counts.low, Priority.NORMAL: normal, Priority.CRITICAL: counts.critical}
