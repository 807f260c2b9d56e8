"""The history's partitions, and the JSON of their pages. Times are on the store's clock.

A reader raises `ValueError` for damaged data.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from cb_core.circuit import latency
from cb_core.circuit.latency import Histogram
from cb_core.circuit.window import Counts
from cb_core.history import failure_groups, intervals
from cb_core.stores import json_fields
from cb_core.stores.base import COMPONENTS, PARKING, REPLAYERS, Page
from cb_core.util.logs import log
from cb_core.util.text import quoted, scrub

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
        latency.add(self.latency, durations)

    def write(self) -> dict[str, Any]:
        return {"counts": json_fields.write_counts(self.counts), "latency": self.latency}

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Totals":
        return cls(json_fields.read_counts(fields), json_fields.read_latency(fields))


IntervalsByKind = dict[str, list[intervals.Interval]]
Spark = dict[int, tuple[int, int]]  # Each minute's good and bad calls.


def read_intervals(fields: Mapping[str, Any]) -> IntervalsByKind:
    return {
        kind: [(a, b) for a, b in json_fields.rows(fields, kind, 2)] for kind in intervals.KINDS
    }


def read_spark(fields: Mapping[str, Any]) -> Spark:
    rows = json_fields.get(fields, "minutes", list, [])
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
        self.failures: failure_groups.Groups = {}
        self.intervals: IntervalsByKind = {}

    def add_intervals(self, kind: str, more: list[intervals.Interval]) -> None:
        if more:
            joined = intervals.joined([*self.intervals.get(kind, ()), *more])
            self.intervals[kind] = joined[-intervals.MOST :]

    def write(self) -> dict[str, Any]:
        minutes = {minute: totals.write() for minute, totals in self.minutes.items()}
        failures = {"failures": failure_groups.write(self.failures)} if self.failures else {}
        return {"label": self.label, "minutes": minutes, **failures, **self.intervals}

    def merge(self, fields: Mapping[str, Any]) -> None:
        minutes = json_fields.get(fields, "minutes", dict, {})
        for minute in minutes:
            more = Totals.read(json_fields.get(minutes, minute, dict, {}))
            self.minutes[json_fields.index(minute, "minute")].add(more.counts, more.latency)
        if "failures" in fields:
            for key, seen in failure_groups.read(fields).items():
                failure_groups.add(self.failures, key, seen)
        if not fields.keys().isdisjoint(intervals.KINDS):
            for kind, entry in read_intervals(fields).items():
                self.add_intervals(kind, entry)


def read_page(page: Page | None, read: Callable[[Mapping[str, Any]], T]) -> T:
    """Read a page. One that is missing or damaged reads as an empty one."""
    if page is not None:
        try:
            return read(json_fields.load(page.data))
        except ValueError as error:
            log.error(
                "The history's page %s of %s is damaged: %s. It is skipped.",
                *(quoted(page.name), page.partition, scrub(str(error)).rstrip(".")),
            )
    return read({})
