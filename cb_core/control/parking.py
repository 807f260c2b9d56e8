"""See, replay, requeue and discard parked calls."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import groupby, islice
from math import inf
from typing import Any, TypeVar

from cb_core.control.statuses import (
    Duration,
    Names,
    Statuses,
    by_name,
    matching,
    read_patterns,
    signature,
    stored_reports,
)
from cb_core.errors import ConfigError, StoreError
from cb_core.events import SettingsChanged
from cb_core.fleet import records
from cb_core.parking.park_queue import PAGE
from cb_core.parking.parked import (
    DEAD,
    FLAGGED,
    STATES,
    WAITING,
    Backlog,
    Notes,
    ParkedCall,
    revised,
)
from cb_core.replay.replayer import Pace, Replayed, Replayer
from cb_core.stores.parking import ParkStore, Pile, Row
from cb_core.util import values
from cb_core.util.text import quoted

log = logging.getLogger("breakerboard")

Ids = str | Iterable[str] | None
Named = TypeVar("Named", Pile, Row)

RATE = 100.0
_AUDITED_IDS = 10


class Parking(Statuses):
    def backlog(self, name: Names | None = None) -> list[Backlog]:
        """Sum up the parked calls of each breaker that has any."""
        now, piles = self._find().store_time(), sorted(self._piles(name))
        return [Backlog.of(list(own), now) for _, own in groupby(piles, lambda pile: pile.name)]

    def parked(
        self,
        name: Names | None = None,
        *,
        ids: Ids = None,
        state: str | None = None,
        limit: int | None = None,
    ) -> list[ParkedCall]:
        """Return parked calls, dead ones too, in the order of delivery."""
        most = None if limit is None else values.read("limit", limit, values.count)
        rows = self._chosen(name, ids, _states(state or "all"), is_strict=False)
        return list(map(ParkedCall.read, islice(rows, most)))

    def replay(
        self,
        name: Names | None = None,
        *,
        ids: Ids = None,
        rate: float | str | None = RATE,
        limit: int | None = None,
        duration: Duration = None,
        actor: str = "",
        reason: str = "",
    ) -> Replayed:
        """Try each call that is waiting now once, at up to `rate` calls a second."""
        with closing(asyncio.Runner()) as runner:
            return self._replay(runner, name, ids, rate, limit, duration, actor, reason)

    def requeue(
        self, name: Names | None = None, *, ids: Ids = None, actor: str = "", reason: str = ""
    ) -> int:
        """Give dead and flagged calls a fresh start, and return how many."""
        lot = self._find().park_queue

        def requeue(rows: Sequence[Row], store: ParkStore) -> int:
            notes = [Notes(old.errors, old.attempts) for old in (Notes.read(r.notes) for r in rows)]
            pairs = zip(rows, notes, strict=True)
            return store.replace([revised(r, new, WAITING, lot.back(r.id)) for r, new in pairs])

        return self._act("requeue", requeue, name, ids, (DEAD, FLAGGED), actor, reason)

    def discard(
        self,
        name: Names | None = None,
        *,
        ids: Ids = None,
        state: str | None = None,
        actor: str = "",
        reason: str = "",
    ) -> int:
        """Delete calls for good, and return how many. Give their `ids`, or a `state`."""
        if ids is None and state is None:
            raise ConfigError("Say which calls to discard: their ids, or a state such as dead.")

        def discard(rows: Sequence[Row], store: ParkStore) -> int:
            return store.delete([row.id for row in rows])

        return self._act("discard", discard, name, ids, _states(state or "all"), actor, reason)

    def _own_backlog(self) -> list[Backlog]:
        """For a summary of other things. A program that parks nothing is spared the query."""
        with suppress(StoreError):
            return self.backlog() if self._catalog.functions else []
        return []

    def _piles(self, name: Names | None, states: Sequence[str] = STATES) -> list[Pile]:
        patterns, worker = read_patterns("*" if name is None else name), self._find()
        worker.sync.wait()  # For the store's time.
        piles = worker.park_queue.ask(lambda store: store.piles())
        return [pile for pile in piles if pile.state in states and matching(patterns, [pile.name])]

    def _chosen(
        self, name: Names | None, ids: Ids, states: Sequence[str], *, is_strict: bool = True
    ) -> Iterator[Row]:
        """With `is_strict`, an id that does not fit is an error."""
        lot = self._find().park_queue
        if ids is None:
            return lot.walk(self._piles(name, states))
        patterns, rows = read_patterns("*" if name is None else name), []
        for id in _read_ids(ids):
            row = lot.ask(partial(_get, id))
            if row is None or not matching(patterns, [row.name]):
                problem = "is not parked" + ("" if row is None else " under that name")
            elif row.state not in states:
                problem = f"is {row.state}, not {' or '.join(states)}"
            else:
                rows.append(row)
                continue
            if is_strict:
                raise ConfigError(f"The call {id} {problem}.")
        return iter(sorted(rows, key=lambda row: row.place))

    def _act(
        self,
        action: str,
        change: Callable[[Sequence[Row], ParkStore], int],
        name: Names | None,
        ids: Ids,
        states: Sequence[str],
        actor: str,
        reason: str,
    ) -> int:
        """The audit comes first, so that no call goes without a trace."""
        lot, signed = self._find().park_queue, signature(actor, reason)
        details: dict[str, dict[str, Any]] = {}
        if ids is None:
            piles = self._piles(name, states)
            rows = lot.walk(piles)
            for pile in piles:
                details.setdefault(pile.name, {"calls": 0})["calls"] += pile.size
        else:
            rows = iter(found := list(self._chosen(name, ids, states)))
            for row in found:
                own = details.setdefault(row.name, {"calls": 0, "ids": []})
                own.update(calls=own["calls"] + 1, ids=[*own["ids"], row.id][:_AUDITED_IDS])
        self._audit(action, details, *signed, is_kept=True)
        done = 0
        while page := list(islice(rows, PAGE)):
            done += lot.ask(partial(change, page))
        return done

    def _audit(
        self,
        action: str,
        details: Mapping[str, Mapping[str, Any]],
        actor: str,
        reason: str,
        *,
        is_kept: bool,
    ) -> None:
        worker = self._find()
        said = {"action": action, "actor": actor, "reason": reason}

        def write() -> None:
            now, by = worker.store_time(), worker.publisher.worker
            entries = [
                records.journal_entry(name, now, **said, worker=by, details=own)
                for name, own in details.items()
            ]
            worker.store.publish([], [entry._replace(audit=is_kept) for entry in entries])

        if details:
            worker.sync.run(write, briefly=action == "replay")
        for name, own in details.items():
            log.info("Breaker %r: %s of %d parked call(s) by %s", name, action, own["calls"], actor)
            worker.listeners.emit(SettingsChanged(name, action, actor, reason, own))

    def _replay(
        self,
        runner: asyncio.Runner,
        name: Names | None,
        ids: Ids,
        rate: object,
        limit: object,
        duration: Duration,
        actor: str,
        reason: str,
        watching: Callable[[], bool] | None = None,
        pace: Pace | None = None,
    ) -> Replayed:
        """`watching` tells whether a replayer that keeps running should go on."""
        worker, signed = self._find(), signature(actor, reason)
        per_second = values.read("rate", rate, _rate)
        most = inf if limit is None else values.read("limit", limit, values.count)
        until = worker.now() + (values.read("duration", duration, values.duration_or_off) or inf)
        if worker.park_queue.ask(lambda store: store.is_in_transaction()):
            raise ConfigError(
                "Replay cannot run inside a transaction on the parked calls' database: a rollback "
                "would bring back calls that were delivered. Call it outside atomic()."
            )
        piles = self._piles(name, (WAITING, FLAGGED))
        back = max((pile.last_place for pile in piles), default="")

        def is_over() -> bool:
            is_spent = replayer.tried.total() >= most or worker.now() >= until
            return is_spent or (watching is not None and not watching())

        replayer: Replayer = Replayer(
            worker=worker,
            catalog=self._catalog,
            last_success=self._last_success,
            has_callers=self._has_callers,
            runner=runner,
            rate=per_second,
            back=back,
            until=until,
            is_over=is_over,
            pace=pace or Pace(),
            lets_calls_rest=watching is not None,
            is_by_id=ids is not None,
        )
        rows: dict[str, Iterable[Row]]
        if ids is None:
            rows = {
                key: worker.park_queue.walk(own, replayer.is_wanted)
                for key, own in _by_breaker(piles).items()
            }
        else:
            rows = dict(_by_breaker(self._chosen(name, ids, (WAITING, FLAGGED))))
        if ids is not None or (actor and not watching):  # A person may have mended the cause.
            for key in rows:
                worker.park_queue.backoffs[key].forget_failures()

        try:
            if piles:
                replayer.run(rows)
        finally:
            details = {key: {"calls": count} for key, count in replayer.tried.items() if count}
            try:
                # A replay that no person asked for is pruned in time, like a transition.
                self._audit("replay", details, *signed, is_kept=bool(actor) and not watching)
            except StoreError as error:
                log.warning("Cannot add a replay to the history. %s", error)
        result = replayer.result
        if replayer.tried or result.dead:
            piles = self._piles(name, (WAITING, FLAGGED))
        result.left = sum(pile.size for pile in piles)
        return result

    def _shortest_pause(self, since: float) -> float:
        """Return the time left of the shortest pause that was on in the last `since` seconds."""
        worker = self._find()
        left = [
            each.paused_until - worker.now() for each in list(worker.park_queue.backoffs.values())
        ]
        return min((max(seconds, 0) for seconds in left if seconds > -since), default=inf)

    def _has_callers(self, name: str) -> bool:
        with suppress(StoreError):
            status = self.status(name)
            return bool(status and status.rejections)
        return False

    def _last_success(self, name: str) -> float:
        worker = self._find()
        stored: Sequence[Any] = ()
        with suppress(StoreError):
            if not worker.sync.is_cut_off:
                stored = worker.sync.run(lambda: stored_reports(worker, [name]), briefly=True)
        reports = by_name(worker, stored, [name])[name]
        return max((report.last_success for report in reports), default=-inf) + worker.view.offset


def _by_breaker(items: Iterable[Named]) -> dict[str, list[Named]]:
    found: dict[str, list[Named]] = {}
    for item in items:
        found.setdefault(item.name, []).append(item)
    return found


def _get(id: str, store: ParkStore) -> Row | None:
    return store.get(id)


def _states(given: object) -> Sequence[str]:
    state = values.read("state", given, partial(values.choice, among=[*STATES, "all"]))
    return STATES if state == "all" else [state]


def _rate(given: object) -> float | None:
    if values.is_off(given):
        return None
    amount = re.sub(r"\s*/\s*s$", "", given) if isinstance(given, str) else given
    rate = values.number(amount, "calls a second, such as 20 or 0.5, or off")
    if rate < 0.001:
        raise ValueError("it must be at least 0.001; off lifts the limit")
    return rate


def _read_ids(given: str | Iterable[str]) -> list[str]:
    texts = given.replace(",", " ").split() if isinstance(given, str) else given
    ids = [str(text).strip().lower().replace("-", "") for text in texts]
    for id in ids:
        if not re.fullmatch("[0-9a-f]{32}", id):
            raise ConfigError(f"Invalid id {quoted(id)}: expected 32 hexadecimal digits.")
    return list(dict.fromkeys(ids))
