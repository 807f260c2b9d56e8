"""Deliver parked calls through their breakers."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from typing import Any

from cb_core import clock
from cb_core.call import Call
from cb_core.circuit import State
from cb_core.errors import (
    ComponentUnavailableError,
    ConfigError,
    RejectedError,
    StoreError,
    as_rejection,
)
from cb_core.fleet.records import Mode
from cb_core.outcomes import is_abort
from cb_core.process import has_asyncio_loop
from cb_core.recovery.lot import PAGE
from cb_core.recovery.park import current_id
from cb_core.recovery.parkable import Parkable
from cb_core.recovery.parked import DEAD, FLAGGED, WAITING, Notes, Payload, revised
from cb_core.stores.parking import Row
from cb_core.text import describe
from cb_core.worker import Worker

log = logging.getLogger("breakerboard")

LONGEST_REST = 300.0  # Between two attempts at one call, for a replayer that keeps running.
_REFUSALS = 20  # In a row, by what a function uses, end its breaker's turn.
_LOOK_UP = 0.25  # How often a pause asks whether the replay is over.
_REMEMBERED = 1000  # Failures that a later success in the same pass is held against.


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


@dataclass
class Replayer:
    """One pass over some rows. It holds one claim at a time."""

    worker: Worker
    functions: Mapping[tuple[str, str], Parkable]
    last_success: Callable[[str], float]  # Of any worker's calls, by the breakers' store's clock.
    runner: asyncio.Runner
    rate: float | None
    back: str  # The last place in the queue.
    is_over: Callable[[], bool]
    pace: Pace
    lets_calls_rest: bool = False
    result: Replayed = field(default_factory=Replayed)

    def __post_init__(self) -> None:
        self.tried: Counter[str] = Counter()
        self._lot, self._clock = self.worker.lot, self.worker.clock
        self._offset = 0.0
        self._succeeded: dict[str, float] = {}
        self._failed: deque[Row] = deque(maxlen=_REMEMBERED)
        self._refusals: Counter[str] = Counter()
        self._flags: list[Row] = []
        self._abandoned: list[Row] = []
        self._held_up: dict[Parkable, str] = {}  # By a component, and why.

    def is_wanted(self, name: str) -> bool:
        return name not in self.result.refused

    def run(self, rows: Iterable[Row]) -> None:
        self._offset = self._lot.ask(lambda store: store.now()) - self.worker.now()
        for row in chain(rows, self._abandoned):
            if self.is_over():
                break
            notes = Notes.read(row.notes)
            must_wait = notes.is_claimed or self.lets_calls_rest
            if must_wait and self._store_time() < notes.due:
                continue
            found = self._function_for(row, notes)
            if not (found and self._may_pass(found[0])):
                continue
            if notes.is_claimed:
                self._take_over(row, notes, found[0])
            elif self._wait_for_turn():
                self._deliver(row, notes, *found)
        self._write_flags()
        self._note_the_outrun()
        for function, why in self._held_up.items():
            self.result.refused.setdefault(function.breaker.name, why)

    def _store_time(self) -> float:
        return self.worker.now() + self._offset

    def _write(self, *rows: Row) -> int:
        return self._lot.ask(lambda store: store.replace(rows)) if rows else 0

    # Calls that cannot be made.

    def _function_for(self, row: Row, notes: Notes) -> tuple[Parkable, Payload] | None:
        try:
            payload = Payload.read(row.call)
            function = self.functions.get((row.name, payload.function))
            if function is None:
                raise ValueError(f"the replayer has no function {payload.function} with park")
            _check_fit(function, payload)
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
        if written := self._write(*rows):
            self.result.flagged += written
            problem = Notes.read(rows[0].notes).problem
            log.warning("Flagged %d parked call(s), such as %s. %s", written, rows[0].id, problem)

    # One delivery.

    def _may_pass(self, function: Parkable) -> bool:
        """Look before the first claim, or each pass of an outage would count as a refused call."""
        name = function.breaker.name
        if self.is_wanted(name) and name not in self.tried:
            status = self.worker.own_status(self.worker.declare(name))
            if status.mode is Mode.FORCED_OPEN:
                self.result.refused[name] = "an operator forced it open"
            elif status.mode is Mode.AUTO and status.state is State.OPEN:
                self.result.refused[name] = f"it is open ({status.reason})"
        if function.is_async and has_asyncio_loop():
            raise ConfigError(
                f"Replay blocks, so it cannot run {function.name} from a coroutine. "
                "Use `await asyncio.to_thread(breakers.control.replay)`."
            )
        return self.is_wanted(name) and function not in self._held_up

    def _take_over(self, row: Row, notes: Notes, function: Parkable) -> None:
        """Try it after all the others: it may be what killed its replayer."""
        notes = self._after_failure(row, notes, "The replay outlasted its lease, or was killed.")
        if notes.strikes >= function.park.max_attempts:
            self._put_back(row, notes, function)
            return
        row = revised(row, notes._replace(due=0), WAITING, self._lot.back(row.id, self.back))
        if self._write(row):
            self._abandoned.append(row)

    def _wait_for_turn(self) -> bool:
        while (pause := self.pace.next_start - self.worker.now()) > 1e-9:
            clock.sleep(self._clock, min(pause, _LOOK_UP))
            if self.is_over():
                return False
        return True

    def _deliver(self, row: Row, notes: Notes, function: Parkable, payload: Payload) -> None:
        notes = notes._replace(problem="")
        lease = self._store_time() + self._lease(function)
        claim = revised(row, notes._replace(is_claimed=True, due=lease), WAITING)
        if not self._write(claim):
            return None
        self.pace.next_start = self.worker.now() + (1 / self.rate if self.rate else 0)

        call = Call(function.for_replay, function.fn, tuple(payload.args), payload.kwargs)
        try:
            self._make(call, row.id, function)
        except BaseException as error:
            # Nobody can cancel a replay's task, so a cancellation has leaked from one of its own.
            if isinstance(error, Exception | asyncio.CancelledError) and not is_abort(error):
                return self._raised(claim, notes, function, call, error)
            with suppress(StoreError):  # Then the lease ends by itself.
                if isinstance(error, KeyboardInterrupt):
                    self._write(revised(claim, notes, WAITING))
                else:  # Such as a task's time limit, which this call may hit every time.
                    self._put_back(
                        claim, self._after_failure(row, notes, describe(error)), function
                    )
            raise
        self.tried[row.name] += 1
        if call._permit and call._permit._failed:
            failed = self._after_failure(row, notes, "is_failure refused the result")
            return self._put_back(claim, failed, function)
        self._succeeded[row.name], self._refusals[row.name] = self._lot.now(), 0
        self.result.delivered += 1
        self._lot.ask(lambda store: store.delete([row.id]))
        return None

    def _lease(self, function: Parkable) -> float:
        policy = self.worker.cells[function.breaker.name].policy
        longest = ((policy.timeout or 0) + policy.max_wait) * (policy.retries + 1)
        return max(function.park.lease, 2 * longest)

    def _make(self, call: Call, id: str, function: Parkable) -> Any:
        token = current_id.set(id)
        try:
            with self._lot.around_replay():
                if function.is_async:
                    return self.runner.run(call.run_async(), context=copy_context())
                return call.run()
        finally:
            current_id.reset(token)

    def _raised(
        self, claim: Row, notes: Notes, function: Parkable, call: Call, error: BaseException
    ) -> None:
        name = claim.name
        if call._permit is None and isinstance(error, RejectedError):  # Nothing ran.
            self.result.refused[name] = error.reason
            self._write(revised(claim, notes, WAITING))
            return
        inner = as_rejection(error)
        if isinstance(inner, ComponentUnavailableError):  # The queue keeps its order meanwhile.
            self._held_up[function] = f"component {inner.name!r} refuses its calls: {inner.reason}"
            self._write(revised(claim, notes, WAITING))
            return
        self.tried[name] += 1
        self._refusals[name] = self._refusals[name] + 1 if inner else 0
        if inner and self._refusals[name] >= _REFUSALS:
            self.result.refused[name] = f"{inner.name!r} refuses its calls: {inner.reason}"
        notes = self._after_failure(claim, notes, describe(error), may_count=not inner)
        self._put_back(claim, notes, function)

    def _after_failure(self, row: Row, notes: Notes, text: str, *, may_count: bool = True) -> Notes:
        """A failure is the call's own fault only if another has succeeded since its last one."""
        last = notes.errors[-1][0] if notes.errors else row.parked_at
        counts = may_count and (
            notes.is_outrun
            or self._succeeded.get(row.name, -inf) > last
            or self.last_success(row.name) > last
        )
        attempts = notes.attempts + 1
        due = self._store_time() + min(2.0 ** min(attempts - 1, 20), LONGEST_REST)
        after = Notes(notes.errors, attempts, notes.strikes + counts, due=due)
        return after.with_error(self._lot.now(), text)

    def _put_back(self, row: Row, notes: Notes, function: Parkable) -> None:
        is_dead = notes.strikes >= function.park.max_attempts
        row = revised(row, notes, DEAD if is_dead else WAITING, self._lot.back(row.id, self.back))
        self.result.failed += 1
        if not self._write(row):
            return
        if is_dead:
            self.result.dead += 1
            message = "Breaker %r: the parked call %s is dead after %d attempts. Last error: %s"
            log.error(message, row.name, row.id, notes.attempts, notes.errors[-1][1])
        else:
            self._failed.append(row._replace(call=""))

    def _note_the_outrun(self) -> None:
        """Keep what this pass's successes say of its failures: the next replayer may not know."""
        noted = [(row, Notes.read(row.notes)) for row in self._failed]
        self._write(
            *(
                revised(row, notes._replace(is_outrun=True), WAITING)
                for row, notes in noted
                if self._succeeded.get(row.name, -inf) > notes.errors[-1][0]
            )
        )


def _check_fit(function: Parkable, payload: Payload) -> None:
    if payload.positional is None:
        return
    try:
        now = function.positional(payload.args, payload.kwargs)
    except TypeError as error:
        raise ValueError(f"{function.name} has a new signature ({error})") from None
    if now != payload.positional:
        raise ValueError(
            f"{function.name} has a new signature, which would give its arguments to other "
            f"parameters: {', '.join(now)}"
        )
