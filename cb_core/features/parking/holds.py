"""Who may touch a parked call, and when: a replayer's lease, an operator's claim, and its turn."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from math import inf
from operator import methodcaller
from typing import Any, NamedTuple

from cb_core.errors import StoreError
from cb_core.features.parking import arguments, digest
from cb_core.features.parking.queue import ParkQueue
from cb_core.features.parking.records import DEAD, FLAGGED, WAITING, Notes, Payload, revised
from cb_core.guards.pool import Job
from cb_core.stores.parking import Row
from cb_core.util.logs import log
from cb_core.util.process import Latch, Thread
from cb_core.util.values import show_duration

_RENEWALS = 3  # In the length of one lease, so that one of them may fail.
_CLAIM_SECONDS = 600.0  # If an action is killed halfway, replayers get its calls back after this.
_CLAIM_TRIES = 3  # For a call that a replayer changes just then.


class Lease:
    """Holds a call while it runs, so that no other replayer takes it.

    `take` claims the call. Inside a `with` block a thread renews the claim. Each lease has its own,
    since a renewal that waited behind other work could let the call run twice at once.
    """

    def __init__(
        self, queue: ParkQueue, row: Row, seconds: float, store_time: Callable[[], float]
    ) -> None:
        self.row = self._sent = row  # Its latest version, and the last that was sent.
        self.notes = Notes.read(row.notes)._replace(problem="")  # Without the claim.
        self._queue, self._seconds, self._store_time = queue, seconds, store_time
        self._ended = Latch()
        self._thread = Thread("lease", lambda: self.renew_until(self._ended.wait))

    def take(self) -> bool:
        """Tell whether the call is ours. It is not if someone has changed it since it was read."""
        claim = self.notes._replace(is_claimed=True, due=self._store_time() + self._seconds)
        self._sent = revised(self.row, claim, WAITING)
        if is_ours := bool(self._queue.write(self._sent)):
            self.row = self._sent
        return is_ours

    def give_back(self) -> None:
        self._queue.write(revised(self.row, self.notes, WAITING))

    def __enter__(self) -> None:
        if not self._thread.start():
            raise StoreError("Cannot start a thread to renew the lease of a parked call.")

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        """Stop renewing it, so that `row` changes no more."""
        self._ended.set()
        self._thread.join()

    def renew_until(self, has_ended: Callable[[float], bool], *, gives_back: bool = False) -> None:
        """Run on a thread of its own. `has_ended` waits at most the seconds that it is given."""
        has_connected = gives_back
        while not has_ended(self._seconds / _RENEWALS):
            has_connected = True
            try:
                self._catch_up()
                if not self.take():
                    log.error("The lease of the parked call %s ended while it ran.", self.row.id)
                    break
            except StoreError as error:
                log.warning("Cannot renew the lease of the parked call %s. %s", self.row.id, error)
        if gives_back:
            with suppress(StoreError):  # Then the lease ends by itself.
                self.give_back()
        if has_connected:
            with suppress(StoreError):
                self._queue.ask(lambda store: store.end_thread())

    def _catch_up(self) -> None:
        """A renewal that got no answer may have been stored all the same."""
        if self._sent is not self.row:
            stored = self._queue.ask(lambda store: store.get(self.row.id))
            if stored == self._sent:
                self.row = self._sent


def hold_while_running(job: Job, queue: ParkQueue, id: str, seconds: float) -> None:
    """Keep replayers off a call, and so off those behind it, while an abandoned attempt runs on.

    It could otherwise overwrite what they had written.
    """
    has_ended = partial(job.done.acquire, True)
    with suppress(StoreError):
        row = queue.ask(lambda store: store.get(id))
        if row and row.state == WAITING:
            lease = Lease(queue, row, seconds, queue.read_clock())
            if lease.take():
                Thread("lease", lambda: lease.renew_until(has_ended, gives_back=True)).start()


class Claim(NamedTuple):
    """A call that is kept from the replayers, before an operator's action changes it."""

    row: Row  # As it is stored now, but without its call, which may be large.
    notes: Notes  # As they were.
    order_key: str  # The one that it was parked with.

    def given_back(self) -> Row:
        return revised(self.row, self.notes, self.row.state)


def claim(queue: ParkQueue, rows: Sequence[Row], states: Sequence[str], now: float) -> list[Claim]:
    """Claim the calls that are still in one of these states, and that nobody else holds."""
    won: list[Claim] = []
    for _ in range(_CLAIM_TRIES):
        free = [
            row for row in rows if row.state in states and not Notes.read(row.notes).is_held(now)
        ]
        claims = [_claim(row, now + _CLAIM_SECONDS) for row in free]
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


# Keep the calls that have one key in order.
# The store keeps a line for each key. Only the first call in a line may run, and a live call joins
# the line unless it is empty. A dead or flagged call leaves the line, so it holds back no other.

MaxAgeOf = Callable[[Row], float | None]

_MOST_CLEARED = 100  # Calls that one caller takes out of its way. Then it joins the line.
_OVERTAKEN = "A later call with its key has gone ahead. Requeueing this one may undo that call."


def order_key(breaker: str, encoded: Any) -> str:
    """Return the stored form of a key, which `arguments.encode` has been applied to."""
    return digest(json.dumps([breaker, _plain(arguments.decode(encoded))]))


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


def log_problem(row: Row) -> None:
    problem = Notes.read(row.notes).problem
    log.error("Breaker %r: the parked call %s is %s. %s", row.name, row.id, row.state, problem)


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
            log_problem(leaving)
    return None


def _leaving(row: Row, max_age_of: MaxAgeOf, now: float) -> Row | None:
    """Return the row's next version, if it is to let the calls behind it pass."""
    if row.state == WAITING:
        return expired(row, max_age_of(row), now)
    notes = Notes.read(row.notes)
    if row.state == FLAGGED:
        notes = notes._replace(is_overtaken=True, problem=f"{notes.problem} {_OVERTAKEN}")
    return revised(row, notes, row.state)
