"""Adaptive control in a worker: refuse the calls past the limit, and gather the evidence.

In a fleet the limit is the fleet's, and a worker decides only to begin one without waiting. Alone,
or while the store is down, it decides everything from its own calls.
"""

from collections.abc import Iterator
from contextlib import suppress
from math import exp, inf
from typing import Annotated, NamedTuple
from weakref import ref

from cb_core.circuit.machine import Refusal
from cb_core.features.adaptive.limit import (
    FIELDS,
    FORGOTTEN,
    Cause,
    Limit,
    Load,
    decide,
    during_outage,
    looks_wrong,
    with_demand,
)
from cb_core.fleet import codec
from cb_core.fleet.circuit_writer import CircuitWriter, Move
from cb_core.fleet.circuits import FleetCircuit
from cb_core.fleet.codec import Fields, Moment
from cb_core.fleet.records import StoreClock
from cb_core.fleet.reports import HEARTBEAT_SECONDS, Reports, WorkerReport
from cb_core.fleet.sync import Sync
from cb_core.guards import Guarded, Sampler
from cb_core.stores.base import new_mark
from cb_core.util import event_loops
from cb_core.util.logs import log_bug
from cb_core.util.process import chance
from cb_core.worker.ambient import Priority
from cb_core.worker.meter import Batch

_WIDEST_SPREAD = 20.0  # More than that of durations from a millisecond to a year.

# For one worker's decisions.
_SHORTEST = 0.1  # Seconds between two decisions,
_CALM = 0.5  # and while nothing is wrong.
_ROOM_FOR: dict[str, float] = {Priority.LOW: 0.7, Priority.NORMAL: 1.0, Priority.CRITICAL: 1.5}
_OVERDUE = 3.0  # Times the gap between calls that the rate allows.
_TRUSTED = 5.0  # A fleet's limit that nobody has looked at for this long is not kept up.

# For the fleet's.
_CALM_SECONDS = 20.0  # Between decisions while nothing is wrong. They only learn what is usual.
_CALM_BATCH = 1  # Such decisions that a worker makes in a round, however many keys it calls.
_IDLE_SECONDS = 30.0  # A worker without calls for this long leaves the deciding to others.
_ROUNDS = 1.9  # After so many, each worker has heard of a decision and has reported on it.


class LimitRecord(NamedTuple):
    """The fleet's limit, which is stored inside its circuit."""

    id: str = ""  # New at each decision. Evidence is about one.
    limit: Annotated[Limit, codec.nested(Limit)] = Limit()
    workers: int = 0  # That were calling.
    is_watching: bool = False  # A worker suspects trouble, so all report in every round.
    keeper: str = ""  # The worker that decides next, unless it has gone.
    decided_at: Moment = -inf
    looked_at: Moment = -inf

    @property
    def is_urgent(self) -> bool:
        return self.is_watching or bool(self.limit.cause)

    @classmethod
    def read(cls, fields: Fields, offset: float) -> "LimitRecord":
        """Damage reads as nothing known, since that only means learning again."""
        with suppress(ValueError):
            record = codec.read(cls, fields, offset)
            usual, _, *numbers = limit = record.limit
            if not (usual.is_known and usual.mean):
                record = record._replace(limit=limit._replace(cause=Cause.NONE))
            if min(*usual, *numbers) >= 0 and usual.spread <= _WIDEST_SPREAD and usual.errors <= 1:
                return record
        return cls()


class LoadReport(NamedTuple):
    """A worker's calls since a decision, which are stored inside its report."""

    id: str  # Of that decision.
    since: float
    load: Load

    def write(self, offset: float) -> Fields:
        counts = {key: round(value, 4) for key in FIELDS if (value := getattr(self.load, key))}
        return {"id": self.id, "since": self.since + offset, **counts}

    @classmethod
    def read(cls, fields: Fields, offset: float) -> "LoadReport | None":
        with suppress(ValueError):
            numbers = [fields.get(key, 0) for key in ("since", *FIELDS)]
            since, *load = codec.convert(numbers, list[codec.Signed])
            return cls(str(fields.get("id")), since - offset, Load(*load))
        return None


