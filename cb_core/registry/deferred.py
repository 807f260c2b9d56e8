"""A framework's settings, and breakers that are declared before those can be read."""

import re
from collections.abc import Mapping
from inspect import signature
from typing import Any
from weakref import ref

from cb_core.calls.admission import CallSite
from cb_core.calls.options import CallOptions
from cb_core.circuit.declaration import NO_DECLARATION, Declaration
from cb_core.errors import ConfigError
from cb_core.registry import Registry
from cb_core.registry.base import BaseRegistry, configuring
from cb_core.util import values
from cb_core.worker.wiring import Worker

# Each is the argument of `Registry` with the same name in lower case.
SETTINGS = tuple(name.upper() for name in signature(Registry).parameters if name != "clock")
LIKE_OURS = re.compile(r"(?:CIRCUIT_?BREAKERS?|BREAKERBOARD)(?:_(\w+))?")


def read_settings(
    given: Mapping[str, Any], *, prefix: str = "", extra: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return a framework's settings as keyword arguments. An empty one counts as not given."""
    named = values.known_keys(given, [prefix + key for key in (*SETTINGS, *extra)], "setting")
    return {
        key.removeprefix(prefix).lower(): value
        for key, value in named.items()
        if value is not None and not (isinstance(value, str) and not value.strip())
    }


def refuse_misnamed(
    others: Mapping[str, object], extra: tuple[str, ...], in_force: Mapping[str, object], right: str
) -> None:
    """Raise for a name that nothing reads, such as CIRCUIT_BREAKER_STORE. `right` formats the cure.

    `in_force` is what `read_settings` returned. A setting that has the same value is only a
    variable of the project's. A dict with a key that we do not know is another library's.
    """
    for name, value in others.items():
        if not (found := LIKE_OURS.fullmatch(name)):
            continue
        given = {found[1]: value} if found[1] else value
        if not isinstance(given, Mapping):
            continue
        meant = {str(key).upper(): each for key, each in given.items()}
        if meant.keys() <= {*SETTINGS, *extra}:
            for key, each in meant.items():
                if each not in (None, "", in_force.get(key.lower())):
                    raise ConfigError(f"{name} is not read. Set {right.format(key)} instead.")


class DeferredRegistry(BaseRegistry):
    """Remembers declarations and listeners, and gives them to each registry attached to it."""

    def __init__(self) -> None:
        super().__init__()
        self._attached: tuple[ref[Registry], ...] = ()  # Replaced whole, so calls need no lock.

    @property
    def _registries(self) -> list[Registry]:
        return [registry for each in self._attached if (registry := each())]

    def close(self) -> None:
        for registry in self._registries:
            registry.close()

    def _attach(self, registry: Registry) -> None:
        with configuring():
            for function in self._catalog.functions.values():
                registry._prepare_to_park(function.breaker_name)
            for name, declaration in self._declarations.items():
                registry._declare(name, declaration)
            registry._catalog.include(self._catalog)
            table = registry._worker().table
            table.overrides.append(self._overrides)
            if self._overrides:
                table.adopt_settings()
            registry._listeners.add(self._listeners.forward)
            self._attached = tuple(map(ref, {*self._registries, registry}))
            self._forget_fast_paths()

    def _detach(self, registry: Registry) -> None:
        with configuring():
            self._attached = tuple(map(ref, {*self._registries} - {registry}))
            self._forget_fast_paths()

    def _is_fixed(self, worker: Worker) -> bool:
        return [registry._worker() for registry in self._registries] == [worker]

    def _site(self, name: str, options: CallOptions, declaration: Declaration) -> CallSite:
        if options.park:
            for registry in self._registries:
                registry._prepare_to_park(name)
        return super()._site(name, options, declaration)

    def _declare(self, name: str, declaration: Declaration) -> None:
        self._declarations.get(name, NO_DECLARATION).merged(declaration, name)  # It may raise.
        for registry in self._registries:
            registry._declare(name, declaration)
