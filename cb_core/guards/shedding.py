"""Decide which of one breaker's calls the operator's rules refuse. Used under the lock."""

from collections.abc import Sequence

from cb_core.circuit import latency
from cb_core.circuit.machine import Refusal
from cb_core.config.priorities import Priority
from cb_core.fleet.shed_rule import StoredRule
from cb_core.util.process import chance
from cb_core.util.values import show_share

ENOUGH_CALLS = 5  # With fewer, a worker goes by what the fleet had measured.
RETRY_AFTER = 5.0  # What a refused caller is told, unless the rule ends sooner.
_GOLDEN = (5**0.5 - 1) / 2


class Shedder:
    __slots__ = ("_dials", "_name", "_recent")

    def __init__(self, name: str, recent: latency.Recent) -> None:
        self._name = name
        self._recent = recent
        self._dials: dict[Priority, float] = {}

    def in_force(self, rules: Sequence[StoredRule], now: float) -> list[StoredRule]:
        """Choose the rules for this breaker, from those for this service."""
        live = [each for each in rules if now < each.until and each.rule.covers(self._name)]
        return [each for each in live if self._is_slow_enough(each)]

    def refusal(self, rules: Sequence[StoredRule], level: Priority, now: float) -> Refusal | None:
        named = [each for each in rules if level in each.rule.priorities]
        if not named:
            return None
        strongest = max(named, key=lambda each: each.rule.share)
        # Steps of the golden ratio hit the share within a few calls, as a die would not, and have
        # no period that a page's own pattern of calls could fall in with.
        dial = self._dials[level] = ((self._dials.get(level) or chance.random()) + _GOLDEN) % 1
        rule = strongest.rule
        if dial >= rule.share:
            return None
        why = f" ({rule.reason})" if rule.reason else ""
        reason = f"an operator is shedding {show_share(rule.share)} of {level} calls{why}"
        return Refusal(reason, min(RETRY_AFTER, strongest.until - now))

    def _is_slow_enough(self, each: StoredRule) -> bool:
        if each.rule.slower_than is None:
            return True
        durations = self._recent.all()
        if sum(durations.values()) < ENOUGH_CALLS:
            return self._name in each.slow
        return (latency.quantile(durations, 0.5) or 0) > each.rule.slower_than
