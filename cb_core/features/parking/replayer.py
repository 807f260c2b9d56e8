"""Deliver parked calls through their breakers."""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from math import inf

from cb_core.calls.call import Call
from cb_core.circuit.counts import Counts
from cb_core.circuit.libraries import as_rejection, is_abort, response_status
from cb_core.circuit.machine import State
from cb_core.circuit.outcomes import describe
from cb_core.errors import ComponentUnavailableError, ConfigError, RejectedError, StoreError
from cb_core.features.catalog import Catalog
from cb_core.features.parking import Parking, deliveries, surroundings
from cb_core.features.parking.backoff import MOST_IN_A_ROW
from cb_core.features.parking.deliveries import (
    LONGEST_WAIT,
    Delivery,
    DeliveryLog,
    Lines,
    NotDelivered,
    ReplayQueue,
    Throttling,
)
from cb_core.features.parking.fallback import current_id, current_key
from cb_core.features.parking.function import Parkable
from cb_core.features.parking.holds import Lease, expired, hold_until
from cb_core.features.parking.queue import PAGE
from cb_core.features.parking.records import (
    DEAD,
    FLAGGED,
    WAITING,
    Notes,
    Payload,
    Replayed,
    revised,
)
from cb_core.features.parking.surroundings import SurroundingsError
from cb_core.fleet.settings import Mode
from cb_core.stores.parking import Row
from cb_core.util import clock, event_loops
from cb_core.util.logs import log
from cb_core.worker import deadlines
from cb_core.worker.ambient import Replay, current_replay
from cb_core.worker.wiring import Worker

_SLOW_DOWN = "the dependency asked for a pause"
_MAX_INNER_REFUSALS = 20  # In a row, by a breaker inside the function. Then its queue is skipped.
_MOST_PASSED = 4  # Failing calls at the front of a line, behind which one is still tried.
_PASSED = "It kept failing while a later call with its key succeeded. Requeueing it may undo that."
_POLL_SECONDS = 0.25  # How often a pause checks whether the replay is over.


class ReplaySession:
    """What the passes of one replay share: an event loop, and the time of the next call."""

    def __init__(self, keep_watching: Callable[[], bool] | None = None) -> None:
        self.keep_watching = keep_watching  # For `replay --watch`, which makes many passes.
        self.runner = asyncio.Runner()
        self.next_start = -inf


