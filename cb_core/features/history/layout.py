"""The history's partitions, and the JSON of their pages. Times are on the store's clock.

A reader raises `ValueError` for damaged data.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from cb_core.circuit.counts import Counts, Histogram, add_histogram
from cb_core.fleet import codec
from cb_core.fleet.records import FORCED, OPEN, PASSING
from cb_core.stores.base import COMPONENTS, PARKING, REPLAYERS, Page
from cb_core.util.logs import log
from cb_core.util.text import quoted, scrub

# Failures, grouped by type and by place in the code.

GROUPS = 20  # For each breaker. Past that, those seen longest ago are pooled.
OTHERS = ("other failures", "")


class Occurrences(NamedTuple):
    times: int
    first: float
    last: float
    sample: str  # The newest one's description.

    def plus(self, other: "Occurrences") -> "Occurrences":
        newer = self if self.last > other.last else other
        return Occurrences(self.times + other.times, min(self.first, other.first), *newer[2:])


Groups = dict[tuple[str, str], Occurrences]  # By type and place.


def add_failures(groups: Groups, key: tuple[str, str], seen: Occurrences) -> None:
    groups[key] = groups[key].plus(seen) if key in groups else seen
    if len(groups.keys() - {OTHERS}) > GROUPS:
        oldest = min(groups.keys() - {OTHERS}, key=lambda key: (groups[key].last, key))
        add_failures(groups, OTHERS, groups.pop(oldest))


def write_failures(groups: Groups) -> list[dict[str, Any]]:
    return [{"type": k[0], "place": k[1], **seen._asdict()} for k, seen in groups.items()]


def read_failures(fields: Mapping[str, Any]) -> Groups:
    groups: Groups = {}
    for row in codec.get(fields, "failures", list, []):
        if not isinstance(row, dict):
            raise ValueError("its failures are of the wrong type")
        times = int(codec.amounts({"times": {"": row.get("times")}}, "times")[""])
        moments = (codec.number(row, key, 0) for key in ("first", "last"))
        seen = Occurrences._make((times, *moments, codec.text(row, "sample")))
        add_failures(groups, (codec.text(row, "type"), codec.text(row, "place")), seen)
    return groups


# Stretches of time, such as those for which a circuit was open.

Interval = tuple[float, float]

INTERVAL_KINDS = (OPEN, FORCED, PASSING)
MOST_INTERVALS = 500  # Of each kind, for each breaker.


def join_intervals(spans: Iterable[Interval]) -> list[Interval]:
    """Join those that overlap, so that reporting an interval twice does no harm."""
    result: list[Interval] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        elif end > start:
            result.append((start, end))
    return result


def without(interval: Interval, holes: Sequence[Interval]) -> list[Interval]:
    """Cut the holes, which must be joined, out of an interval."""
    (start, end), parts = interval, []
    for hole_start, hole_end in holes:
        if hole_start < end and hole_end > start:
            parts.append((start, hole_start))
            start = hole_end
    return join_intervals([*parts, (start, end)])


def seconds_within(spans: Iterable[Interval], since: float, until: float) -> float:
    return sum(
        max(0.0, min(end, until) - max(start, since)) for start, end in join_intervals(spans)
    )


# The history's partitions, and the JSON of their pages. Times are on the store's clock.

T = TypeVar("T")

DAY = 86400
KEEP = 93 * DAY
SPARK_MINUTES = 30
_NO_COUNTS = Counts()

HEAD = "head"  # One page. Whoever replaces it has the turn at folding.
DELTAS = "deltas"  # What workers have sent and nobody has folded,
RECEIPTS = "receipts"  # and the number of each worker's last delta.
SPARKS = "sparks"  # A breaker's last minutes, for its sparkline.
FAILURES = "failures"
INTERVALS = "spells"  # When a breaker was open or forced.
TOTALS = "totals"  # All time, by metrics label.
SUBMISSIONS = "submissions"  # The control room's forms that have been sent.
MIXED = (
    *(HEAD, DELTAS, RECEIPTS, SPARKS, FAILURES, INTERVALS, TOTALS),
    *(COMPONENTS, PARKING, REPLAYERS, SUBMISSIONS),
)


class Tier(NamedTuple):
    """One partition for each step of time, with a page for each breaker that had calls in it."""

    unit: str
    step: int
    steps_kept: int

    def number(self, moment: float) -> int:
        return int(moment // self.step)

    def partition(self, number: int) -> str:
        return f"{self.unit}:{number}"

    def expires(self, number: int) -> float:
        return (number + self.steps_kept + 1) * self.step


MINUTES, HOURS, DAYS = TIERS = Tier("minute", 60, 120), Tier("hour", 3600, 72), Tier("day", DAY, 92)


@dataclass(slots=True)
class Totals:
    counts: Counts = _NO_COUNTS
    latency: dict[int, int] = field(default_factory=dict)

    def add(self, counts: Counts, durations: Histogram) -> None:
        self.counts = self.counts.plus(counts)
        add_histogram(self.latency, durations)

    def write(self) -> dict[str, Any]:
        return {"counts": codec.write_counts(self.counts), "latency": self.latency}

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Totals":
        return cls(codec.read_counts(fields), codec.read_latency(fields))


IntervalsByKind = dict[str, list[Interval]]
Spark = dict[int, tuple[int, int]]  # Each minute's good and bad calls.


def read_intervals(fields: Mapping[str, Any]) -> IntervalsByKind:
    return {kind: [(a, b) for a, b in codec.old_rows(fields, kind, 2)] for kind in INTERVAL_KINDS}


def read_spark(fields: Mapping[str, Any]) -> Spark:
    rows = codec.get(fields, "minutes", list, [])
    try:
        if any(type(n) not in (int, float) for row in rows for n in row):
            raise TypeError
        # The bad calls can be below 0: a retry may hide the failure of an earlier minute.
        if not all(0 <= good < 2**63 and abs(bad) < 2**63 for _, good, bad in rows):
            raise ValueError("its minutes are out of range")
        return {int(minute): (int(good), int(bad)) for minute, good, bad in rows}
    except (TypeError, OverflowError):
        raise ValueError("its minutes are of the wrong type") from None


class Delta:
    """What has happened to one breaker and is not folded yet."""

    def __init__(self, label: str) -> None:
        self.label = label  # For metrics: its name, or its group's.
        self.minutes: defaultdict[int, Totals] = defaultdict(Totals)
        self.failures: Groups = {}
        self.intervals: IntervalsByKind = {}

    def add_intervals(self, kind: str, more: list[Interval]) -> None:
        if more:
            joined = join_intervals([*self.intervals.get(kind, ()), *more])
            self.intervals[kind] = joined[-MOST_INTERVALS:]

    def write(self) -> dict[str, Any]:
        minutes = {minute: totals.write() for minute, totals in self.minutes.items()}
        failures = {"failures": write_failures(self.failures)} if self.failures else {}
        return {"label": self.label, "minutes": minutes, **failures, **self.intervals}

    def merge(self, fields: Mapping[str, Any]) -> None:
        minutes = codec.get(fields, "minutes", dict, {})
        for minute in minutes:
            more = Totals.read(codec.get(minutes, minute, dict, {}))
            self.minutes[codec.index(minute, "minute")].add(more.counts, more.latency)
        if "failures" in fields:
            for key, seen in read_failures(fields).items():
                add_failures(self.failures, key, seen)
        if not fields.keys().isdisjoint(INTERVAL_KINDS):
            for kind, entry in read_intervals(fields).items():
                self.add_intervals(kind, entry)


def read_page(page: Page | None, read: Callable[[Mapping[str, Any]], T]) -> T:
    """Read a page. One that is missing or damaged reads as an empty one."""
    if page is not None:
        try:
            return read(codec.load(page.data))
        except ValueError as error:
            log.error(
                "The history's page %s of %s is damaged: %s. It is skipped.",
                *(quoted(page.name), page.partition, scrub(str(error)).rstrip(".")),
            )
    return read({})
