"""Keep the calls that have one key in order.

The store keeps a line for each key. Only the first call in a line may run, and a live call joins
the line unless it is empty. A dead or flagged call leaves the line, so it holds back no other.
"""

import json
from collections.abc import Callable
from hashlib import sha256
from itertools import count
from math import inf
from typing import Any

from cb_core.parking import arguments
from cb_core.parking.notes import DEAD, FLAGGED, WAITING, Notes, revised
from cb_core.parking.park_queue import ParkQueue
from cb_core.stores.parking import Row
from cb_core.util.logs import log
from cb_core.util.values import show_duration

MaxAgeOf = Callable[[Row], float | None]

_MOST_CLEARED = 100  # Calls that one caller takes out of its way. Then it joins the line.
_OVERTAKEN = "A later call with its key has gone ahead. Requeueing this one may undo that call."


def order_key(breaker: str, encoded: Any) -> str:
    """Return the stored form of a key, which `arguments.encode` has been applied to."""
    return sha256(json.dumps([breaker, _plain(arguments.decode(encoded))]).encode()).hexdigest()[
        :32
    ]


def _plain(value: Any) -> Any:
    """Make keys that mean the same equal. An id is 7 in one view, and "7" in the next."""
    if isinstance(value, dict):
        value = [(key, value[key]) for key in sorted(value, key=repr)]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    return list(map(_plain, value)) if isinstance(value, list | tuple) else str(value)


def expired(row: Row, max_age: float | None, now: float) -> Row | None:
    """Return the row's next version, which is dead, if it is too old and nobody is running it."""
    notes = Notes.read(row.notes)
    if max_age is None or now - (notes.requeued_at or row.parked_at) <= max_age:
        return None
    if notes.is_held(now):
        return None
    problem = f"It was not delivered within its max_age of {show_duration(max_age)}."
    return revised(row, Notes(notes.errors, notes.attempts, problem=problem), DEAD)


def call_ahead(queue: ParkQueue, key: str, max_age_of: MaxAgeOf, turn: float = inf) -> Row | None:
    """Return the call that one with this turn must wait for. A live call's turn is the last."""
    for cleared in count():
        first = next(iter(queue.ask(lambda store: store.line(key, 1))), None)
        if first is None or first.turn >= turn:
            break
        leaving = _leaving(first, max_age_of, queue.now()) if cleared < _MOST_CLEARED else None
        if leaving is None or not queue.write(leaving._replace(order_key="")):
            return first
        if leaving.state != first.state or leaving.state == FLAGGED:
            message = "Breaker %r: the parked call %s is %s. %s"
            log.error(
                message, first.name, first.id, leaving.state, Notes.read(leaving.notes).problem
            )
    return None


def _leaving(row: Row, max_age_of: MaxAgeOf, now: float) -> Row | None:
    """Return the row's next version, if it is to let the calls behind it pass."""
    if row.state == WAITING:
        return expired(row, max_age_of(row), now)
    notes = Notes.read(row.notes)
    if row.state == FLAGGED:
        notes = notes._replace(is_overtaken=True, problem=f"{notes.problem} {_OVERTAKEN}")
    return revised(row, notes, row.state)
