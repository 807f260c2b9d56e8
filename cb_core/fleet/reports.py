"""What each worker tells the others of a breaker, and how the reports of many jobs are kept few."""

import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from typing import Annotated, Any, NamedTuple, Protocol

from cb_core.circuit.counts import Counts, Window, added, merged_histograms
from cb_core.circuit.machine import State
from cb_core.circuit.policy import Policy
from cb_core.circuit.trip_rules import NO_TALLY, RECENT, Tally
from cb_core.fleet import codec
from cb_core.fleet.codec import NOT_STORED, POLICY, Fields, Form, Latency, Moment
from cb_core.fleet.policies import ServicePolicy
from cb_core.stores.base import Report
from cb_core.util.process import PerProcess, new_id
from cb_core.util.text import clean_name, one_line

HEARTBEAT_SECONDS = 5.0  # Between the reports of a healthy breaker.
# A quiet worker answers a poll too. So one that has been silent for this long, without saying that
# it was going, is taken for dead.
SILENT_SECONDS = 8.0
BUCKETS = (12, 5)  # Of a tally's window and burst. They are few, since every report carries them.
_FEW = 50  # So many reports of one breaker are left as they are.
_SPAN = 5.0  # The jobs that ended within these seconds become one report.


class Identity:
    """Who this worker is in the fleet."""

    def __init__(self, host: str, service: str) -> None:
        self.host, self.service = host, service
        # A process id alone comes round again, above all in containers.
        self._worker = PerProcess(lambda: f"{host}:{os.getpid()}-{new_id()[:6]}")

    @property
    def worker(self) -> str:
        return self._worker.get()

    def sign(self, report: "WorkerReport") -> None:
        report.worker, report.host, report.service = self.worker, self.host, self.service


def keep_for(state: State, rules: Policy) -> float:
    """Return how long a report or a fleet circuit outlives its last write and any cool-down."""
    # Many windows, because a run may be made of failures that are nearly a window apart.
    return max(600.0 if state is State.CLOSED else 3600.0, 10 * rules.window, rules.ramp_up)


def _read_window(rows: list[list[float]], offset: float) -> Window:
    buckets = tuple((began - offset, Counts(*map(int, rest[:3]))) for began, *rest in rows)
    return Window(buckets, added(counts for _, counts in buckets))


def _write_window(window: Window, offset: float) -> list[tuple[float, ...]]:
    return [(round(began + offset, 4), *counts[:3]) for began, counts in window.buckets]


def _moved(pairs: Iterable[Sequence[float]], seconds: float) -> tuple[tuple[float, float], ...]:
    return tuple((round(a + seconds, 4), round(b + seconds, 4)) for a, b, *_ in pairs)


_WINDOW = Form(codec.rows(4), _read_window, _write_window)
_RECENT = Form(codec.rows(2), lambda pairs, offset: _moved(pairs, -offset), _moved)


class _StoredTally(NamedTuple):
    """A `Tally`, with the form of each field."""

    window: Annotated[Window, _WINDOW] = Window()
    burst: Annotated[Window, _WINDOW] = Window()
    run: int = 0
    run_started: Moment = -inf
    recent: Annotated[tuple[tuple[float, float], ...], _RECENT] = ()
    last_success: Moment = -inf
    last_bad: Moment = -inf
    quiet_until: Moment = -inf
    pause: float = 0.0


def _read_tally(fields: Fields, offset: float) -> Tally:
    tally = Tally._make(codec.read(_StoredTally, fields, offset))
    return tally if tally.recent else tally._replace(run=0)


_TALLY = Form(dict[str, Any], _read_tally, lambda t, offset: codec.write(_StoredTally(*t), offset))


