"""The functions that a program has given `park`, by the names that a store knows."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cb_core.calls.admission import CallSite
from cb_core.features.parking import park

if TYPE_CHECKING:
    from cb_core.features.parking.parkable import Parkable
    from cb_core.features.parking.records import Payload
    from cb_core.stores.parking import Row


class Functions(ChainMap[tuple[str, str], "Parkable"]):
    """By breaker and name."""

    def add(self, site: CallSite, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return the protected form of a function whose call site has `park`."""
        from cb_core.features.parking.parkable import Parkable  # It is slow to import.

        new = Parkable(site, fn, self.max_age_of)
        if old := self.get((new.breaker_name, new.name)):
            new.take_over(old)
        self[new.breaker_name, new.name] = new
        return new.wrapper()

    def find(self, breaker: str, call: Payload) -> Parkable | None:
        return self.get((breaker, call.function)) or self._renamed(breaker, call)

    def function_for(self, breaker: str, call: Payload) -> Parkable:
        """Return the function that takes a parked call, or raise `ValueError` with the reason."""
        if (function := self.find(breaker, call)) is None:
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
        found = [each for each in self.values() if each.name == call.function]
        return found[0] if len(found) == 1 else None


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
