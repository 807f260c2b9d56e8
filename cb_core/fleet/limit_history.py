"""The history's entries for the start and the end of an adaptive limit."""

from typing import TYPE_CHECKING

from cb_core.fleet.records import journal_entry
from cb_core.stores.base import JournalEntry

if TYPE_CHECKING:
    from cb_core.circuit.adaptive import Limit

LIMITED, UNLIMITED = "limited", "unlimited"


def limit_entry(name: str, new: "Limit", at: float, worker: str, **details: bool) -> JournalEntry:
    action = LIMITED if new.cause else UNLIMITED
    return journal_entry(name, at, action=action, reason=new.reason, worker=worker, details=details)
