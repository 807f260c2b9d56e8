"""The fleet's limit. One worker, its keeper, pools the workers' reports and applies the rule.

A worker alone sees too few calls to judge, and cannot tell a slow dependency from its own slowness.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from math import inf
from typing import Annotated, NamedTuple

from cb_core.features.adaptive.limit import FEW, Limit, Load, decide
from cb_core.fleet import codec
from cb_core.fleet.circuit_writer import CircuitWriter, Move
from cb_core.fleet.codec import Fields, Moment
from cb_core.fleet.reports import HEARTBEAT_SECONDS, Reports
from cb_core.stores.base import new_mark
from cb_core.util.logs import log_bug
from cb_core.util.process import chance

_CALM_SECONDS = 20.0  # Between looks while nothing is wrong. They only learn what is usual.
_ROUNDS = 1.9  # After so many, each worker has heard of a decision and has reported on it.


class FleetLimit(NamedTuple):
    """It is stored inside the fleet's circuit."""

    step: str = ""  # New at each decision. A worker's load is that of one step.
    limit: Annotated[Limit, codec.nested(Limit)] = Limit()
    is_urgent: bool = False  # There is a suspicion or a limit, so all report in every round.
    keeper: str = ""
    decided_at: Moment = -inf
    looked_at: Moment = -inf

    def is_kept_up(self, now: float) -> bool:
        trusted = HEARTBEAT_SECONDS if self.is_urgent else 3 * _CALM_SECONDS
        return now - self.looked_at < trusted

    @classmethod
    def read(cls, fields: Fields, offset: float) -> "FleetLimit":
        """Damage reads as nothing known, since that only means learning again."""
        with suppress(ValueError):
            record = codec.read(cls, fields, offset)
            if record.step and min(record.limit) >= 0 and record.limit.admitted <= 1:
                return record
        return cls()


def write_load(load: Load, step: str) -> Fields:
    return {"step": step, **codec.write(Load._make(round(each, 6) for each in load))}


def _read_loads(reports: Reports, step: str) -> Iterator[Load]:
    for report in reports:
        if report.load.get("step") == step:
            with suppress(ValueError):
                yield codec.read(Load, report.load)


def _pooled(loads: list[Load], limit: Limit) -> Load:
    """Add up the workers' calls, without those of a worker that is slow by its own fault.

    That is so if it has had more than a few calls, and half of the workers get quick replies.
    """
    called = [load for load in loads if load.calls]
    slow = [load for load in called if limit.is_slow(load.latency)]
    if not limit.at_once and len(slow) <= len(called) / 2:
        loads = [load for load in called if load.calls < FEW or load not in slow]
    return reduce(Load.plus, loads, Load())


class _Caller(NamedTuple):
    """What this worker knew of a breaker when it last reported on it."""

    at: float
    is_suspicious: bool
    usual: float


class Keeper:
    """Sets the fleet's limits, on the sync thread.

    Whoever looked last looks next. Another worker takes over if that is overdue.
    """

    def __init__(self, writer: CircuitWriter) -> None:
        self._writer, self._interval = writer, writer.view.clock.interval
        self._called: dict[str, _Caller] = {}
        self._patience = self._interval * (2 + 4 * chance.random())

    def note(self, name: str, is_suspicious: bool, usual: float) -> None:
        self._called[name] = _Caller(self._writer.now(), is_suspicious, usual)

    def run(self) -> Iterator[tuple[str, Limit]]:
        """Make the decisions that are due, and give each limit that has begun or ended."""
        writer, view, now = self._writer, self._writer.view, self._writer.now()
        due = self._due(now)
        reports = writer.reports(list(due), of_any_closing=True) if due else {}
        for name, before in due.items():
            try:
                after = self._next(before, self._called[name], reports[name], now)
            except Exception as error:
                after = FleetLimit(new_mark(), before.limit.lifted(), decided_at=now)
                log_bug(f"Its limit is dropped: adaptive control of breaker {name!r}", error)
            after = after._replace(keeper=writer.identity.worker, looked_at=now)
            move = Move(view.circuit(name)._replace(limit=codec.write(after, view.offset)))
            has_landed = writer.write({name: move})
            if has_landed and after.limit.is_refusing != before.limit.is_refusing:
                yield name, after.limit

    def _due(self, now: float) -> dict[str, FleetLimit]:
        """Return every urgent one, and one calm one, however many keys this worker calls."""
        view = self._writer.view
        urgent: dict[str, FleetLimit] = {}
        calm: dict[str, FleetLimit] = {}
        for name, caller in list(self._called.items()):
            record = FleetLimit.read(view.circuit(name).limit, view.offset)
            if now - caller.at > _CALM_SECONDS:
                del self._called[name]
            elif caller.is_suspicious and not record.is_urgent and caller.at > record.looked_at:
                urgent[name] = record
            elif self._is_due(record, now):
                (urgent if record.is_urgent else calm)[name] = record
        if calm:
            longest_due = min(calm, key=lambda name: calm[name].looked_at)
            urgent[longest_due] = calm[longest_due]
        return urgent

    def _is_due(self, record: FleetLimit, now: float) -> bool:
        if record.is_urgent:
            due = max(record.decided_at + _ROUNDS * self._interval, record.looked_at)
        else:
            due = record.looked_at + (_CALM_SECONDS if record.limit.usual else HEARTBEAT_SECONDS)
        if record.keeper != self._writer.identity.worker:
            due += self._patience
        return now >= due or record.looked_at > now + _CALM_SECONDS  # A clock may step back.

    def _next(self, record: FleetLimit, own: _Caller, reports: Reports, now: float) -> FleetLimit:
        limit = record.limit if record.is_kept_up(now) else record.limit.lifted()
        if not record.step:
            return FleetLimit(new_mark(), Limit(own.usual), decided_at=now)
        if own.is_suspicious and not record.is_urgent:  # The reports so far are of calm times.
            known = Limit(limit.usual or own.usual)
            return FleetLimit(new_mark(), known, is_urgent=True, decided_at=now)

        load = _pooled(list(_read_loads(reports, record.step)), limit)
        workers = max(sum(not each.gone and now - each.at < _CALM_SECONDS for each in reports), 1)
        # The other workers hear of a step half a round late, and report half a round early.
        unseen = self._interval * (workers - 1) / workers
        seconds = max(now - record.decided_at - unseen, self._interval)
        decided = decide(limit, load, seconds, workers)
        if decided is None and limit == record.limit:
            return record
        decided = decided or limit
        return FleetLimit(new_mark(), decided, is_urgent=decided.latency > 0, decided_at=now)
