"""One call's way through the guards: fallback, retry, shedding, circuit, bulkhead, timeout.

Each step that waits is written twice, blocking and async. What the steps decide is written once.
A retry is admitted inside the `except` block of the attempt before it, so that if it is refused,
a bare `raise` gives the caller that attempt's exception untouched.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import CoroutineType
from typing import Any, Protocol

from cb_core.calls import admission
from cb_core.calls.fallback import Answering, awaited, fallback_for
from cb_core.calls.timeout import Deadline, on_a_thread
from cb_core.circuit.outcomes import is_abort
from cb_core.circuit.window import Counts
from cb_core.config.declaration import RETRIES, TIMEOUT
from cb_core.errors import ConfigError, RejectedError
from cb_core.events import CallRetried
from cb_core.fleet.flush import flushed
from cb_core.guards import retry
from cb_core.guards.last_good import Entry, Found, LastGood
from cb_core.guards.pool import Job, Pool
from cb_core.runtime.options import Answer, CallOptions, Fallback
from cb_core.runtime.permit import Permit
from cb_core.runtime.state import BreakerState
from cb_core.util import clock


class Site(Protocol):
    """What a call needs from its call site."""

    _options: CallOptions

    def _cell(self) -> BreakerState: ...

    def _pass(self) -> Permit:
        """Pass the circuit, or raise the rejection."""

    async def _pass_async(self) -> Permit: ...


class Call:
    __slots__ = (
        "_args",
        "_fn",
        "_held",
        "_job",
        "_kwargs",
        "_options",
        "_permit",
        "_pool",
        "_retries",
        "_site",
    )

    def __init__(
        self, site: Site, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        self._site = site
        self._options = site._options
        self._fn = fn
        self._args = args
        self._kwargs = kwargs
        self._permit: Permit | None = None  # The last attempt's.
        self._held: Permit | None = None  # The newest, from before it has a slot.
        self._job: Job | None = None  # The same, if it ran on another thread.
        self._pool: Pool | None = None
        self._retries = 0

    # Blocking.

    def run(self) -> Any:
        entry = self._options.last_good and self._entry(self._options.last_good)
        try:
            with flushed:
                result = self._attempts()
        except BaseException as error:
            if self._held:  # A signal handler may have raised outside its `with`.
                self._held._abandon()
            fallback = self._fallback(error)
            if isinstance(fallback, LastGood):
                fallback = self._recall(entry.find() if entry else None)
            if fallback is None:
                raise
            with Answering(self._site._cell(), error):
                return fallback(error, *self._args, **self._kwargs)
        if entry and self._wants_stand_in():
            return self._stand_in(entry.find(), result)
        if entry and (good := self._to_keep(result)):
            entry.keep(*good)
        return result

    def _attempts(self) -> Any:
        permit = self._first(self._admit())
        while True:
            try:
                result = self._attempt(permit)
            except Exception as error:
                if not (again := self._again(permit, error)):
                    raise
            else:
                if not (self._is_bad(permit, result) and (again := self._again(permit, result))):
                    return result
            permit = again

    def _again(self, last: Permit, outcome: object) -> Permit | None:
        pause = self._pause(last, outcome)
        if pause is None:
            return None
        clock.sleep(last._cell.around.clock, pause)
        if self._job and self._job.is_given_up and not self._job.has_ended:
            return None
        try:
            return self._retrying(self._admit(), outcome, pause)
        except RejectedError:
            last._cell.note(Counts(hidden=1))
            return None

    def _admit(self) -> Permit:
        permit = self._held = self._site._pass()
        policy = permit._cell.policy
        if policy.timeout and TIMEOUT in self._options.named:
            self._pool = pool = permit._cell.guards.get().pool
            if pool.is_full(policy):
                admission.refuse(permit, f"{pool.abandoned} calls that timed out are still running")
        return admission.seat(permit) if policy.max_concurrent else permit

    def _attempt(self, permit: Permit) -> Any:
        with permit:
            if self._pool and (seconds := permit._cell.policy.timeout):
                self._job = Job(partial(self._fn, *self._args, **self._kwargs))
                result = on_a_thread(permit, self._pool, self._job, seconds)
            else:
                result = self._fn(*self._args, **self._kwargs)
            if isinstance(result, CoroutineType):
                permit.ignore()
                raise unseen(permit._cell.name, result)
            return permit._returned(result)

    # Async.

    async def run_async(self) -> Any:
        entry = self._options.last_good and self._entry(self._options.last_good)
        try:
            async with flushed:
                result = await self._attempts_async()
        except BaseException as error:
            if self._held:
                self._held._abandon()
            fallback = self._fallback(error)
            if isinstance(fallback, LastGood):
                fallback = self._recall(await entry.find_async() if entry else None)
            if fallback is None:
                raise
            with Answering(self._site._cell(), error):
                return await awaited(fallback(error, *self._args, **self._kwargs))
        if entry and self._wants_stand_in():
            return self._stand_in(await entry.find_async(), result)
        if entry and (good := self._to_keep(result)):
            await entry.keep_async(*good)
        return result

    async def _attempts_async(self) -> Any:
        permit = self._first(await self._admit_async())
        while True:
            try:
                with permit:
                    async with Deadline(permit):
                        result = await self._fn(*self._args, **self._kwargs)
                    permit._returned(result)
            except Exception as error:
                if not (again := await self._again_async(permit, error)):
                    raise
            else:
                if not (permit._failed and (again := await self._again_async(permit, result))):
                    return result
            permit = again

    async def _again_async(self, last: Permit, outcome: object) -> Permit | None:
        pause = self._pause(last, outcome)
        if pause is None:
            return None
        await clock.sleep_async(last._cell.around.clock, pause)
        try:
            return self._retrying(await self._admit_async(), outcome, pause)
        except RejectedError:
            last._cell.note(Counts(hidden=1))
            return None

    async def _admit_async(self) -> Permit:
        self._held = await self._site._pass_async()
        return await admission.seat_async(self._held)

    # Retries.

    def _first(self, permit: Permit) -> Permit:
        self._permit = permit
        if permit._cell.policy.retries:
            permit._cell.guards.get().budget.earn(permit._started)
        return permit

    def _may_repeat(self) -> bool:
        return RETRIES in self._options.named

    def _is_bad(self, permit: Permit, outcome: object) -> bool:
        return permit._failed

    def _pause(self, last: Permit, outcome: object) -> float | None:
        """Return the time to wait before a retry, or None if there is to be none."""
        cell = last._cell
        policy = cell.policy
        is_left = self._retries < policy.retries and self._is_bad(last, outcome)
        if not (is_left and self._may_repeat() and cell.lets_calls_through()) or is_abort(outcome):
            return None
        pause = retry.pause(policy, self._retries, retry.retry_after(outcome))
        if pause is None or not cell.guards.get().budget.spend(policy, cell.around.now()):
            return None
        if last._slot:  # A streamed response still holds it.
            last._slot.release()
        return pause

    def _retrying(self, permit: Permit, outcome: object, pause: float) -> Permit:
        hidden = int(bool(self._permit and self._permit._failed))
        self._permit, cell = permit, permit._cell
        self._retries += 1
        error = outcome if isinstance(outcome, BaseException) else None
        try:
            cell.note(Counts(retries=1, hidden=hidden))
            cell.around.listeners.emit(CallRetried(cell.name, error, self._retries, pause))
        except BaseException:  # A listener was aborted.
            permit.ignore()
            raise
        return permit

    # Fallbacks.

    def _fallback(self, error: BaseException) -> Answer | None:
        return fallback_for(self._options, error, self._permit)

    def _entry(self, last_good: LastGood) -> Entry | None:
        """Before the call, which may change its arguments."""
        return self._entry_for(last_good, self._fn, self._args)

    def _entry_for(
        self, last_good: LastGood, source: object, args: tuple[Any, ...]
    ) -> Entry | None:
        cell = self._site._cell()
        around = cell.around
        return last_good.entry(cell.name, around.clock, around.scope, source, args, self._kwargs)

    def _to_keep(self, result: Any) -> Found:
        return None if self._permit and self._permit._failed else (result,)

    def _from_kept(self, kept: Any) -> Any:
        return kept

    def _recall(self, found: Found) -> Fallback | None:
        return found and (lambda *_, **__: self._from_kept(*found))

    def _wants_stand_in(self) -> bool:
        """Tell whether the result is a failure, and `last_good` answers every failure."""
        if not (self._permit and self._permit._failed):
            return False
        return isinstance(self._options.fallback_for(Exception(), rejected=False), LastGood)

    def _stand_in(self, found: Found, failed: Any) -> Any:
        if found is None:
            return failed
        with Answering(self._site._cell(), None):
            return self._from_kept(*found)


def unseen(name: str, coroutine: "CoroutineType[Any, Any, Any]") -> ConfigError:
    coroutine.close()
    return ConfigError(
        f"Breaker {name!r} cannot see how a coroutine from a plain function ends. "
        "Use call_async, or put protect directly on the async function."
    )
