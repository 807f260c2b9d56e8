"""Add the workers' deltas to the history's pages. One worker does it for all, in short turns."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from cb_core.features.history import layout
from cb_core.features.history.layout import DELTAS, HEAD, KEEP, Delta, Totals, read_page
from cb_core.fleet import codec
from cb_core.stores.base import Page, RecordRefusedError, Store, new_mark

T = TypeVar("T")
Fields = Mapping[str, Any]

PACE = 5.0  # Seconds between a worker's deltas. It grows while the folding cannot keep up,
SLOWEST_PACE = 120.0  # up to this.
_LATE = 60.0  # Deltas that have waited this long show that it cannot.
_PRUNE_SECONDS = 600.0

_DELTAS = 100  # The most that one turn reads.


class FoldState(NamedTuple):
    """The page by which workers take turns."""

    at: float = 0.0  # When the last turn was taken,
    caught_up: float = 0.0  # and when one last left no delta.
    pruned: float = 0.0
    pace: float = PACE
    size: float = _DELTAS  # Deltas to read: about as many as the last turn had use for.
    behind: float = 0  # 1 if the last turn left deltas.

    @classmethod
    def read(cls, fields: Fields) -> "FoldState":
        head = cls._make(codec.number(fields, key, 0) for key in cls._fields)
        pace = min(max(head.pace, PACE), SLOWEST_PACE)
        return head._replace(pace=pace, size=min(max(head.size or _DELTAS, 2), _DELTAS))

    def page(self) -> Page:
        data = codec.dump({**self._asdict(), "mark": new_mark()})
        return Page(HEAD, HEAD, data, self.at + KEEP)


class Turn(NamedTuple):
    pace: float
    has_more: bool


def take_turn(
    store: Store,
    now: float,
    budget: int,
    *,
    unless_within: float = 0.0,
    retries: bool = False,
    takes_over: bool = False,
) -> Turn:
    """Fold deltas for about `budget` minutes of breakers, unless another worker is doing it.

    With `takes_over`, it follows a turn that left deltas at once: that worker may have ended.
    With `retries`, losing the turn to another worker counts as having more to do.
    """
    found = next(iter(store.pages([HEAD])), None)
    head, expected = read_page(found, FoldState.read), found or Page(HEAD, HEAD, None)
    if abs(now - head.at) < unless_within and not (takes_over and head.behind):
        return Turn(head.pace, False)
    if unless_within:
        # Claim the turn first, or all who found it due would each read every delta.
        claim = head._replace(at=now, behind=0).page()
        if not store.write_pages([claim], expected):
            return Turn(head.pace, False)
        expected = claim
    sent = sorted(store.pages([DELTAS], limit=int(head.size)))
    if not sent:
        return Turn(head.pace, False)
    deltas, taken = _gather(sent, budget)
    has_more = taken < len(sent) or taken == int(head.size)

    size = taken + 1 if taken < len(sent) else 2 * head.size
    after = head._replace(at=now, size=size, behind=int(has_more))
    if not has_more or now - head.at > _LATE:
        after = after._replace(caught_up=now, pace=max(PACE, 0.9 * head.pace))
    elif now - head.caught_up > _LATE:
        after = after._replace(caught_up=now, pace=min(SLOWEST_PACE, 2 * head.pace))
    if prunes := abs(now - head.pruned) >= _PRUNE_SECONDS:
        after = after._replace(pruned=now)
    pages = [
        after.page(),
        *_Fold(store, deltas, now).pages(),
        *(Page(DELTAS, page.name, None) for page in sent[:taken]),
    ]
    if not _write_what_fits(store, pages, expected):
        return Turn(head.pace, retries)
    if prunes:
        store.prune_pages(now, layout.MIXED)
    return Turn(after.pace, has_more)


def _write_what_fits(store: Store, pages: Sequence[Page], expected: Page) -> bool:
    """Leave out the breakers whose names the store cannot hold. Their workers have logged that."""
    with suppress(RecordRefusedError):
        return store.write_pages(pages, expected)
    refused = set()
    for name in {page.name for page in pages if not page.name.isascii()}:
        try:
            store.write_pages([Page(layout.RECEIPTS, name, "")])  # It has expired already.
        except RecordRefusedError:
            refused.add(name)
    return store.write_pages([page for page in pages if page.name not in refused], expected)


def _gather(sent: Sequence[Page], budget: int) -> tuple[dict[str, Delta], int]:
    deltas: dict[str, Delta] = {}

    def merge(fields: Fields) -> int:
        count = 0
        for name in fields:
            entry = codec.get(fields, name, dict, {})
            delta = deltas.setdefault(name, Delta(name))
            delta.merge(entry)
            if entry.get("minutes"):  # An operator's process may not know the breaker's group.
                delta.label = codec.text(entry, "label") or name
            count += len(entry.get("minutes", ())) or 1
        return count

    # Adding to a minute that the turn already has is cheap, since it makes no further page.
    taken = read = 0
    while taken < len(sent) and read < 5 * budget:
        if 2 * sum(len(delta.minutes) or 1 for delta in deltas.values()) >= budget:
            break
        read += read_page(sent[taken], merge)
        taken += 1
    return deltas, taken


@dataclass(eq=False, repr=False)
class _Fold:
    """One turn's additions to the stored pages."""

    store: Store
    deltas: Mapping[str, Delta]
    now: float

    def pages(self) -> Iterator[Page]:
        yield from self._steps()
        labels: defaultdict[str, list[Totals]] = defaultdict(list)
        for delta in self.deltas.values():
            if delta.minutes:
                labels[delta.label] += delta.minutes.values()
        names = sorted({*self.deltas, *labels})
        old = self._read([layout.SPARKS, layout.TOTALS], names)
        troubled = [name for name, each in self.deltas.items() if each.failures or each.intervals]
        old |= self._read([layout.FAILURES, layout.INTERVALS], troubled)

        def page(kind: str, name: str, add: Callable[[Page | None, T], Fields], more: T) -> Page:
            fields = add(old.get((kind, name)), more)
            return Page(kind, name, codec.dump(fields), self.now + KEEP)

        for name, delta in self.deltas.items():
            if delta.minutes:
                yield page(layout.SPARKS, name, self._spark, delta)
            if delta.failures:
                yield page(layout.FAILURES, name, self._failures, delta)
            if delta.intervals:
                yield page(layout.INTERVALS, name, self._intervals, delta)
        for label, more in labels.items():
            yield page(layout.TOTALS, label, self._totals, more)

    def _read(self, partitions: list[str], names: list[str]) -> dict[tuple[str, str], Page]:
        return {page[:2]: page for page in self.store.pages(partitions, names)} if names else {}

    def _steps(self) -> Iterator[Page]:
        additions: defaultdict[tuple[str, str, float], list[Totals]] = defaultdict(list)
        for name, delta in self.deltas.items():
            for minute, totals in delta.minutes.items():
                for tier in layout.TIERS:
                    number = tier.number(60 * minute)
                    if tier.expires(number) > self.now:
                        additions[tier.partition(number), name, tier.expires(number)].append(totals)
        old = self._read([*{key[0] for key in additions}], [*{key[1] for key in additions}])
        for (step, name, expires), more in additions.items():
            yield Page(step, name, codec.dump(_sum(old.get((step, name)), more)), expires)

    def _totals(self, old: Page | None, more: Sequence[Totals]) -> Fields:
        first = read_page(old, lambda fields: codec.number(fields, "first", self.now))
        return {**_sum(old, more), "first": first}

    def _spark(self, old: Page | None, delta: Delta) -> Fields:
        spark = read_page(old, layout.read_spark)
        for minute, totals in delta.minutes.items():
            good, bad = spark.get(minute, (0, 0))
            new = totals.counts  # Not `bad`: a retry that hides a failure may be in a later delta.
            bad += new.failures + new.refused + new.refused_inside - new.hidden
            spark[minute] = (max(0, good + new.good - new.replayed), bad)
        oldest = self.now // 60 - layout.SPARK_MINUTES
        return {"minutes": [(minute, *calls) for minute, calls in spark.items() if minute > oldest]}

    def _failures(self, old: Page | None, delta: Delta) -> Fields:
        known = read_page(old, layout.read_failures)
        kept = {key: seen for key, seen in known.items() if seen.last > self.now - KEEP}
        for key, seen in delta.failures.items():
            layout.add_failures(kept, key, seen)
        return {"failures": layout.write_failures(kept)}

    def _intervals(self, old: Page | None, delta: Delta) -> Fields:
        for kind, known in read_page(old, layout.read_intervals).items():
            delta.add_intervals(kind, [each for each in known if each[1] > self.now - KEEP])
        return {
            kind: [(round(start, 3), round(end, 3)) for start, end in delta.intervals.get(kind, ())]
            for kind in layout.INTERVAL_KINDS
        }


def _sum(old: Page | None, more: Sequence[Totals]) -> Fields:
    totals = read_page(old, Totals.read)
    for part in more:
        totals.add(part.counts, part.latency)
    return totals.write()
