"""Load shedding: an operator's rules, and the share of a breaker's calls that they refuse."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from cb_core.circuit.counts import Recent
from cb_core.circuit.machine import Refusal, State
from cb_core.features.shedding.rules import Rule, RuleRecords, StoredRule
from cb_core.fleet.reports import Reports, WorkerReport
from cb_core.guards import Guarded, Sampler
from cb_core.util.values import show_share
from cb_core.worker.ambient import Priority
from cb_core.worker.wiring import Feature, Worker

if TYPE_CHECKING:
    from cb_core.worker.status import Status

RETRY_AFTER = 5.0  # What a refused caller is told, unless the rule ends sooner.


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


class Shedder(Feature):
    """It is a gate for every breaker while a rule binds this worker's service."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.records = worker.view.keep(RuleRecords(worker.view.clock))
        self._binding: list[StoredRule] = []

    def running(self) -> list[StoredRule]:
        with self.worker.locked():
            return [self.records[id] for id in self.records.in_force()]

    def on_record(self, kind: str, name: str) -> None:
        if kind != self.records.kind:
            return
        worker, context = self.worker, self.worker.context
        self._binding = [each for each in self.running() if each.rule.binds(worker.config.service)]
        others = [gate for gate in context.gates if gate is not self]
        context.gates = [*others, self] if self._binding else others
        for state in list(worker.states.values()):
            state.fast_path.shut()

    def applies(self, names: list[str], latency: Recent, now: float) -> bool:
        return bool(self._rules_for(names, latency, now))

    def refusal(
        self, names: list[str], latency: Recent, permit: Guarded, sampler: Sampler
    ) -> Refusal | None:
        level, now = permit.priority, permit.started
        named = [
            each for each in self._rules_for(names, latency, now) if level in each.rule.priorities
        ]
        strongest = max(named, key=lambda each: each.rule.share, default=None)
        if strongest is None or sampler.next(level) >= strongest.rule.share:
            return None
        rule = strongest.rule
        why = f" ({rule.reason})" if rule.reason else ""
        reason = f"an operator is shedding {show_share(rule.share)} of {level} calls{why}"
        return Refusal(reason, min(RETRY_AFTER, strongest.until - now), "shed")

    def _rules_for(self, names: list[str], latency: Recent, now: float) -> list[StoredRule]:
        live = [each for each in self._binding if now < each.until]
        durations = latency.all() if any(each.rule.slower_than for each in live) else {}
        return [each for each in live if each.applies_to(names, durations)]

    def describe(self, status: "Status", reports: Reports) -> "Status":
        """Rules refuse first. Adaptive control takes its share of what is left."""
        if status.state is not State.CLOSED or not (running := self.running()):
            return status
        passed, rules = _past_the_rules(self.callers(status, reports), running)
        causes = [
            f"rule {r.id} sheds {show_share(r.share)} of {' and '.join(r.priorities)} calls"
            for r in rules
        ]
        share, why = status.admitted, status.limit_reason
        if share < 1 and passed:
            rest = f"a limit refuses {1 - share:.0%} of the rest ({why})"
            causes.append(rest if rules else why)
        return replace(
            status,
            admitted=passed * share,
            limit_reason="; ".join(causes),
            only_rules_limit=passed < 1 and share == 1,
        )

    def callers(self, status: "Status", reports: Reports) -> list[Caller]:
        """Go by the window's calls, or else by earlier ones, or else by what code has declared.

        A status and a rule's preview both use this, so they agree with each other.
        """
        worker, now = self.worker, self.worker.now()
        names = [status.name, *{report.group for report in reports if report.is_keyed}]
        seen = [
            Caller(
                names,
                report.service,
                level,
                report.rate(now, calls) if now - report.at <= status.policy.window else 0.0,
                report.latency,
            )
            for report in reports
            for level, calls in _by_priority(report).items()
            if calls > 0
        ]
        if seen:
            return [caller for caller in seen if caller.per_second] or seen
        declared, state = worker.view.policies.get(status.name, {}), worker.states.get(status.name)
        if state and not declared:
            declared = {worker.config.service: state.declared}
        services = {report.service: report.allows for report in reports}
        services |= {service: each.allows for service, each in declared.items()}
        return [
            Caller(names, service, level, 0.0, {})
            for service, allows in (services or {"": frozenset()}).items()
            for level in [each for each in Priority if each in allows] or [Priority.NORMAL]
        ]


FEATURE = Shedder


def _past_the_rules(
    everyone: Sequence[Caller], rules: Sequence[StoredRule]
) -> tuple[float, list[Rule]]:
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
    normal = counts.attempts - counts.low - counts.critical
    return {Priority.LOW: counts.low, Priority.NORMAL: normal, Priority.CRITICAL: counts.critical}
