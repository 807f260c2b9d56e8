"""Take exceptions' texts out of what an operator is shown. They may hold customers' data."""

from dataclasses import replace
from typing import Any, TypeVar, cast

from cb_core.circuit.descriptions import without_text
from cb_core.control.components import ComponentStatus, ComponentWorker
from cb_core.control.incidents import Incident
from cb_core.control.reports import FailureGroup
from cb_core.fleet.records import HistoryEntry
from cb_core.runtime.status import Status, WorkerStatus

T = TypeVar("T")


def withheld(shown: T) -> T:
    """Return a copy in which each error is described without its text."""
    changes: dict[str, Any] = {}
    if isinstance(shown, Status | ComponentStatus):
        changes["workers"] = tuple(map(withheld, shown.workers))
    if isinstance(shown, Status | WorkerStatus | ComponentWorker | Incident) and shown.last_error:
        changes["last_error"] = without_text(shown.last_error)
    if isinstance(shown, FailureGroup):
        changes["sample"] = without_text(shown.sample)
    if isinstance(shown, HistoryEntry) and (last_error := shown.details.get("last_error")):
        changes["details"] = {**shown.details, "last_error": without_text(str(last_error))}
    return cast(T, replace(cast(Any, shown), **changes)) if changes else shown
