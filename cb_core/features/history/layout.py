"""The history's partitions, and the records in their pages. Times are on the store's clock.

A reader raises `ValueError` for damaged data.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeVar, cast

from cb_core.circuit.counts import Counts, Histogram, add_histogram
from cb_core.features.history.callers import CALLERS, Callers, add_callers
from cb_core.fleet import codec
from cb_core.fleet.codec import NOT_STORED, Amount, Count, Fields, Form, Latency, Number, Signed
from cb_core.fleet.records import FORCED, OPEN, PASSING
from cb_core.stores.base import COMPONENTS, PARKING, QUOTAS, REPLAYERS, Page, Store
from cb_core.util.logs import log
from cb_core.util.text import quoted, scrub

T = TypeVar("T")

DAY = 86400
KEEP = 93 * DAY
SPARK_MINUTES = 30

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
    *(COMPONENTS, PARKING, QUOTAS, REPLAYERS, SUBMISSIONS),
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
CALLER_DAYS = Tier("callers", DAY, 30)


def fetch(
    store: Store, partitions: Collection[str], names: Collection[str]
) -> dict[tuple[str, str], Page]:
    """Return the pages of those names, by partition and name."""
    pages = store.pages(sorted(partitions), sorted(names)) if names else ()
    return {(page.partition, page.name): page for page in pages}


def read_page(page: Page | None, read: Callable[[Fields], T]) -> T:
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


def listed(read: Callable[[Fields], Any]) -> Form:
    """Return the form of a field that holds a tuple of records."""
    return Form(
        list[dict[str, Any]],
        lambda rows, _: tuple(map(read, rows)),
        lambda records, _: [codec.write(each) for each in records],
    )


# Calls.


@dataclass(slots=True)
class Totals:
    counts: Counts = Counts()  # noqa: RUF009
    latency: Latency = field(default_factory=dict)
    first: float = 0.0  # In the totals of all time: when they began.

    def add(self, counts: Counts, durations: Histogram) -> None:
        self.counts = self.counts.plus(counts)
        add_histogram(cast(dict[int, int], self.latency), durations)

    @classmethod
    def read(cls, fields: Fields) -> "Totals":
        return codec.read(cls, fields)


Spark = dict[int, tuple[int, int]]  # Each minute's good and bad calls.


def read_spark(fields: Fields) -> Spark:
    # The bad calls can be below 0: a retry may hide the failure of an earlier minute.
    rows = codec.convert(fields.get("minutes", []), list[tuple[Number, Amount, Signed]])
    return {int(minute): (int(good), int(bad)) for minute, good, bad in rows}


# Failures, grouped by where they come from.


class Origin(NamedTuple):
    type: str
    place: str  # In the code.


class Occurrences(NamedTuple):
    times: int
    first: float
    last: float
    sample: str  # The newest one's description.

    def plus(self, other: "Occurrences") -> "Occurrences":
        newer = self if self.last > other.last else other
        return Occurrences(self.times + other.times, min(self.first, other.first), *newer[2:])


Groups = dict[Origin, Occurrences]

GROUPS = 20  # For each breaker. Past that, those seen longest ago are pooled.
OTHERS = Origin("other failures", "")


def add_failures(groups: Groups, key: Origin, seen: Occurrences) -> None:
    groups[key] = groups[key].plus(seen) if key in groups else seen
    if len(groups.keys() - {OTHERS}) > GROUPS:
        oldest = min(groups.keys() - {OTHERS}, key=lambda key: (groups[key].last, key))
        add_failures(groups, OTHERS, groups.pop(oldest))


def read_failures(fields: Fields) -> Groups:
    return Delta.read(fields).failures


# Stretches of time, such as those for which a circuit was open.

Interval = tuple[float, float]
IntervalsByKind = dict[str, list[Interval]]

INTERVAL_KINDS = (OPEN, FORCED, PASSING)
MOST_INTERVALS = 500  # Of each kind, for each breaker.


def read_intervals(fields: Fields) -> IntervalsByKind:
    tables = {k: codec.convert(fields[k], codec.rows(2)) for k in INTERVAL_KINDS if k in fields}
    return {kind: [(row[0], row[1]) for row in tables.get(kind, ())] for kind in INTERVAL_KINDS}


def join_intervals(spans: Iterable[Interval]) -> list[Interval]:
    """Join those that overlap, so that reporting an interval twice does no harm."""
    result: list[Interval] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        elif end > start:
            result.append((start, end))
    return result


# All of those together, as a worker sends them.

_MINUTES = Form(
    dict[Count, dict[str, Any]],
    lambda minutes, _: {minute: Totals.read(each) for minute, each in minutes.items()},
    lambda minutes, _: {minute: codec.write(each) for minute, each in minutes.items()},
)
_GROUPS = Form(
    list[dict[str, Any]],
    lambda rows, _: {codec.read(Origin, row): codec.read(Occurrences, row) for row in rows},
    lambda groups, _: [codec.write(key) | codec.write(seen) for key, seen in groups.items()],
)


@dataclass(slots=True)
class Delta:
    """What has happened to one breaker and is not folded yet."""

    label: str = ""  # For metrics: its name, or its group's.
    minutes: Annotated[dict[int, Totals], _MINUTES] = field(default_factory=dict)
    failures: Annotated[Groups, _GROUPS] = field(default_factory=dict)
    intervals: Annotated[IntervalsByKind, NOT_STORED] = field(default_factory=dict)
    callers: Annotated[Callers, CALLERS] = field(default_factory=dict)

    def add_calls(self, minute: int, counts: Counts, durations: Histogram) -> None:
        if minute not in self.minutes:
            self.minutes[minute] = Totals()
        self.minutes[minute].add(counts, durations)

    def add_intervals(self, kind: str, more: list[Interval]) -> None:
        if more:
            joined = join_intervals([*self.intervals.get(kind, ()), *more])
            self.intervals[kind] = joined[-MOST_INTERVALS:]

    def add(self, other: "Delta") -> None:
        if other.minutes:  # An operator's process may not know the breaker's group.
            self.label = other.label or self.label
        for minute, totals in other.minutes.items():
            self.add_calls(minute, totals.counts, totals.latency)
        for key, seen in other.failures.items():
            add_failures(self.failures, key, seen)
        for kind, more in other.intervals.items():
            self.add_intervals(kind, more)
        add_callers(self.callers, other.callers.items())

    def write(self) -> Fields:
        return codec.write(self) | self.intervals

    @classmethod
    def read(cls, fields: Fields) -> "Delta":
        return codec.read(cls, fields, intervals=read_intervals(fields))
