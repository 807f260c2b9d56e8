"""The permits that one process holds for one breaker's calls of one priority.

It is used under the lock. Its times are on the process's own clock, and `offset` turns them into
the store's.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from math import exp, inf

from cb_core.circuit.rates import Rate
from cb_core.features.quotas.ledger import HORIZON, LATELY, MARGIN, STEPS, Grant, Ledger, Visit
from cb_core.features.quotas.pace import BURST, MEASURED, Signal
from cb_core.util.process import Latch

_BUSY = 25.0  # Calls a second, from which it takes permits ahead of its calls.
# In seconds:
_REFILL = 0.35  # Between a busy holder's visits.
_SOON = 0.05  # During a visit, it keeps the permits that it can use within this time.
_SLACK = 0.2  # For which it may use a permit late, besides the time that a visit takes.
_LONGEST_BRIEF_WAIT = 0.1


def brief_wait(per_second: float) -> float:
    """Return how long any call waits for a turn, or slots would stay free between calls."""
    return min(_LONGEST_BRIEF_WAIT, 0.5 / per_second)


class Stock:
    def __init__(self, name: str, holder: str, level: int, limit: str, rate: Rate | None) -> None:
        self.name, self.holder, self.level = name, holder, level
        self.limit, self.rate = limit, rate  # As the policy has it, and as read. None is `auto`.
        self.brief_wait = brief_wait(rate.calls / rate.period) if rate else 0.0
        self.visiting: Latch | None = None  # Set when the visit that is queued or running ends.
        self.waiting: list[float] = []  # The latest permit that each caller would take, in order.
        self.calls = 0  # Since the last visit that was stored.
        self.is_alone = False  # The store is not answering.
        self.refill_at = inf  # When a call should start a visit without waiting for it.
        self.ask_at = self.next_free = -inf  # A visit before the first would bring nothing.
        self.visited_at = self.stored_at = -inf
        self.ledger = Ledger()  # As it last was.
        self._permits: deque[float] = deque()  # From when each can be used.
        self._use_by = self._paused_until = -inf
        self._is_unlimited = False
        self._used: list[float] = []
        self._returned: list[float] = []
        self._signal: Signal | None = None
        self._per_second = self._lately = 0.0  # Counts of its calls, which fade.
        # The other holders' count of calls, while a caller's own transaction locks the store.
        self._others: float | None = None
        self._visit_seconds = 0.0

    def _ahead_of(self, latest: float) -> int:
        """Waiting callers go in the order in which their waits end."""
        return bisect_left(self.waiting, latest)

    def next_turn(self, latest: float) -> float:
        """Return when there may be a permit for this waiting caller, as far as is known."""
        ahead = self._ahead_of(latest)
        own = self._permits[ahead] if ahead < len(self._permits) else inf
        return max(self._paused_until, min(own, self.next_free))

    def turn_in_line(self, now: float, latest: float, offset: float) -> float:
        """Return the soonest that it can go, once those ahead of it in this process have gone."""
        if not (ahead := self._ahead_of(latest)) or self._is_unlimited:
            return now
        if self.rate is None:
            per_second = self.ledger.pace.per_second(now + offset) or inf
            return now - BURST + ahead / per_second  # The oldest unused slot is that old.
        unstored = (each + offset for each in self._used)
        return self.ledger.soonest_turn(self.rate, ahead, unstored, now + offset) - offset

    def longest_wait(self, max_wait: float) -> float:
        """Slots rest a little longer than a period, which a `max_wait` of one must outlast."""
        if max_wait <= 0:
            return self.brief_wait
        return max_wait + max_wait / STEPS + _LONGEST_BRIEF_WAIT

    @property
    def has_news(self) -> bool:
        """Tell whether the fleet should hear from it, even if it makes no more calls."""
        has_used = self._used and not self._is_unlimited
        return bool(has_used or self._permits or self._returned or self._signal)

    def is_due(self, now: float) -> bool:
        return self.has_news and (
            now >= self._use_by or (not self._permits and self.refill_at == inf)
        )

    def take(self, now: float, latest: float) -> float | None:
        """Return when a call may start, or None if it has no permit for then or sooner."""
        if now >= self._use_by or now < self._paused_until:
            return None
        if not self._is_unlimited:
            ahead = self._ahead_of(latest)
            if ahead >= len(self._permits) or self._permits[ahead] > max(now, latest):
                return None
            now = max(now, self._permits[ahead])
            del self._permits[ahead]
        self._used.append(now)
        return now

    def take_alone(self, now: float, offset: float) -> float | None:
        """Keep to its last share of the demand. If it has had none, that is the whole quota."""
        ledger, rate, share = self.ledger, self.rate, self._share()
        if rate:
            period, room = rate.period + MARGIN, rate.calls - ledger.in_use(rate, now + offset)
        elif per_second := ledger.pace.per_second(now + offset):
            period = max(1.0, 1 / (per_second * share))
            room = round(per_second * period)
        else:
            period, room = 0.0, 1
        del self._used[: bisect_right(self._used, now - max(period, MEASURED))]
        own = len(self._used) - bisect_right(self._used, now - period)
        if now < self._paused_until or own / share >= room:
            self.next_free = (self._used[-own] if own else now) + period
            return None
        self._used.append(now)
        return now

    def _share(self) -> float:
        if self._others is None:
            return min(1.0, max(self._lately, 1) / max(self.ledger.lately, 1))
        own = max(self._lately + self.calls, 1)
        return own / (own + self._others)

    def note_signal(self, signal: Signal) -> None:
        self._signal = signal.plus(self._signal)
        self._paused_until = max(self._paused_until, signal.until)
        self._permits.clear()
        self._is_unlimited, self.ask_at = False, -inf

    # A visit to the store. Calls go on meanwhile, with the permits that it keeps.

    def prepare(self, now: float, offset: float, *, wants_more: bool) -> Visit:
        passed = max(0.0, now - self.stored_at)
        per_second = self._per_second * exp(-passed) + self.calls
        is_busy = wants_more and per_second >= _BUSY and self.calls
        keeps_until = now + _SOON if is_busy and now < self._use_by else -inf
        most = self._most_ahead(per_second) if is_busy else 0.0
        while self._permits and (self._permits[-1] > keeps_until or len(self._permits) > most):
            self._returned.append(self._permits.pop())
        if self._is_unlimited:
            del self._used[: bisect_right(self._used, now - MEASURED)]
        return Visit(
            self.holder,
            self.level,
            self.calls,
            [each + offset for each in self._used],
            [each + offset for each in self._returned],
            len(self._permits),
            [max(each, now) + offset for each in self.waiting],
            most / HORIZON,
            min(_SLACK + 2 * self._visit_seconds, 2.0),
            self._signal and self._signal.moved(offset),
        )

    def _most_ahead(self, per_second: float) -> float:
        """A process that is killed loses its permits for a period, so it gets few of a long one."""
        rate = self.rate
        most = rate.calls * (HORIZON / rate.period + 0.5 / rate.period**0.5) if rate else inf
        return min(per_second * HORIZON, most)

    def receive(
        self, visit: Visit, grant: Grant, ledger: Ledger, offset: float, *, was_stored: bool
    ) -> None:
        now = ledger.at - offset
        if was_stored:
            self._forget(visit, now)
        self.ledger, self.is_alone, self.visited_at = ledger, False, now
        self._others = None
        self._use_by, self.next_free = grant.use_by - offset, grant.next_free - offset
        self._permits = deque(sorted([*self._permits, *(at - offset for at in grant.permits)]))
        is_busy = bool(visit.per_second)
        self.refill_at = now + _REFILL if is_busy else inf
        self.ask_at = self._next_ask(now, is_short=is_busy and grant.is_short)
        if self.rate is None:
            self._follow_pace(now, offset)

    def _next_ask(self, now: float, *, is_short: bool) -> float:
        if is_short and self.next_free > now:
            return self.refill_at
        # Not much later, since others may give permits back.
        soon = now + min((self.rate.period if self.rate else 1) / 4, 1.0)
        return min(self.next_free - self.brief_wait, soon)

    def _follow_pace(self, now: float, offset: float) -> None:
        pace = self.ledger.pace
        per_second = pace.per_second(now + offset)
        self.brief_wait = brief_wait(per_second) if per_second else 0.0
        if self._signal:  # It came during the visit.
            self._permits.clear()
            return
        self._is_unlimited, self._paused_until = pace.is_lifted(now + offset), -inf
        if per_second is None:
            self._permits.clear()
            self.refill_at = now + _REFILL
        if pace.paused_until - offset > now:
            self._paused_until = pace.paused_until - offset

    def _forget(self, visit: Visit, now: float) -> None:
        """The store has all that the visit brought."""
        passed, self.stored_at = max(0.0, now - self.stored_at), now
        self._per_second = self._per_second * exp(-passed) + visit.calls
        self._lately = self._lately * exp(-passed / LATELY) + visit.calls
        self.calls -= visit.calls
        del self._used[: len(visit.used)]
        del self._returned[: len(visit.returned)]
        if visit.signal and self._signal and self._signal.refused == visit.signal.refused:
            self._signal = None
        elif visit.signal and self._signal:
            self._signal = self._signal._replace(
                refused=self._signal.refused - visit.signal.refused
            )

    def note_visit(self, seconds: float) -> None:
        self._visit_seconds = seconds

    def note_read(self, ledger: Ledger, now: float, offset: float) -> None:
        """It could read the ledger, but not write it."""
        own = self._lately * exp(-max(0.0, now - self.stored_at) / LATELY)
        everyone = ledger.lately * exp(-max(0.0, now + offset - ledger.at) / LATELY)
        self.ledger, self._others = ledger, max(0.0, everyone - own)

    def go_alone(self, now: float) -> None:
        """What the visit brought may have been stored. Bringing it again errs on the safe side."""
        self.is_alone, self.refill_at = True, now + 2 * HORIZON
