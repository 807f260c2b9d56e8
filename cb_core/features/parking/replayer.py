"""Deliver parked calls through their breakers.

A failed replay does not count against the circuit, since its payload may be at fault. So in an
outage that only the replayer has seen the circuit stays closed, and the replayer must hold back by
itself. It does so in two ways, and never has to know whose fault a failure was:

- A call that is not delivered rests, for longer each time, and lets other keys' calls pass.
- A breaker pauses for a cool-down after several failures in a row, or one request to wait.
"""

import asyncio
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from inspect import isasyncgen, isgenerator
from itertools import chain
from math import inf
from operator import methodcaller
from typing import NamedTuple

from cb_core.calls.call import Call
from cb_core.calls.permit import CallPermit
from cb_core.circuit import libraries
from cb_core.circuit.counts import Counts
from cb_core.circuit.machine import State
from cb_core.circuit.outcomes import describe
from cb_core.errors import (
    ComponentUnavailableError,
    ConfigError,
    RateLimitedError,
    RejectedError,
    StoreError,
)
from cb_core.features.parking import Parking, arguments, current_id, current_key, holds
from cb_core.features.parking.functions import Functions
from cb_core.features.parking.parkable import Parkable
from cb_core.features.parking.queue import ParkQueue
from cb_core.features.parking.records import (
    DEAD,
    FLAGGED,
    WAITING,
    Notes,
    Payload,
    Replayed,
    program_of,
    revised,
)
from cb_core.fleet.settings import Mode
from cb_core.stores.parking import Row
from cb_core.util import clock, event_loops
from cb_core.util.logs import Warnings, log
from cb_core.worker import deadlines
from cb_core.worker.ambient import Replay, Setback, current_replay
from cb_core.worker.wiring import Worker

_MOST_IN_A_ROW = 5  # Failures before a pause, and requested pauses before a pass gives up.
_MOST_PASSED = 4  # Failing calls at the front of a line, behind which one is still tried.
_MOST_REMEMBERED = 1000  # Of a breaker's calls that a pass has postponed, or has seen fail.

# Seconds.
_FIRST_REST, _LONGEST_REST = 1.0, 300.0
_LONGEST_RETRY_AFTER = 3600.0
_LONGEST_WAIT = 60.0  # A pass does not sit out a longer pause.
_POLL = 0.25  # How often a waiting pass checks whether it is over.
_CLOCK_MARGIN = 0.05  # Each pass reads the store's clock a little differently.

_REQUESTED = "the dependency asked for a pause"
_PASSED = "It kept failing while a later call with its key succeeded. Requeueing it may undo that."


class ReplaySession:
    """What the passes of one replay share: an event loop, and the time of the next call."""

    def __init__(self, keep_watching: Callable[[], bool] | None = None) -> None:
        self.keep_watching = keep_watching  # For `replay --watch`, which makes many passes.
        self.runner = asyncio.Runner()
        self.next_start = -inf


class _Lane:
    """One breaker's calls, as one pass goes through them."""

    def __init__(self, name: str, rows: Iterable[Row], queue: ParkQueue) -> None:
        self.name, self.backoff = name, queue.backoffs[name]
        self.front: deque[Row] = deque()  # These are next.
        self.postponed: deque[str] = deque()  # These are last. Only ids, since calls can be large.
        self.failed: deque[Row] = deque(maxlen=_MOST_REMEMBERED)  # Since the last delivery,
        self.delivered_at = -inf  # which was then.
        self.is_half_open: bool | None = None  # None: its breaker's status must be read again.
        self.was_asked_to_wait = False  # A call is being left alone for that reason.
        self.blocked: dict[Parkable, str] = {}  # Functions that a component refuses, and why.
        self.first_in_line: dict[str, Row] = {}  # For each key that has held a call back.
        self.held_back: dict[str, str] = {}  # Those calls' ids, with the id that each waits for.
        self._rows, self._is_at_end = chain(rows, self._postponed_rows(queue)), False

    def _postponed_rows(self, queue: ParkQueue) -> Iterator[Row]:
        self._is_at_end = True
        while self.postponed:
            row = queue.ask(methodcaller("get", self.postponed.popleft()))
            if row and row.state != DEAD:
                yield row

    def peek(self) -> Row | None:
        if not self.front and (row := next(self._rows, None)):
            self.front.append(row)
        return self.front[0] if self.front else None

    @property
    def may_postpone(self) -> bool:
        return not self._is_at_end and len(self.postponed) < _MOST_REMEMBERED


