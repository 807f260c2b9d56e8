"""The functions and components that a program has declared, by the names that a store knows."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cb_core.calls.admission import CallSite
from cb_core.errors import ConfigError
from cb_core.features.components import Component
from cb_core.features.parking import park

if TYPE_CHECKING:
    from cb_core.features.parking.function import Parkable
    from cb_core.features.parking.records import Payload
    from cb_core.stores.parking import Row


class Catalog:
    def __init__(self) -> None:
        self.functions: ChainMap[tuple[str, str], Parkable] = ChainMap()  # By breaker and name.
        self.components: ChainMap[str, Component[object]] = ChainMap()

    def include(self, other: Catalog) -> None:
        self.functions.maps.append(other.functions)
        self.components.maps.append(other.components)

    def add_function(self, site: CallSite, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return the protected form of a function whose call site has `park`."""
        from cb_core.features.parking.function import Parkable  # It is slow to import.

        new = Parkable(site, fn, self.max_age_of)
        if old := self.functions.get((new.breaker_name, new.name)):
            new.take_over(old)
        self.functions[new.breaker_name, new.name] = new
        return new.wrapper()

    def function_for(self, breaker: str, call: Payload) -> Parkable:
        """Return the function that takes a parked call, or raise `ValueError` with the reason."""
        function = self.functions.get((breaker, call.function)) or self._renamed(breaker, call)
        if function is None:
            raise ValueError(f"the replayer has no function {call.function} with park")
        _check_fit(function, call)
        return function

    def max_age_of(self, row: Row) -> float | None:
        """Return the limit of the call's function, or the default if only others know that."""
        from cb_core.features.parking.records import Payload  # It is slow to import.

        with suppress(ValueError):
            return self.function_for(row.name, Payload.read(row.call)).park.max_age
        return park.max_age

    def _renamed(self, breaker: str, call: Payload) -> Parkable | None:
        """A breaker that is named after its function is renamed with it, so go by the function."""
        # Older calls lack `names_breaker`. A name without a module may be another program's too.
        names_breaker = (
            call.names_breaker
            or breaker == call.function.casefold()
            or breaker.startswith("__main__.")
        )
        if not (names_breaker and "." in call.function):
            return None
        found = [each for each in self.functions.values() if each.name == call.function]
        return found[0] if len(found) == 1 else None

    def add_component(self, new: Component[object]) -> None:
        old = self.components.get(new.name)
        if old and old._plan.place != new._plan.place:
            raise ConfigError(
                f"Component {new.name!r} is declared at {old._plan.place} and at {new._plan.place}."
            )
        self.components[new.name] = new


def _check_fit(function: Parkable, payload: Payload) -> None:
    if payload.positional is None:
        return
    try:
        now = function.positional(payload.args, payload.kwargs)
    except TypeError as error:
        raise ValueError(f"{function.name} has a new signature ({error})") from None
    if now != payload.positional:
        raise ValueError(
            f"{function.name} has a new signature, which would give its arguments to other "
            f"parameters: {', '.join(now)}"
        )
