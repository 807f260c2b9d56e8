"""One call from start to end: fallback, retry, shedding, circuit, bulkhead, timeout.

The steps that wait are written once, as coroutines. `run` and `run_async` only put them in order,
so that a blocking function runs inside no coroutine, which would change its `StopIteration`.
A retry is admitted inside the `except` block of the attempt before it, so that if it is refused,
a bare `raise` gives the caller that attempt's exception untouched.
"""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import isawaitable
from types import CoroutineType
from typing import Any

from cb_core.calls.admission import (
    SHUT,
    CallSite,
    KeyedSites,
    apply_fault,
    ask_guards,
    pass_circuit_at_once,
    pass_guards,
)
from cb_core.calls.last_good import Entry, LastGood, answers
from cb_core.calls.options import Answer, CallOptions, Fallback
from cb_core.calls.permit import CallPermit
from cb_core.calls.runs import current_run, note_fallback
from cb_core.calls.timeout import AsyncTimeout, make_job, on_a_thread
from cb_core.circuit import libraries, outcomes
from cb_core.circuit.counts import Counts
from cb_core.circuit.declaration import RETRIES, TIMEOUT
from cb_core.circuit.libraries import is_abort, retry_after
from cb_core.errors import CallTimeoutError, ConfigError, RejectedError
from cb_core.events import CallRetried, FallbackUsed
from cb_core.fleet.sync import flushed, pending_flush
from cb_core.guards import retry
from cb_core.guards.pool import Job
from cb_core.guards.retry import Streams, streams_among
from cb_core.util.event_loops import AWAITING, BLOCKING, Waits, finish
from cb_core.util.logs import log_bug
from cb_core.worker import deadlines
from cb_core.worker.ambient import current_replay
from cb_core.worker.state import BreakerState


def fallback_for(
    options: CallOptions, error: BaseException, permit: CallPermit | None
) -> Answer | None:
    """Return the call site's answer to an error. `permit` is None if none was admitted."""
    # A cancellation or an abort may count as a failure, but must go on its way.
    if options.fallback is None or not isinstance(error, Exception):
        return None
    if permit is None:
        if isinstance(error, RejectedError | CallTimeoutError):
            return options.fallback_for(error, rejected=isinstance(error, RejectedError))
    elif permit.needs_recovery or libraries.as_rejection(error) or _is_asked_for(options, error):
        return options.fallback_for(error, rejected=False)
    return None


def _is_asked_for(options: CallOptions, error: Exception) -> bool:
    """A fallback that names an error's exact class answers it, even if the circuit ignores it."""

    def is_named(each: BaseException) -> bool:
        # Naming requests.HTTPError asks for outages and quotas, but not for each 404.
        is_vague = (
            libraries.stands_for_any_status(type(each)) and libraries.error_status(each) != 429
        )
        return type(each) in by_type and not (is_vague or outcomes.is_passing_through(each))

    by_type = options.fallback if isinstance(options.fallback, Mapping) else {}
    return all(map(is_named, outcomes.members(error)))


class RunningFallback:
    """The block in which a fallback runs. An error of its own gets the original as its cause."""

    __slots__ = ("_original", "_state")

    def __init__(self, state: BreakerState, original: BaseException | None) -> None:
        self._state = state
        self._original = original

    def __enter__(self) -> None:
        state = self._state
        state.context.listeners.emit(
            FallbackUsed(state.name, self._original, injected=state.is_rehearsing())
        )

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):
            self._state.note(Counts(fallbacks=1))
            if current_run():
                note_fallback(self._state)
            if replay := current_replay.get():  # The code has said what stands in for this call.
                replay.setback = None
        elif error is not self._original and error.__cause__ is None:
            # Past a frozen class's own __setattr__.
            BaseException.__setattr__(error, "__cause__", self._original)
            # Unlike `raise ... from`, so that a fallback's bug is not taken for a rejection.
            BaseException.__setattr__(error, "__suppress_context__", False)


async def awaited(value: Any) -> Any:
    """Let an async call site have a plain function or fallback."""
    return await value if isawaitable(value) else value


