"""What a breaker is doing, put together from its settings and its workers' reports."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from math import inf, isfinite

from cb_core.circuit.counts import Counts, added, merged_histograms, quantile
from cb_core.circuit.machine import State, state_at
from cb_core.circuit.policy import Policy, in_effect, show_field
from cb_core.fleet import policies
from cb_core.fleet.circuits import NO_FLEET, FleetCircuit
from cb_core.fleet.policies import CIRCUIT_FIELDS, ServicePolicy
from cb_core.fleet.records import BREAKER, CIRCUIT, FORCED, SETTINGS, StoreClock
from cb_core.fleet.reports import Reports, WorkerReport
from cb_core.fleet.settings import Mode, Settings
from cb_core.fleet.view import View
from cb_core.worker.context import WorkerContext
from cb_core.worker.state import BreakerState
from cb_core.worker.table import StateTable

_CATCHING_UP = 2.0  # Seconds that a worker is given to hear of the fleet's state.
_LIMIT_TRUSTED = 60.0  # An adaptive limit ends after this long without calls.
_BUSY_TRUSTED = 12.0  # A live worker with a running call reports twice in this many seconds.
_PRESSURE_TRUSTED = 8.0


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
    disagrees: bool  # It refuses calls while the fleet's circuit is closed, or the reverse.
    slots_in_use: int = 0
    calls_per_second: float = 0.0
    error_share: float | None = None
    gone: bool = False  # It has ended or is idle, and no worker of its service has taken over.


@dataclass(frozen=True, slots=True)
class Status:
    name: str
    state: State  # A forced mode's, or the fleet's; with no fleet, the worst among the workers.
    mode: Mode
    reason: str  # Why it is not closed, or the operator's reason for a forced mode.
    since: datetime | None
    retry_after: float | None  # Seconds until the next probe, or until a forced opening ends.
    last_error: str | None
    policy: Policy
    declared: Policy  # The policy without the operator's tuning.
    tuned: tuple[str, ...]  # The fields that an operator set.
    # Who set the mode, why, and the seconds until it ends. Empty unless an operator did.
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
    problem: str | None  # A damaged record, workers that disagree, or calls that it cannot follow.
    stale: bool  # The store is not answering, so this is what the process last knew.
    view_age: float | None  # Seconds since the store last answered, if it ever has.
    slots_in_use: int = 0  # Now, in all the workers counted.
    # Over the policy's window.
    bulkhead_rejections: int = 0  # They are in `rejections` too.
    timeouts: int = 0
    retries: int = 0
    fallbacks: int = 0
    shed: int = 0  # They are in `rejections` too.
    calls_per_second: float = 0.0  # Refused ones included.
    # Seconds, over about the last window in which there were calls.
    p50: float | None = None
    p99: float | None = None
    sources: Mapping[str, str] = field(default_factory=dict)  # Of the fields in `declared`.
    group: str = ""  # Its adapter's, or the name that `protect` was given with `key`.
    consecutive_failures: int = 0  # Since the last success. Across workers, at least this many.
    # While it is closed: the share of calls that rules and limits let through, and why.
    admitted: float = 1.0
    limit_reason: str = ""
    only_rules_limit: bool = False  # It refuses calls only because an operator asked for that.
    injection: str = ""  # The fault that is being rehearsed, in words,
    injection_ends_in: float | None = None  # and the seconds until it ends.
    injected: bool = False  # A rehearsal is why it is not closed.
    # As the workers last reported: the calls that are running, the oldest one's seconds, and
    # how many have run far longer than usual.
    in_flight: int = 0
    longest_in_flight: float | None = None
    overdue: int = 0
    throttled: int = 0  # Calls that got a 429, where that is no failure,
    throttled_share: float = 0.0  # and their share of those that were sent.
    rate_limit_rejections: int = 0  # They are in `rejections` too.
    # With a `rate_limit`: the share of it that the last period used, and the calls a second that it
    # allows. For `auto` these are None while there is no limit, and it may be paused for so long.
    quota_used: float | None = None
    quota_per_second: float | None = None
    quota_paused_for: float | None = None

    @property
    def error_share(self) -> float | None:
        return self.failures / self.calls if self.calls else None

    @property
    def is_throttled(self) -> bool:
        """Tell whether the dependency answers over a twentieth of its calls with a 429."""
        return self.throttled_share > 0.05


def is_an_outage(status: Status) -> bool:
    """Tell whether it refuses calls because of real failures."""
    return status.mode is Mode.AUTO and status.state is not State.CLOSED and not status.injected


def worst_first(status: Status) -> tuple[int, bool, bool, float, str]:
    """A sort key."""
    rank = [State.OPEN, State.HALF_OPEN, State.CLOSED].index(status.state)
    failing = status.failures / (status.calls or 1)
    is_troubled = status.problem or status.overdue or status.is_throttled
    is_well = not (is_troubled or any(worker.disagrees for worker in status.workers))
    return rank, is_well, not status.mode_actor, -failing, status.name


@dataclass(eq=False, repr=False)
class StatusReader:
    """Gathers what a worker knows of a breaker."""

    states: Mapping[str, BreakerState]
    table: StateTable
    context: WorkerContext
    view: View
    describe: Callable[[Status, Reports], Status]  # Adds what features know.

    def own(self, state: BreakerState) -> Status:
        """Return what a call in this process would meet."""
        sync = self.context.sync
        sync.wait()
        with self.context.locked():
            stale = sync.store.shared and not sync.is_fresh
            status = self.of(state.name, [state.report()], stale=stale, own=True)
        state.announce()
        return status

    def of(self, name: str, reports: Reports, *, stale: bool, own: bool = False) -> Status:
        view = self.view
        with self.context.locked():
            problems = (view.damaged.get((kind, name)) for kind in (SETTINGS, BREAKER, CIRCUIT))
            damage = next(filter(None, problems), None)
            declared = self._declared(name, reports, own)
            settings = self.table.settings(name, next((r.group for r in reports if r.is_keyed), ""))
            fleet = (NO_FLEET if own else view.circuit(name)) if view.store.shared else None
        status = _combined(name, declared, settings, fleet, reports, view.clock, damage, stale)
        return self.describe(status, reports)

    def _declared(self, name: str, reports: Reports, own: bool) -> ServicePolicy:
        services = self.view.policies.get(name, {})
        if state := self.states.get(name):
            return state.untuned if own else state.declared.under(policies.combined(services))
        if services:
            return policies.combined(services)
        newest = max(reports, key=lambda report: report.at, default=None)
        if newest and newest.declared is not None:
            return ServicePolicy(newest.declared, newest.sources)
        defaults = self.context.defaults.fields
        return ServicePolicy(defaults, dict.fromkeys(defaults, "defaults"))


def _combined(
    name: str,
    declared: ServicePolicy,
    settings: Settings,
    fleet: FleetCircuit | None,  # None: the store is not shared.
    reports: Reports,
    clock: StoreClock,
    problem: str | None,
    stale: bool,
) -> Status:
    now, offset, pulled_at = clock.now(), clock.offset, clock.pulled_at
    policy = Policy(**in_effect({**declared.fields, **settings.tuning}))
    mode = settings.mode_under(policy, now)
    overridden = settings.mode_at(now) is not Mode.AUTO
    ends_in = settings.until - now if overridden and isfinite(settings.until) else None
    fleet = fleet if policy.shared else None
    current = _current(reports, settings, policy, now)
    if fleet:
        current = _current([_superseded(r, fleet) for r in current], settings, policy, now)

    listed = _without_replaced(current, policy, now)
    tripped = [report for report in listed if report.state is not State.CLOSED]
    is_rehearsed, is_injected = any(report.injected for report in tripped), False
    if mode is Mode.FORCED_OPEN:
        state, reason, since, retry_after = State.OPEN, settings.reason, settings.since, ends_in
    elif mode is Mode.FORCED_CLOSED:
        state, reason, since, retry_after = State.CLOSED, settings.reason, settings.since, None
    elif fleet and not fleet.is_closed:
        shared = fleet.circuit
        state, reason, since = state_at(shared, now), shared.reason, shared.since
        retry_after = max(0.0, shared.retry_at - now)
    elif tripped and (not fleet or len(tripped) == len(listed) or is_rehearsed):
        still_open = [report for report in tripped if _state(report, now) is State.OPEN]
        first = min(still_open or tripped, key=lambda report: report.retry_at)
        state, reason, retry_after = _state(first, now), first.reason, _wait(first, now)
        since = min(report.since for report in tripped)
        is_injected = all(report.injected for report in tripped)
    else:
        state, reason, retry_after = State.CLOSED, "", None
        closed = (report.since for report in current if report.state is State.CLOSED)
        since = max(_forced_opening_ended(settings, offset), max(closed, default=-inf))

    recent = [report for report in current if now - report.at <= policy.window]
    counts = added(report.counts for report in recent)
    durations = merged_histograms(report.latency for report in current)
    errors = [(r.last_error_at, r.last_error) for r in reports if r.reset == settings.reset]
    if fleet and not fleet.is_closed and fleet.last_error:
        errors.append((inf, fleet.last_error))
    is_closed = state is State.CLOSED
    newest = (
        _limiting(current, policy, now) if is_closed and mode is not Mode.FORCED_CLOSED else None
    )
    busy = [r for r in reports if r.in_flight and not r.gone and now - r.at <= _BUSY_TRUSTED]
    if not is_closed and any(r.is_sparing and now - r.at <= _BUSY_TRUSTED for r in current):
        reason += "; endpoints that still succeed are spared" * (mode is not Mode.FORCED_OPEN)
    rehearsal = settings.rehearsal_at(now)
    compared = None if mode in (Mode.FORCED_OPEN, Mode.FORCED_CLOSED) or not fleet else state
    workers = [
        _worker(report, compared, now, policy) for report in sorted(listed, key=lambda r: r.worker)
    ]
    return Status(
        name=name,
        state=state,
        mode=mode,
        reason=reason,
        since=datetime.fromtimestamp(since + offset, UTC) if isfinite(since) else None,
        retry_after=retry_after,
        last_error=max(errors, default=(0, ""))[1] or None,
        policy=policy,
        declared=Policy(**in_effect(declared.fields)),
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
        workers=tuple(workers),
        problem=problem
        or (disagreement(recent, settings.tuning) if fleet else None)
        or next((report.blind_spot for report in recent if report.blind_spot), None),
        stale=stale,
        view_age=now - pulled_at if isfinite(pulled_at) else None,
        slots_in_use=sum(worker.slots_in_use for worker in workers),
        bulkhead_rejections=counts.full,
        timeouts=counts.timeouts,
        retries=counts.retries,
        fallbacks=counts.fallbacks,
        shed=counts.shed,
        throttled=counts.throttled,
        throttled_share=min(1.0, counts.throttled / max(counts.attempts - counts.refused, 1)),
        rate_limit_rejections=counts.over_quota,
        calls_per_second=_calls_per_second(recent, now),
        p50=quantile(durations, 0.5),
        p99=quantile(durations, 0.99),
        sources=dict(declared.sources),
        group=next((report.group for report in reports if report.group), ""),
        consecutive_failures=_run(current),
        admitted=newest.admitted if newest else 1.0,
        limit_reason=newest.limit_reason if newest else "",
        in_flight=sum(report.in_flight for report in busy),
        longest_in_flight=max((report.longest_in_flight for report in busy), default=None),
        overdue=sum(report.overdue for report in busy),
        injected=is_injected,
        injection=str(rehearsal.fault) if rehearsal else "",
        injection_ends_in=rehearsal.until - now
        if rehearsal and isfinite(rehearsal.until)
        else None,
    )


def _limiting(reports: Reports, policy: Policy, now: float) -> WorkerReport | None:
    """Return the report that says how many calls get through a closed circuit, if any does."""
    short = [r for r in reports if r.is_short_of_workers and now - r.at <= _PRESSURE_TRUSTED]
    adaptive = [r for r in reports if not r.is_short_of_workers and now - r.at <= _LIMIT_TRUSTED]
    return max(short or (adaptive if policy.adaptive else []), key=lambda r: r.at, default=None)


def disagreement(reports: Reports, tuned: Collection[str]) -> str | None:
    """Say on which options these workers differ, unless an operator's tuning settles them."""
    said: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
    for report in reports:
        for key, value in report.options.items():
            if key in CIRCUIT_FIELDS and key not in tuned:
                said[key].add((report.service, show_field(key, value)))
    clashes = [
        f"{key} is " + " and ".join(f"{text} in {who}" for who, text in sorted(pairs))
        for key, pairs in sorted(said.items())
        if len({text for _, text in pairs}) > 1
    ]
    if not clashes:
        return None
    return (
        f"Workers declare different policies: {'; '.join(clashes)}. The fleet goes by the one "
        "deployed last. Declare the same in each, or tune the field."
    )


