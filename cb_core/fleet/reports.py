"""A worker's tally as evidence for the fleet: its form in a report, and pooling several."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from cb_core.circuit.counts import Window, added, merged_histograms
from cb_core.circuit.policy import Policy
from cb_core.circuit.trip_rules import NO_TALLY, RECENT, Tally
from cb_core.fleet.records import WorkerReport, read_reports
from cb_core.fleet.verdict import SILENT_SECONDS
from cb_core.stores.base import Report


def pooled_tallies(tallies: Sequence[Tally]) -> Tally:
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


# Keep a breaker's reports few, when each job is a process that leaves one behind.
# Workers may do this at the same time. Then one may overwrite the other's sum and lose a few jobs,
# good and bad alike.

_FEW = 50  # So many reports are left as they are.
_SPAN = 5.0  # The jobs that ended within these seconds become one report.


def compacted(rows: Sequence[Report], policy: Policy, now: float, offset: float) -> list[Report]:
    """Take one breaker's reports, and return what to publish over them."""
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
        counts=added(report.counts for report in reports),
        began=min(report.began for report in reports),
        latency=merged_histograms(report.latency for report in reports),
        last_success=max(report.last_success for report in reports),
        last_error=failed.last_error,
        last_error_at=failed.last_error_at,
        tally=newest.tally and pooled_tallies([report.tally or NO_TALLY for report in reports]),
    )
