"""The views, tasks and commands that an incident has hurt."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cb_core.worker.callers import FAILED, OTHERS, REFUSED, VIEW, harm, worst
from cb_core.worker.meter import Called

MOST_HURT = 20  # That an incident names. The rest are pooled.
_MOST_REMEMBERED = 2000  # In a worker, for all of its breakers.


@dataclass(frozen=True, slots=True)
class HurtCaller:
    caller: str
    kind: str  # "view", "task" or "command".
    outcome: str  # The worst, of those that `Exposure` has.

    def __str__(self) -> str:
        name = self.caller if self.kind == VIEW else f"{self.kind} {self.caller}"
        return f"{name} ({self.outcome})"


def as_words(hurt: Sequence[HurtCaller]) -> str:
    return ", ".join(map(str, hurt))


def joined(hurt: Iterable[HurtCaller]) -> tuple[HurtCaller, ...]:
    """Name each once, the worst first. Joining any of them again changes nothing."""
    by_caller: dict[tuple[str, str], HurtCaller] = {}
    for each in sorted(hurt, key=_worst_first):
        by_caller.setdefault((each.caller, each.kind), each)
    ranked = list(by_caller.values())
    if pooled := worst(each.outcome for each in ranked[MOST_HURT:]):
        return (*ranked[:MOST_HURT], HurtCaller(OTHERS, VIEW, pooled))
    return tuple(ranked)


def _worst_first(each: HurtCaller) -> tuple[object, ...]:
    return each.caller == OTHERS, -harm(each.outcome), each.caller, each.kind, each.outcome


class RecentlyHurt:
    """When each breaker last hurt each caller in this process. Used under the lock."""

    def __init__(self) -> None:
        self._times: dict[tuple[str, HurtCaller], float] = {}  # The oldest first.

    def note(self, entry: Called) -> None:
        for question, answer in entry.usage.answers:
            if question in (FAILED, REFUSED):
                key = entry.subject.name, HurtCaller(entry.caller, entry.kind, answer)
                self._times.pop(key, None)
                self._times[key] = entry.at
                if len(self._times) > _MOST_REMEMBERED:
                    del self._times[next(iter(self._times))]

    def by(self, name: str, since: float) -> list[HurtCaller]:
        return [hurt for (by, hurt), at in self._times.items() if by == name and at >= since]
