"""`rate_limit="auto"`: learn from a dependency's 429s how many calls a second it takes.

There is no limit until it says "too many". The fleet then pauses for as long as it asks. The rate
that drew the 429 becomes the *ceiling*, and what it accepted shows a rate that is safe. The fleet
goes on between the two, evenly spaced, rises to just under the ceiling, and stays there a while.
Then it rises ever faster, until it draws another 429 or the limit is lifted.

Nothing here does I/O. Times are on the store's clock.
"""

from collections.abc import Iterable, Sequence
from math import floor, inf, sqrt
from typing import NamedTuple

from cb_core.fleet.codec import Count, Number

STEP = 0.1  # Seconds. Calls are counted in such steps,
MEASURED = 15.0  # for this long.

_UNDER = 0.96  # Of the ceiling.
_AGAIN = 0.95  # Of it remain, each time that a 429 comes soon after a pause.
_HURRIED = 0.1  # Of the times below, while no call has been accepted.
_LEAST = 1 / 60  # Calls a second.
# In seconds. After a long pause the next three are longer, since the quota's window must be too.
_RISING = 3.0  # To just under the ceiling.
_DOUBLING = 35.0  # After that. It takes about half as long to reach the ceiling.
_LIFTED_AFTER = 50.0
_SHORTEST_PAUSE = 0.4  # So that every worker hears of it, and says what it has sent.
_LONGEST_PAUSE = 3600.0
_LAG = 1.0  # After a rate becomes too high, a 429 takes about this long to come.
BURST = 0.25  # An unused slot lapses after this long.

Uses = Sequence[tuple[float, int]]


class Signal(NamedTuple):
    """A worker's news that the dependency wants fewer calls."""

    sent_at: float  # The last call that was told so.
    until: float  # The end of the pause that it asked for.
    refused: int  # Calls that got a 429. A header can give the signal without any.
    stated: float  # The calls a second that its headers allow, or 0.

    def plus(self, other: "Signal | None") -> "Signal":
        if other is None:
            return self
        sent_at, until = max(self.sent_at, other.sent_at), max(self.until, other.until)
        return Signal(sent_at, until, self.refused + other.refused, self.stated or other.stated)

    def moved(self, seconds: float) -> "Signal":
        return self._replace(sent_at=self.sent_at + seconds, until=self.until + seconds)


class Slots(NamedTuple):
    times: list[float]
    until: float  # The last that has been made.


