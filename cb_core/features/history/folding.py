"""Add the workers' deltas to the history's pages. One worker does it for all, in short turns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from cb_core.features.history import layout
from cb_core.features.history.callers import add_callers
from cb_core.features.history.layout import DELTAS, HEAD, KEEP, TOTALS, Delta, Totals, read_page
from cb_core.fleet import codec
from cb_core.fleet.codec import Fields
from cb_core.stores.base import Page, RecordRefusedError, Store, new_mark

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
    size: int = _DELTAS  # Deltas to read: about as many as the last turn had use for.
    behind: int = 0  # 1 if the last turn left deltas.
    mark: str = ""  # Random, so that no two writes are alike.

    @classmethod
    def read(cls, fields: Fields) -> "FoldState":
        head = codec.read(cls, fields)
        pace = min(max(head.pace, PACE), SLOWEST_PACE)
        return head._replace(pace=pace, size=min(max(head.size, 2), _DELTAS))

    def page(self) -> Page:
        data = codec.dump(codec.write(self._replace(mark=new_mark())))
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
    sent = sorted(store.pages([DELTAS], limit=head.size))
    if not sent:
        return Turn(head.pace, False)
    deltas, taken = _gather(sent, budget)
    has_more = taken < len(sent) or taken == head.size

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
        *_summed(store, deltas, now),
        *_extended(store, deltas, now),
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
    """Add up as many of the pages as the budget allows, and say how many that was."""
    deltas: dict[str, Delta] = {}
    taken = read = 0
    # Adding to a minute that the turn already has is cheap, since it makes no further page.
    while taken < len(sent) and read < 5 * budget and 2 * _size(deltas.values()) < budget:
        found = read_page(sent[taken], _read_deltas)
        for name, delta in found.items():
            deltas.setdefault(name, Delta(name)).add(delta)
        taken, read = taken + 1, read + _size(found.values())
    return deltas, taken


def _size(deltas: Iterable[Delta]) -> int:
    return sum(len(delta.minutes) or 1 for delta in deltas)


def _read_deltas(fields: Fields) -> dict[str, Delta]:
    return {name: Delta.read(codec.convert(each, dict)) for name, each in fields.items()}


def _summed(store: Store, deltas: Mapping[str, Delta], now: float) -> Iterator[Page]:
    """Add each minute's calls to its step in each tier, and to the totals of all time."""
    additions: defaultdict[tuple[str, str, float], list[Totals]] = defaultdict(list)
    for name, delta in deltas.items():
        for minute, totals in delta.minutes.items():
            additions[TOTALS, delta.label, now + KEEP].append(totals)
            for tier in layout.TIERS:
                number = tier.number(60 * minute)
                if tier.expires(number) > now:
                    additions[tier.partition(number), name, tier.expires(number)].append(totals)
    old = layout.fetch(store, {key[0] for key in additions}, {key[1] for key in additions})
    for (partition, name, expires), more in additions.items():
        totals = read_page(old.get((partition, name)), Totals.read)
        for part in more:
            totals.add(part.counts, part.latency)
        if partition == TOTALS:
            totals.first = totals.first or now
        yield Page(partition, name, codec.dump(codec.write(totals)), expires)


def _extended(store: Store, deltas: Mapping[str, Delta], now: float) -> Iterator[Page]:
    """Add to each breaker's sparkline, failures, intervals and callers."""
    days, today = layout.CALLER_DAYS, layout.CALLER_DAYS.number(now)
    for partition, extend, part, expires in (
        (layout.SPARKS, _spark, "minutes", now + KEEP),
        (layout.FAILURES, _failures, "failures", now + KEEP),
        (layout.INTERVALS, _intervals, "intervals", now + KEEP),
        (days.partition(today), _callers, "callers", days.expires(today)),
    ):
        names = [name for name in deltas if getattr(deltas[name], part)]
        old = layout.fetch(store, [partition], names)
        for name in names:
            fields = extend(old.get((partition, name)), deltas[name], now)
            yield Page(partition, name, codec.dump(fields), expires)


def _spark(old: Page | None, delta: Delta, now: float) -> Fields:
    spark = read_page(old, layout.read_spark)
    for minute, totals in delta.minutes.items():
        good, bad = spark.get(minute, (0, 0))
        new = totals.counts  # Not `bad`: a retry that hides a failure may be in a later delta.
        bad += new.failures + new.refused + new.refused_inside + new.throttled - new.hidden
        spark[minute] = (max(0, good + new.good - new.replayed), bad)
    oldest = now // 60 - layout.SPARK_MINUTES
    return {"minutes": [(minute, *calls) for minute, calls in spark.items() if minute > oldest]}


def _failures(old: Page | None, delta: Delta, now: float) -> Fields:
    known = read_page(old, layout.read_failures)
    kept = {key: seen for key, seen in known.items() if seen.last > now - KEEP}
    for key, seen in delta.failures.items():
        layout.add_failures(kept, key, seen)
    return Delta(failures=kept).write()


def _callers(old: Page | None, delta: Delta, now: float) -> Fields:
    callers = read_page(old, Delta.read).callers
    add_callers(callers, delta.callers.items())
    return Delta(callers=callers).write()


def _intervals(old: Page | None, delta: Delta, now: float) -> Fields:
    for kind, known in read_page(old, layout.read_intervals).items():
        delta.add_intervals(kind, [each for each in known if each[1] > now - KEEP])
    return {
        kind: [(round(start, 3), round(end, 3)) for start, end in intervals]
        for kind, intervals in delta.intervals.items()
    }
