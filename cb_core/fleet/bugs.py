"""Tell a bug from a fault of the store, and keep it from stopping other work."""

from collections.abc import Callable
from traceback import walk_tb
from typing import Any

from cb_core.circuit.libraries import is_abort
from cb_core.errors import StoreError
from cb_core.stores.base import Store
from cb_core.util.logs import log_bug


def is_store_fault(error: BaseException) -> bool:
    """Tell whether a store raised it. Its type cannot tell, since each driver has its own."""
    callers = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
    return isinstance(error, StoreError) or any(issubclass(type(each), Store) for each in callers)


class BugTrap:
    """A `with` block that a bug cannot leave. The store's faults pass through."""

    def __init__(self, culprit: str) -> None:
        self._culprit = culprit
        self._logged: set[object] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        return isinstance(error, Exception) and self.log_if_bug(error)

    def around(self, function: Callable[..., None]) -> Callable[..., None]:
        def trapped(*args: Any) -> None:
            with self:
                function(*args)

        return trapped

    def log_if_bug(self, error: Exception) -> bool:
        """Tell whether it is a bug. Each is logged once, since every round would repeat it."""
        if is_store_fault(error) or is_abort(error):
            return False
        *_, (frame, line) = walk_tb(error.__traceback__)
        if (bug := (type(error), frame.f_code, line)) not in self._logged:
            self._logged.add(bug)
            log_bug(f"A bug in Breakerboard: {self._culprit}", error)
        return True
