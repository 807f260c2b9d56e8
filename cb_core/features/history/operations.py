"""Read the history: the availability report, and failures grouped by type and place."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time

from cb_core.circuit.counts import Counts, added
from cb_core.circuit.policy import Policy
from cb_core.errors import StoreError
from cb_core.features.history import Recorder, layout
from cb_core.features.history.availability import Availability, Period, assess
from cb_core.features.history.layout import IntervalsByKind, Totals, read_page
from cb_core.fleet import codec, records
from cb_core.operator.context import Duration, Names, Operator, read_patterns
from cb_core.operator.switches import mode_interval
from cb_core.util import values
from cb_core.util.text import one_line
from cb_core.worker.status import Status, is_an_outage

_MAX_BATCHES = 30  # Of history that one read sends, and then folds.


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """One breaker's failures of one type, from one place in the code."""

    name: str
    type: str
    place: str
    count: int
    first_seen: datetime
    last_seen: datetime
    sample: str


def report(
    operator: Operator,
    name: Names = "*",
    *,
    period: Duration = "30d",
    until: datetime | str | None = None,
) -> list[Availability]:
    """Return each breaker's availability in the period that ends now or at `until`."""
    seconds = values.read("period", period, _period)
    end = values.read("until", until, _moment)
    patterns, worker = read_patterns(name), operator.worker
    catch_up(operator)
    statuses = {status.name: status for status in operator.statuses(patterns)}
    now = worker.store_time()
    span = Period.ending(end, seconds, now)
    counts: defaultdict[str, list[Counts]] = defaultdict(list)
    for page in operator.pages(span.partitions, patterns):
        counts[page.name].append(read_page(page, Totals.read).counts)
    past = {page.name: page for page in operator.pages([layout.INTERVALS], patterns)}

    rows, default = [], Policy(**worker.context.defaults.policy)
    for key in {*statuses, *counts}:
        status, times = statuses.get(key), read_page(past.get(key), layout.read_intervals)
        if status:
            _add_present(operator, status, times, now)
        objective = (status.policy if status else default).objective
        rows.append(assess(one_line(key), span, objective, added(counts[key]), times, now))
    return sorted(rows, key=lambda r: (1 if r.budget_left is None else r.budget_left, r.name))


def failures(operator: Operator, name: Names = "*") -> list[FailureGroup]:
    """Return failures grouped by type and place, the most recently seen first."""
    patterns = read_patterns(name)
    catch_up(operator)
    groups = []
    for page in operator.pages([layout.FAILURES], patterns):
        for key, seen in read_page(page, layout.read_failures).items():
            dates = codec.utc(seen.first), codec.utc(seen.last)
            sample = operator.error_text(seen.sample)
            groups.append(FailureGroup(one_line(page.name), *key, seen.times, *dates, sample))
    return sorted(groups, key=lambda group: (group.last_seen, group.count), reverse=True)


def series(operator: Operator, name: str, partitions: list[str]) -> list[Totals]:
    """Return a breaker's totals in each of these steps."""
    pages = {page.partition: page for page in operator.pages(partitions, [name])}
    return [read_page(pages.get(partition), Totals.read) for partition in partitions]


def catch_up(operator: Operator) -> None:
    """Fold what the workers have sent. A store that cannot be written to can still be read."""
    worker = operator.worker
    with suppress(StoreError):
        for step in (Recorder.of(worker).send, Recorder.of(worker).fold):
            for _ in range(_MAX_BATCHES):
                if not worker.sync.run(step, briefly=True):
                    break


def _add_present(operator: Operator, status: Status, times: IntervalsByKind, now: float) -> None:
    """Add the time open or forced that the history does not hold yet."""
    view = operator.worker.view
    with view.locked():
        fleet, settings = view.circuit(status.name), view.settings_of(status.name)
    if interval := mode_interval(settings, now - view.offset):
        times[interval[0]].append((interval[1] + view.offset, interval[2] + view.offset))
    for kind in times:
        times[kind] += settings.past.get(kind, ())
    if operator.worker.store.shared and status.policy.shared:
        if not (fleet.is_closed or status.policy.shadow):
            times[records.OPEN].append((fleet.circuit.since + view.offset, now))
    elif is_an_outage(status) and status.since:
        times[records.OPEN].append((status.since.timestamp(), now))


def _period(given: object) -> float:
    seconds = values.duration(given)
    if seconds < 120:
        raise ValueError("it is under 2 minutes; write days as 30d, and a month as 30d too")
    return seconds


def _moment(given: object) -> float | None:
    """A date stands for the end of that day."""
    if given in (None, "now"):
        return None
    for kind in (date, datetime):
        with suppress(ValueError):
            given = kind.fromisoformat(given.upper()) if isinstance(given, str) else given
    if isinstance(given, datetime):
        return (given if given.tzinfo else given.replace(tzinfo=UTC)).timestamp()
    if isinstance(given, date):
        return datetime.combine(given, time(), UTC).timestamp() + layout.DAY
    raise ValueError("expected a date or a time such as 2030-01-31 or 2030-01-31T14:00")
