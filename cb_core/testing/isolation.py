"""Undo what a test did to the breakers. What was switched before it began stays."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from math import inf
from weakref import WeakKeyDictionary

from cb_core import registry as registries
from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.records import ORDER, RULE, SETTINGS, HistoryEntry, Settings
from cb_core.parking import park_queue
from cb_core.registry import Registry, all_registries
from cb_core.stores.base import Record, Revision
from cb_core.util.clock import Clock

log = logging.getLogger("breakerboard")

_SIGNED = {"actor": "tests", "reason": "the test has ended"}
_MOST_ACTIONS = 10_000  # In one test.
_turns = count()


@contextmanager
def isolated(clock: Clock | None = None) -> Iterator[None]:
    """Give every breaker a fresh start when the block ends.

    With `clock`, the registries in memory that have none of their own start afresh on it meanwhile.
    """
    test = Isolation()
    test.begin(clock)
    try:
        yield
    finally:
        test.end()


class Isolation:
    """One that has not begun undoes all that was ever done, but for parking in a real store."""

    def __init__(self) -> None:
        self._switches: WeakKeyDictionary[Registry, list[Record]] = WeakKeyDictionary()
        # The registries that were there before, and what had been overwritten in them by then.
        self._known: WeakKeyDictionary[Registry, dict[str, Settings]] = WeakKeyDictionary()
        self._earlier: list[HistoryEntry] = []
        self._parked: list[tuple[park_queue.ParkQueue, str]] = []
        self._clock: Clock | None = None

    def begin(self, clock: Clock | None = None) -> None:
        turn = next(_turns)
        for registry in all_registries():
            worker = registry._worker()
            self._known[registry], worker.overwritten = worker.overwritten, {}
            registry._recency = min(registry._recency, turn)
            if registry._is_private:
                self._switches[registry] = _switches(registry)
            elif _is_in_use(registry):
                with suppress(StoreError):
                    self._earlier += _own_actions(registry)
        park_queue.watchers[self] = self._parked
        if clock:
            self._clock = clock
            registries.stand_in_clocks.append(clock)
            for registry, records in self._switches.items():
                registry._renew(records)

    def end(self) -> None:
        park_queue.watchers.pop(self, None)
        if self._clock:
            registries.stand_in_clocks.remove(self._clock)
        for registry in all_registries():
            if registry not in self._known:
                registry._recency = -inf  # It belonged to the test.
            if _is_in_use(registry):
                try:
                    self._undo(registry)
                except (StoreError, ConfigError) as error:
                    log.warning("What the test did to the breakers may outlast it: %s", error)
                registry._renew(self._switches.get(registry, []))
            elif registry._worker().clock is self._clock and registry._is_private:
                registry._renew(self._switches.get(registry, []))
            registry._worker().overwritten = self._known.get(registry, {})

    def _undo(self, registry: Registry) -> None:
        """Take back what this process did to stores that outlive it."""
        worker = registry._worker()
        self._discard_parked(worker.park_queue)
        if registry._is_private:
            return
        reports = [cell.report() for cell in list(worker.states.values())]
        if failed := [r.name for r in reports if r.last_error_at > -inf or r.counts.slow]:
            registry.control.reset(failed, **_SIGNED)
        for entry in _own_actions(registry):
            if entry not in self._earlier:
                _take_back(registry, entry)
        for name, settings in list(worker.overwritten.items()):
            registry.control._restore(name, settings, **_SIGNED)

    def _discard_parked(self, parking: park_queue.ParkQueue) -> None:
        ids = [id for owner, id in self._parked if owner is parking]
        try:
            while ids:
                parking.ask(lambda store: store.delete(ids[: park_queue.PAGE]))
                del ids[: park_queue.PAGE]
        except StoreError:
            # The framework bars its database after a test, once it has undone that test's writes.
            if not parking.store.joins_transactions:
                raise


def _is_in_use(registry: Registry) -> bool:
    """One that was closed on a store of the user's choice counts as done with."""
    worker = registry._worker()
    if worker.store.blocking:
        is_idle = worker.view.pulled_at > -inf and not registry._was_closed
        return worker.sync.is_running or is_idle
    return worker.view.pulled_at > -inf or worker.park_queue.is_open


def _switches(registry: Registry) -> list[Record]:
    records = registry._worker().store.changes(Revision()).records
    return [r._replace(version=0) for r in records if r.kind in (SETTINGS, RULE, ORDER)]


def _own_actions(registry: Registry) -> list[HistoryEntry]:
    entries = registry.control.history(limit=_MOST_ACTIONS, operators_only=True)
    return [entry for entry in entries if entry.worker == registry._worker().publisher.worker]


def _take_back(registry: Registry, entry: HistoryEntry) -> None:
    control = registry.control
    if entry.action == "shed" and entry.details["rule"] in [rule.id for rule in control.rules()]:
        control.unshed(entry.details["rule"], **_SIGNED)
    elif entry.action == "stop":
        control.restart(entry.name, **_SIGNED)