class Limiter:
    """One breaker's, in one worker. Used under the lock."""

    def __init__(self, clock: StoreClock, sync: Sync) -> None:
        self.limit = Limit()
        self._clock, self._sync, now = clock, sync, clock.now
        self._fleet = LimitRecord()
        self._sampler = Sampler()
        self._own, self._own_since = Load(), now()  # Since this worker last decided,
        self._pooled, self._pooled_since = Load(), now()  # and since the fleet did.
        self._running: set[ref[Guarded]] = set()  # Of the calls that it has admitted.
        self.is_inherited = False  # The limit is the fleet's, and this worker has not judged it.
        self._is_suspicious = self._is_open = False
        self._followed_demand_at = self._last_call = -inf
        self._last_admitted = now()  # Or when the limit began.

    @property
    def is_limiting(self) -> bool:
        return bool(self.limit.cause)

    @property
    def is_alert(self) -> bool:
        """Tell whether the fleet should hear of each call soon."""
        return self.suspects_trouble or self._fleet.is_watching

    @property
    def slow(self) -> float:
        """A success that takes longer should be counted at once."""
        usual = self.limit.usual
        return usual.latency * max(3, exp(2 * usual.spread)) if usual.is_known else inf

    def admit(self, permit: Guarded) -> Refusal | None:
        now, level = permit.started, permit.priority
        self.forget_if_idle(now)
        self._last_call, on_a_loop = now, event_loops.has_asyncio_loop()
        for load in (self._own, self._pooled):
            load.offered += 1
            load.low += level is Priority.LOW
            load.critical += level is Priority.CRITICAL
            load.on_a_loop += on_a_loop
        self._decide(now)
        limit = self.limit
        if self._sampler.next(level) < limit.share_for(level) or self._is_overdue(now):
            if self._has_room(level):
                self._last_admitted = now
                self._running.add(ref(permit, self._running.discard))
                return None
            self._own.crowded += 1
            self._pooled.crowded += 1
        through = f"{max(limit.admitted, 0.01):.0%} of calls through ({limit.reason})"
        return Refusal(f"it is letting {through}" if limit.reason else "it is busy", kind="limited")

    def outcome(self, permit: Guarded) -> None:
        self._running.discard(ref(permit))

    def forget_if_idle(self, now: float) -> None:
        if self.is_limiting and now - self._last_call > FORGOTTEN and self._is_alone(now):
            self._start(Limit(self.limit.usual), now)

    def _is_overdue(self, now: float) -> bool:
        """The share is of the traffic that was. If that has gone, the rate has room for a call."""
        earned = (now - self._last_admitted) * self.limit.rate / max(self._fleet.workers, 1)
        return earned > _OVERDUE and now - self._last_admitted > 1

    def _has_room(self, level: str) -> bool:
        most = max(self.limit.running * _ROOM_FOR[level] / max(self._fleet.workers, 1) ** 0.5, 1)
        if len(self._running) >= most:  # A stream that has begun no longer waits for a reply.
            running = [(each, each()) for each in self._running.copy()]
            self._running -= {each for each, a in running if a and a.first_item_took is not None}
        return len(self._running) < most

    def count(self, batch: Batch) -> None:
        durations, failures, _, now = batch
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

    def follow(self, circuit: FleetCircuit) -> None:
        fleet = LimitRecord.read(circuit.limit, self._clock.offset)
        known, self._fleet, now = self._fleet, fleet, self._clock.now()
        if fleet.id == known.id:
            return
        self._pooled, self._pooled_since = Load(), now
        is_current = now - fleet.looked_at < _TRUSTED
        is_own = fleet.workers == 1 and self.limit.usual.is_known
        # Its own limit stands until the fleet has judged the calls that came after it.
        is_pending = self.is_limiting and fleet.is_watching and not fleet.limit.cause
        if fleet.limit.usual.calls and not (is_own or is_pending):
            self.limit = fleet.limit if is_current else Limit(fleet.limit.usual)
            self._last_call, self.is_inherited = now, True
            if known.is_urgent:
                self._start(self.limit, now)

    def add_to(self, report: WorkerReport) -> None:
        self.forget_if_idle(report.at)
        report.admitted, report.limit_reason = self.limit.admitted, self.limit.reason
        report.load = self.pooled.write(self._clock.offset)

    @property
    def pooled(self) -> LoadReport:
        return LoadReport(self._fleet.id, self._pooled_since, self._pooled)

    @property
    def suspects_trouble(self) -> bool:
        return self._is_suspicious or self.is_limiting

    def _is_alone(self, now: float) -> bool:
        fleet = self._fleet
        is_abandoned = fleet.is_urgent and now - fleet.looked_at >= _TRUSTED
        return fleet.workers <= 1 or is_abandoned or self._sync.is_cut_off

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
            self.is_inherited = False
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


class _Own(NamedTuple):
    """This worker's limiter, when its report was last published."""

    at: float
    pooled: LoadReport
    suspects_trouble: bool
    limit: Limit
    is_inherited: bool


