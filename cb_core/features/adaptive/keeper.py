"""Set the fleet's adaptive limit from the workers' reports. One worker does it for all.

Whoever wrote the last decision makes the next. Another takes over if that is overdue.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cb_core.features.adaptive.limit import FORGOTTEN, Limit, Load, decide, during_outage
from cb_core.features.adaptive.limiter import Limiter, LimitRecord, LoadReport
from cb_core.fleet import codec
from cb_core.fleet.circuit_writer import CircuitWriter, Move
from cb_core.fleet.reports import HEARTBEAT_SECONDS, Reports
from cb_core.stores.base import new_mark
from cb_core.util.logs import log_bug
from cb_core.util.process import chance

_CALM_SECONDS = 20.0  # Between decisions while nothing is wrong. They only learn what is usual.
_CALM_BATCH = 1  # Such decisions that a worker makes in a round, however many keys it calls.
_IDLE_SECONDS = 30.0  # A worker without calls for this long leaves the deciding to others.
_ROUNDS = 1.9  # After so many, each worker has heard of a decision and has reported on it.


class _Own(NamedTuple):
    """This worker's limiter, when its report was last published."""

    at: float
    pooled: LoadReport
    suspects_trouble: bool
    limit: Limit
    is_inherited: bool


class LimitKeeper:
    """Runs on the sync thread."""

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
                if not (record.is_watching or record.limit.cause or own.suspects_trouble):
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
        is_urgent = record.is_watching or record.limit.cause
        if not record.id or (own.suspects_trouble and own.pooled.id == record.id and not is_urgent):
            return True
        pace = _CALM_SECONDS if record.limit.usual.is_known else HEARTBEAT_SECONDS + self._interval
        due = record.looked_at + pace
        if is_urgent:
            due = max(record.decided_at + _ROUNDS * self._interval, record.looked_at)
        late = now - due - (0 if record.keeper == self._writer.identity.worker else self._patience)
        return late >= 0 or record.looked_at > now + _CALM_SECONDS  # A clock may have stepped back.

    def _next(self, name: str, record: LimitRecord, reports: Reports, now: float) -> LimitRecord:
        own, fleet = self._own[name], self._writer.view.circuit(name)
        calling = [each for each in reports if each.load and not each.gone]
        workers = max(1, sum(now - each.at < 2 * _IDLE_SECONDS for each in calling))
        is_urgent = record.is_watching or bool(record.limit.cause)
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
        if own.suspects_trouble and not is_urgent:
            return fresh._replace(is_watching=True)  # The reports so far are mostly of calm times.
        load, seconds = self._pooled(record, reports, now, is_urgent)
        decided = decide(record.limit, load, seconds, workers)
        if decided is None or (
            record.is_watching and not decided.cause and load.timed < 3 and seconds < 5
        ):
            return record if is_urgent else fresh._replace(is_watching=True)
        return fresh._replace(limit=decided)

    def _pooled(
        self, record: LimitRecord, reports: Reports, now: float, is_urgent: bool
    ) -> tuple[Load, float]:
        """Add up the calls since the decision, and return the seconds that they cover."""
        offset, load, spans = self._writer.view.offset, Load(), []
        pause = self._interval if is_urgent else HEARTBEAT_SECONDS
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
