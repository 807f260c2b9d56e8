"""Add the workers' deltas to the history's pages. One worker does it for all, in short turns."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cb_core.history import failure_groups, intervals
from cb_core.history.account import (
    DELTAS,
    FAILURES,
    HEAD,
    KEEP,
    MIXED,
    RECEIPTS,
    SPARK_MINUTES,
    SPARKS,
    SPELLS,
    TIERS,
    TOTALS,
    Account,
    Totals,
    read_page,
    read_spark,
    read_spells,
)
from cb_core.stores import json_fields
from cb_core.stores.base import Page, RecordRefusedError, Store, new_mark

PACE = 5.0  # Seconds between a worker's deltas. It grows while the folding cannot keep up,
SLOWEST_PACE = 120.0  # up to this.
_LATE = 60.0  # Deltas that have waited this long show that it cannot.
_PRUNE_SECONDS = 600.0

_DELTAS = 100  # The most that one turn reads.


class Head(NamedTuple):
    at: float = 0.0  # When the last turn was taken,
    caught_up: float = 0.0  # and when one last left no delta.
    pruned: float = 0.0
    pace: float = PACE
    size: float = _DELTAS  # Deltas to read: about as many as the last turn had use for.
    behind: float = 0  # 1 if the last turn left deltas.

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Head":
        head = cls._make(json_fields.number(fields, key, 0) for key in cls._fields)
        pace = min(max(head.pace, PACE), SLOWEST_PACE)
        return head._replace(pace=pace, size=min(max(head.size or _DELTAS, 2), _DELTAS))

    def page(self) -> Page:
        return Page(
            HEAD, HEAD, json_fields.dump({**self._asdict(), "mark": new_mark()}), self.at + KEEP
        )


class Turn(NamedTuple):
    pace: float
    has_more: bool


def take_turn(
    store: Store,
    now: float,
    budget: int,
    *,
    unless_within: float = 0.0,
    insists: bool = False,
    helps: bool = False,
) -> Turn:
    """Fold deltas for about `budget` minutes of breakers, unless another worker is doing it.

    With `helps`, it follows a turn that left deltas at once: that worker may have ended.
    """
    found = next(iter(store.pages([HEAD])), None)
    head, expected = read_page(found, Head.read), found or Page(HEAD, HEAD, None)
    if abs(now - head.at) < unless_within and not (helps and head.behind):
        return Turn(head.pace, False)
    if unless_within:
        # Claim the turn first, or all who found it due would each read every delta.
        claim = head._replace(at=now, behind=0).page()
        if not store.write_pages([claim], expected):
            return Turn(head.pace, False)
        expected = claim
    deltas = sorted(store.pages([DELTAS], limit=int(head.size)))
    if not deltas:
        return Turn(head.pace, False)
    accounts, taken = _gather(deltas, budget)
    has_more = taken < len(deltas) or taken == int(head.size)

    after = head._replace(at=now, size=taken + 1 if taken < len(deltas) else 2 * head.size)
    after = after._replace(behind=int(has_more))
    if not has_more or now - head.at > _LATE:
        after = after._replace(caught_up=now, pace=max(PACE, 0.9 * head.pace))
    elif now - head.caught_up > _LATE:
        after = after._replace(caught_up=now, pace=min(SLOWEST_PACE, 2 * head.pace))
    if prunes := abs(now - head.pruned) >= _PRUNE_SECONDS:
        after = after._replace(pruned=now)
    pages = [
        after.page(),
        *_Folder(store, accounts, now).pages(),
        *(Page(DELTAS, delta.name, None) for delta in deltas[:taken]),
    ]
    if not _write_what_fits(store, pages, expected):
        return Turn(head.pace, insists)
    if prunes:
        store.prune_pages(now, MIXED)
    return Turn(after.pace, has_more)


def _write_what_fits(store: Store, pages: Sequence[Page], expected: Page) -> bool:
    """Leave out the breakers whose names the store cannot hold. Their workers have logged that."""
    with suppress(RecordRefusedError):
        return store.write_pages(pages, expected)
    refused = set()
    for name in {page.name for page in pages if not page.name.isascii()}:
        try:
            store.write_pages([Page(RECEIPTS, name, "")])  # It has expired already.
        except RecordRefusedError:
            refused.add(name)
    return store.write_pages([page for page in pages if page.name not in refused], expected)


def _gather(deltas: Sequence[Page], budget: int) -> tuple[dict[str, Account], int]:
    accounts: dict[str, Account] = {}

    def take_in(fields: Mapping[str, Any]) -> int:
        count = 0
        for name in fields:
            told = json_fields.get(fields, name, dict, {})
            account = accounts.setdefault(name, Account(name))
            account.take_in(told)
            if told.get("minutes"):  # An operator's process may not know the breaker's group.
                account.label = json_fields.text(told, "label") or name
            count += len(told.get("minutes", ())) or 1
        return count

    # Adding to a minute that the turn already has is cheap, since it makes no further page.
    taken = read = 0
    while taken < len(deltas) and read < 5 * budget:
        if 2 * sum(len(account.minutes) or 1 for account in accounts.values()) >= budget:
            break
        read += read_page(deltas[taken], take_in)
        taken += 1
    return accounts, taken


class _Folder:
    def __init__(self, store: Store, accounts: Mapping[str, Account], now: float) -> None:
        self._store = store
        self._accounts = accounts
        self._now = now

    def pages(self) -> Iterator[Page]:
        yield from self._steps()
        labels: defaultdict[str, list[Totals]] = defaultdict(list)
        for account in self._accounts.values():
            labels[account.label] += account.minutes.values()
        names = sorted({*self._accounts, *labels})
        old = {page[:2]: page for page in self._store.pages([SPARKS, TOTALS], names)}
        troubled = [name for name, told in self._accounts.items() if told.failures or told.spells]
        if troubled:
            old |= {page[:2]: page for page in self._store.pages([FAILURES, SPELLS], troubled)}
        for name, account in self._accounts.items():
            if account.minutes:
                yield self._page(SPARKS, name, self._spark(old.get((SPARKS, name)), account))
            if account.failures:
                yield self._page(FAILURES, name, self._register(old.get((FAILURES, name)), account))
            if account.spells:
                yield self._page(SPELLS, name, self._spells(old.get((SPELLS, name)), account))
        for label, more in labels.items():
            if more:
                yield self._page(TOTALS, label, self._totals(old.get((TOTALS, label)), more))

    def _page(self, shelf: str, name: str, fields: Mapping[str, Any]) -> Page:
        return Page(shelf, name, json_fields.dump(fields), self._now + KEEP)

    def _steps(self) -> Iterator[Page]:
        additions: defaultdict[tuple[str, str, float], list[Totals]] = defaultdict(list)
        for name, account in self._accounts.items():
            for minute, totals in account.minutes.items():
                for tier in TIERS:
                    number = tier.number(60 * minute)
                    if tier.expires(number) > self._now:
                        additions[tier.shelf(number), name, tier.expires(number)].append(totals)
        shelves, names = [*{key[0] for key in additions}], [*{key[1] for key in additions}]
        old = {page[:2]: page for page in self._store.pages(shelves, names)} if additions else {}
        for (shelf, name, expires), more in additions.items():
            yield Page(shelf, name, json_fields.dump(_sum(old.get((shelf, name)), more)), expires)

    def _totals(self, old: Page | None, more: Sequence[Totals]) -> dict[str, Any]:
        first = read_page(old, lambda fields: json_fields.number(fields, "first", self._now))
        return {**_sum(old, more), "first": first}

    def _spark(self, old: Page | None, account: Account) -> dict[str, Any]:
        spark = read_page(old, read_spark)
        for minute, totals in account.minutes.items():
            good, bad = spark.get(minute, (0, 0))
            counts = totals.counts  # The retry that hides a failure may come in a later delta.
            spark[minute] = (
                good + counts.good,
                bad + counts.failures + counts.refused - counts.hidden,
            )
        oldest = self._now // 60 - SPARK_MINUTES
        return {"minutes": [(minute, *calls) for minute, calls in spark.items() if minute > oldest]}

    def _register(self, old: Page | None, account: Account) -> dict[str, Any]:
        known = read_page(old, failure_groups.read)
        kept = {key: seen for key, seen in known.items() if seen.last > self._now - KEEP}
        for key, seen in account.failures.items():
            failure_groups.add(kept, key, seen)
        return {"failures": failure_groups.write(kept)}

    def _spells(self, old: Page | None, account: Account) -> dict[str, Any]:
        for kind, known in read_page(old, read_spells).items():
            account.add_spells(kind, [spell for spell in known if spell[1] > self._now - KEEP])
        return {
            kind: [(round(start, 3), round(end, 3)) for start, end in account.spells.get(kind, ())]
            for kind in intervals.KINDS
        }


def _sum(old: Page | None, more: Sequence[Totals]) -> dict[str, Any]:
    totals = read_page(old, Totals.read)
    for part in more:
        totals.add(part.counts, part.latency)
    return totals.write()
