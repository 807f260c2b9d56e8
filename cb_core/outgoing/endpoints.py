"""Which of a host's endpoints have lately succeeded. One that answers 500 is not the whole host.

While statuses have opened a circuit, it spares those endpoints until they fail too. If several in a
row do, the whole host is failing after all, and none is spared until some request succeeds.

Only hashes are kept, in a table of fixed size: the scoreboard's where there is one, so that workers
learn together. Of two racing writes, either may stand.
"""

import re
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from cb_core.calls.permit import CallPermit
from cb_core.guards.worker_share import serving
from cb_core.outgoing.request import Request
from cb_core.util.text import key_of
from cb_core.worker.state import BreakerState

_ID = re.compile(r"(?<=/)(?!v\d+(?:/|$))[^/\d]*\d[^/]*")  # A segment with a digit, unless it is v2.
_LONGEST_PATH = 300
_LATELY = 600.0  # Seconds.
_HOST_CREDIT = 5  # Spared requests that may fail in a row.
_PLACES = 256  # For each breaker, in a process without a scoreboard.
_CHOICES = 8  # A key is in one of so many places.


@dataclass(slots=True)
class _Place:
    """Holds an endpoint, or a whole breaker. The scoreboard's places have the same fields."""

    key: int = 0
    credit: int = 0  # It is spared until it has failed this many times.
    succeeded_at: float = 0.0
    failed_at: float = 0.0  # Or 0, if it never has.


_tables: WeakKeyDictionary[BreakerState, defaultdict[int, _Place]] = WeakKeyDictionary()


def note(request: Request, permit: CallPermit, *, has_failed: bool) -> None:
    """Take in a response's status."""
    state, slow_call = permit.state, permit.policy.slow_call
    endpoint, host, is_closed = _key(request, state), key_of(state.name), state.local.is_closed
    if not (has_failed or (slow_call and permit.duration() > slow_call)):
        # One that keeps working while the circuit is open is forgiven a single failure.
        _give_credit(state, endpoint, 1 if is_closed else 2)
        _give_credit(state, host, _HOST_CREDIT)
        return
    if _has_credit(state, endpoint):
        _place(state, endpoint).credit -= 1
        if not is_closed and _has_credit(state, host):
            _place(state, host).credit -= 1
    _take_place(state, endpoint).failed_at = _now(state)


def has_succeeded_lately(request: Request, state: BreakerState) -> bool:
    return _has_credit(state, key_of(state.name)) and _has_credit(state, _key(request, state))


def has_failed_lately(request: Request, state: BreakerState) -> bool:
    key = _key(request, state)
    place = _place(state, key)
    is_recent = place.failed_at and 0 <= _now(state) - place.failed_at < state.policy.window
    return bool(place.key == key and is_recent)


def _key(request: Request, state: BreakerState) -> int:
    path = _ID.sub("*", request.path[:_LONGEST_PATH])
    # Past the cache of `key_of`, which would keep the paths.
    return key_of.__wrapped__(f"{state.name} {request.address} {request.method} {path}")


def _give_credit(state: BreakerState, key: int, credit: int) -> None:
    place = _take_place(state, key)
    place.credit, place.succeeded_at = credit, _now(state)


def _take_place(state: BreakerState, key: int) -> Any:
    place = _place(state, key)
    if place.key != key:
        place.key, place.credit, place.succeeded_at, place.failed_at = key, 0, 0.0, 0.0
    return place


def _has_credit(state: BreakerState, key: int) -> bool:
    place = _place(state, key)
    is_recent = 0 <= _now(state) - place.succeeded_at < _LATELY
    return bool(place.key == key and place.credit > 0 and is_recent)


def _place(state: BreakerState, key: int) -> Any:
    """Return the key's place, or else the one that it would take: a free one, or the stalest."""
    seat, taken = serving.seat, []
    for choice in range(key, key + 2 * _CHOICES, 2):  # A table leaves out a key's lowest bit.
        place = seat.board.endpoint(choice) if seat else _own_table(state)[choice // 2 % _PLACES]
        if place.key in (key, 0):
            return place
        taken.append(place)
    return min(taken, key=lambda place: place.succeeded_at)


def _own_table(state: BreakerState) -> defaultdict[int, _Place]:
    return _tables.get(state) or _tables.setdefault(state, defaultdict(_Place))


def _now(state: BreakerState) -> float:
    """Return the time on the table's clock."""
    return time.monotonic() if serving.seat else state.context.now()
