"""Helpers for your own tests."""

import functools
import inspect
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from math import inf
from typing import Any, Self, TypeVar, cast
from warnings import warn
from weakref import WeakKeyDictionary

from cb_core import registry as registries
from cb_core.control import Control
from cb_core.errors import ConfigError, StoreError
from cb_core.features.parking import Parking, queue
from cb_core.fleet.records import HistoryEntry
from cb_core.fleet.settings import Fault, Mode, Rehearsal, Settings
from cb_core.operator.context import Duration, Names, read_patterns
from cb_core.registry import Registry, all_registries
from cb_core.registry.base import BaseRegistry, configuring
from cb_core.stores.base import Record, Revision
from cb_core.util import values
from cb_core.util.clock import Clock
from cb_core.util.logs import log
from cb_core.util.text import covers, nearest, quoted
from cb_core.worker.table import Override
from cb_core.worker.wiring import Worker

# Time that a test moves.


class FakeClock:
    """A clock that moves only when told to. Pass it as `clock=` to `Registry` or `isolated`."""

    def __init__(self) -> None:
        self._began = float(int(time.time()))
        self._elapsed = 0.0

    def advance(self, seconds: float | str | timedelta) -> None:
        step = values.read("seconds", seconds, lambda value: values.duration(value, zero=True))
        self._elapsed += step

    def sleep(self, seconds: float) -> None:
        """Let a retry's pause take no real time."""
        self._elapsed += seconds

    def monotonic(self) -> float:
        return self._elapsed

    def time(self) -> float:
        return self._began + self._elapsed


# Undo what a test did to the breakers. What was switched before it began stays.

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
        self._parked: list[tuple[queue.ParkQueue, str]] = []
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
        queue.watchers[self] = self._parked
        if clock:
            self._clock = clock
            registries.stand_in_clocks.append(clock)
            for registry, records in self._switches.items():
                registry._renew(records)

    def end(self) -> None:
        queue.watchers.pop(self, None)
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
        self._discard_parked(Parking.of(worker).queue)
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

    def _discard_parked(self, parking: queue.ParkQueue) -> None:
        ids = [id for owner, id in self._parked if owner is parking]
        try:
            while ids:
                parking.ask(lambda store: store.delete(ids[: queue.PAGE]))
                del ids[: queue.PAGE]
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
    return worker.view.pulled_at > -inf or Parking.of(worker).queue.is_open


def _switches(worker: Worker) -> list[Record]:
    records = worker.store.changes(Revision()).records
    kinds = [each.kind for each in worker.view.operators_kinds]
    return [record._replace(version=0) for record in records if record.kind in kinds]


def _own_actions(control: Control, worker: Worker) -> list[HistoryEntry]:
    entries = control.history(limit=_MAX_ACTIONS, operators_only=True)
    return [entry for entry in entries if entry.worker == worker.identity.worker]


def _undo_action(control: Control, entry: HistoryEntry) -> None:
    if entry.action == "shed" and entry.details["rule"] in [rule.id for rule in control.rules()]:
        control.unshed(entry.details["rule"], **_AUDIT)
    elif entry.action == "inject":
        control.uninject(entry.name, **_AUDIT)
    elif entry.action == "stop":
        control.restart(entry.name, **_AUDIT)


# Put breakers in a mode, or give them a fault, for the length of a test.

F = TypeVar("F", bound=Callable[..., Any])

# The names of the commands and of the states are accepted as modes too.
_ALIASES = {
    **dict.fromkeys(("open", "force_open"), Mode.FORCED_OPEN),
    **dict.fromkeys(("closed", "force_close", "force_closed"), Mode.FORCED_CLOSED),
}


class _ForATest:
    """A context manager, or a decorator for a test or a class of tests."""

    def __init__(self, breakers: BaseRegistry, read: Callable[[], Override]) -> None:
        if not isinstance(breakers, BaseRegistry):
            raise ConfigError(
                f"{type(self).__name__} takes your breakers first, then a name; "
                f"not {quoted(breakers)}."
            )
        self._overrides, self._override = breakers._overrides, read()

    def __enter__(self) -> Self:
        with configuring():
            self._overrides.append(self._override)
            _apply_overrides()
        return self

    def __exit__(self, *exception: object) -> None:
        with configuring():
            places = [n for n, each in enumerate(self._overrides) if each is self._override]
            del self._overrides[places[-1]]
            _apply_overrides()
        # From copies, since another thread's call may add a name.
        known = {name for each in all_registries() for name in each._worker().states.copy()}
        for pattern in self._override.patterns:
            is_used = any(covers(pattern, name) for name in known)
            if not is_used and (close := nearest(pattern, known, cutoff=0.8)):
                warn(
                    f"{type(self).__name__}({pattern!r}) held no breaker. Did you mean {close!r}?",
                    stacklevel=2,
                )

    def __call__(self, test: F) -> F:
        if isinstance(test, type):
            for name, method in inspect.getmembers(test, inspect.isfunction):
                if name.startswith("test"):
                    is_static = isinstance(inspect.getattr_static(test, name), staticmethod)
                    setattr(test, name, staticmethod(self(method)) if is_static else self(method))
            return test
        if inspect.isgeneratorfunction(test) or inspect.isasyncgenfunction(test):
            raise ConfigError(
                f"{type(self).__name__} cannot decorate a generator. Use `with` around its yield."
            )

        def overridden(*args: Any, **kwargs: Any) -> Any:
            with self:
                return test(*args, **kwargs)

        async def overridden_async(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await test(*args, **kwargs)

        wrapper = overridden_async if inspect.iscoroutinefunction(test) else overridden
        return cast(F, functools.wraps(test)(wrapper))


class override(_ForATest):
    """Hold breakers in a mode, in this process alone. The store is not written.

    A context manager, or a decorator for a test or a class of tests. `name` may be a pattern.
    """

    def __init__(self, breakers: BaseRegistry, name: Names, mode: Mode | str) -> None:
        super().__init__(
            breakers, lambda: Override(read_patterns(name), values.read("mode", mode, _mode))
        )


class inject(_ForATest):
    """Like `override`, with a fault as `control.inject` takes it. It needs no `allow_injection`."""

    def __init__(
        self,
        breakers: BaseRegistry,
        name: Names,
        *,
        error: str | int | type[Exception] | None = None,
        latency: Duration = None,
        share: float | str = 1,
    ) -> None:
        injection = Rehearsal(Fault.read(error, latency, share), inf, is_a_tests=True)
        super().__init__(breakers, lambda: Override(read_patterns(name), None, injection))


def _mode(given: object) -> Mode:
    word = re.sub(r"[\s-]+", "_", str(given))
    return _ALIASES.get(word) or values.choice(word, among=list(Mode))


def _apply_overrides() -> None:
    for registry in all_registries():
        registry._worker().table.adopt_settings()


# Helpers for your own tests.

__all__ = ["FakeClock", "inject", "isolated", "override"]
