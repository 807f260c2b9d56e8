"""The calls that one pass of a replayer holds back, because an earlier call has their key."""

from collections import defaultdict

from cb_core.parking.order import MaxAgeOf, call_ahead
from cb_core.parking.park_queue import ParkQueue
from cb_core.stores.parking import Row


class Lines:
    def __init__(self, queue: ParkQueue, max_age_of: MaxAgeOf) -> None:
        self._queue, self._max_age_of = queue, max_age_of
        self._first: dict[str, Row] = {}  # Of each line that holds a call back.
        self._held: defaultdict[str, set[str]] = defaultdict(set)  # Ids, by key.

    def holds_back(self, row: Row) -> Row | None:
        """Return the call that this one must wait for, if any."""
        key = row.order_key
        if not key:
            return None
        first = self._first.get(key)  # So that a long line costs one read.
        if first is None or first.turn >= row.turn:
            first = call_ahead(self._queue, key, self._max_age_of, row.turn)
        if first:
            self._first[key] = first._replace(call="")
            self._held[key].add(row.id)
        return first

    def has_held_back(self, row: Row) -> bool:
        """Tell whether any call with this one's key has been."""
        return row.order_key in self._held

    def advance(self, row: Row) -> Row | None:
        """Return the call that is now first in this one's line, if this pass has held it back."""
        key = row.order_key
        self._first.pop(key, None)
        first = call_ahead(self._queue, key, self._max_age_of) if self._held[key] else None
        if first is None or first.id not in self._held[key]:
            return None
        self._held[key].remove(first.id)
        return first
