"""What a breaker is doing, put together from its settings and its workers' reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import reduce
from math import inf, isfinite
from typing import Any

from cb_core.circuit import State
from cb_core.fleet.records import Mode, Settings, WorkerReport
from cb_core.policy import Policy
from cb_core.window import Counts


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """One worker's own circuit, as it last reported."""

    worker: str
    host: str
    service: str
    state: State
    retry_after: float | None
    last_error: str | None
    age: float  # Seconds since the report.


@dataclass(frozen=True, slots=True)
class Status:
    name: str
    state: State  # A forced mode's state, or else the worst among the workers.
    mode: Mode
    reason: str  # Why it is not closed, or the operator's reason for a forced mode.
    since: datetime | None
    retry_after: float | None  # Seconds until the next probe, or until a forced opening ends.
    last_error: str | None
    policy: Policy
    declared: Policy  # The policy without the operator's tuning.
    tuned: tuple[str, ...]  # The fields that an operator set.
    # Who set the mode, why, and the seconds until it ends. Empty in automatic mode.
    mode_actor: str
    mode_reason: str
    mode_ends_in: float | None
    # Over the policy's window.
    calls: int
    failures: int
    slow_calls: int
    rejections: int
    shadow_rejections: int
    mean_latency: float | None
    workers: tuple[WorkerStatus, ...]
    problem: str | None  # Set if its stored record is damaged.


def worst_first(status: Status) -> tuple[int, bool, bool, float, str]:
    """A sort key."""
    rank = [State.OPEN, State.HALF_OPEN, State.CLOSED].index(status.state)
    failing = status.failures / (status.calls or 1)
    return rank, not status.problem, status.mode is Mode.AUTO, -failing, status.name


def combine(
    name: str,
    declared: Mapping[str, Any],
    settings: Settings,
    reports: Sequence[WorkerReport],
    problem: str | None,
    now: float,
    offset: float,
) -> Status:
    policy = Policy(**{**declared, **settings.tuning})
    mode = settings.mode_at(now)
    overridden = mode is not Mode.AUTO
    ends_in = settings.until - now if overridden and isfinite(settings.until) else None
    current = _current(reports, settings, policy, now)

    tripped = [report for report in current if report.state is not State.CLOSED]
    if mode is Mode.FORCED_OPEN:
        state, reason, since, retry_after = State.OPEN, settings.reason, settings.since, ends_in
    elif mode is Mode.FORCED_CLOSED:
        state, reason, since, retry_after = State.CLOSED, settings.reason, settings.since, None
    elif tripped:
        still_open = [report for report in tripped if _state(report, now) is State.OPEN]
        first = min(still_open or tripped, key=lambda report: report.retry_at)
        state, reason, retry_after = _state(first, now), first.reason, _wait(first, now)
        since = min(report.since for report in tripped)
    else:
        state, reason, retry_after = State.CLOSED, "", None
        since = max((report.since for report in current), default=-inf)

    recent = [report.counts for report in current if now - report.at <= policy.window]
    counts = reduce(Counts.plus, recent, Counts())
    errors = [(r.last_error_at, r.last_error) for r in reports if r.reset == settings.reset]
    return Status(
        name=name,
        state=state,
        mode=mode,
        reason=reason,
        since=datetime.fromtimestamp(since + offset, UTC) if isfinite(since) else None,
        retry_after=retry_after,
        last_error=max(errors, default=(0, ""))[1] or None,
        policy=policy,
        declared=Policy(**declared),
        tuned=tuple(sorted(settings.tuning)),
        mode_actor=settings.actor if overridden else "",
        mode_reason=settings.reason if overridden else "",
        mode_ends_in=ends_in,
        calls=counts.calls,
        failures=counts.failures,
        slow_calls=counts.slow,
        rejections=counts.refused,
        shadow_rejections=counts.shadowed,
        mean_latency=max(counts.seconds, 0) / counts.calls if counts.calls else None,
        workers=tuple(_worker(report, now) for report in sorted(current, key=lambda r: r.worker)),
        problem=problem,
    )


def _current(
    reports: Sequence[WorkerReport], settings: Settings, policy: Policy, now: float
) -> list[WorkerReport]:
    """Leave out what idle and dead workers said, where it no longer tells anything."""
    # A worker obeys a reset before its next call, even if it has not heard of it yet.
    reports = [report for report in reports if settings.reset in ("", report.reset)]
    recovered = max((r.last_success for r in reports if r.state is State.CLOSED), default=-inf)

    def matters(report: WorkerReport) -> bool:
        if report.state is State.CLOSED:
            return now - report.at <= policy.window
        # Without calls a worker stays half-open, however long others have been succeeding.
        return now < report.retry_at or recovered < max(report.retry_at, report.at)

    return list(filter(matters, reports))


def _state(report: WorkerReport, now: float) -> State:
    ended = report.state is State.OPEN and now >= report.retry_at
    return State.HALF_OPEN if ended else report.state


def _wait(report: WorkerReport, now: float) -> float | None:
    return None if report.state is State.CLOSED else max(0.0, report.retry_at - now)


def _worker(report: WorkerReport, now: float) -> WorkerStatus:
    return WorkerStatus(
        worker=report.worker,
        host=report.host,
        service=report.service,
        state=_state(report, now),
        retry_after=_wait(report, now),
        last_error=report.last_error or None,
        age=max(0.0, now - report.at),
    )