class _Delivery(NamedTuple):
    """A parked call that is about to be made, or has just been."""

    lane: _Lane
    row: Row
    notes: Notes
    function: Parkable
    payload: Payload
    # The failing calls ahead of it in its line. They are dead if it succeeds.
    passed: tuple[holds.Lease, ...] = ()


class _NotDelivered(Exception):
    """The function returned, but its work is not known to be done."""

    def __init__(self, why: str, outcome: object, *, is_final: bool = False) -> None:
        super().__init__(why)
        self.outcome = outcome  # The result, or what a call inside the function met.
        self.is_final = is_final  # The dependency refused the request itself, and would again.


@dataclass(kw_only=True, eq=False, repr=False)
class Replayer:
    """One pass over some rows. It runs one call at a time."""

    worker: Worker
    functions: Functions
    session: ReplaySession
    last_success: Callable[[str], float]  # Of any worker's calls, by the breakers' store's clock.
    has_callers: Callable[[str], bool]  # Has the breaker lately refused a call in any worker?
    rate: float | None
    back: str  # The last place in the queue.
    until: float
    limit: float  # Of calls tried.
    is_by_id: bool  # Somebody chose these calls, so they do not rest first.
    is_in_request: bool  # An operator's, whose session and user the calls must not see.

    def __post_init__(self) -> None:
        self.result = Replayed()
        self.tried: Counter[str] = Counter()
        self._queue, self._warnings = Parking.of(self.worker).queue, Warnings()

    def is_wanted(self, name: str) -> bool:
        return name not in self.result.refused

    def run(self, rows: Mapping[str, Iterable[Row]]) -> None:
        """Try each breaker's rows, in their order."""
        self._store_time = self._queue.read_clock()
        lanes = [_Lane(name, own, self._queue) for name, own in rows.items()]
        while chosen := self._next_lane(lanes):
            self._process(chosen, chosen.front.popleft())
        for lane in lanes:
            if self.worker.now() < lane.backoff.paused_until:
                self._stop(lane, lane.backoff.reason)
            if lane.was_asked_to_wait:
                self._stop(lane, _REQUESTED)
            for why in lane.blocked.values():
                self._stop(lane, why)
            for ahead in lane.held_back.values() if self.is_by_id else ():
                self._stop(lane, f"the earlier call {ahead} has the same key")

    def _stop(self, lane: _Lane, why: str) -> None:
        self.result.refused.setdefault(lane.name, why)
        lane.postponed.clear()

    def _is_over(self) -> bool:
        if self.tried.total() >= self.limit or self.worker.now() >= self.until:
            return True
        return self.session.keep_watching is not None and not self.session.keep_watching()

    # Choosing the next call.

    def _next_lane(self, lanes: list[_Lane]) -> _Lane | None:
        """Return the one with the oldest call, of those that need not wait."""
        while not self._is_over():
            places = {lane: row.place for lane in lanes if (row := lane.peek())}
            if ready := [lane for lane in places if not self._sits_out_pause(lane)]:
                return min(ready, key=places.__getitem__)
            if not places:
                break
            clock.sleep(self.worker.clock, _POLL)
        return None

    def _sits_out_pause(self, lane: _Lane) -> bool:
        """A short pause that the dependency asked for is waited out. Any other stops the lane."""
        backoff, now = lane.backoff, self.worker.now()
        is_short = now < backoff.paused_until <= min(now + _LONGEST_WAIT, self.until)
        return is_short and backoff.is_requested and backoff.pauses < _MOST_IN_A_ROW

    def _process(self, lane: _Lane, row: Row) -> None:
        notes = Notes.read(row.notes)
        if notes.is_overtaken:  # Only an operator can tell whether it should still run.
            return
        if self._is_resting(notes):
            lane.was_asked_to_wait |= notes.is_throttled and not notes.is_claimed
            return
        delivery = self._read(lane, row)
        if not (delivery and self._is_allowed(delivery)):
            return
        if notes.is_claimed:
            self._take_over(delivery)
        # Only `_is_first` reads the store, and a pass may postpone a thousand calls.
        elif not self._is_postponed(delivery) and self._is_first(lane, row) and self._keep_rate():
            self._deliver(delivery)

    def _is_resting(self, notes: Notes) -> bool:
        """Every replayer obeys a lease and a request to wait. Only a watcher obeys other rests."""
        if notes.is_claimed:
            return notes.is_held(self._store_time())
        is_obeyed = self.session.keep_watching or (notes.is_throttled and not self.is_by_id)
        return bool(is_obeyed) and notes.due > self._store_time() + _CLOCK_MARGIN

    def _read(self, lane: _Lane, row: Row) -> _Delivery | None:
        """Find the call's function. If it cannot be made or is too old, record that instead."""
        notes = Notes.read(row.notes)
        try:
            payload = Payload.read(row.call)
            is_anothers = payload.program not in ("", program_of(self.worker.config.service))
            if is_anothers and not self.functions.find(row.name, payload):
                return None  # That program's own replayer delivers it.
            function = self.functions.function_for(row.name, payload)
            if notes.is_misplaced:  # Do not run its first half again in each pass.
                arguments.check_surroundings(payload.surroundings)
        except (ValueError, arguments.SurroundingsError) as error:
            self._flag(row, notes, error)
        else:
            max_age = function.park.max_age if payload.ages else None
            if not (dead := holds.expired(row, max_age, self._queue.now())):
                return _Delivery(lane, row, notes, function, payload)
            self._bury(dead)
        self._advance_line(lane, row)
        return None

    def _is_allowed(self, delivery: _Delivery) -> bool:
        lane, function = delivery.lane, delivery.function
        if self.is_wanted(lane.name) and lane.is_half_open is None:
            self._read_status(lane, function.breaker_name)
        if function.is_async and event_loops.running():
            raise ConfigError(
                f"Replay blocks, so it cannot run {function.name} from a coroutine. "
                "Use `await asyncio.to_thread(breakers.control.replay)`."
            )
        return self.is_wanted(lane.name) and function not in lane.blocked

    def _read_status(self, lane: _Lane, breaker: str) -> None:
        """Check the circuit first, or each pass of an outage would count as a refused call."""
        backoff = lane.backoff
        status = self.worker.statuses.own(self.worker.table.declare(breaker))
        lane.is_half_open = status.mode is Mode.AUTO and status.state is State.HALF_OPEN
        has_failed = (backoff.failures or backoff.pauses) and not backoff.is_requested
        if has_failed and self.last_success(breaker) > backoff.failed_at:
            backoff.forget_failures()
        if status.mode is Mode.FORCED_OPEN:
            self._stop(lane, "an operator forced it open")
        elif status.mode is Mode.AUTO and status.state is State.OPEN:
            self._stop(lane, f"it is open ({status.reason})")
        elif self.worker.now() < backoff.paused_until:
            self._stop(lane, backoff.reason)

    def _is_postponed(self, delivery: _Delivery) -> bool:
        """While the dependency is in doubt, a call that has failed before is a poor test of it."""
        lane, notes = delivery.lane, delivery.notes
        is_in_doubt = lane.is_half_open or lane.backoff.failures or lane.backoff.pauses
        if self.is_by_id or not (is_in_doubt and notes.attempts) or _keeps_its_place(notes):
            return False
        if lane.may_postpone:
            lane.postponed.append(delivery.row.id)
        elif lane.is_half_open and self.has_callers(delivery.function.breaker_name):
            self._stop(lane, "the probe is left to a call that has not failed")
        else:
            return False
        return True

    def _keep_rate(self) -> bool:
        """Wait until the next call may start, and tell whether the pass is still on."""
        while (pause := self.session.next_start - self.worker.now()) > 1e-9:
            clock.sleep(self.worker.clock, min(pause, _POLL))
            if self._is_over():
                return False
        return True

    # Calls with the same key.

    def _is_first(self, lane: _Lane, row: Row) -> bool:
        if not (key := row.order_key):
            return True
        first = lane.first_in_line.get(key)  # So that a long line costs one read.
        if first is None or first.turn >= row.turn:
            first = holds.call_ahead(self._queue, key, self.functions.max_age_of, row.turn)
        if first:
            lane.first_in_line[key], lane.held_back[row.id] = first._replace(call=""), first.id
        return not first

    def _advance_line(self, lane: _Lane, row: Row) -> None:
        """The call may have left its line, so go on with the one that waited for it."""
        key = row.order_key
        if lane.first_in_line.pop(key, None) and (
            first := holds.call_ahead(self._queue, key, self.functions.max_age_of)
        ):
            lane.first_in_line[key] = first._replace(call="")
            if lane.held_back.pop(first.id, None):
                lane.front.appendleft(first)

    def _try_next_in_line(self, failed: _Delivery, row: Row) -> None:
        """Find out whether a call that keeps failing is at fault, by trying the one behind it.

        Its failures count only when another call succeeds, and all others may be waiting for it.
        """
        is_stuck = Notes.read(row.notes).attempts >= failed.function.park.max_attempts
        if not (row.order_key and is_stuck) or len(failed.passed) >= _MOST_PASSED or self.is_by_id:
            return
        ids = [*(each.row.id for each in failed.passed), row.id]
        line = self._queue.ask(lambda store: store.line(row.order_key, len(ids) + 1))
        if [each.id for each in line[:-1]] != ids or line[-1].state != WAITING:
            return
        notes = Notes.read(line[-1].notes)
        is_free = not (notes.is_claimed or (notes.is_throttled and self._is_resting(notes)))
        if self._is_over() or not (is_free and (following := self._read(failed.lane, line[-1]))):
            return
        lease = holds.Lease(self._queue, row, failed.function.park.lease, self._store_time)
        if self._is_allowed(following) and self._keep_rate() and lease.take():
            try:
                with lease:
                    self._deliver(following._replace(passed=(*failed.passed, lease)))
            finally:
                lease.give_back()  # It has no effect if the call is dead by now.

    # Making a call.

    def _deliver(self, delivery: _Delivery) -> None:
        row, function, payload = delivery.row, delivery.function, delivery.payload
        lease = holds.Lease(self._queue, row, function.park.lease, self._store_time)
        if not lease.take():
            return
        self.session.next_start = self.worker.now() + (1 / self.rate if self.rate else 0)
        call = Call(function.for_replay, function.fn, tuple(payload.args), payload.kwargs)
        error: BaseException | None = None
        try:
            with lease:
                context = Context() if self.is_in_request else copy_context()
                context.run(self._invoke, call, delivery)
        except BaseException as raised:
            error = raised
        delivery = delivery._replace(row=lease.row, notes=lease.notes)
        # Nobody can cancel a replay's task, so a cancellation has leaked from one of its own.
        is_ordinary = isinstance(error, Exception | asyncio.CancelledError)
        if error and (libraries.is_abort(error) or not is_ordinary):
            with suppress(StoreError):  # Then the lease ends by itself.
                if isinstance(error, KeyboardInterrupt):
                    lease.give_back()
                else:  # Such as a task's time limit, which this call may hit every time.
                    self._put_back(delivery, self._after_failure(delivery, self._describe(error)))
            raise error
        self._discount(function, call, error)
        if error is None:
            self._delivered(delivery)
        elif isinstance(error, arguments.SurroundingsError):
            self._flag(lease.row, lease.notes._replace(is_misplaced=True), error)
        elif self._is_refused(delivery, call, error):
            lease.give_back()
            if isinstance(error, RateLimitedError) and not delivery.passed:
                delivery.lane.front.extendleft(filter(None, [self._read_again(row)]))
        else:
            self._failed(delivery, call, error)
        if job := call.abandoned_job():
            holds.hold_while_running(job, self._queue, row.id, function.park.lease)
        if not delivery.passed:
            self._advance_line(delivery.lane, row)

    def _read_again(self, row: Row) -> Row | None:
        found: Row | None = self._queue.ask(methodcaller("get", row.id))
        return found if found and found.state != DEAD else None

    def _invoke(self, call: Call, delivery: _Delivery) -> None:
        """Run the call, in a context that ends with it.

        Unless the call is delivered this raises, so that its transactions roll back.
        """
        payload, inner = delivery.payload, Replay(call.options)
        current_id.set(delivery.row.id)
        current_key.set(payload.order_key)
        with (
            Parking.of(self.worker).around_replay(),
            arguments.restore_surroundings(payload.surroundings) as run_async,
            deadlines.only([deadlines.endless()]),  # The fast path does not tell `inner` of a call.
        ):
            current_replay.set(inner)
            if not delivery.function.is_async:
                result = call.run()
            # A program that has not imported Trio has no code that needs it.
            elif payload.on_trio and (trio := sys.modules.get("trio")):
                result = trio.run(call.run_async)
            elif run_async:
                result = run_async(call.run_async)
            else:
                result = self.session.runner.run(call.run_async(), context=copy_context())
            _check_delivered(call.permit, result, inner.setback)

    def _discount(self, function: Parkable, call: Call, error: BaseException | None) -> None:
        """Keep a replay out of the reports, which counted its caller when it was parked."""
        attempt, state = call.permit, self.worker.states[function.breaker_name]
        if attempt is None:
            if isinstance(error, RejectedError):
                state.note(Counts(hidden=1))
        elif (
            attempt.failed
            or attempt.was_throttled
            or (attempt.inner_failure and not attempt.inner_success)
        ):
            state.note(Counts(hidden=1))
        elif attempt.succeeded or attempt.is_success_counted:
            state.note(Counts(replayed=1))

    # How it ended.

    def _delivered(self, delivery: _Delivery) -> None:
        lane = delivery.lane
        self.tried[lane.name] += 1
        self.result.delivered += 1
        lane.delivered_at, lane.is_half_open = self._queue.now(), False
        lane.backoff.forget_failures()
        for lease in delivery.passed:  # First, so that after a crash none can run behind this one.
            lease.end()
            notes = Notes(lease.notes.errors, lease.notes.attempts, problem=_PASSED)
            self._bury(revised(lease.row, notes, DEAD))
        self._queue.ask(lambda store: store.delete([delivery.row.id]))
        # The next replayer may have no other way to learn that these failed on their own.
        noted = [
            (row, Notes.read(row.notes)._replace(others_succeeded=True)) for row in lane.failed
        ]
        self._queue.write(*(revised(row, notes, WAITING) for row, notes in noted))
        lane.failed.clear()

    def _is_refused(self, delivery: _Delivery, call: Call, error: BaseException) -> bool:
        """Tell whether its breaker or a component refused it. Then the queue keeps its order."""
        if call.permit is None and isinstance(error, RateLimitedError):
            backoff = delivery.lane.backoff
            backoff.paused_until = self.worker.now() + error.retry_after
            backoff.is_requested, backoff.reason = True, error.reason
            delivery.lane.is_half_open = None
        elif call.permit is None and isinstance(error, RejectedError):
            self._stop(delivery.lane, error.reason)
        elif isinstance(inner := libraries.as_rejection(error), ComponentUnavailableError):
            why = f"component {inner.name!r} refuses its calls: {inner.reason}"
            delivery.lane.blocked[delivery.function] = why
        else:
            return False
        return True

    def _failed(self, delivery: _Delivery, call: Call, error: BaseException) -> None:
        lane, backoff, why = delivery.lane, delivery.lane.backoff, self._describe(error)
        self.tried[lane.name] += 1
        self.result.failed += 1
        was_probe, lane.is_half_open = lane.is_half_open, None
        if isinstance(error, _NotDelivered) and error.is_final:
            self._put_back(delivery, self._after_failure(delivery, why), is_final=True)
            return
        if (retry_after := _requested_wait(error)) is not None:
            self._throttled(delivery, why, retry_after)
            return
        may_count = not libraries.as_rejection(error)  # By another breaker that the function uses.
        delivered = self.result.delivered
        row = self._put_back(delivery, self._after_failure(delivery, why, may_count=may_count))
        if row and may_count:
            self._try_next_in_line(delivery, row)
        if self.result.delivered > delivered or delivery.passed:
            return  # The dependency works, or the first call in the line will back off.
        if was_probe or _may_be_outage(call, error):
            backoff.failures, backoff.failed_at = backoff.failures + 1, self._queue.now()
        if was_probe:
            self._pause(delivery, "a replay failed as the probe")
        elif backoff.failures >= _MOST_IN_A_ROW:
            self._pause(delivery, f"{backoff.failures} replays failed")

    def _throttled(self, delivery: _Delivery, why: str, retry_after: float) -> None:
        """The wait may be for this call or for all, so the call rests and the breaker pauses."""
        notes = self._after_failure(delivery, why, may_count=False)
        due = self._store_time() + min(retry_after, _LONGEST_RETRY_AFTER)
        notes = notes._replace(is_throttled=True, due=max(notes.due, due))
        self._pause(delivery, _REQUESTED, most=max(retry_after or inf, _FIRST_REST))
        if not _keeps_its_place(notes):
            self._put_back(delivery, notes)
        elif self._queue.write(row := revised(delivery.row, notes, WAITING)):
            delivery.lane.front.appendleft(row)

    def _pause(self, delivery: _Delivery, why: str, most: float = inf) -> None:
        """Pause the breaker's replays for as long as its circuit would cool down."""
        backoff = delivery.lane.backoff
        policy = self.worker.states[delivery.function.breaker_name].policy
        longest = min(policy.longest_cool_down, most)
        seconds = clock.backoff(policy.reset_timeout, backoff.pauses, longest, policy.backoff)
        backoff.failures, backoff.pauses = 0, backoff.pauses + 1
        backoff.paused_until, backoff.is_requested = self.worker.now() + seconds, why == _REQUESTED
        backoff.reason = f"{why}, so replays pause for {seconds:g} s"

    def _take_over(self, delivery: _Delivery) -> None:
        """Move a call whose lease has ended to the back: it may be what killed its replayer."""
        notes = self._after_failure(delivery, "The replay outlasted its lease, or was killed.")
        if self._put_back(delivery, notes._replace(due=0)):
            delivery.lane.postponed.append(delivery.row.id)
        else:
            self._advance_line(delivery.lane, delivery.row)

    # What is written to the store.

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, _NotDelivered):
            return str(error)
        return describe(error, with_text=self.worker.context.error_text)

    def _after_failure(self, delivery: _Delivery, why: str, *, may_count: bool = True) -> Notes:
        """A failure is the call's own only if another call has succeeded since its last one."""
        before = delivery.notes
        last = before.errors[-1][0] if before.errors else delivery.row.parked_at
        is_own = may_count and (
            before.others_succeeded
            or delivery.lane.delivered_at > last
            or self.last_success(delivery.function.breaker_name) > last
        )
        after = Notes(
            before.errors,
            before.attempts + 1,
            before.own_failures + is_own,
            due=self._store_time() + clock.backoff(_FIRST_REST, before.attempts, _LONGEST_REST),
            requeued_at=before.requeued_at,
        )
        return after.with_error(self._queue.now(), why)

    def _put_back(self, delivery: _Delivery, notes: Notes, *, is_final: bool = False) -> Row | None:
        """Move a failed call to the back, and return its row if it is still waiting."""
        is_dead = is_final or notes.own_failures >= delivery.function.park.max_attempts
        place = self._queue.place_at_back(delivery.row.id, self.back)
        row = revised(delivery.row, notes, DEAD if is_dead else WAITING, place)
        if not self._queue.write(row):
            return None
        if is_dead:
            self.result.dead += 1
            message = "Breaker %r: the parked call %s is dead after %d attempts. Last error: %s"
            log.error(message, row.name, row.id, notes.attempts, notes.errors[-1][1])
            return None
        delivery.lane.failed.append(row._replace(call=""))
        return row

    def _bury(self, dead: Row) -> None:
        """Store the version of a row that is dead without having just failed."""
        if self._queue.write(dead):
            self.result.dead += 1
            holds.log_problem(dead)

    def _flag(self, row: Row, notes: Notes, why: Exception) -> None:
        notes = notes._replace(problem=f"It cannot be replayed: {why}.")
        if row.state != FLAGGED and self._queue.write(revised(row, notes, FLAGGED)):
            self.result.flagged += 1
            text = f"Flagged parked calls, such as {row.id}. {notes.problem}"
            self._warnings.once(notes.problem, text)


