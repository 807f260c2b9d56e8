"""`Control` for a page, which checks each change against what the operator saw."""

from collections.abc import Callable

from cb_core.control import Control
from cb_core.control.operator import OperatorControl


class PageControl(OperatorControl):
    """`seen_at` gives, for a breaker, rule or component, the `shown_timestamp` of the form sent."""

    def __init__(self, control: Control, seen_at: Callable[[str], float]) -> None:
        super().__init__(control)
        self._find_seen_at = seen_at
        self.shown_timestamp: float | None = None  # Of the newest change, at the first read.
        self.skipped: list[str] = []  # The parked calls that an action did not suit, and why.

    def _seen_at(self, name: str) -> float:
        return self._find_seen_at(name)

    def _note_reading(self) -> None:
        view = self.worker.view
        if self.shown_timestamp is None:
            with view.locked():
                timestamps = [each.timestamp for each in view.settings.values()]
                timestamps += [each.timestamp for each in view.rules.values()]
                timestamps += [each.timestamp for each in view.orders.values()]
            self.shown_timestamp = max([0.0, *timestamps])

    def _unsuitable(self, id: str, problem: str) -> None:
        self.skipped.append(f"{id[:8]} {problem}")  # As much of the id as the list shows.
