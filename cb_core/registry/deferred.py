"""Breakers that are declared at import, before a framework can say which registry they use."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from cb_core.config.declaration import NO_DECLARATION, Declaration
from cb_core.registry import Registry
from cb_core.registry.base import BaseRegistry
from cb_core.runtime.worker import Worker
from cb_core.util import values
from cb_core.util.process import locked

# Each is the argument of `Registry` with the same name in lower case.
SETTINGS = (
    "STORE",
    "PARK_STORE",
    "SERVICE",
    "HOST",
    "DEFAULTS",
    "BREAKERS",
    "SYNC_INTERVAL",
    "MAX_STORE_WAIT",
    "MAX_BREAKERS",
)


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


class DeferredRegistry(BaseRegistry):
    """Remembers declarations and listeners, and gives them to each registry attached to it."""

    def __init__(self) -> None:
        super().__init__()
        self._declarations: dict[str, Declaration] = {}
        self._registries: WeakSet[Registry] = WeakSet()

    def close(self) -> None:
        for registry in list(self._registries):
            registry.close()

    def _attach(self, registry: Registry) -> None:
        with locked():
            for name, declaration in self._declarations.items():
                registry._declare(name, declaration)
            registry._catalog.include(self._catalog)
            registry._worker().add_overrides(self._overrides)
            registry._listeners.add(self._listeners.forward)
            self._registries.add(registry)
            self._empty_gates()

    def _detach(self, registry: Registry) -> None:
        with locked():
            self._registries.discard(registry)
            self._empty_gates()

    def _is_fixed(self, worker: Worker) -> bool:
        with locked():
            return [registry._worker() for registry in self._registries] == [worker]

    def _warn_of_mistyped_settings(self, name: str | None = None) -> None:
        with locked():
            registries = list(self._registries)
        for registry in registries:
            registry._warn_of_mistyped_settings(name)

    def _declare(self, name: str, declaration: Declaration) -> None:
        merged = self._declarations.get(name, NO_DECLARATION).merged(declaration, name)
        for registry in self._registries:
            registry._declare(name, declaration)
        self._declarations[name] = merged
