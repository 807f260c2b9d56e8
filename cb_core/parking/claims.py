"""Take parked calls away from the replayers, before an operator's action changes them."""

from collections.abc import Sequence
from operator import methodcaller
from typing import NamedTuple

from cb_core.parking.notes import Notes, revised
from cb_core.parking.park_queue import ParkQueue
from cb_core.parking.parked import Payload
from cb_core.stores.parking import Row

_SECONDS = 600.0  # If an action is killed halfway, replayers get its calls back after this.
_TRIES = 3  # For a call that a replayer changes just then.


class Claim(NamedTuple):
    row: Row  # As it is stored now, but without its call, which may be large.
    notes: Notes  # As they were.
    order_key: str  # The one that it was parked with.

    def given_back(self) -> Row:
        return revised(self.row, self.notes, self.row.state)


def claim(queue: ParkQueue, rows: Sequence[Row], states: Sequence[str], now: float) -> list[Claim]:
    """Claim the calls that are still in one of these states, and that nobody else holds."""
    won: list[Claim] = []
    for _ in range(_TRIES):
        free = [
            row for row in rows if row.state in states and not Notes.read(row.notes).is_held(now)
        ]
        claims = [_claim(row, now + _SECONDS) for row in free]
        if queue.write(*(each.row for each in claims)) == len(claims):
            return won + claims
        rows = []
        for each in claims:
            stored = queue.ask(methodcaller("get", each.row.id))
            if stored and (stored.version, stored.notes) == (each.row.version, each.row.notes):
                won.append(each)
            elif stored:
                rows.append(stored)
    return won


def _claim(row: Row, until: float) -> Claim:
    notes = Notes.read(row.notes)
    try:
        order_key = Payload.read(row.call).order_key
    except ValueError:
        order_key = ""
    held = revised(row, notes._replace(is_claimed=True, due=until), row.state)
    return Claim(held._replace(call=""), notes, order_key)
