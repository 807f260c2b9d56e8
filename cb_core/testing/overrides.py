"""Put breakers in a mode, or give them a fault, for the length of a test."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast
from warnings import warn

from cb_core.config.host_names import covers
from cb_core.control.statuses import Duration, Names, read_patterns
from cb_core.errors import ConfigError
from cb_core.fleet.injection import Fault, Injection
from cb_core.fleet.records import Mode
from cb_core.registry import all_registries
from cb_core.registry.base import BaseRegistry, configuring
from cb_core.runtime.state_table import Override
from cb_core.util import values
from cb_core.util.text import nearest, quoted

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
        injection = Injection(Fault.read(error, latency, share), is_a_tests=True)
        super().__init__(breakers, lambda: Override(read_patterns(name), None, injection))


def _mode(given: object) -> Mode:
    word = re.sub(r"[\s-]+", "_", str(given))
    return _ALIASES.get(word) or values.choice(word, among=list(Mode))


def _apply_overrides() -> None:
    for registry in all_registries():
        registry._worker().table.adopt_settings()