def _keeps_its_place(notes: Notes) -> bool:
    """A call whose first replay was asked to wait has probably just met a quota."""
    return notes.is_throttled and notes.attempts == 1


# Reading what a replayed function returned or raised. No caller is there to look at it.


def _check_delivered(attempt: CallPermit | None, result: object, inside: Setback | None) -> None:
    """Raise `_NotDelivered` unless the call is known to have succeeded."""
    if inside and isinstance(inside.outcome, RejectedError):  # The function caught it.
        raise inside.outcome
    if inside:
        raise _NotDelivered(inside.why, inside.outcome)
    status = libraries.response_status(result) or 0
    why = f"It returned a response with the status {status}"
    if attempt and attempt.failed:
        why = "is_failure refused the result" if attempt.needs_recovery else why
        raise _NotDelivered(why, result)
    if not (attempt and attempt.succeeded):
        raise _NotDelivered("Its outcome is not known: is_failure raised", result)
    if status == 429:  # The request was not carried out, so it is safe to make it again.
        raise _NotDelivered(why, result)
    if status >= 400 and attempt.options.is_failure is None:
        raise _NotDelivered(why, result, is_final=status not in attempt.policy.failure_statuses)
    if isgenerator(result) or isasyncgen(result):
        raise _NotDelivered("It returned a generator, whose work has not been done", result)


def _requested_wait(error: BaseException) -> float | None:
    """Return the seconds of a Retry-After, 0 for a 429 without one, or else None."""
    outcome = error.outcome if isinstance(error, _NotDelivered) else error
    if isinstance(outcome, BaseException):
        statuses = list(map(libraries.error_status, libraries.causes(outcome)))
    else:
        statuses = [libraries.response_status(outcome)]
    seconds = libraries.retry_after(outcome)
    return seconds if seconds or 429 in statuses else None


def _may_be_outage(call: Call, error: BaseException) -> bool:
    """Tell whether other calls may well fail as this one did."""
    if isinstance(error, _NotDelivered):
        return not 400 <= (libraries.response_status(error.outcome) or 0) < 500
    return bool(libraries.as_rejection(error) or (call.permit and call.permit.failed))
