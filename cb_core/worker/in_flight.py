"""The calls that one breaker is running in this process, which are seen before they end."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple, Protocol
from weakref import ref

from cb_core.circuit.counts import Histogram, quantile
from cb_core.circuit.policy import Policy
from cb_core.guards import KNOWN_AFTER, OVERDUE_FACTOR, UNKNOWN_OVERDUE

NOTICED_AFTER = 1.0  # Seconds after which a call is reported without waiting for the heartbeat,
REPORTED_EVERY = 2.0  # and between the reports while one is overdue.


class Running(Protocol):
    """A permit."""

    started: float
    waiting_since: float | None  # For the next part of its answer.
    unsettled: list[bool]

    @property
    def awaits_a_reply(self) -> bool: ...
    @property
    def overdue_after(self) -> float | None: ...


class Snapshot(NamedTuple):
    calls: int = 0
    longest: float = 0.0
    overdue: int = 0


class InFlight:
    __slots__ = ("_seen", "counted_until", "permits", "starts")

    def __init__(self) -> None:
        # Calls add themselves to these two without the lock.
        self.starts: list[float] = []  # Of those on the decorator's fast path.
        self.permits: set[ref[Running]] = set()  # The rest. Some may have been settled.
        self.counted_until = -inf  # The start of the last call that was counted as stuck.
        self._seen: object = None

    def __bool__(self) -> bool:
        return bool(self.starts or (self.permits and self._unsettled()))

    def _unsettled(self) -> list[Running]:
        return [permit for each in self.permits.copy() if (permit := each()) and permit.unsettled]

    def _awaiting(self) -> list[Running]:
        return [each for each in self._unsettled() if each.awaits_a_reply]

    def _silences(self) -> list[tuple[float, float | None]]:
        """Return when each wait for the dependency began, and its own limit if it has one."""
        permits = [(p.waiting_since or p.started, p.overdue_after) for p in self._awaiting()]
        return [*((started, None) for started in self.starts[:]), *permits]

    def awaiting_since(self, moment: float) -> int:
        """Count the calls that started after that moment, and still wait for a reply."""
        return sum(each > moment for each in self.starts + [p.started for p in self._awaiting()])

    def snapshot(self, now: float, latency: Histogram) -> Snapshot:
        if not (starts := self.starts + [permit.started for permit in self._unsettled()]):
            return Snapshot()
        usual = _usual(latency)
        limit = UNKNOWN_OVERDUE if usual is None else OVERDUE_FACTOR * usual
        silences = self._silences()
        overdue = sum(now - since > max(NOTICED_AFTER, own or limit) for since, own in silences)
        return Snapshot(len(starts), max(0.0, now - min(starts)), overdue)

    def is_news(self, now: float, latency: Histogram) -> bool:
        """Tell whether the fleet should hear of them, since the last time that this was asked."""
        _, longest, overdue = self.snapshot(now, latency)
        seen = (overdue, overdue and now // REPORTED_EVERY) if longest > NOTICED_AFTER else None
        before, self._seen = self._seen, seen
        return seen != before

    @property
    def needs_a_look(self) -> bool:
        return bool(self._seen or self)

    def newly_stuck(self, now: float, latency: Histogram, policy: Policy) -> Sequence[float]:
        """Return the starts of the calls that have become evidence against the dependency.

        Until calls have succeeded, a long one may be what is usual.
        """
        if policy.hung_after is None or (usual := _usual(latency)) is None:
            return ()
        limit = max(policy.hung_after, OVERDUE_FACTOR * usual, policy.timeout or 0)
        stuck = sorted(at for at, _ in self._silences() if self.counted_until < at < now - limit)
        self.counted_until = max([self.counted_until, *stuck])
        return stuck


def _usual(latency: Histogram) -> float | None:
    return quantile(latency, 0.99) if sum(latency.values()) >= KNOWN_AFTER else None
