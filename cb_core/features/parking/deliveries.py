"""One pass of a replayer: the calls that it tries, how each ends, and what is tried next."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from inspect import isasyncgen, isgenerator
from math import inf
from typing import NamedTuple

from cb_core.calls.permit import CallPermit
from cb_core.circuit.libraries import causes, error_status, response_status, retry_after
from cb_core.features.parking import Parking
from cb_core.features.parking.backoff import Backoff
from cb_core.features.parking.function import Parkable
from cb_core.features.parking.holds import Lease, MaxAgeOf, call_ahead
from cb_core.features.parking.queue import ParkQueue
from cb_core.features.parking.records import DEAD, WAITING, Notes, revised
from cb_core.stores.parking import Row
from cb_core.util.logs import log
from cb_core.worker.ambient import Setback
from cb_core.worker.wiring import Worker

# One breaker's parked calls, as one pass of a replayer goes through them.

_MOST_POSTPONED = 1000  # So that a pass does not spend all its time on looking ahead.


class ReplayQueue:
    def __init__(
        self, name: str, rows: Iterable[Row], backoff: Backoff, fetch: Callable[[str], Row | None]
    ) -> None:
        self.name = name
        self.backoff = backoff
        self.is_half_open: bool | None = None  # None: its breaker's status must be read again.
        self.inner_refusals = 0  # In a row, by another breaker that its functions use.
        self._rows = iter(rows)
        self._fetch = fetch
        self._front: deque[Row] = deque()
        self._postponed: deque[str] = deque()  # Ids, since calls can be large.
        self._is_at_end = False

    def peek(self) -> Row | None:
        if not self._front and (row := next(self._rows, None)):
            self._front.append(row)
        while not self._front and self._postponed:
            self._is_at_end = True
            if row := self._fetch(self._postponed.popleft()):
                self._front.append(row)
        return self._front[0] if self._front else None

    def pop(self) -> Row:
        self.peek()
        return self._front.popleft()

    def put_first(self, row: Row) -> None:
        """Return a popped row to the front."""
        self._front.appendleft(row)

    def put_last(self, row: Row) -> None:
        self._postponed.append(row.id)

    @property
    def may_postpone(self) -> bool:
        return not self._is_at_end and len(self._postponed) < _MOST_POSTPONED


# The calls that one pass of a replayer holds back, because an earlier call has their key.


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


# Read what a replayed function returned or raised. No caller is there to look at it.


class NotDelivered(Exception):
    """The function returned, but its work is not known to be done."""

    def __init__(self, why: str, outcome: object, *, is_final: bool = False) -> None:
        super().__init__(why)
        self.why = why
        self.outcome = outcome  # The result, or what a call inside the function met.
        self.is_final = is_final  # The dependency refused the request itself, and would again.


def check_delivered(attempt: CallPermit | None, result: object, inside: Setback | None) -> None:
    """Raise `NotDelivered` unless the call is known to have succeeded."""
    if inside:
        raise NotDelivered(inside.why, inside.outcome)
    status = response_status(result) or 0
    why = f"It returned a response with the status {status}"
    if attempt and attempt.failed:
        raise NotDelivered(
            "is_failure refused the result" if attempt.needs_recovery else why, result
        )
    if not (attempt and attempt.succeeded):
        raise NotDelivered("Its outcome is not known: is_failure raised", result)
    if status == 429:  # The request was not carried out, so it is safe to make it again.
        raise NotDelivered(why, result)
    if status >= 400 and attempt.options.is_failure is None:
        raise NotDelivered(why, result, is_final=status not in attempt.policy.failure_statuses)
    if isgenerator(result) or isasyncgen(result):
        raise NotDelivered("It returned a generator, whose work has not been done", result)


class RequestedWait(NamedTuple):
    seconds: float  # 0 for a 429 that has no Retry-After.
    is_quota: bool  # It came with a 429.


def requested_wait(outcome: object) -> RequestedWait | None:
    """Return the wait that a result or an error asks for, if any."""
    if isinstance(outcome, BaseException):
        statuses = [error_status(each) for each in causes(outcome)]
    else:
        statuses = [response_status(outcome)]
    seconds, is_quota = retry_after(outcome), 429 in statuses
    return RequestedWait(seconds, is_quota) if seconds or is_quota else None


# Record the attempts at parked calls, and decide which failures count toward a call's limit.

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
        self._worker, self._park_queue, self._back = worker, Parking.of(worker).queue, back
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


# Decide whether a 429 or a Retry-After is meant for one parked call, or for all of a breaker's.
# The next call shows which. If it is asked to wait too, all wait. If it succeeds, the wait is the
# first call's own. The rows keep the result, so that other replayers act on it too.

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