class Call:
    """A call of a function. A subclass, such as an HTTP request, overrides the hooks at its end."""

    permit: CallPermit | None = None  # The last that was admitted.
    retries = 0  # Made so far.
    _newest: CallPermit | None = None  # It may still be waiting for a guard.
    _job: Job | None = None  # The last attempt's, if it ran on another thread.
    _streams: Streams | None = None  # Among its arguments, if it may be retried.
    _entry: Entry | None = None  # Its place among the results of `last_good`.

    def __init__(
        self,
        site: CallSite,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> None:
        self.site = site
        self.options = site.options
        self.fn = fn
        self.args = args
        self.kwargs = kwargs

    def run(self) -> Any:
        try:
            permit = self._begin(BLOCKING) or finish(self._admit(BLOCKING))
            while True:
                try:
                    result = self.run_attempt(permit)
                except Exception as error:
                    if not (again := finish(self._retry(BLOCKING, permit, error))):
                        raise
                else:
                    if not self.deserves_retry(permit, result):
                        break
                    if not (again := finish(self._retry(BLOCKING, permit, result))):
                        break
                permit = again
        except BaseException as error:
            if (fallback := finish(self._recover(BLOCKING, error))) is None:
                raise
            with RunningFallback(self.site.state(), error):
                return fallback(error, *self.args, **self.kwargs)
        return finish(self._end(BLOCKING, result)) if self._entry or pending_flush.get() else result

    async def run_async(self) -> Any:
        try:
            permit = self._begin(AWAITING) or await self._admit(AWAITING)
            while True:
                try:
                    result = await self.run_attempt_async(permit)
                except Exception as error:
                    if not (again := await self._retry(AWAITING, permit, error)):
                        raise
                else:
                    if not self.deserves_retry(permit, result):
                        break
                    if not (again := await self._retry(AWAITING, permit, result)):
                        break
                permit = again
        except BaseException as error:
            if (fallback := await self._recover(AWAITING, error)) is None:
                raise
            with RunningFallback(self.site.state(), error):
                return await awaited(fallback(error, *self.args, **self.kwargs))
        return await self._end(AWAITING, result) if self._entry or pending_flush.get() else result

    # Admission.

    def _begin(self, waits: Waits) -> CallPermit | None:
        """Note what the work may change, and admit the first attempt if that takes no waiting."""
        options, path = self.options, self.site.ref.fast_path
        if options.last_good:
            self._place(options.last_good)
        if RETRIES in options.named:
            self._streams = streams_among(self.args, self.kwargs)
        if waits.can_await and (path is SHUT or TIMEOUT not in path.state.declaration.allows):
            return None  # Its breaker has yet to hear that a coroutine calls it.
        permit = self._newest = pass_circuit_at_once(path, options)
        if permit and not permit.fast_path:
            self._choose_thread(waits, permit)
            ask_guards(permit)
        return permit and self._admitted(permit)

    async def _admit(self, waits: Waits) -> CallPermit:
        can_time_out = waits.can_await and self.can_time_out()
        permit = self._newest = await self.site.pass_circuit(waits, can_time_out=can_time_out)
        permit.deadline = self.permit.deadline if self.permit else None
        permit.may_be_cut = self.only_reads()
        self._choose_thread(waits, permit)
        return self._admitted(await pass_guards(waits, permit))

    def _choose_thread(self, waits: Waits, permit: CallPermit) -> None:
        if permit.state.policy.timeout and not waits.can_await:
            permit.needs_thread = self.times_out_on_a_thread()

    def _admitted(self, permit: CallPermit) -> CallPermit:
        if permit.state.policy.retries and not self.permit:
            permit.state.retry_budget.count_call(permit.started)
        self.permit = permit
        return permit

    # Retries.

    async def _retry(self, waits: Waits, last: CallPermit, outcome: object) -> CallPermit | None:
        """Pause and admit another attempt. Without one, the caller gets this outcome."""
        if (pause := self._pause(last, outcome)) is None:
            return None
        state = last.state
        await waits.sleep(state.context.clock, pause)
        if self.abandoned_job() or not (
            deadlines.allow_a_retry(last.deadline, 0) and self._rewind(last)
        ):
            return None
        try:
            permit = await self._admit(waits)
        except RejectedError:
            state.note(Counts(hidden=int(not state.is_rehearsing())))
            return None
        except CallTimeoutError:
            return None  # An outer call's deadline has just passed.
        self.retries += 1
        was_bad = (last.failed or last.was_throttled) and not last.is_injected
        state.note(Counts(retries=1, hidden=int(was_bad)))
        error = outcome if isinstance(outcome, BaseException) else None
        retried = CallRetried(state.name, error, self.retries, pause, injected=last.is_injected)
        state.context.listeners.emit(retried)
        return permit

    def abandoned_job(self) -> Job | None:
        """Return the last attempt's job, if it has timed out and is still running."""
        job = self._job
        return job if job and job.is_given_up and not job.has_ended else None

    def _rewind(self, last: CallPermit) -> bool:
        if self._streams is None or self._streams.rewind():
            return True
        message = (
            f"Breaker {last.state.name!r} did not retry a call, since an argument is an iterator "
            "or a stream that cannot be read again. Pass a list or bytes."
        )
        last.state.context.warnings.once(message, message)
        return False

    def _pause(self, last: CallPermit, outcome: object) -> float | None:
        """Return the time to wait before a retry, or None if there is to be none."""
        state, policy = last.state, last.policy
        if self.retries >= policy.retries or is_abort(outcome) or not self.may_repeat(outcome):
            return None
        if not (self._wants_retry(last, outcome) and state.lets_calls_through()):
            return None
        pause = retry.retry_pause(policy, self.retries, retry_after(outcome))
        if pause is None or not deadlines.allow_a_retry(last.deadline, pause):
            return None
        if not state.retry_budget.spend(policy, state.context.now()):
            return None
        if last.slot:  # A streamed response still holds it.
            last.slot.release()
        return pause

    def _wants_retry(self, last: CallPermit, outcome: object) -> bool:
        retry_on = self.options.retry_on
        if retry_on is None:
            is_refusal = isinstance(outcome, Exception) and libraries.as_rejection(outcome)
            return not is_refusal and self.deserves_retry(last, outcome)
        if not isinstance(outcome, Exception) or outcomes.is_passing_through(outcome):
            return False
        errors = outcomes.members(outcome)
        if isinstance(retry_on, tuple):
            return type(outcome) in retry_on or all(isinstance(e, retry_on) for e in errors)
        try:
            return all(map(retry_on, errors))
        except Exception as bug:
            log_bug(f"The call is not retried: retry_on of breaker {last.state.name!r}", bug)
            return False

    # Fallbacks.

    async def _recover(self, waits: Waits, error: BaseException) -> Fallback | None:
        """Return the fallback that answers an error, if any does."""
        if self._newest:  # A signal handler may have raised outside the attempt's `with`.
            self._newest.abandon()
        await flushed(waits, error)
        entry = self._entry
        if entry and self.has_run():
            self.note_error(entry, error)
        fallback = self.choose_fallback(error)
        # An order to stop must not wait for a cache.
        if entry and isinstance(error, Exception) and not is_abort(error):
            await entry.flush(waits)
        if not isinstance(fallback, LastGood):
            return fallback
        found = await entry.find(waits) if entry else None
        return found and (lambda *_, **__: self.from_cache(*found))

    async def _end(self, waits: Waits, result: Any) -> Any:
        """Give `last_good` a good result, or let it replace a failed one."""
        await flushed(waits)
        if not (entry := self._entry):
            return result
        self.note_result(entry, result)
        await entry.flush(waits)
        has_failed = self.permit and self.permit.needs_recovery
        answer = has_failed and self.options.fallback_for(Exception(), rejected=False)
        if isinstance(answer, LastGood) and (found := await entry.find(waits)):
            with RunningFallback(self.site.state(), None):
                return self.from_cache(*found)
        return result

    def has_run(self) -> bool:
        """Tell whether the last attempt's outcome is the work's own, and not a rehearsal's."""
        return self.permit is not None and not (self.permit.fault and self.permit.fault.error)

    def _place(self, last_good: LastGood) -> None:
        state = self.site.state()
        self._entry = Entry(last_good, state.name, state.context.clock, state.context.cache_scope)
        self.place(self._entry)

    # Hooks.

    def run_attempt(self, permit: CallPermit) -> Any:
        """Do the work once, within the timeout, and give the attempt its outcome."""
        with permit:
            if permit.fault:
                limit = permit.time_limit() if permit.needs_thread else None
                finish(apply_fault(BLOCKING, permit, limit))
            if permit.needs_thread and (seconds := permit.time_limit()):
                self._job = make_job(partial(self.fn, *self.args, **self.kwargs), seconds)
                result = on_a_thread(permit, self._job, seconds)
            else:
                result = self.fn(*self.args, **self.kwargs)
            if isinstance(result, CoroutineType):
                permit.ignore()
                raise coroutine_error(permit.state.name, result)
            return permit.returned(result, self.fn)

    async def run_attempt_async(self, permit: CallPermit) -> Any:
        with permit:
            if permit.fault:
                await apply_fault(AWAITING, permit, permit.time_limit())
            async with AsyncTimeout(permit):
                result = await awaited(self.fn(*self.args, **self.kwargs))
            return permit.returned(result, self.fn, was_awaited=True)

    def can_time_out(self) -> bool:
        """It is asked of an async call."""
        return True

    def only_reads(self) -> bool:
        """Tell whether the work can be stopped at any moment, and changes nothing."""
        return False

    def times_out_on_a_thread(self) -> bool:
        return TIMEOUT in self.options.named

    def may_repeat(self, outcome: object) -> bool:
        """Tell whether it is safe to do the work again. `outcome` is a result or an exception."""
        return RETRIES in self.options.named

    def deserves_retry(self, permit: CallPermit, outcome: object) -> bool:
        """It is asked where the call site has no `retry_on`."""
        return permit.needs_recovery

    def choose_fallback(self, error: BaseException) -> Answer | None:
        return fallback_for(self.options, error, self.permit)

    def place(self, entry: Entry) -> None:
        """Tell `last_good` what is called, and with what arguments."""
        entry.place(self.fn, self.args, self.kwargs)

    def note_result(self, entry: Entry, result: Any) -> None:
        """Have `last_good` keep the result, or let go of the one that it withdraws."""
        status, headers = answers.head_of(result)
        if answers.is_withdrawal(status):
            entry.withdraw()
        elif status >= 300 or (self.permit and self.permit.failed):
            return
        elif answers.forbids_keeping(headers) or answers.sets_a_cookie(headers):
            entry.skip("the response sets a cookie, or has no-store")
            entry.withdraw()
        elif answers.is_unrendered(result):
            result.add_post_render_callback(partial(self._note_rendered, entry))
        else:
            entry.keep(result, is_private=answers.is_private(headers))

    def _note_rendered(self, entry: Entry, page: Any) -> None:
        """Only now is it known whether the page reads the session or has a CSRF token."""
        self.note_result(entry, page)
        finish(entry.flush(BLOCKING))  # Django renders off the event loop.

    def note_error(self, entry: Entry, error: BaseException) -> None:
        if answers.withdraws(error, is_failure=bool(self.permit and self.permit.needs_recovery)):
            entry.withdraw()

    def from_cache(self, cached: Any) -> Any:
        return cached


def as_function(
    site: CallSite, fn: Callable[..., Any], keyed: KeyedSites | None
) -> Callable[..., Any]:
    """Wrap a function whose every call needs more than the fast path has."""

    def protected(*args: Any, **kwargs: Any) -> Any:
        chosen = finish(keyed.choose(BLOCKING, args, kwargs)) if keyed else site
        return Call(chosen, fn, args, kwargs).run()

    return protected


def as_coroutine(
    site: CallSite, fn: Callable[..., Any], keyed: KeyedSites | None
) -> Callable[..., Any]:
    async def protected(*args: Any, **kwargs: Any) -> Any:
        chosen = await keyed.choose(AWAITING, args, kwargs) if keyed else site
        return await Call(chosen, fn, args, kwargs).run_async()

    return protected


def coroutine_error(name: str, coroutine: "CoroutineType[Any, Any, Any]") -> ConfigError:
    coroutine.close()
    return ConfigError(
        f"Breaker {name!r} cannot see how a coroutine from a plain function ends. "
        "Use call_async, or put protect directly on the async function."
    )
