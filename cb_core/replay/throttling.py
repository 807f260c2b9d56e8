"""Decide whether a 429 or a Retry-After is meant for one parked call, or for all of a breaker's.

The next call shows which. If it is asked to wait too, all wait. If it succeeds, the wait is the
first call's own. The rows keep the result, so that other replayers act on it too.
"""

from collections import defaultdict

from cb_core.parking.notes import WAITING, Notes, revised
from cb_core.replay.deliveries import Delivery, DeliveryLog
from cb_core.replay.queue import ReplayQueue
from cb_core.replay.results import RequestedWait
from cb_core.runtime.worker import Worker
from cb_core.stores.parking import Row

LONGEST_WAIT = 60.0  # If a dependency asks for more, its calls are left for a later pass.
_SHORT_WAIT = 5.0  # A call's first wait is simply obeyed if it is no longer than this.
_CLOCK_MARGIN = 0.05  # Replayers read the store's clock a little differently.
_STREAK = 3  # Refusals in a row after which one new call's bare 429 is enough to make all wait.
_FREE_WAITS = 1  # Own waits that do not count: a quota can renew just after it refuses a call.


class Throttling:
    """For one pass of a replayer."""

    def __init__(self, worker: Worker, deliveries: DeliveryLog, rate: float | None) -> None:
        self._worker, self._deliveries, self._rate = worker, deliveries, rate
        # Calls that were asked to wait, with no call delivered since.
        self._undecided: defaultdict[str, list[Row]] = defaultdict(list)

    def is_undecided(self, name: str) -> bool:
        """Tell whether one more request to wait would make all the breaker's calls wait."""
        return any(not Notes.read(row.notes).own_waits for row in self._undecided[name])

    def must_wait(self, queue: ReplayQueue, row: Row, notes: Notes) -> bool:
        """Tell whether to skip a call that was asked to wait, perhaps in another process."""
        rest = notes.due - self._deliveries.store_time()
        if rest <= _CLOCK_MARGIN:
            needs_a_test = self.is_undecided(queue.name) or queue.backoff.throttles >= _STREAK
            if is_postponed := needs_a_test and queue.may_postpone:
                queue.put_last(row)  # A call that was never refused is a better test.
            return is_postponed
        if notes.holds_others:
            self._hold(queue, row, rest)
        elif not notes.is_outrun:
            self._undecided[queue.name].append(row)
            if notes.errors and self._deliveries.last_success(queue.name) > notes.errors[-1][0]:
                self._mark_as_own([self._undecided[queue.name].pop()])
        return True

    def delivered(self, name: str) -> None:
        self._mark_as_own(self._undecided.pop(name, []))

    def refused(self, delivery: Delivery, why: str, asked: RequestedWait) -> None:
        """Record a 429 or a Retry-After. The call keeps its place, unless it had one before."""
        queue, claim, before, function, _ = delivery
        wait = queue.backoff.throttled(asked.seconds)
        was_own = before.is_throttled and before.is_outrun
        own_waits = before.own_waits + was_own
        is_short = not before.is_throttled and wait <= (
            _SHORT_WAIT if queue.peek() else LONGEST_WAIT
        )
        goes_on = not (asked.seconds or before.is_throttled) and queue.backoff.throttles > _STREAK
        holds_others = is_short or goes_on or (not own_waits and self.is_undecided(queue.name))
        if holds_others or (asked.is_quota and not own_waits):
            queue.backoff.slow_down(self._rate)

        # A 429 never counts: it may be a quota for one recipient.
        counts = was_own and own_waits > _FREE_WAITS and not asked.is_quota
        notes = self._deliveries.after_failure(delivery, why, may_count=counts)._replace(
            is_throttled=True,
            holds_others=holds_others,
            own_waits=own_waits,
            due=self._deliveries.store_time() + wait,
        )
        if before.is_throttled:
            row = self._deliveries.put_back(claim, notes, function)
        else:
            row = revised(claim, notes, WAITING)
            row = row if self._deliveries.write(row) else None
        if holds_others:
            self._hold(queue, None if before.is_throttled else row, wait)
        elif row:
            self._undecided[queue.name].append(row)

    def _hold(self, queue: ReplayQueue, row: Row | None, seconds: float) -> None:
        """Make the whole queue wait, and then go on from the first call that kept its place."""
        queue.backoff.wait(self._worker.now(), seconds)
        earlier = self._undecided.pop(queue.name, [])
        if row:
            for each in reversed([*(e for e in earlier if e.place < row.place), row]):
                queue.put_first(each)

    def _mark_as_own(self, rows: list[Row]) -> None:
        now = self._deliveries.store_time()
        self._deliveries.write_outrun(rows, lambda _, notes: now < notes.due)
