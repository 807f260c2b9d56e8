"""Which of a host's endpoints have lately succeeded. One that answers 500 is not the whole host.

While statuses have opened a circuit, it spares those endpoints until they fail too. Only hashes are
kept, in a table of fixed size: the scoreboard's where there is one, so that workers learn together.
"""

import re
import time
from functools import lru_cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from cb_core.calls.permit import CallPermit
from cb_core.guards.worker_share import serving
from cb_core.outgoing.request import Request
from cb_core.util.text import key_of
from cb_core.worker.state import BreakerState

_ID = re.compile(r"(?<=/)(?!v\d+(?:/|$))[^/\d]*\d[^/]*")  # A segment with a digit, unless it is v2.
_LONGEST_PATH = 300
_LATELY = 600.0
_PLACES = 256  # For each breaker, in a process without a scoreboard.

_tables: WeakKeyDictionary[BreakerState, dict[int, Any]] = WeakKeyDictionary()


def note(request: Request, permit: CallPermit, *, has_failed: bool) -> None:
    """Take in a response's status."""
    state, slow_call = permit.state, permit.policy.slow_call
    key, place, now = _find(request, state)
    if has_failed or (slow_call and permit.duration() > slow_call):
        place.credit -= place.key == key and place.credit > 0
    else:
        # One that keeps working while the circuit is open is forgiven a single failure.
        place.key, place.succeeded_at, place.credit = key, now, 1 if state.local.is_closed else 2


def has_succeeded_lately(request: Request, state: BreakerState) -> bool:
    key, place, now = _find(request, state)
    return bool(place.key == key and place.credit > 0 and 0 <= now - place.succeeded_at < _LATELY)


def _find(request: Request, state: BreakerState) -> tuple[int, Any, float]:
    """Return the endpoint's key, its place in the table, and the time on that table's clock."""
    key = _key(state.name, request.method, request.path[:_LONGEST_PATH])
    if seat := serving.seat:
        return key, seat.board.endpoint(key), time.monotonic()
    table, index = _tables.get(state) or _tables.setdefault(state, {}), key // 2 % _PLACES
    if index not in table:
        table[index] = SimpleNamespace(key=0, credit=0, succeeded_at=0.0)
    return key, table[index], state.context.now()


@lru_cache(256)
def _key(name: str, method: str, path: str) -> int:
    return key_of(f"{name} {method} {_ID.sub('*', path)}")
