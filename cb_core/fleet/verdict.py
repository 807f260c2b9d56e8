"""Should the fleet's circuit open? A pure function of the workers' reports."""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from cb_core.circuit import trip_rules
from cb_core.circuit.counts import Counts, added
from cb_core.circuit.machine import State
from cb_core.circuit.policy import Policy
from cb_core.circuit.trip_rules import NO_TALLY, Outcome, Tally
from cb_core.fleet.reports import SILENT_SECONDS, Reports, WorkerReport
from cb_core.util import grouped

_MISSED_CALLS = 10  # Workers have stopped calling when this many of their usual pauses have passed.


class FleetVerdict(NamedTuple):
    reason: str
    last_error: str
    outcome: Outcome  # For the state machine: when the cool-down starts, and how long it must be.


class _Share(NamedTuple):
    """What one worker adds to the pool."""

    report: WorkerReport
    window: Counts
    burst: Counts
    run: int
    run_started: float
    run_ended: float
    demand: int  # Calls and refusals.
    present: bool  # It is alive, so it has a vote.
    tripped: bool


def could_matter(report: WorkerReport, policy: Policy, now: float) -> bool:
    """Tell whether this report could complete a verdict, so that pooling them all is worth it.

    A pooled share needs some worker at that share, and a pooled run some worker inside it.
    """
    tally = report.tally
    if tally is None or tally.last_bad == -inf:
        return False
    window, burst = _totals(tally, policy, now)
    busy = report.counts.calls + report.counts.refused - tally.run >= trip_rules.BUSY_CALLS
    evidence = trip_rules.Evidence(
        tally.run, tally.last_bad - tally.last_success, busy, window, burst
    )
    return report.state is not State.CLOSED or trip_rules.could_add_up(evidence, policy)


def awaited(reports: Reports, policy: Policy, polled_at: float) -> bool:
    """Tell whether a worker that is calling has yet to answer the poll."""
    return any(
        not report.gone and polled_at - policy.window <= report.at < polled_at for report in reports
    )


def decide(
    reports: Reports,
    policy: Policy,
    now: float,
    *,
    hold_until: float = -inf,
    polled_at: float = inf,
    run_until: float = inf,
    jitter_draw: float = 0.0,
) -> FleetVerdict | None:
    """Open if a rule holds on the pool, and still holds without the worst host or worker.

    After a success since `polled_at` there is no run: the answers cannot rule out a later one.
    For the same reason, failures after `run_until` are no part of the run.
    """
    shares = _shares(reports, policy, now, polled_at, run_until)
    held = now < hold_until and policy.failure_threshold == "auto"
    reason = _reason(shares, policy, held)
    if not reason or not all(
        _reason(rest, policy, held) for rest in _without_worst(shares, now, policy.window)
    ):
        return None

    tallies = [share.report.tally or NO_TALLY for share in shares]
    ended = min(now, max(tally.last_bad for tally in tallies))
    ended = now if ended == -inf else ended
    wait = max(tally.quiet_until for tally in tallies) - ended
    # Where workers' circuits opened first, the deadline that their callers were told stands.
    if own := [
        share.report.retry_at - ended for share in shares if share.tripped and not policy.adaptive
    ]:
        longest = policy.reset_timeout * (1 + policy.jitter)
        wait, jitter_draw = max(wait, min(max(own), longest)), 0.0
    newest = max((share.report for share in shares), key=lambda report: report.last_error_at)
    outcome = Outcome(Counts(), ended, ended, wait, jitter_draw, demand(reports, policy, now))
    return FleetVerdict(reason, newest.last_error, outcome)


def demand(reports: Reports, policy: Policy, now: float) -> float:
    """Return the fleet's calls a second over the window, refused ones included."""
    recent = [report.counts for report in reports if now - report.at <= policy.window]
    return sum(each.calls + each.refused + each.shadowed for each in recent) / policy.window


def _totals(tally: Tally, policy: Policy, now: float) -> tuple[Counts, Counts]:
    burst = tally.burst.at(now, trip_rules.burst_span(policy))
    return tally.window.at(now, policy.window).total, burst.total


def _shares(
    reports: Reports, policy: Policy, now: float, polled_at: float, run_until: float
) -> list[_Share]:
    """Return the share of each worker that is calling, or has a failure in the run."""
    tallies = [report.tally or NO_TALLY for report in reports]
    success = max((tally.last_success for tally in tallies), default=-inf)
    runs = [[] if success >= polled_at else _failures_since(success, tally) for tally in tallies]

    # A quiet gap longer than the window ends a run, as a success does.
    first, earliest = inf, now
    for ended, started, _ in sorted((f for run in runs for f in run), reverse=True):
        if earliest - ended > policy.window:
            break
        first, earliest = ended, min(earliest, started)

    shares = []
    for report, tally, failures in zip(reports, tallies, runs, strict=True):
        run = [failure for failure in failures if first <= failure[0] <= run_until]
        window, burst = _totals(tally, policy, now)
        is_recent = now - report.at <= policy.window
        asked = report.counts.calls + report.counts.refused + report.counts.shadowed
        if run or window.calls or (is_recent and asked):
            present = not report.gone and now - report.at <= SILENT_SECONDS
            share = _Share(
                report,
                window,
                burst,
                run=sum(count for _, _, count in run),
                run_started=max(success, min((started for _, started, _ in run), default=inf)),
                run_ended=max((ended for ended, _, _ in run), default=-inf),
                demand=asked if is_recent else 0,
                present=present,
                # Without calls a circuit stays half-open, which says nothing any more.
                tripped=present and now <= report.retry_at + SILENT_SECONDS,
            )
            shares.append(share)
    return shares