@dataclass(slots=True)
class WorkerReport:
    """One breaker's state and recent calls in one worker."""

    name: Annotated[str, NOT_STORED]
    state: State
    worker: Annotated[str, NOT_STORED] = ""
    host: str = ""
    service: str = ""
    at: Moment = -inf
    is_new: bool = False  # The process had only just begun. One that lives on reports again.
    gone: bool = False  # The process has ended, or has been idle for a minute.

    # Its circuit.
    since: Moment = -inf
    retry_at: Moment = -inf
    reason: str = ""
    reset: str = ""  # The last reset that the worker had seen.
    injected: bool = False  # If it is refusing calls, a rehearsal is the cause.
    tally: Annotated[Tally | None, _TALLY] = None  # None: it takes no part in the fleet's verdict.
    last_closing: float = 0.0  # The fleet's, when the tally began.

    # Its calls.
    counts: Counts = Counts()  # noqa: RUF009
    began: Moment = -inf  # When `counts` began.
    latency: Latency = field(default_factory=dict)
    last_success: Moment = -inf
    last_error: str = ""
    last_error_at: Moment = -inf
    run: int = 0  # Failures since its last success,
    run_began: Moment = -inf  # and when the first of them ended.
    slots: int = 0  # Bulkhead slots in use.
    in_flight: int = 0  # Calls that are running,
    overdue: int = 0  # those of them that have run far longer than usual,
    longest_in_flight: float = 0.0  # and the oldest one's seconds.
    is_sparing: bool = False  # Its circuit is not closed, but lets healthy endpoints through.
    blind_spot: str = ""  # Describes a call site whose work the breaker cannot follow.

    # Its policy. A name that is made at run time has no record, so it has `declared` and `sources`.
    options: Annotated[Fields, POLICY] = field(default_factory=dict)  # Given by code and settings.
    allows: frozenset[str] = frozenset()
    declared: Annotated[Fields | None, POLICY] = None
    sources: Mapping[str, str] = field(default_factory=dict)
    group: str = ""  # The group of the client that made its name.
    is_keyed: bool = False  # `group` is the name that `protect` was given with `key`.

    # Its limiter: the share of calls that it lets through now, why, and its evidence.
    admitted: float = 1.0
    limit_reason: str = ""
    is_short_of_workers: bool = False  # That is the reason, and not adaptive control.
    load: Fields = field(default_factory=dict)

    def rate(self, now: float, calls: float) -> float:
        """Turn some of its counts into calls a second."""
        # A worker that has more to tell does so within 5 s.
        return calls / max(self.at - self.began, now - self.began - 5, 1)

    def write(self, offset: float, rules: Policy) -> Report:
        expires = max(self.at, self.retry_at) + keep_for(self.state, rules) + offset
        return Report(self.name, self.worker, codec.dump(codec.write(self, offset)), expires)

    @classmethod
    def read(cls, row: Report, offset: float) -> "WorkerReport":
        name, worker = clean_name(row.name), one_line(str(row.worker))
        report = codec.read(cls, codec.load(row.data), offset, name=name, worker=worker)
        report.admitted = min(report.admitted, 1.0)
        return report


Reports = Sequence[WorkerReport]


class LiveBreaker(Protocol):
    """What the fleet needs of a breaker's state in this process."""

    name: str
    declared: ServicePolicy
    policy: Policy
    news: int  # Grows with each failure, transition and reset, and when a coordinator polls.

    @property
    def made_at_run_time(self) -> bool: ...
    def activity(self) -> int: ...
    def is_busy(self) -> bool: ...
    def watch_calls(self) -> None: ...
    def would_probe(self) -> bool: ...
    def report(self) -> WorkerReport: ...


def read_reports(rows: Iterable[Report], offset: float) -> Iterator[WorkerReport]:
    """Skip damaged ones silently. Reading a status logs them, but each round must not."""
    for row in rows:
        with suppress(ValueError):
            yield WorkerReport.read(row, offset)