@dataclass(kw_only=True, eq=False, repr=False)
class Replayer:
    """One pass over some rows. It runs one call at a time."""

    worker: Worker
    catalog: Catalog
    session: ReplaySession
    last_success: Callable[[str], float]  # Of any worker's calls, by the breakers' store's clock.
    has_callers: Callable[[str], bool]  # Has the breaker lately refused a call in any worker?
    rate: float | None
    back: str  # The last place in the queue.
    until: float
    limit: float  # Of calls tried.
    is_by_id: bool  # Somebody chose these calls, so they wait for nothing but the rate.
    is_in_request: bool  # An operator's, whose session and user the calls must not see.

    def __post_init__(self) -> None:
        self.result = Replayed()
        self.tried: Counter[str] = Counter()
        self._park_queue, self._clock = Parking.of(self.worker).queue, self.worker.clock
        self._deliveries = DeliveryLog(self.worker, self.last_success, self.back)
        self._throttling = Throttling(self.worker, self._deliveries, self.rate)
        self._lines = Lines(self._park_queue, self.catalog.max_age_of)
        self._flags: list[Row] = []
        self._blocked: dict[tuple[str, Parkable], str] = {}  # By a component, and why.
        self._behind: dict[
            str, tuple[str, str]
        ] = {}  # Chosen calls' breakers, and what they await.

    def _is_over(self) -> bool:
        if self.tried.total() >= self.limit or self.worker.now() >= self.until:
            return True
        return self.session.keep_watching is not None and not self.session.keep_watching()

    def is_wanted(self, name: str) -> bool:
        return name not in self.result.refused

    def run(self, rows: Mapping[str, Iterable[Row]]) -> None:
        """Try each breaker's rows, in their order."""
        self._deliveries.read_store_clock()
        queues = [
            ReplayQueue(name, own, self._park_queue.backoffs[name], partial(self._fetch, name))
            for name, own in rows.items()
        ]
        if self.is_by_id:
            for queue in queues:
                queue.backoff.ready_at = -inf
        while chosen := self._next_queue(queues):
            self._process(chosen, chosen.pop())
        self._write_flags()
        self._deliveries.mark_outrun()
        self.result.failed, self.result.dead = self._deliveries.failed, self._deliveries.dead
        for name in filter(self._throttling.is_undecided, rows):
            self.result.refused.setdefault(name, _SLOW_DOWN)
        for (name, _), why in self._blocked.items():
            self.result.refused.setdefault(name, why)
        for name, why in self._behind.values():
            self.result.refused.setdefault(name, why)

    def _fetch(self, name: str, id: str) -> Row | None:
        row = self._park_queue.ask(lambda store: store.get(id)) if self.is_wanted(name) else None
        return row if row and row.state != DEAD else None

    def _next_queue(self, queues: list[ReplayQueue]) -> ReplayQueue | None:
        """Return the one with the oldest call, of those whose dependency is ready for it."""
        while not self._is_over():
            places = {queue: row.place for queue in queues if (row := queue.peek())}
            if not places:
                break
            now, waits = self.worker.now(), {}
            for queue in places:
                if queue.backoff.ready_at > min(now + LONGEST_WAIT, self.until):
                    self.result.refused.setdefault(queue.name, _SLOW_DOWN)
                waits[queue] = queue.backoff.ready_at - now if self.is_wanted(queue.name) else 0
            if ready := [queue for queue in places if waits[queue] <= 1e-9]:
                return min(ready, key=places.__getitem__)
            clock.sleep(self._clock, min(*waits.values(), _POLL_SECONDS))
        return None

    def _process(self, queue: ReplayQueue, row: Row) -> None:
        notes = Notes.read(row.notes)
        if notes.is_overtaken:  # Only an operator can tell whether it should still run.
            return
        is_early = notes.due > self._deliveries.store_time()
        if notes.is_throttled and not notes.is_claimed:
            obeys = self.is_wanted(row.name) and not self.is_by_id
            if obeys and self._throttling.must_wait(queue, row, notes):
                return
        elif is_early and (notes.is_claimed or self.session.keep_watching):
            return
        if not (found := self._read(queue, row)):
            return
        delivery, payload = found
        if not self._is_allowed(delivery):
            return
        if notes.is_claimed:
            self._take_over(delivery)
        # Only `_is_first` reads the store, and a pass may postpone a thousand calls.
        elif not self._is_postponed(delivery) and self._is_first(row) and self._wait_for_turn():
            self._deliver(delivery, payload)

    def _read(self, queue: ReplayQueue, row: Row) -> tuple[Delivery, Payload] | None:
        """Find the call's function. If it cannot be made or is too old, record that instead."""
        notes = Notes.read(row.notes)
        try:
            payload = Payload.read(row.call)
            function = self.catalog.function_for(row.name, payload)
            if notes.is_misplaced:  # Do not run its first half again in each pass.
                surroundings.check(payload.surroundings)
        except (ValueError, SurroundingsError) as error:
            self._flag(row, notes, error)
        else:
            max_age = function.park.max_age if payload.ages else None
            if not (dead := expired(row, max_age, self._park_queue.now())):
                return Delivery(queue, row, notes, function), payload
            self._deliveries.bury(dead)
        self._advance(queue, row)
        return None

    # Calls with the same key.

    def _is_first(self, row: Row) -> bool:
        self._write_flags()  # A flagged call holds back no other.
        ahead = self._lines.holds_back(row)
        self._behind.pop(row.id, None)
        if ahead and self.is_by_id:
            self._behind[row.id] = row.name, f"the earlier call {ahead.id} has the same key"
        return not ahead

    def _advance(self, queue: ReplayQueue, row: Row) -> None:
        """The call may have left its line, so go on with the one that waited for it."""
        if self._lines.has_held_back(row):
            self._write_flags()
            if following := self._lines.advance(row):
                queue.put_first(following)

    def _try_next_in_line(self, failed: Delivery, row: Row) -> None:
        """Find out whether a call that keeps failing is at fault, by trying the one behind it.

        Its failures count only when another call succeeds, and all others may be waiting for it.
        """
        queue, _, _, function, passed = failed
        is_stuck = Notes.read(row.notes).attempts >= function.park.max_attempts
        if not (row.order_key and is_stuck) or len(passed) >= _MOST_PASSED or self.is_by_id:
            return
        ids = [*(each.row.id for each in passed), row.id]
        line = self._park_queue.ask(lambda store: store.line(row.order_key, len(ids) + 1))
        if [each.id for each in line[:-1]] != ids or line[-1].state != WAITING:
            return
        if Notes.read(line[-1].notes).is_claimed or not (found := self._read(queue, line[-1])):
            return
        (delivery, payload), lease = found, self._lease(row, function)
        if self._is_over() or not (self._is_allowed(delivery) and self._wait_for_turn()):
            return
        if lease.take():
            try:
                with lease:
                    self._deliver(delivery._replace(passed=(*passed, lease)), payload)
            finally:
                lease.give_back()  # It has no effect if the call is dead by now.

    # Calls that cannot be made.

    def _flag(self, row: Row, notes: Notes, why: Exception) -> None:
        if row.state != FLAGGED:
            notes = notes._replace(problem=f"It cannot be replayed: {why}.")
            self._flags.append(revised(row, notes, FLAGGED))
        if len(self._flags) >= PAGE:
            self._write_flags()

    def _write_flags(self) -> None:
        rows, self._flags = self._flags, []
        if written := self._deliveries.write(*rows):
            self.result.flagged += written
            problem = Notes.read(rows[0].notes).problem
            log.warning("Flagged %d parked call(s), such as %s. %s", written, rows[0].id, problem)

    # One delivery.

    def _is_allowed(self, delivery: Delivery) -> bool:
        queue, function = delivery.queue, delivery.function
        if self.is_wanted(queue.name) and queue.is_half_open is None:
            self._read_status(queue, function.breaker_name)
        if function.is_async and event_loops.running():
            raise ConfigError(
                f"Replay blocks, so it cannot run {function.name} from a coroutine. "
                "Use `await asyncio.to_thread(breakers.control.replay)`."
            )
        return self.is_wanted(queue.name) and (queue.name, function) not in self._blocked

    def _read_status(self, queue: ReplayQueue, breaker: str) -> None:
        """Check the circuit first, or each pass of an outage would count as a refused call."""
        backoff = queue.backoff
        status = self.worker.statuses.own(self.worker.table.declare(breaker))
        queue.is_half_open = status.mode is Mode.AUTO and status.state is State.HALF_OPEN
        if backoff.pauses and self.last_success(breaker) > backoff.failed_at:
            backoff.forget_failures()
        if status.mode is Mode.FORCED_OPEN:
            self.result.refused[queue.name] = "an operator forced it open"
        elif status.mode is Mode.AUTO and status.state is State.OPEN:
            self.result.refused[queue.name] = f"it is open ({status.reason})"
        elif self.worker.now() < backoff.paused_until:
            self.result.refused[queue.name] = backoff.reason

    def _is_postponed(self, delivery: Delivery) -> bool:
        """While the dependency is in doubt, a call that has failed before is a poor test of it."""
        queue, row, notes, function, _ = delivery
        has_failed = notes.attempts and not notes.is_throttled
        is_in_doubt = queue.is_half_open or queue.backoff.failures or queue.backoff.pauses
        if self.is_by_id or not (has_failed and is_in_doubt):
            return False
        if queue.may_postpone:
            queue.put_last(row)
            return True
        if queue.is_half_open and self.has_callers(function.breaker_name):
            self.result.refused[queue.name] = "the probe is left to a call that has not failed"
            return True
        return False

    def _take_over(self, delivery: Delivery) -> None:
        """Move a call whose lease has ended to the back: it may be what killed its replayer."""
        queue, row, _, function, _ = delivery
        why = "The replay outlasted its lease, or was killed."
        notes = self._deliveries.after_failure(delivery, why)
        if notes.strikes >= function.park.max_attempts:
            self._deliveries.put_back(row, notes, function)
            self._advance(queue, row)
            return
        row = revised(row, notes._replace(due=0), WAITING, self._deliveries.place_at_back(row))
        if self._deliveries.write(row):
            queue.put_last(row)

    def _wait_for_turn(self) -> bool:
        while (pause := self.session.next_start - self.worker.now()) > 1e-9:
            clock.sleep(self._clock, min(pause, _POLL_SECONDS))
            if self._is_over():
                return False
        return True

    def _lease(self, row: Row, function: Parkable) -> Lease:
        return Lease(self._park_queue, row, function.park.lease, self._deliveries.store_time)

    def _deliver(self, delivery: Delivery, payload: Payload) -> None:
        queue, row, _, function, _ = delivery
        lease = self._lease(row, function)
        if not lease.take():
            return
        self.session.next_start = self.worker.now() + (1 / self.rate if self.rate else 0)
        queue.backoff.started(self.worker.now())

        call = Call(function.for_replay, function.fn, tuple(payload.args), payload.kwargs)
        error: BaseException | None = None
        try:
            with lease:
                context = Context() if self.is_in_request else copy_context()
                context.run(self._invoke, call, row.id, function, payload)
        except BaseException as raised:
            error = raised
        delivery = delivery._replace(row=lease.row, notes=lease.notes)
        # Nobody can cancel a replay's task, so a cancellation has leaked from one of its own.
        if error and (is_abort(error) or not isinstance(error, Exception | asyncio.CancelledError)):
            self._aborted(delivery, lease, error)
            raise error
        self._discount(function, call, error)
        if error is None:
            self._delivered(delivery)
        elif isinstance(error, NotDelivered):
            self._returned_undelivered(delivery, call, error)
        elif isinstance(error, SurroundingsError):
            self._flag(lease.row, lease.notes._replace(is_misplaced=True), error)
            self._write_flags()
        else:
            self._raised(delivery, call, error)
        if job := call.abandoned_job():
            hold_until(job.done.acquire, self._park_queue, row.id, function.park.lease)
        if not delivery.passed:
            self._advance(queue, row)

    def _aborted(self, delivery: Delivery, lease: Lease, error: BaseException) -> None:
        with suppress(StoreError):  # Then the lease ends by itself.
            if isinstance(error, KeyboardInterrupt):
                lease.give_back()
            else:  # Such as a task's time limit, which this call may hit every time.
                notes = self._deliveries.after_failure(delivery, self._describe(error))
                self._deliveries.put_back(lease.row, notes, delivery.function)

    def _describe(self, error: BaseException) -> str:
        return describe(error, with_text=self.worker.context.error_text)

    def _discount(self, function: Parkable, call: Call, error: BaseException | None) -> None:
        """Keep a replay out of the reports, which counted its caller when it was parked."""
        attempt, state = call.permit, self.worker.states[function.breaker_name]
        if attempt is None:
            if isinstance(error, RejectedError):
                state.note(Counts(hidden=1))
        elif attempt.failed or (attempt.inner_failure and not attempt.inner_success):
            state.note(Counts(hidden=1))
        elif attempt.succeeded or attempt.is_success_counted:
            state.note(Counts(replayed=1))

    def _delivered(self, delivery: Delivery) -> None:
        queue, row = delivery.queue, delivery.row
        self.tried[row.name] += 1
        self._deliveries.succeeded[row.name] = self._park_queue.now()
        queue.is_half_open, queue.inner_refusals = False, 0
        queue.backoff.delivered()
        self.result.delivered += 1
        for lease in delivery.passed:  # First, so that after a crash none can run behind this one.
            lease.end()
            notes = Notes(lease.notes.errors, lease.notes.attempts, problem=_PASSED)
            self._deliveries.bury(revised(lease.row, notes, DEAD))
        self._park_queue.ask(lambda store: store.delete([row.id]))
        self._throttling.delivered(row.name)

    def _invoke(self, call: Call, id: str, function: Parkable, payload: Payload) -> None:
        """Run the call, in a context that ends with it.

        Unless the call is delivered this raises, so that its transactions roll back.
        """
        current_id.set(id)
        current_key.set(payload.order_key)
        inner = Replay(call.options)
        with (
            self._park_queue.around_replay(),
            surroundings.restore(payload.surroundings) as run_async,
            deadlines.only([deadlines.endless()]),  # The fast path does not tell `inner` of a call.
        ):
            current_replay.set(inner)
            if not function.is_async:
                result = call.run()
            # A program that has not imported Trio has no code that needs it.
            elif payload.on_trio and (trio := sys.modules.get("trio")):
                result = trio.run(call.run_async)
            elif run_async:
                result = run_async(call.run_async)
            else:
                result = self.session.runner.run(call.run_async(), context=copy_context())
            deliveries.check_delivered(call.permit, result, inner.setback)

    # A call that was not delivered.

    def _returned_undelivered(self, delivery: Delivery, call: Call, found: NotDelivered) -> None:
        queue = delivery.queue
        if isinstance(found.outcome, RejectedError):  # The function caught it.
            self._raised(delivery, call, found.outcome)
            return
        self.tried[queue.name] += 1
        queue.inner_refusals = 0
        if found.is_final:
            queue.is_half_open = None
            notes = self._deliveries.after_failure(delivery, found.why)
            self._deliveries.put_back(delivery.row, notes, delivery.function, is_final=True)
        else:
            is_mistake = 400 <= (response_status(found.outcome) or 0) < 500
            self._undelivered(delivery, found.outcome, found.why, may_be_outage=not is_mistake)

    def _raised(self, delivery: Delivery, call: Call, error: BaseException) -> None:
        queue, claim, notes, function, _ = delivery
        if call.permit is None and isinstance(error, RejectedError):  # Nothing ran.
            self.result.refused[queue.name] = error.reason
            self._deliveries.write(revised(claim, notes, WAITING))
            return
        inner = as_rejection(error)
        if isinstance(inner, ComponentUnavailableError):  # The queue keeps its order meanwhile.
            why = f"component {inner.name!r} refuses its calls: {inner.reason}"
            self._blocked[queue.name, function] = why
            self._deliveries.write(revised(claim, notes, WAITING))
            return
        self.tried[queue.name] += 1
        queue.inner_refusals = queue.inner_refusals + 1 if inner else 0
        if inner and queue.inner_refusals >= _MAX_INNER_REFUSALS:
            self.result.refused[queue.name] = f"{inner.name!r} refuses its calls: {inner.reason}"
        is_counted = bool(call.permit and call.permit.failed)
        self._undelivered(
            delivery, error, self._describe(error), may_be_outage=is_counted, may_count=not inner
        )

    def _undelivered(
        self,
        delivery: Delivery,
        outcome: object,
        why: str,
        *,
        may_be_outage: bool,
        may_count: bool = True,
    ) -> None:
        queue, claim, _, function, _ = delivery
        was_probe, queue.is_half_open = bool(queue.is_half_open), None
        if (asked := deliveries.requested_wait(outcome)) is not None:
            self._throttling.refused(delivery, why, asked)
            # While it is in doubt whose wait this is, one more call is tried.
            is_enough = queue.backoff.throttles >= MOST_IN_A_ROW
            if is_enough and not self._throttling.is_undecided(queue.name):
                self.result.refused[queue.name] = _SLOW_DOWN
        else:
            notes = self._deliveries.after_failure(delivery, why, may_count=may_count)
            delivered = self.result.delivered
            if (row := self._deliveries.put_back(claim, notes, function)) and may_count:
                self._try_next_in_line(delivery, row)
            if self.result.delivered > delivered or delivery.passed:
                return  # The dependency works, or the first call in the line will back off.
        if was_probe or (may_be_outage and asked is None):
            self._back_off(queue, function.breaker_name, was_probe=was_probe)

    def _back_off(self, queue: ReplayQueue, breaker: str, *, was_probe: bool) -> None:
        backoff, now = queue.backoff, self.worker.now()
        if backoff.failures and self.last_success(breaker) > backoff.failed_at:
            backoff.forget_failures()
        backoff.failed_at = self._park_queue.now()
        backoff.failed(now, self.worker.states[breaker].policy, was_probe=was_probe)
        if now < backoff.paused_until:
            self.result.refused.setdefault(queue.name, backoff.reason)
