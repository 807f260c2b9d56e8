"""Decide which of one breaker's calls the operator's rules refuse."""

from collections.abc import Callable, Sequence

from cb_core.circuit import latency
from cb_core.config.priorities import Priority
from cb_core.fleet.shed_rule import StoredRule
from cb_core.guards.base import Guard, Guarded, Rejection
from cb_core.util.process import Locked, chance
from cb_core.util.values import show_share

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
        recent: latency.Recent,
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
