"""Load shedding: an operator's rules, and the share of a breaker's calls that they refuse."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from cb_core.circuit.counts import Recent
from cb_core.fleet.records import WorkerReport
from cb_core.fleet.shed_rule import Rule, StoredRule
from cb_core.guards import Guard, Guarded, Rejection
from cb_core.util.process import Locked, chance
from cb_core.util.values import show_share
from cb_core.worker.ambient import Priority

# An operator's rule that refuses a share of calls, and its JSON.


# Decide which of one breaker's calls the operator's rules refuse.

RETRY_AFTER = 5.0  # What a refused caller is told, unless the rule ends sooner.
_GOLDEN = (5**0.5 - 1) / 2


class Dials:
    """Numbers in [0, 1) for choosing a share of the calls of each priority.

    Unlike random draws, steps of the golden ratio hit the share within a few calls. They have no
    period, so they cannot line up with a page's own pattern of calls.
    """

    def __init__(self) -> None:
        self._last: dict[Priority, float] = {}

    def next(self, level: Priority) -> float:
        self._last[level] = ((self._last.get(level) or chance.random()) + _GOLDEN) % 1
        return self._last[level]


class Shedder(Guard):
    def __init__(
        self,
        names: Callable[[], list[str]],
        rules: Sequence[StoredRule],
        recent: Recent,
        locked: Locked,
    ) -> None:
        self._names = names  # The breaker's own comes first.
        self._rules = rules  # Those for this service. The sync keeps the list up to date.
        self._recent = recent
        self._locked = locked
        self._dials = Dials()

    def admit(self, attempt: Guarded) -> Rejection | None:
        with self._locked():
            return self._refusal(self.in_force(attempt.started), attempt.priority, attempt.started)

    def in_force(self, now: float) -> list[StoredRule]:
        """Return the rules that apply to this breaker. Call it under the lock."""
        live = [each for each in self._rules if now < each.until]
        durations = self._recent.all() if any(each.rule.slower_than for each in live) else {}
        return [each for each in live if each.applies_to(self._names(), durations)]

    def _refusal(self, rules: list[StoredRule], level: Priority, now: float) -> Rejection | None:
        named = [each for each in rules if level in each.rule.priorities]
        if not named:
            return None
        strongest = max(named, key=lambda each: each.rule.share)
        rule = strongest.rule
        if self._dials.next(level) >= rule.share:
            return None
        why = f" ({rule.reason})" if rule.reason else ""
        reason = f"an operator is shedding {show_share(rule.share)} of {level} calls{why}"
        return Rejection("shed", reason, min(RETRY_AFTER, strongest.until - now))


# Who calls a breaker, and which share of their calls the operators' rules refuse.
# A status and a rule's preview both go by this, so they agree with each other.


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
