"""Undo what a test did to the breakers. What was switched before it began stays."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import inf
from weakref import WeakKeyDictionary, WeakSet

from cb_core import registry as registries
from cb_core.clock import Clock
from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.records import ORDER, RULE, SETTINGS, HistoryEntry
from cb_core.policy import FIELDS
from cb_core.recovery import lot
from cb_core.registry import Registry, all_registries
from cb_core.stores.base import Record, Revision

log = logging.getLogger("breakerboard")

_SIGNED = {"actor": "tests", "reason": "the test has ended"}
_MOST_ACTIONS = 10_000  # In one test.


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
    """One that has not begun undoes all that was ever done."""

    def __init__(self) -> None:
        self._switches: WeakKeyDictionary[Registry, list[Record]] = WeakKeyDictionary()
        self._known: WeakSet[Registry] = WeakSet()
        self._earlier: list[HistoryEntry] = []
        self._parked: list[tuple[lot.Lot, str]] = []
        self._clock: Clock | None = None

    def begin(self, clock: Clock | None = None) -> None:
        for registry in all_registries():
            self._known.add(registry)
            if registry._is_private:
                self._switches[registry] = _switches(registry)
            elif _is_in_use(registry):
                with suppress(StoreError):
                    self._earlier += _own_actions(registry)
        lot.watchers[self] = self._parked
        if clock:
            self._clock = clock
            registries.stand_in_clocks.append(clock)
            for registry, switches in self._switches.items():
                _renew(registry, switches)

    def end(self) -> None:
        lot.watchers.pop(self, None)
        if self._clock:
            registries.stand_in_clocks.pop()
        for registry in all_registries():
            registry._is_left_over |= registry not in self._known
            if _is_in_use(registry):
                try:
                    self._undo(registry)
                except (StoreError, ConfigError) as error:
                    log.warning("What the test did to the breakers may outlast it: %s", error)
                _renew(registry, self._switches.get(registry, []))
            elif registry._worker().clock is self._clock and registry._is_private:
                _renew(registry, self._switches.get(registry, []))

    def _undo(self, registry: Registry) -> None:
        """Take back this process's own writes to stores that outlive it, and no others."""
        worker = registry._worker()
        ids = [id for owner, id in self._parked if owner is worker.lot]
        while ids and not worker.lot.store.joins_transactions:
            worker.lot.ask(lambda store: store.delete(ids[: lot.PAGE]))
            del ids[: lot.PAGE]
        if registry._is_private:
            return
        reports = [cell.report() for cell in list(worker.cells.values())]
        if failed := [r.name for r in reports if r.last_error_at > -inf or r.counts.slow]:
            registry.control.reset(failed, **_SIGNED)
        for entry in _own_actions(registry):
            if entry not in self._earlier:
                _take_back(registry, entry)


def _is_in_use(registry: Registry) -> bool:
    """One that was closed on a store of the user's choice counts as done with."""
    worker = registry._worker()
    if worker.store.blocking:
        return worker.sync.is_running
    return worker.view.pulled_at > -inf or worker.lot.is_open


def _switches(registry: Registry) -> list[Record]:
    records = registry._worker().store.changes(Revision()).records
    return [r._replace(version=0) for r in records if r.kind in (SETTINGS, RULE, ORDER)]


def _own_actions(registry: Registry) -> list[HistoryEntry]:
    entries = registry.control.history(limit=_MOST_ACTIONS, operators_only=True)
    return [entry for entry in entries if entry.worker == registry._worker().publisher.worker]


def _take_back(registry: Registry, entry: HistoryEntry) -> None:
    control = registry.control
    if entry.action in ("force_open", "force_close", "shadow"):
        control.release(entry.name, **_SIGNED)
    elif entry.action in ("tune", "add") and (fields := FIELDS.keys() & entry.details.keys()):
        control.untune(entry.name, *fields, **_SIGNED)
    elif entry.action == "shed" and entry.details["rule"] in [rule.id for rule in control.rules()]:
        control.unshed(entry.details["rule"], **_SIGNED)
    elif entry.action == "stop":
        control.restart(entry.name, **_SIGNED)


def _renew(registry: Registry, switches: Sequence[Record]) -> None:
    registry._renew()
    if switches:
        registry._worker().store.write(switches, [])