class LimitKeeper:
    """Sets the fleet's limit from the workers' reports, on the sync thread.

    Whoever wrote the last decision makes the next. Another takes over if that is overdue.
    """

    def __init__(self, writer: CircuitWriter) -> None:
        self._writer, self._interval = writer, writer.view.clock.interval
        self._own: dict[str, _Own] = {}
        self._patience = self._interval * (2 + 4 * chance.random())

    def note(self, name: str, own: Limiter) -> None:
        now = self._writer.now()
        self._own[name] = _Own(now, own.pooled, own.suspects_trouble, own.limit, own.is_inherited)

    def run(self) -> Iterator[tuple[str, Limit]]:
        """Make the decisions that are due, and give each limit that has begun or ended."""
        writer, now = self._writer, self._writer.now()
        self._own = {name: own for name, own in self._own.items() if now - own.at < _IDLE_SECONDS}
        view, due, calm = writer.view, {}, {}
        for name, own in self._own.items():
            record = LimitRecord.read(view.circuit(name).limit, view.offset)
            if self._is_due(record, own, now):
                due[name] = record
                if not (record.is_urgent or own.suspects_trouble):
                    calm[name] = own.pooled.load.timed
        for name in sorted(calm, key=calm.__getitem__)[:-_CALM_BATCH]:
            del due[name]
        reports = writer.reports(list(due), of_any_closing=True) if due else {}
        for name, record in due.items():
            try:
                after = self._next(name, record, reports[name], now)
            except Exception as error:
                after = LimitRecord(new_mark(), Limit(record.limit.usual), record.workers)
                after = after._replace(decided_at=now)
                log_bug(f"Its limit is dropped: adaptive control of breaker {name!r}", error)
            after = after._replace(keeper=writer.identity.worker, looked_at=now)
            move = Move(view.circuit(name)._replace(limit=codec.write(after, view.offset)))
            if writer.write({name: move}) and bool(after.limit.cause) != bool(record.limit.cause):
                yield name, after.limit

    def _is_due(self, record: LimitRecord, own: _Own, now: float) -> bool:
        has_news = own.suspects_trouble and own.pooled.id == record.id
        if not record.id or (has_news and not record.is_urgent):
            return True
        pace = _CALM_SECONDS if record.limit.usual.is_known else HEARTBEAT_SECONDS + self._interval
        due = record.looked_at + pace
        if record.is_urgent:
            due = max(record.decided_at + _ROUNDS * self._interval, record.looked_at)
        late = now - due - (0 if record.keeper == self._writer.identity.worker else self._patience)
        return late >= 0 or record.looked_at > now + _CALM_SECONDS  # A clock may have stepped back.

    def _next(self, name: str, record: LimitRecord, reports: Reports, now: float) -> LimitRecord:
        own, fleet = self._own[name], self._writer.view.circuit(name)
        calling = [each for each in reports if each.load and not each.gone]
        workers = max(1, sum(now - each.at < 2 * _IDLE_SECONDS for each in calling))
        fresh = record._replace(id=new_mark(), workers=workers, is_watching=False, decided_at=now)
        if record.limit.cause and abs(now - record.looked_at) > FORGOTTEN:
            return fresh._replace(limit=Limit(record.limit.usual))  # Nobody has called meanwhile.
        # One worker decides more often than it could through the store. But a process that ends
        # after one job would only hand on the limit that it was given.
        decides_alone = workers == 1 and not (own.is_inherited and record.limit.cause)
        if not record.limit.usual.calls or decides_alone:
            fresh = fresh._replace(limit=own.limit)
            if decides_alone or not record.id:
                return fresh
        if not fleet.is_closed:
            return fresh._replace(limit=during_outage(record.limit))
        if own.suspects_trouble and not record.is_urgent:
            return fresh._replace(is_watching=True)  # The reports so far are mostly of calm times.
        load, seconds = self._pooled(record, reports, now)
        decided = decide(record.limit, load, seconds, workers)
        is_too_soon = record.is_watching and load.timed < 3 and seconds < 5
        if decided is None or (is_too_soon and not decided.cause):
            return record if record.is_urgent else fresh._replace(is_watching=True)
        return fresh._replace(limit=decided)

    def _pooled(self, record: LimitRecord, reports: Reports, now: float) -> tuple[Load, float]:
        """Add up the calls since the decision, and return the seconds that they cover."""
        offset, load, spans = self._writer.view.offset, Load(), []
        pause = self._interval if record.is_urgent else HEARTBEAT_SECONDS
        for report in reports:
            part = report.load and LoadReport.read(report.load, offset)
            if part and part.id == record.id:
                load.add(part.load)
                # One that has been silent for longer than its pause had had no calls by its last
                # round, which was half a pause ago on average.
                until = report.at if report.at > now - pause else now - pause / 2
                spans.append(until - max(part.since, record.decided_at))
        whole = now - record.decided_at
        return load, max(sum(spans) / len(spans) if spans else whole, whole - 2 * pause, 0.05)