def is_calm(row: Report, or_ever: bool) -> bool:
    """Tell whether it is closed with nothing wrong in its window, faster than reading it can."""
    with suppress(ValueError, AttributeError):  # It is damaged.
        fields = codec.load(row.data)
        has_failed = fields.get("counts", {}).keys() & {"failures", "throttled", "over_quota"} or (
            or_ever and fields.get("last_error")
        )
        is_shadow = any(fields.get(key, {}).get("shadow") for key in ("options", "policy"))
        is_unusual = (
            has_failed or is_shadow or fields.keys() & {"blind_spot", "admitted", "overdue"}
        )
        return fields.get("state") == State.CLOSED and not is_unusual
    return False


def compacted(rows: Sequence[Report], policy: Policy, now: float, offset: float) -> list[Report]:
    """Take one breaker's reports, and return what to publish over them.

    Of two workers that do this at once, one may overwrite the other's sum and lose a few jobs, good
    and bad alike.
    """
    if len(rows) <= _FEW:
        return []
    reports = list(read_reports(rows, offset))
    success = max((each.tally or NO_TALLY).last_success for each in reports) if reports else now

    changes: dict[str, Report] = {}
    groups: defaultdict[str, list[WorkerReport]] = defaultdict(list)
    for report in reports:
        own = report.tally or NO_TALLY
        is_old = now - max(report.at, report.retry_at) > policy.window
        # The newest success and later failures define the run of failures, whatever their age.
        is_in_run = own.last_bad > success or own.last_success == success > NO_TALLY.last_success
        if is_old and not is_in_run:
            changes[report.worker] = _expired(report)
        elif report.is_new and now - report.at > SILENT_SECONDS:
            groups[_group(report, offset)].append(report)
    for worker, group in groups.items():
        if len(group) > 1:
            changes.update({report.worker: _expired(report) for report in group})
            changes[worker] = replace(_sum(group), worker=worker).write(offset, policy)
    return list(changes.values())


def _expired(report: WorkerReport) -> Report:
    return Report(report.name, report.worker, "{}", 0)


def _group(report: WorkerReport, offset: float) -> str:
    span, is_alone = int((report.at + offset) // _SPAN), report.tally is None
    alike = (report.service, report.state, report.last_closing, report.reset, is_alone, span)
    return f"{report.host}:jobs-{zlib.crc32(repr(alike).encode()):08x}"


def _sum(reports: Sequence[WorkerReport]) -> WorkerReport:
    newest = max(reports, key=lambda report: report.at)
    failed = max(reports, key=lambda report: report.last_error_at)
    return replace(
        newest,
        gone=True,
        slots=0,
        in_flight=0,
        overdue=0,
        longest_in_flight=0.0,
        counts=added(report.counts for report in reports),
        began=min(report.began for report in reports),
        latency=merged_histograms(report.latency for report in reports),
        last_success=max(report.last_success for report in reports),
        last_error=failed.last_error,
        last_error_at=failed.last_error_at,
        tally=newest.tally and _pooled([report.tally or NO_TALLY for report in reports]),
    )


def _pooled(tallies: Sequence[Tally]) -> Tally:
    """Return one tally for several that cover the same few seconds."""

    def window(windows: Sequence[Window]) -> Window:
        began = [began for each in windows for began, _ in each.buckets]
        total = added(each.total for each in windows)
        return Window(((min(began), total),), total) if began else Window()

    success = max(each.last_success for each in tallies)
    run = sorted(
        (times for each in tallies for times in each.recent if times[1] > success),
        key=lambda times: times[1],
    )
    return Tally(
        window([each.window for each in tallies]),
        window([each.burst for each in tallies]),
        run=len(run) + sum(t.run - len(t.recent) for t in tallies if t.run_started > success),
        run_started=min((started for started, _ in run), default=-inf),
        recent=tuple(run[-RECENT:]),
        last_success=success,
        last_bad=max(each.last_bad for each in tallies),
        quiet_until=max(each.quiet_until for each in tallies),
    )