def _failures_since(success: float, tally: Tally) -> list[tuple[float, float, int]]:
    """Return when each ended and started, and how many it stands for."""
    own = tally.last_success == success  # Then the order is known, even within one clock tick.
    found = [(ended, started, 1) for started, ended in tally.recent if own or ended > success]
    untimed = tally.run - len(tally.recent)
    if untimed > 0 and len(found) == len(tally.recent):
        is_after = own or tally.run_started > success
        found.append((found[0][0], tally.run_started, untimed if is_after else 0))
    return found


def _reason(shares: Sequence[_Share], policy: Policy, held: bool) -> str | None:
    if not shares:
        return None
    run, asked = sum(share.run for share in shares), sum(share.demand for share in shares)
    busy = asked - run >= trip_rules.BUSY_CALLS
    if busy and held:
        return None
    evidence = trip_rules.Evidence(
        run,
        max(share.run_ended for share in shares) - min(share.run_started for share in shares),
        busy,
        window=added(share.window for share in shares),
        burst=added(share.burst for share in shares),
    )
    if reason := trip_rules.reason_to_open(evidence, policy):
        return reason

    # A worker whose circuit opens stops adding evidence, so in a brownout the pool may never
    # fill. The workers' circuits then vote, by number and by traffic.
    voters = [share for share in shares if share.present]
    tripped = [share for share in voters if share.tripped]
    traffic = sum(share.demand if share.tripped else -share.demand for share in voters)
    if 2 * len(tripped) <= len(voters) or traffic <= 0:
        return None
    if len(voters) == 1:
        return tripped[0].report.reason
    return f"{len(tripped)} of {len(voters)} workers opened their own circuits"


def _without_worst(shares: Sequence[_Share], now: float, window: float) -> list[list[_Share]]:
    """Return the pool without its worst host, or worker, unless that leaves nobody who is calling.

    Each rule has its own idea of the worst, so there may be several such pools.
    """
    one_host = len({share.report.host for share in shares}) == 1
    groups = grouped(shares, lambda share: share.report.worker if one_host else share.report.host)
    # The runs of a cron job are one caller, and nobody is left whom it could hurt.
    has_ended = one_host and all(share.report.gone for share in shares)
    if has_ended and sum(bool(share.run) for share in shares) > 1:
        return []

    def bad(counts: Sequence[Counts]) -> int:
        return sum(each.failures + each.slow for each in counts)

    def rate(counts: Sequence[Counts]) -> float:
        return bad(counts) / (sum(each.calls for each in counts) + 1)

    measures: list[Callable[[list[_Share]], float]] = [
        lambda group: sum(share.run for share in group),
        lambda group: sum(share.demand for share in group if share.tripped),
        lambda group: bad([share.window for share in group]),
        lambda group: rate([share.window for share in group]),
        lambda group: bad([share.burst for share in group]),
        lambda group: rate([share.burst for share in group]),
    ]
    scores = [max((measure(group), key) for key, group in groups.items()) for measure in measures]
    pools = {
        worst: [share for key, group in groups.items() if key != worst for share in group]
        for worst in {key for score, key in scores if score}
    }
    return [pool for worst, pool in pools.items() if _is_calling(pool, groups[worst], now, window)]


def _is_calling(pool: Sequence[_Share], worst: Sequence[_Share], now: float, window: float) -> bool:
    """Tell whether these workers could show that the fault lies with the worst one alone."""
    if not any(share.present or share.report.gone or share.report.is_new for share in pool):
        return False
    tallies = [share.report.tally or NO_TALLY for share in pool]
    began = min(
        (s.report.tally.run_started for s in worst if s.run and s.report.tally), default=inf
    )
    if any(share.tripped for share in pool) or any(t.last_success > began for t in tallies):
        return True
    last, calls = max(t.last_call for t in tallies), sum(share.window.calls for share in pool)
    first = min(
        (b for t in tallies for b, _ in t.window.buckets if now - b <= window), default=last
    )
    # Together they may have a rhythm that none has alone, as the runs of a cron job do.
    rhythms = [(last, (last - first) / (calls - 1) if calls > 1 else 0)]
    rhythms += [(t.last_call, t.pause) for t in tallies if now - t.last_call <= window]
    return any(now - at <= max(SILENT_SECONDS, _MISSED_CALLS * pause) for at, pause in rhythms)
