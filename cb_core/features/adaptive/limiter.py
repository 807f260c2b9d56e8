"""Adaptive control in one worker: refuse the calls past the limit, and gather the evidence.

In a fleet the limit is the fleet's, and a worker decides only to begin one without waiting. Alone,
or while the store is down, it decides everything from its own calls. Used under the lock.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import exp, inf, isfinite
from typing import Any, NamedTuple
from weakref import ref

from cb_core.features.adaptive.limit import (
    FIELDS,
    FORGOTTEN,
    Cause,
    Limit,
    Load,
    Usual,
    decide,
    during_outage,
    looks_wrong,
    with_demand,
)
from cb_core.features.shedding import Dials
from cb_core.fleet import codec
from cb_core.guards import Guard, Guarded, Rejection
from cb_core.util import event_loops
from cb_core.util.logs import log_bug
from cb_core.worker.ambient import Priority

# Adaptive control in the store: the fleet's limit, and each worker's calls since it was set.
# They are JSON objects inside the fleet's circuit and a worker's report. Damage reads as nothing
# known, since that only means learning again.

Fields = Mapping[str, Any]
_WIDEST_SPREAD = 20.0  # More than that of durations from a millisecond to a year.


class LimitRecord(NamedTuple):
    id: str = ""  # New at each decision. Evidence is about one.
    limit: Limit = Limit()
    workers: int = 0  # That were calling.
    is_watching: bool = False  # A worker suspects trouble, so all report in every round.
    keeper: str = ""  # The worker that decides next, unless it has gone.
    decided_at: float = -inf
    looked_at: float = -inf

    def write(self, offset: float) -> Fields:
        limit = {**self.limit._asdict(), "usual": self.limit.usual._asdict()}
        limit["is_hasty"] = int(self.limit.is_hasty)  # Its other fields are numbers too.
        times = {key: getattr(self, key) + offset for key in ("decided_at", "looked_at")}
        return {**self._asdict(), "limit": limit, **times}

    @classmethod
    def read(cls, fields: Fields, offset: float) -> "LimitRecord":
        with suppress(ValueError):
            limit = codec.get(fields, "limit", dict, {})
            usual = codec.get(limit, "usual", dict, {})
            numbers: dict[str, Any] = {
                k: max(codec.number(limit, k, 0), 0) for k in Limit._fields[2:]
            }
            known = Usual._make(max(codec.number(usual, key, 0), 0) for key in Usual._fields)
            if known.spread > _WIDEST_SPREAD or known.errors > 1:
                raise ValueError("no calls can have given it")
            cause = Cause(codec.text(limit, "cause") if known.is_known and known.mean else "")
            return cls(
                codec.text(fields, "id"),
                Limit(known, cause, **numbers),
                int(codec.number(fields, "workers", 0)),
                codec.get(fields, "is_watching", bool, False),
                codec.text(fields, "keeper"),
                codec.number(fields, "decided_at", -inf) - offset,
                codec.number(fields, "looked_at", -inf) - offset,
            )
        return cls()


class LoadReport(NamedTuple):
    id: str  # Of the decision that it follows.
    since: float
    load: Load
    suspects_trouble: bool
    own_limit: Limit | None = None  # It is not stored,
    is_inherited: bool = False  # nor whether it is the fleet's, which this worker has not judged.

    def write(self, offset: float) -> Fields:
        counts = {key: round(value, 4) for key in FIELDS if (value := getattr(self.load, key))}
        return {"id": self.id, "since": self.since + offset, **counts}

    @classmethod
    def read(cls, fields: Fields, offset: float) -> "LoadReport | None":
        numbers = [fields.get(key, 0) for key in ("since", *FIELDS)]
        if not all(
            type(each) in (int, float) and abs(each) < 2**53 and isfinite(each) for each in numbers
        ):
            return None
        return cls(str(fields.get("id")), numbers[0] - offset, Load(*numbers[1:]), False)


# Adaptive control in one worker: refuse the calls past the limit, and gather the evidence.

_SHORTEST = 0.1  # Seconds between two decisions,
_CALM = 0.5  # and while nothing is wrong.
_ROOM_FOR = {Priority.LOW: 0.7, Priority.NORMAL: 1.0, Priority.CRITICAL: 1.5}
_OVERDUE = 3.0  # Times the gap between calls that the rate allows.
_TRUSTED = 5.0  # A fleet's limit that nobody has looked at for this long is not kept up.


class Limiter(Guard):
    def __init__(self, now: Callable[[], float], is_cut_off: Callable[[], bool]) -> None:
        self.limit = Limit()
        self._now, self._is_cut_off = now, is_cut_off
        self._fleet = LimitRecord()
        self._dials = Dials()
        self._own, self._own_since = Load(), now()  # Since this worker last decided,
        self._pooled, self._pooled_since = Load(), now()  # and since the fleet did.
        self._running: set[ref[Guarded]] = set()  # Of the calls that it has admitted.
        self._is_suspicious = self._is_open = self._is_inherited = False
        self._followed_demand_at = self._last_call = -inf
        self._last_admitted = now()  # Or when the limit began.

    @property
    def is_limiting(self) -> bool:
        return bool(self.limit.cause)

    @property
    def is_alert(self) -> bool:
        """Tell whether the fleet should hear of each call soon."""
        return self.is_limiting or self._is_suspicious or self._fleet.is_watching

    @property
    def slow(self) -> float:
        """A success that takes longer should be counted at once."""
        usual = self.limit.usual
        return usual.latency * max(3, exp(2 * usual.spread)) if usual.is_known else inf

    def admit(self, attempt: Guarded) -> Rejection | None:
        now, level = attempt.started, attempt.priority
        self.forget_if_idle(now)
        self._last_call, on_a_loop = now, event_loops.has_asyncio_loop()
        for load in (self._own, self._pooled):
            load.offered += 1
            load.low += level is Priority.LOW
            load.critical += level is Priority.CRITICAL
            load.on_a_loop += on_a_loop
        self._decide(now)
        limit = self.limit
        if self._dials.next(level) < limit.share_for(level) or self._is_overdue(now):
            if self._has_room(level):
                self._last_admitted = now
                self._running.add(ref(attempt, self._running.discard))
                return None
            self._own.crowded += 1
            self._pooled.crowded += 1
        through = f"{max(limit.admitted, 0.01):.0%} of calls through ({limit.reason})"
        return Rejection("limited", f"it is letting {through}" if limit.reason else "it is busy")

    def outcome(self, attempt: Guarded) -> None:
        self._running.discard(ref(attempt))

    def forget_if_idle(self, now: float) -> None:
        if self.is_limiting and now - self._last_call > FORGOTTEN and self._is_alone(now):
            self._start(Limit(self.limit.usual), now)

    def _is_overdue(self, now: float) -> bool:
        """The share is of the traffic that was. If that has gone, the rate has room for a call."""
        earned = (now - self._last_admitted) * self.limit.rate / max(self._fleet.workers, 1)
        return earned > _OVERDUE and now - self._last_admitted > 1

    def _has_room(self, level: Priority) -> bool:
        most = max(self.limit.running * _ROOM_FOR[level] / max(self._fleet.workers, 1) ** 0.5, 1)
        if len(self._running) >= most:  # A stream that has begun no longer waits for a reply.
            running = [(each, each()) for each in self._running.copy()]
            self._running -= {each for each, a in running if a and a.first_item_took is not None}
        return len(self._running) < most

    def count(self, durations: Sequence[float], failures: int, now: float) -> None:
        """Take in calls that have ended. The failures are the last of them."""
        if self._is_open:
            return
        usual, split = self.limit.usual, len(durations) - failures
        slow = max(usual.latency, self.limit.base) * max(2, exp(usual.spread))
        late = [each for each in durations[split:] if usual.is_known and each > slow]
        for load in (self._own, self._pooled):
            load.count(durations[:split], late, failures - len(late))
            load.offered += 0 if self.is_limiting else len(durations)
        self._last_call = max(self._last_call, now)
        self._last_admitted = self._last_admitted if self.is_limiting else now
        self._decide(now)

    def circuit_moved(self, now: float, *, is_open: bool) -> None:
        """What was seen before an opening or a closing says nothing of the time after it."""
        self._is_open = is_open
        self._start(during_outage(self.limit), now)
        self._pooled, self._pooled_since = Load(), now

    def follow(self, stored: Fields, offset: float) -> None:
        fleet = LimitRecord.read(stored, offset)
        known, self._fleet, now = self._fleet, fleet, self._now()
        if fleet.id == known.id:
            return
        self._pooled, self._pooled_since = Load(), now
        is_current = now - fleet.looked_at < _TRUSTED
        is_own = fleet.workers == 1 and self.limit.usual.is_known
        # Its own limit stands until the fleet has judged the calls that came after it.
        is_pending = self.is_limiting and fleet.is_watching and not fleet.limit.cause
        if fleet.limit.usual.calls and not (is_own or is_pending):
            self.limit = fleet.limit if is_current else Limit(fleet.limit.usual)
            self._last_call, self._is_inherited = now, True
            if known.is_watching or known.limit.cause:
                self._start(self.limit, now)

    def report(self) -> LoadReport:
        is_wrong = self._is_suspicious or self.is_limiting
        return LoadReport(
            self._fleet.id,
            self._pooled_since,
            self._pooled,
            is_wrong,
            self.limit,
            self._is_inherited,
        )

    def _is_alone(self, now: float) -> bool:
        fleet = self._fleet
        is_kept_up = now - fleet.looked_at < _TRUSTED or not (
            fleet.is_watching or fleet.limit.cause
        )
        return fleet.workers <= 1 or not is_kept_up or self._is_cut_off()

    def _decide(self, now: float) -> None:
        try:
            self._judge(now)
        except Exception as error:
            self._start(Limit(), now)
            log_bug("No call is limited until it has learned afresh: adaptive control", error)

    def _judge(self, now: float) -> None:
        limit, load, seconds = self.limit, self._own, now - self._own_since
        if limit.cause and not self._is_alone(now):
            return
        is_wrong = not limit.cause and looks_wrong(limit, load, 0)
        if seconds < (_SHORTEST if limit.cause or is_wrong else _CALM):
            return
        self._is_suspicious = is_wrong and looks_wrong(limit, load, 2.5)
        workers = max(self._fleet.workers, 1)
        part = _scaled(limit, 1 / workers)
        if (decided := decide(part, load, seconds)) is not None:
            self._start(_scaled(decided, workers), now)
            self._is_inherited = False
        elif limit.cause and now - self._followed_demand_at >= _SHORTEST:
            self.limit = _scaled(with_demand(part, load, seconds), workers)
            self._followed_demand_at = now

    def _start(self, limit: Limit, now: float) -> None:
        self.limit, self._own, self._own_since, self._is_suspicious = limit, Load(), now, False


def _scaled(limit: Limit, factor: float) -> Limit:
    """Convert the rates between the whole fleet's and one worker's."""
    return limit._replace(
        usual=limit.usual._replace(rate=limit.usual.rate * factor),
        rate=limit.rate * factor,
        offered=limit.offered * factor,
        capacity=limit.capacity * factor,
    )
