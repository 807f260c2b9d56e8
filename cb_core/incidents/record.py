"""An incident as the store keeps it. Times are on the store's clock, and 0 means never."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from cb_core.fleet.documents import INCIDENT
from cb_core.fleet.view import View
from cb_core.stores import json_fields
from cb_core.util.text import clean_name

# How an incident ended.
RECOVERED = "recovered"  # Calls are no longer refused, and one has succeeded.
OVERRIDDEN = "overridden"  # An operator let calls through, and none is known to have succeeded.
NO_CALLS = "no_calls"  # No call has succeeded, since none came or none returned.
SUPERSEDED = "superseded"  # It was a rehearsal, and a real outage began.


class IncidentRecord(NamedTuple):
    id: str
    name: str
    started: float
    cause: str
    last_error: str = ""
    parent: str = ""  # For a key's breaker: the name that `protect` was given.
    injected: bool = False
    openings: int = 0
    last_refusing: float = 0.0  # The latest time at which callers are known to have been refused.
    probe_due: float = 0.0  # While a circuit is open: when its cool-down ends.
    is_fleet: bool = False  # That circuit is the fleet's, and not one worker's.
    outcome: str = RECOVERED  # If it ends with nothing more happening.
    is_forced: bool = False  # An operator's forced opening is in force.
    is_silent: bool = False  # The policy's `alert` was off when it started.
    is_minor: bool = False  # The breaker's name was made at run time, from a host or a key.
    # Failed, refused and fallbacks: those of its first minute that were the previous incident's.
    counted_before: tuple[int, ...] = ()

    # Once it has ended.
    ended: float = 0.0
    confirmed: float = 0.0  # When a worker saw that the quiet had lasted.
    end_id: str = ""  # Tells a worker whose reply was lost that the write was its own.
    failed: int = 0
    refused: int = 0
    fallbacks: int = 0
    last_minute: tuple[int, ...] = ()  # The same three, in the minute in which it ended.

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "IncidentRecord":
        found: dict[str, Any] = {}
        for key, kind in cls.__annotations__.items():
            if kind is str:
                found[key] = json_fields.text(fields, key)
            elif kind is bool:
                found[key] = json_fields.get(fields, key, bool, False)
            elif kind == tuple[int, ...]:
                found[key] = tuple(json_fields.get(fields, key, list, []))
                if [type(each) for each in found[key]] not in ([], [int] * 3):
                    raise ValueError(f"its {key} is of the wrong type")
            else:
                found[key] = kind(json_fields.number(fields, key, 0))
        if not (found["id"].isascii() and found["id"].isalnum() and found["started"]):
            raise ValueError("it has no id or no start")
        return cls(**found)._replace(name=clean_name(found["name"]))


def latest_incidents(view: View) -> dict[str, IncidentRecord]:
    """Return each breaker's latest. A damaged one is skipped, and the next one replaces it."""
    with view.locked():
        documents = [each for (kind, _), each in view.documents.items() if kind == INCIDENT]
    found = {}
    for document in documents:
        with suppress(ValueError):
            incident = IncidentRecord.read(document.content)
            found[incident.name] = incident
    return found