def _has_gone(report: WorkerReport, policy: Policy, now: float) -> bool:
    """A worker says so when it ends. One that is killed only falls silent."""
    return report.gone or now - report.at > policy.window


def _without_replaced(reports: Reports, policy: Policy, now: float) -> list[WorkerReport]:
    """Leave out the workers that have gone, where others of their service carry on."""
    running = {report.service for report in reports if not _has_gone(report, policy, now)}
    return [r for r in reports if not (r.service in running and _has_gone(r, policy, now))]


def _forced_opening_ended(settings: Settings, offset: float) -> float:
    """Return when the last one did, for a breaker that is not forced open now."""
    if settings.mode is Mode.FORCED_OPEN:
        return settings.until
    return max((end - offset for _, end in settings.past.get(FORCED, ())), default=-inf)


def _run(reports: Reports) -> int:
    """Count the failures since the last success. Of a run that spans that, one is certain."""

    def since_a_success(report: WorkerReport) -> int:
        others = (other.last_success for other in reports if other is not report)
        success = max(others, default=-inf)
        return report.run if report.run_began > success else int(report.last_error_at > success)

    return sum(since_a_success(report) for report in reports if report.run)


def _calls_per_second(reports: Reports, now: float) -> float:
    """New processes count as one, since they may be jobs that ran one after another."""
    each = [report for report in reports if not report.is_new]
    if new := [report for report in reports if report.is_new]:
        newest, began = max(new, key=lambda report: report.at), min(r.began for r in new)
        each.append(replace(newest, began=began, counts=added(r.counts for r in new)))
    return sum(report.rate(now, report.counts.attempts) for report in each)


