"""`Control` for a page, which knows what the operator saw and what they may see."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from cb_core.control import Control
from cb_core.control.components import ComponentStatus
from cb_core.control.error_texts import withheld
from cb_core.control.incidents import Charted
from cb_core.control.operator import OperatorControl, Overview
from cb_core.control.reports import FailureGroup
from cb_core.control.statuses import ConflictError, Names
from cb_core.fleet.records import HistoryEntry
from cb_core.runtime.status import Status

T = TypeVar("T")


class PageControl(OperatorControl):
    """`seen_at` is the `shown_timestamp` of the page whose form was sent."""

    _is_in_request = True

    def __init__(self, control: Control, seen_at: float, may_see_texts: Callable[[], bool]) -> None:
        super().__init__(control)
        self._seen_timestamp = seen_at
        self._may_see_texts = cache(may_see_texts)
        self.shown_timestamp: float | None = None  # Of the newest change, at the first read.
        self.skipped: list[str] = []  # The parked calls that an action did not suit, and why.

    # Each read that can return an exception's text.

    def statuses(self, name: Names = "*") -> list[Status]:
        return self._permitted(super().statuses(name))

    def overview(self, *, with_errors: bool) -> Overview:
        notable, calm, read = super().overview(with_errors=with_errors)
        return Overview(self._permitted(notable), calm, lambda names: self._permitted(read(names)))

    def history(self, name: str | None = None, **options: Any) -> list[HistoryEntry]:
        return self._permitted(super().history(name, **options))

    def failures(self, name: Names = "*") -> list[FailureGroup]:
        return self._permitted(super().failures(name))

    def components(self, name: Names = "*") -> list[ComponentStatus]:
        return self._permitted(super().components(name))

    def _incidents(self, *args: Any, **options: Any) -> list[Charted]:
        found = super()._incidents(*args, **options)
        incidents = self._permitted([each.incident for each in found])
        return [Charted(each, old.series) for each, old in zip(incidents, found, strict=True)]

    def _permitted(self, rows: list[T]) -> list[T]:
        without_texts = [withheld(row) for row in rows]
        return rows if without_texts == rows or self._may_see_texts() else without_texts

    # What the operator saw.

    def _seen_at(self, name: str) -> float:
        return self._seen_timestamp

    def _require_seen(self, names: Sequence[str], action: str) -> None:
        """Also refuse to replace or end a rehearsal that the operator has not seen."""
        super()._require_seen(names, action)
        if action not in ("inject", "uninject"):
            return
        for name in names:
            settings = self.worker.view.settings_of(name)
            running = settings.injection_at(self.worker.now())
            if not running or settings.timestamp <= self._seen_timestamp:
                continue
            if settings.stored["inject"]["since"] > self._seen_timestamp:
                raise ConflictError(
                    f"Since you looked, {running.actor or 'someone'} has started a rehearsal "
                    f"on {name}: {running.fault}."
                )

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
