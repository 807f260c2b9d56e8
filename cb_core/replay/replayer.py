"""Deliver parked calls through their breakers."""

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any

from cb_core.calls.call import Call
from cb_core.calls.catalog import Catalog
from cb_core.calls.parkable import Parkable
from cb_core.circuit.libraries import is_abort
from cb_core.circuit.machine import State
from cb_core.errors import (
    ComponentUnavailableError,
    ConfigError,
    RejectedError,
    StoreError,
    as_rejection,
)
from cb_core.fleet.records import Mode
from cb_core.parking.backoff import MOST_IN_A_ROW
from cb_core.parking.park import current_id, is_replaying
from cb_core.parking.park_queue import PAGE
from cb_core.parking.parked import DEAD, FLAGGED, WAITING, Notes, Payload, revised
from cb_core.replay import answers
from cb_core.replay.attempts import Attempt, AttemptLog
from cb_core.replay.queue import ReplayQueue
from cb_core.replay.throttling import LONGEST_WAIT, Throttling
from cb_core.runtime.worker import Worker
from cb_core.stores.parking import Row
from cb_core.util import clock, event_loops
from cb_core.util.text import describe

log = logging.getLogger("breakerboard")

_SLOW_DOWN = "the dependency asked for a pause"
_REFUSALS = 20  # In a row, by what a function uses, end its breaker's turn.
_LOOK_UP = 0.25  # How often a pause asks whether the replay is over.


@dataclass(slots=True)
class Replayed:
    """What one replay did."""

    delivered: int = 0
    failed: int = 0
    dead: int = 0  # Of `failed`, those that reached their limit.
    flagged: int = 0  # Newly.
    left: int = 0  # Still waiting or flagged.
    refused: dict[str, str] = field(default_factory=dict)  # Why each breaker let no more through.


@dataclass(slots=True)
class Pace:
    """It outlasts a pass, so that a replayer that keeps running keeps to its rate."""

    next_start: float = -inf