def _superseded(report: WorkerReport, fleet: FleetCircuit) -> WorkerReport:
    """Give a report the fleet's state, if its worker will take that on before its next call."""
    shared = fleet.circuit
    if report.tally is None:
        return report
    if fleet.is_closed:
        is_behind = report.last_closing < fleet.last_closing
    else:
        is_behind = report.state is not State.CLOSED or report.at < fleet.written + _CATCHING_UP
    if not is_behind:
        return report
    retry_at = -inf if fleet.is_closed else shared.retry_at
    return replace(report, state=shared.state, since=shared.since, retry_at=retry_at)


def _current(
    reports: Reports, settings: Settings, policy: Policy, now: float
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


def _worker(report: WorkerReport, fleet: State | None, now: float, policy: Policy) -> WorkerStatus:
    counts = report.counts if now - report.at <= policy.window else Counts()
    return WorkerStatus(
        worker=report.worker,
        host=report.host,
        service=report.service,
        state=_state(report, now),
        retry_after=_wait(report, now),
        last_error=report.last_error or None,
        age=max(0.0, now - report.at),
        disagrees=fleet is not None and (report.state is State.CLOSED) != (fleet is State.CLOSED),
        slots_in_use=report.slots if now - report.at <= _BUSY_TRUSTED else 0,
        calls_per_second=report.rate(now, counts.attempts),
        error_share=counts.failures / counts.calls if counts.calls else None,
        gone=_has_gone(report, policy, now),
    )
