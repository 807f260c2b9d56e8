"""Record the attempts at parked calls, and decide which failures count toward a call's limit."""

from collections import deque
from collections.abc import Callable, Iterable
from math import inf
from typing import NamedTuple

from cb_core.calls.parkable import Parkable
from cb_core.parking.lease import Lease
from cb_core.parking.notes import DEAD, WAITING, Notes, revised
from cb_core.replay.queue import ReplayQueue
from cb_core.runtime.worker import Worker
from cb_core.stores.parking import Row
from cb_core.util.logs import log

LONGEST_RETRY_DELAY = 300.0  # Between two attempts at one call, for a replayer that keeps running.
_MAX_RECENT = 1000  # Failed calls that one pass remembers for `mark_outrun`.


class Delivery(NamedTuple):
    """A parked call that is about to be made, or has just been."""

    queue: ReplayQueue
    row: Row
    notes: Notes
    function: Parkable
    # The failing calls ahead of it in its line. They are dead if it succeeds.
    passed: tuple[Lease, ...] = ()


class DeliveryLog:
    """What one pass of a replayer writes to the store. `back` is the last place in the queue."""

    def __init__(self, worker: Worker, last_success: Callable[[str], float], back: str) -> None:
        self.last_success = last_success
        self.succeeded: dict[str, float] = {}  # Each breaker's last delivery.
        self.failed = self.dead = 0
        self._worker, self._park_queue, self._back = worker, worker.park_queue, back
        self._offset = 0.0  # Of the park store's clock from this process's.
        self._recent: deque[Row] = deque(maxlen=_MAX_RECENT)

    def read_store_clock(self) -> None:
        self._offset = self._park_queue.ask(lambda store: store.now()) - self._worker.now()

    def store_time(self) -> float:
        return self._worker.now() + self._offset

    def write(self, *rows: Row) -> int:
        return self._park_queue.write(*rows)

    def bury(self, row: Row) -> bool:
        """Store the version of a row that is dead without having just failed."""
        if is_written := bool(self.write(row)):
            self.dead += 1
            problem = Notes.read(row.notes).problem
            log.error("Breaker %r: the parked call %s is dead. %s", row.name, row.id, problem)
        return is_written

    def place_at_back(self, row: Row) -> str:
        return self._park_queue.place_at_back(row.id, self._back)

    def after_failure(self, delivery: Delivery, text: str, *, may_count: bool = True) -> Notes:
        """A failure is the call's own fault only if another has succeeded since its last one."""
        _, row, notes, function, _ = delivery
        last = notes.errors[-1][0] if notes.errors else row.parked_at
        counts = may_count and (
            notes.is_outrun
            or self.succeeded.get(row.name, -inf) > last
            or self.last_success(function.breaker_name) > last
        )
        attempts = notes.attempts + 1
        due = self.store_time() + min(2.0 ** min(attempts - 1, 20), LONGEST_RETRY_DELAY)
        after = Notes(
            notes.errors, attempts, notes.strikes + counts, due=due, requeued_at=notes.requeued_at
        )
        return after.with_error(self._park_queue.now(), text)

    def put_back(
        self, row: Row, notes: Notes, function: Parkable, *, is_final: bool = False
    ) -> Row | None:
        """Move a failed call to the back, and return its row if it is still waiting."""
        is_dead = is_final or notes.strikes >= function.park.max_attempts
        row = revised(row, notes, DEAD if is_dead else WAITING, self.place_at_back(row))
        self.failed += 1
        if not self.write(row):
            return None
        if is_dead:
            self.dead += 1
            message = "Breaker %r: the parked call %s is dead after %d attempts. Last error: %s"
            log.error(message, row.name, row.id, notes.attempts, notes.errors[-1][1])
            return None
        if not notes.is_throttled:
            self._recent.append(row._replace(call=""))
        return row

    def mark_outrun(self) -> None:
        """Mark failed calls after which another call succeeded, for the next replayer to see."""
        last = self.succeeded.get
        self.write_outrun(self._recent, lambda r, notes: last(r.name, -inf) > notes.errors[-1][0])

    def write_outrun(self, rows: Iterable[Row], applies: Callable[[Row, Notes], bool]) -> None:
        noted = [(row, Notes.read(row.notes)) for row in rows]
        outrun = [(row, notes) for row, notes in noted if applies(row, notes)]
        self.write(*(revised(row, n._replace(is_outrun=True), WAITING) for row, n in outrun))