@dataclass(kw_only=True)
class Replayer:
    """One pass over some rows. It holds one claim at a time."""

    worker: Worker
    catalog: Catalog
    last_success: Callable[[str], float]  # Of any worker's calls, by the breakers' store's clock.
    has_callers: Callable[[str], bool]  # Has the breaker lately refused a call in any worker?
    runner: asyncio.Runner
    rate: float | None
    back: str  # The last place in the queue.
    until: float
    is_over: Callable[[], bool]
    pace: Pace
    lets_calls_rest: bool = False
    is_by_id: bool = False  # Somebody chose these calls, so they wait for nothing but the rate.
    result: Replayed = field(default_factory=Replayed)

    def __post_init__(self) -> None:
        self.tried: Counter[str] = Counter()
        self._lot, self._clock = self.worker.park_queue, self.worker.clock
        self._attempts = AttemptLog(self.worker, self.last_success, self.back)
        self._throttling = Throttling(self.worker, self._attempts, self.rate)
        self._flags: list[Row] = []
        self._held_up: dict[tuple[str, Parkable], str] = {}  # By a component, and why.

    def is_wanted(self, name: str) -> bool:
        return name not in self.result.refused

    def run(self, rows: Mapping[str, Iterable[Row]]) -> None:
        """Take each breaker's rows, in their order."""
        self._attempts.read_store_clock()
        queues = [
            ReplayQueue(name, own, self._lot.backoffs[name], partial(self._fetch, name))
            for name, own in rows.items()
        ]
        if self.is_by_id:
            for queue in queues:
                queue.backoff.ready_at = -inf
        while chosen := self._next_queue(queues):
            self._consider(chosen, chosen.pop())
        self._write_flags()
        self._attempts.note_the_outrun()
        self.result.failed, self.result.dead = self._attempts.failed, self._attempts.dead
        for name in filter(self._throttling.is_in_doubt, rows):
            self.result.refused.setdefault(name, _SLOW_DOWN)
        for (name, _), why in self._held_up.items():
            self.result.refused.setdefault(name, why)

    def _fetch(self, name: str, id: str) -> Row | None:
        row = self._lot.ask(lambda store: store.get(id)) if self.is_wanted(name) else None
        return row if row and row.state != DEAD else None

    def _next_queue(self, queues: list[ReplayQueue]) -> ReplayQueue | None:
        """Return the one with the oldest call, of those whose dependency is ready for it."""
        while not self.is_over():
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
            clock.sleep(self._clock, min(*waits.values(), _LOOK_UP))
        return None

    def _consider(self, queue: ReplayQueue, row: Row) -> None:
        notes = Notes.read(row.notes)
        is_resting = notes.due > self._attempts.store_time()
        if notes.is_throttled and not notes.is_claimed:
            obeys = self.is_wanted(row.name) and not self.is_by_id
            if obeys and self._throttling.must_wait(queue, row, notes):
                return
        elif is_resting and (notes.is_claimed or self.lets_calls_rest):
            return
        found = self._function_for(row, notes)
        if not found:
            return
        attempt = Attempt(queue, row, notes, found[0])
        if not self._may_pass(attempt):
            return
        if notes.is_claimed:
            self._take_over(attempt)
        elif not self._gives_way(attempt) and self._wait_for_turn():
            self._deliver(attempt, found[1])

    # Calls that cannot be made.

    def _function_for(self, row: Row, notes: Notes) -> tuple[Parkable, Payload] | None:
        try:
            payload = Payload.read(row.call)
            function = self.catalog.function_for(row.name, payload)
        except ValueError as error:
            if row.state != FLAGGED:
                problem = f"It cannot be replayed: {error}."
                self._flags.append(revised(row, notes._replace(problem=problem), FLAGGED))
            if len(self._flags) >= PAGE:
                self._write_flags()
            return None
        return function, payload

    def _write_flags(self) -> None:
        rows, self._flags = self._flags, []
        if written := self._attempts.write(*rows):
            self.result.flagged += written
            problem = Notes.read(rows[0].notes).problem
            log.warning("Flagged %d parked call(s), such as %s. %s", written, rows[0].id, problem)

    # One delivery.

    def _may_pass(self, attempt: Attempt) -> bool:
        queue, function = attempt.queue, attempt.function
        if self.is_wanted(queue.name) and queue.is_half_open is None:
            self._read_status(queue, function.breaker_name)
        if function.is_async and event_loops.running():
            raise ConfigError(
                f"Replay blocks, so it cannot run {function.name} from a coroutine. "
                "Use `await asyncio.to_thread(breakers.control.replay)`."
            )
        return self.is_wanted(queue.name) and (queue.name, function) not in self._held_up

    def _read_status(self, queue: ReplayQueue, breaker: str) -> None:
        """Look before a claim, or each pass of an outage would count as a refused call."""
        status, backoff = (
            self.worker.statuses.own(self.worker.table.declare(breaker)),
            queue.backoff,
        )
        queue.is_half_open = status.mode is Mode.AUTO and status.state is State.HALF_OPEN
        if backoff.pauses and self.last_success(breaker) > backoff.failed_at:
            backoff.forget_failures()
        if status.mode is Mode.FORCED_OPEN:
            self.result.refused[queue.name] = "an operator forced it open"
        elif status.mode is Mode.AUTO and status.state is State.OPEN:
            self.result.refused[queue.name] = f"it is open ({status.reason})"
        elif self.worker.now() < backoff.paused_until:
            self.result.refused[queue.name] = backoff.reason

    def _gives_way(self, attempt: Attempt) -> bool:
        """While the dependency is in doubt, a call that has failed before is a poor test of it."""
        queue, row, notes, function = attempt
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

    def _take_over(self, attempt: Attempt) -> None:
        """Try it after all the others: it may be what killed its replayer."""
        queue, row, _, function = attempt
        notes = self._attempts.after_failure(
            attempt, "The replay outlasted its lease, or was killed."
        )
        if notes.strikes >= function.park.max_attempts:
            self._attempts.put_back(row, notes, function)
            return
        row = revised(row, notes._replace(due=0), WAITING, self._lot.back(row.id, self.back))
        if self._attempts.write(row):
            queue.put_last(row)

    def _wait_for_turn(self) -> bool:
        while (pause := self.pace.next_start - self.worker.now()) > 1e-9:
            clock.sleep(self._clock, min(pause, _LOOK_UP))
            if self.is_over():
                return False
        return True

    def _deliver(self, attempt: Attempt, payload: Payload) -> None:
        queue, row, notes, function = attempt
        notes = notes._replace(problem="")
        lease = self._attempts.store_time() + self._lease(function)
        claim = revised(row, notes._replace(is_claimed=True, due=lease), WAITING)
        if not self._attempts.write(claim):
            return None
        attempt = attempt._replace(row=claim, notes=notes)
        self.pace.next_start = self.worker.now() + (1 / self.rate if self.rate else 0)
        queue.backoff.started(self.worker.now())

        call = Call(function.for_replay, function.fn, tuple(payload.args), payload.kwargs)
        try:
            result = self._make(call, row.id, function, on_trio=payload.on_trio)
        except BaseException as error:
            # Nobody can cancel a replay's task, so a cancellation has leaked from one of its own.
            if isinstance(error, Exception | asyncio.CancelledError) and not is_abort(error):
                return self._raised(attempt, call, error)
            with suppress(StoreError):  # Then the lease ends by itself.
                if isinstance(error, KeyboardInterrupt):
                    self._attempts.write(revised(claim, notes, WAITING))
                else:  # Such as a task's time limit, which this call may hit every time.
                    self._attempts.put_back(
                        claim, self._attempts.after_failure(attempt, describe(error)), function
                    )
            raise
        self.tried[row.name] += 1
        queue.inner_refusals = 0
        if failure := answers.undelivered(call.attempt, result):
            if failure.is_final:
                queue.is_half_open, notes = None, self._attempts.after_failure(attempt, failure.why)
                self._attempts.put_back(claim, notes, function, is_final=True)
                return None
            is_mistake = 400 <= (answers.response_status(result) or 0) < 500
            return self._undelivered(attempt, result, failure.why, may_be_outage=not is_mistake)
        self._attempts.succeeded[row.name], queue.is_half_open = self._lot.now(), False
        queue.backoff.delivered()
        self.result.delivered += 1
        self._lot.ask(lambda store: store.delete([row.id]))
        self._throttling.delivered(row.name)
        return None

    def _lease(self, function: Parkable) -> float:
        policy = self.worker.states[function.breaker_name].policy
        longest = ((policy.timeout or 0) + policy.max_wait) * (policy.retries + 1)
        return max(function.park.lease, 2 * longest)

    def _make(self, call: Call, id: str, function: Parkable, *, on_trio: bool) -> Any:
        id_token, replay_token = current_id.set(id), is_replaying.set(True)
        try:
            with self._lot.around_replay():
                # A program that has not imported Trio has no code that needs it.
                if function.is_async and on_trio and (trio := sys.modules.get("trio")):
                    return trio.run(call.run_async)
                if function.is_async:
                    return self.runner.run(call.run_async(), context=copy_context())
                return call.run()
        finally:
            is_replaying.reset(replay_token)
            current_id.reset(id_token)

    # A call that was not delivered.

    def _raised(self, attempt: Attempt, call: Call, error: BaseException) -> None:
        queue, claim, notes, function = attempt
        if call.attempt is None and isinstance(error, RejectedError):  # Nothing ran.
            self.result.refused[queue.name] = error.reason
            self._attempts.write(revised(claim, notes, WAITING))
            return
        inner = as_rejection(error)
        if isinstance(inner, ComponentUnavailableError):  # The queue keeps its order meanwhile.
            why = f"component {inner.name!r} refuses its calls: {inner.reason}"
            self._held_up[queue.name, function] = why
            self._attempts.write(revised(claim, notes, WAITING))
            return
        self.tried[queue.name] += 1
        queue.inner_refusals = queue.inner_refusals + 1 if inner else 0
        if inner and queue.inner_refusals >= _REFUSALS:
            self.result.refused[queue.name] = f"{inner.name!r} refuses its calls: {inner.reason}"
        is_counted = bool(call.attempt and call.attempt.failed)
        self._undelivered(
            attempt, error, describe(error), may_be_outage=is_counted, may_count=not inner
        )

    def _undelivered(
        self,
        attempt: Attempt,
        outcome: object,
        why: str,
        *,
        may_be_outage: bool,
        may_count: bool = True,
    ) -> None:
        queue, claim, _, function = attempt
        was_probe, queue.is_half_open = bool(queue.is_half_open), None
        if (asked := answers.asked_wait(outcome)) is not None:
            self._throttling.refused(attempt, why, asked)
            # While it is in doubt whose wait this is, one more call is tried.
            is_enough = queue.backoff.throttles >= MOST_IN_A_ROW
            if is_enough and not self._throttling.is_in_doubt(queue.name):
                self.result.refused[queue.name] = _SLOW_DOWN
        else:
            notes = self._attempts.after_failure(attempt, why, may_count=may_count)
            self._attempts.put_back(claim, notes, function)
        if was_probe or (may_be_outage and asked is None):
            self._back_off(queue, function.breaker_name, was_probe=was_probe)

    def _back_off(self, queue: ReplayQueue, breaker: str, *, was_probe: bool) -> None:
        backoff, now = queue.backoff, self.worker.now()
        if backoff.failures and self.last_success(breaker) > backoff.failed_at:
            backoff.forget_failures()
        backoff.failed_at = self._lot.now()
        backoff.failed(now, self.worker.states[breaker].policy, was_probe=was_probe)
        if now < backoff.paused_until:
            self.result.refused.setdefault(queue.name, backoff.reason)
