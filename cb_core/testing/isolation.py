"""Undo what a test did to the breakers. What was switched before it began stays."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from math import inf
from weakref import WeakKeyDictionary

from cb_core import registry as registries
from cb_core.control import Control
from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.records import ORDER, RULE, SETTINGS, HistoryEntry, Settings
from cb_core.parking import park_queue
from cb_core.registry import Registry, all_registries
from cb_core.runtime.worker import Worker
from cb_core.stores.base import Record, Revision
from cb_core.util.clock import Clock
from cb_core.util.logs import log

_AUDIT = {"actor": "tests", "reason": "the test has ended"}
_MAX_ACTIONS = 10_000  # In one test.
_test_numbers = count()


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
    """Notes the state at `begin`, and restores it at `end`.

    Without `begin`, `end` undoes all that this process did, except parking in a real store.
    """

    def __init__(self) -> None:
        self._switches: WeakKeyDictionary[Registry, list[Record]] = WeakKeyDictionary()
        # For each registry that existed at `begin`, the stored settings overwritten until then.
        self._overwritten: WeakKeyDictionary[Registry, dict[str, Settings]] = WeakKeyDictionary()
        self._earlier_actions: list[HistoryEntry] = []
        self._parked: list[tuple[park_queue.ParkQueue, str]] = []
        self._clock: Clock | None = None

    def begin(self, clock: Clock | None = None) -> None:
        number = next(_test_numbers)
        for registry in all_registries():
            worker = registry._worker()
            self._overwritten[registry], worker.overwritten = worker.overwritten, {}
            registry._recency = min(registry._recency, number)
            if registry._is_private:
                self._switches[registry] = _switches(worker)
            elif _is_in_use(registry):
                with suppress(StoreError):
                    self._earlier_actions += _own_actions(registry.control, worker)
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
            if registry not in self._overwritten:
                registry._recency = -inf  # It belonged to the test.
            worker = registry._worker()
            if is_in_use := _is_in_use(registry):
                try:
                    self._undo(registry, worker)
                except (StoreError, ConfigError) as error:
                    log.warning("What the test did to the breakers may outlast it: %s", error)
            if is_in_use or (worker.clock is self._clock and registry._is_private):
                registry._renew(self._switches.get(registry, []))
            registry._worker().overwritten = self._overwritten.get(registry, {})

    def _undo(self, registry: Registry, worker: Worker) -> None:
        """Undo what this process did to stores that outlive it."""
        self._discard_parked(worker.park_queue)
        if registry._is_private:
            return
        reports = [state.report() for state in list(worker.states.values())]
        if failed := [r.name for r in reports if r.last_error_at > -inf or r.counts.slow]:
            registry.control.reset(failed, **_AUDIT)
        for entry in _own_actions(registry.control, worker):
            if entry not in self._earlier_actions:
                _undo_action(registry.control, entry)
        # Patterns first, since each also changes the names that it matches.
        for name, settings in sorted(worker.overwritten.items(), key=lambda x: "*" not in x[0]):
            registry.control._restore(name, settings, **_AUDIT)

    def _discard_parked(self, parking: park_queue.ParkQueue) -> None:
        ids = [id for owner, id in self._parked if owner is parking]
        try:
            while ids:
                parking.ask(lambda store: store.delete(ids[: park_queue.PAGE]))
                del ids[: park_queue.PAGE]
        except StoreError:
            # The framework blocks its database after a test, once it has undone that test's writes.
            if not parking.store.joins_transactions:
                raise


def _is_in_use(registry: Registry) -> bool:
    """Tell whether it has used its store. One with a real store is unused once closed."""
    worker = registry._worker()
    if worker.store.blocking:
        is_idle = worker.view.pulled_at > -inf and not registry._was_closed
        return worker.sync.is_running or is_idle
    return worker.view.pulled_at > -inf or worker.park_queue.is_open


def _switches(worker: Worker) -> list[Record]:
    records = worker.store.changes(Revision()).records
    return [r._replace(version=0) for r in records if r.kind in (SETTINGS, RULE, ORDER)]


def _own_actions(control: Control, worker: Worker) -> list[HistoryEntry]:
    entries = control.history(limit=_MAX_ACTIONS, operators_only=True)
    return [entry for entry in entries if entry.worker == worker.publisher.worker]


def _undo_action(control: Control, entry: HistoryEntry) -> None:
    if entry.action == "shed" and entry.details["rule"] in [rule.id for rule in control.rules()]:
        control.unshed(entry.details["rule"], **_AUDIT)
    elif entry.action == "inject":
        control.uninject(entry.name, **_AUDIT)
    elif entry.action == "stop":
        control.restart(entry.name, **_AUDIT)