class Pace(NamedTuple):
    hit_at: float = 0.0  # When the last pause was asked for, or 0 if there is no limit.
    paused_until: float = 0.0
    resumed_at: float = 0.0  # Until it has passed `hit_at`, the two rates are those from before.
    start: float = 0.0  # Calls a second, on resuming.
    ceiling: float = 0.0
    stretch: float = 1.0  # Of the times that follow.
    sent: int = 0  # Calls since it resumed,
    refused: int = 0  # and those of them that got a 429.
    stated: float = 0.0  # The calls a second that the dependency's headers allow.
    issued_until: float = 0.0  # Slots have been made up to this time,
    unused: tuple[tuple[Number, Count], ...] = ()  # and these are in no worker's hands.
    reset: str = ""  # The last of an operator's resets, each of which lifts the limit.

    @property
    def is_paused(self) -> bool:
        """It stays so past `paused_until`, until a visit resumes it."""
        return self.resumed_at < self.hit_at

    def is_lifted(self, now: float) -> bool:
        since = max(self.resumed_at, self.paused_until)
        return not self.hit_at or now > since + _LIFTED_AFTER * self.stretch

    def per_second(self, now: float) -> float | None:
        """Return None if it is paused, or has no limit."""
        return None if self.is_lifted(now) or self.is_paused else self._rate(now)

    def _rate(self, now: float) -> float:
        seconds, level = max(0.0, now - self.resumed_at) / self.stretch, _UNDER * self.ceiling
        if seconds < _RISING:
            return self.start + (level - self.start) * seconds / _RISING
        return level * (1 + ((seconds - _RISING) / _DOUBLING) ** 4)

    def share_used(self, now: float) -> float | None:
        """Slots that nobody took lapse, and their gap grows while nobody asks."""
        if (rate := self.per_second(now)) is None:
            return 1.0 if now < self.paused_until else None
        idle = sum(count for at, count in self.unused if at < now) / rate
        return max(0.0, 1 - (idle + max(0.0, now - self.issued_until)) / max(BURST, 2 / rate))

    def after(self, signal: Signal | None, sent: int, uses: Uses, now: float) -> "Pace":
        """Take in a worker's calls and its signal, and resume if a pause has ended."""
        pace = Pace(reset=self.reset) if self.is_lifted(now) else self
        pace = pace._replace(sent=pace.sent + sent)
        pace = pace._told(signal, now) if signal else pace
        return pace._resumed(uses, now) if pace.is_paused and now >= pace.paused_until else pace

    def _told(self, signal: Signal, now: float) -> "Pace":
        until, stated = min(signal.until, now + _LONGEST_PAUSE), signal.stated or self.stated
        pace = self._replace(stated=stated, refused=self.refused + signal.refused)
        if self.is_paused:
            return pace._replace(paused_until=max(self.paused_until, until))
        if signal.sent_at < self.resumed_at and until <= now:
            return self  # It is a late answer to a call from before the last pause.
        until = max(until, now + _SHORTEST_PAUSE)
        return pace._replace(hit_at=now, paused_until=until, unused=())

    def _resumed(self, uses: Uses, now: float) -> "Pace":
        resumed = self._replace(resumed_at=now, sent=0, refused=0)
        if accepted := max(0, self.sent - self.refused):
            start, ceiling = self._rates(accepted, uses)
            stretch = max(1.0, (self.paused_until - self.hit_at) / 2)
            resumed = resumed._replace(start=start, ceiling=ceiling, stretch=stretch)
        elif self.ceiling:  # The pause was too short, so no rate would have done.
            start, ceiling = max(self.start / 2, self.ceiling / 20), _AGAIN * self.ceiling
            stretch = max(1.0, self.stretch)
            resumed = resumed._replace(start=start, ceiling=max(ceiling, _LEAST), stretch=stretch)
        else:  # Nothing shows a rate, so it starts slowly and soon has no limit.
            ceiling = max(self.refused, 1) * _RISING
            resumed = resumed._replace(start=1.0, ceiling=ceiling, stretch=_HURRIED)
        return resumed._replace(issued_until=now - 1 / resumed.start)

    def _rates(self, accepted: int, uses: Uses) -> tuple[float, float]:
        """Return the rate to start at, and the ceiling."""
        began = self.resumed_at or min([self.hit_at, *(at for at, _ in uses)]) - STEP
        since, pause = max(began, self.hit_at - _RISING), self.paused_until - self.hit_at
        last = sum(count for at, count in uses if since < at <= self.hit_at + STEP)
        ceiling = max(last, 1) / max(self.hit_at - since, STEP)
        safe = accepted / (self.paused_until - began)
        if self.ceiling:
            is_early = self.hit_at - began < 3 * _RISING * self.stretch  # The ceiling was too high.
            ceiling = self._rate(self.hit_at - _LAG) * (_AGAIN if is_early else 1)
        if self.ceiling and self.hit_at - began > 3 * pause:
            # It may have taken a burst before it refused, which makes the last rate too high.
            mean = accepted / (self.hit_at - began)
            ceiling = min(ceiling, max(1.1 * mean, ceiling / 2))
        ceiling = max(min(ceiling, self.stated or inf), _LEAST)
        start = max(sqrt(safe * ceiling), ceiling / 4, self.stated)
        return min(start, _UNDER * ceiling), ceiling

    def slots(self, returned: Iterable[float], now: float, until: float) -> Slots:
        """Return those that can be taken, making new ones up to `until`."""
        gap = 1 / self._rate(now)
        oldest = now - max(BURST, gap)
        last = max(self.issued_until, oldest)
        new = [last + gap * (n + 1) for n in range(floor((until - last) / gap))]
        old = [*returned, *(at for at, count in self.unused for _ in range(count))]
        kept = [at for at in old if at > max(oldest, self.resumed_at)]
        return Slots(sorted(kept + new), new[-1] if new else last)
