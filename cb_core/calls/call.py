"""One call from start to end: fallback, retry, shedding, circuit, bulkhead, timeout.

Each step that waits is written twice, blocking and async. What the steps decide is written once.
A retry is admitted inside the `except` block of the attempt before it, so that if it is refused,
a bare `raise` gives the caller that attempt's exception untouched.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from inspect import isawaitable
from types import CoroutineType
from typing import Any

from cb_core.calls import admission
from cb_core.calls.admission import strike, strike_async
from cb_core.calls.last_good import Entry, Found, LastGood, answers
from cb_core.calls.options import Answer, CallOptions, Fallback
from cb_core.calls.permit import Attempt
from cb_core.calls.retry import Streams
from cb_core.calls.site import CallSite
from cb_core.calls.timeout import AsyncTimeout, make_job, on_a_thread
from cb_core.circuit import libraries, outcomes
from cb_core.circuit.counts import Counts
from cb_core.circuit.declaration import RETRIES, TIMEOUT
from cb_core.circuit.libraries import is_abort, retry_after
from cb_core.errors import CallTimeoutError, ConfigError, RejectedError
from cb_core.events import CallRetried, FallbackUsed
from cb_core.fleet.link import flushed
from cb_core.guards import chain
from cb_core.guards.pool import Job
from cb_core.util import clock
from cb_core.util.logs import log_bug
from cb_core.worker import deadlines
from cb_core.worker.ambient import inner_calls
from cb_core.worker.state import BreakerState

# Choose the fallback that answers a call, and say that it did.


def fallback_for(
    options: CallOptions, error: BaseException, attempt: Attempt | None
) -> Answer | None:
    """Return the call site's answer to an error. `attempt` is None if none was admitted."""
    # A cancellation or an abort may count as a failure, but must go on its way.
    if options.fallback is None or not isinstance(error, Exception):
        return None
    if attempt is None:
        if isinstance(error, RejectedError | CallTimeoutError):
            return options.fallback_for(error, rejected=isinstance(error, RejectedError))
    elif attempt.needs_recovery or _is_asked_for(options, error):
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
            if replay := inner_calls.get():  # The code has said what stands in for this call.
                replay.setback = None
        elif error is not self._original and error.__cause__ is None:
            # Past a frozen class's own __setattr__.
            BaseException.__setattr__(error, "__cause__", self._original)
            # Unlike `raise ... from`, so that a fallback's bug is not taken for a rejection.
            BaseException.__setattr__(error, "__suppress_context__", False)


async def awaited(value: Any) -> Any:
    """Let an async call site have a plain function or fallback."""
    return await value if isawaitable(value) else value


# One call from start to end: fallback, retry, shedding, circuit, bulkhead, timeout.


class Call:
    """A call of a function. A subclass, such as an HTTP request, overrides the hooks at its end."""

    __slots__ = (
        "_job",
        "_newest",
        "_streams",
        "args",
        "attempt",
        "fn",
        "kwargs",
        "options",
        "retries",
        "site",
    )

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
        self.attempt: Attempt | None = None  # The last that was admitted.
        self.retries = 0  # Made so far.
        self._newest: Attempt | None = None  # It may still be waiting for a guard.
        self._job: Job | None = None  # The last attempt's, if it ran on another thread.
        self._streams: Streams | None = None  # Among its arguments, if it may be retried.

    # Blocking.

    def run(self) -> Any:
        entry = self._cache_entry(self.options.last_good) if self.options.last_good else None
        try:
            with flushed:
                result = self._run_attempts()
        except BaseException as error:
            fallback = self._after_error(error, entry)
            if entry and _is_an_outcome(error):
                entry.flush()
            if isinstance(fallback, LastGood):
                fallback = self._recall(entry.find() if entry else None)
            if fallback is None:
                raise
            with RunningFallback(self.site.state(), error):
                return fallback(error, *self.args, **self.kwargs)
        if entry:
            self.note_result(entry, result)
            entry.flush()
            if self._wants_last_good():
                return self._last_good_or(entry.find(), result)
        return result

    def _run_attempts(self) -> Any:
        self._note_streams()
        attempt = self._first(self._admit())
        while True:
            try:
                result = self.run_attempt(attempt)
            except Exception as error:
                if not (again := self._again(attempt, error)):
                    raise
            else:
                if not (again := self._again(attempt, result)):
                    return result
            attempt = again

    def _again(self, last: Attempt, outcome: object) -> Attempt | None:
        pause = self._pause(last, outcome)
        if pause is None:
            return None
        clock.sleep(last.state.context.clock, pause)
        if self.abandoned_job():
            return None
        with self._unless_refused(last):
            if deadlines.allow_a_retry(last.deadline, 0) and self._rewind(last):
                return self._retrying(self._admit(), outcome, pause)
        return None

    def abandoned_job(self) -> Job | None:
        """Return the last attempt's job, if it has timed out and is still running."""
        job = self._job
        return job if job and job.is_given_up and not job.has_ended else None

    def _admit(self) -> Attempt:
        attempt = self._newest = self.site.pass_circuit()
        attempt.deadline = self.attempt.deadline if self.attempt else None
        if attempt.policy.timeout:
            attempt.needs_thread = self.times_out_on_a_thread()
        return admission.pass_guards(attempt)

    # Async.

    async def run_async(self) -> Any:
        entry = self._cache_entry(self.options.last_good) if self.options.last_good else None
        try:
            async with flushed:
                result = await self._run_attempts_async()
        except BaseException as error:
            fallback = self._after_error(error, entry)
            if entry and _is_an_outcome(error):
                await entry.flush_async()
            if isinstance(fallback, LastGood):
                fallback = self._recall(await entry.find_async() if entry else None)
            if fallback is None:
                raise
            with RunningFallback(self.site.state(), error):
                return await awaited(fallback(error, *self.args, **self.kwargs))
        if entry:
            self.note_result(entry, result)
            await entry.flush_async()
            if self._wants_last_good():
                return self._last_good_or(await entry.find_async(), result)
        return result

    async def _run_attempts_async(self) -> Any:
        self._note_streams()
        attempt = self._first(await self._admit_async())
        while True:
            try:
                result = await self.run_attempt_async(attempt)
            except Exception as error:
                if not (again := await self._again_async(attempt, error)):
                    raise
            else:
                if not (again := await self._again_async(attempt, result)):
                    return result
            attempt = again

    async def _again_async(self, last: Attempt, outcome: object) -> Attempt | None:
        pause = self._pause(last, outcome)
        if pause is None:
            return None
        await clock.sleep_async(last.state.context.clock, pause)
        with self._unless_refused(last):
            if deadlines.allow_a_retry(last.deadline, 0) and self._rewind(last):
                return self._retrying(await self._admit_async(), outcome, pause)
        return None

    async def _admit_async(self) -> Attempt:
        attempt = self._newest = await self.site.pass_circuit_async(
            can_time_out=self.can_time_out()
        )
        attempt.deadline = self.attempt.deadline if self.attempt else None
        return await admission.pass_guards_async(attempt)

    # Retries.

    def _first(self, attempt: Attempt) -> Attempt:
        self.attempt = attempt
        if attempt.policy.retries:
            attempt.state.guards.get().budget.count_call(attempt.started)
        return attempt

    def _note_streams(self) -> None:
        if RETRIES in self.options.named:
            self._streams = Streams((*self.args, *self.kwargs.values()))

    def _rewind(self, last: Attempt) -> bool:
        if self._streams is None or self._streams.rewind():
            return True
        message = (
            f"Breaker {last.state.name!r} did not retry a call, since an argument is an iterator "
            "or a stream that cannot be read again. Pass a list or bytes."
        )
        last.state.context.warnings.once(message, message)
        return False

    def _pause(self, last: Attempt, outcome: object) -> float | None:
        """Return the time to wait before a retry, or None if there is to be none."""
        state, policy = last.state, last.policy
        if self.retries >= policy.retries or is_abort(outcome) or not self.may_repeat(outcome):
            return None
        if not (self._wants_retry(last, outcome) and state.lets_calls_through()):
            return None
        pause = chain.retry_pause(policy, self.retries, retry_after(outcome))
        if pause is None or not deadlines.allow_a_retry(last.deadline, pause):
            return None
        if not state.guards.get().budget.spend(policy, state.context.now()):
            return None
        if last.slot:  # A streamed response still holds it.
            last.slot.release()
        return pause

    def _wants_retry(self, last: Attempt, outcome: object) -> bool:
        retry_on = self.options.retry_on
        if retry_on is None:
            return self.deserves_retry(last, outcome)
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

    @contextmanager
    def _unless_refused(self, last: Attempt) -> Iterator[None]:
        """If a retry is not admitted, the caller gets the last attempt's outcome."""
        try:
            yield
        except RejectedError:
            last.state.note(Counts(hidden=int(not last.state.is_rehearsing())))
        except CallTimeoutError:
            pass  # An outer call's deadline has just passed.

    def _retrying(self, attempt: Attempt, outcome: object, pause: float) -> Attempt:
        is_injected = bool(self.attempt and self.attempt.is_injected)
        hidden = int(bool(self.attempt and self.attempt.failed) and not is_injected)
        self.attempt, state = attempt, attempt.state
        self.retries += 1
        error = outcome if isinstance(outcome, BaseException) else None
        try:
            state.note(Counts(retries=1, hidden=hidden))
            state.context.listeners.emit(
                CallRetried(state.name, error, self.retries, pause, injected=is_injected)
            )
        except BaseException:  # A listener was aborted.
            attempt.ignore()
            raise
        return attempt

    # Fallbacks.

    def _after_error(self, error: BaseException, entry: Entry | None) -> Answer | None:
        if self._newest:  # A signal handler may have raised outside the attempt's `with`.
            self._newest.abandon()
        if entry and self.has_run():
            self.note_error(entry, error)
        return self.choose_fallback(error)

    def has_run(self) -> bool:
        """Tell whether the last attempt's outcome is the work's own, and not a rehearsal's."""
        return self.attempt is not None and not (self.attempt.fault and self.attempt.fault.error)

    def _cache_entry(self, last_good: LastGood) -> Entry:
        state = self.site.state()
        entry = Entry(last_good, state.name, state.context.clock, state.context.cache_scope)
        self.place(entry)
        return entry

    def _recall(self, found: Found) -> Fallback | None:
        return found and (lambda *_, **__: self.from_cache(*found))

    def _wants_last_good(self) -> bool:
        """Tell whether the result is a failure, and `last_good` answers every failure."""
        if not (self.attempt and self.attempt.needs_recovery):
            return False
        return isinstance(self.options.fallback_for(Exception(), rejected=False), LastGood)

    def _last_good_or(self, found: Found, failed: Any) -> Any:
        if found is None:
            return failed
        with RunningFallback(self.site.state(), None):
            return self.from_cache(*found)

    # Hooks.

    def run_attempt(self, attempt: Attempt) -> Any:
        """Do the work once, within the timeout, and give the attempt its outcome."""
        with attempt:
            if attempt.fault:
                strike(attempt, attempt.time_limit() if attempt.needs_thread else None)
            if attempt.needs_thread and (seconds := attempt.time_limit()):
                self._job = make_job(partial(self.fn, *self.args, **self.kwargs), seconds)
                result = on_a_thread(attempt, self._job, seconds)
            else:
                result = self.fn(*self.args, **self.kwargs)
            if isinstance(result, CoroutineType):
                attempt.ignore()
                raise coroutine_error(attempt.state.name, result)
            return attempt.returned(result, self.fn)

    async def run_attempt_async(self, attempt: Attempt) -> Any:
        with attempt:
            if attempt.fault:
                await strike_async(attempt, attempt.time_limit())
            async with AsyncTimeout(attempt):
                result = await awaited(self.fn(*self.args, **self.kwargs))
            return attempt.returned(result, self.fn, was_awaited=True)

    def can_time_out(self) -> bool:
        """It is asked of an async call."""
        return True

    def times_out_on_a_thread(self) -> bool:
        return TIMEOUT in self.options.named

    def may_repeat(self, outcome: object) -> bool:
        """Tell whether it is safe to do the work again. `outcome` is a result or an exception."""
        return RETRIES in self.options.named

    def deserves_retry(self, attempt: Attempt, outcome: object) -> bool:
        """It is asked where the call site has no `retry_on`."""
        return attempt.needs_recovery

    def choose_fallback(self, error: BaseException) -> Answer | None:
        return fallback_for(self.options, error, self.attempt)

    def place(self, entry: Entry) -> None:
        """Tell `last_good` what is called, and with what arguments."""
        entry.place(self.fn, self.args, self.kwargs)

    def note_result(self, entry: Entry, result: Any) -> None:
        """Have `last_good` keep the result, or let go of the one that it withdraws."""
        status, headers = answers.head_of(result)
        if answers.is_withdrawal(status):
            entry.withdraw()
        elif status >= 300 or (self.attempt and self.attempt.failed):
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
        entry.flush()  # Django renders off the event loop.

    def note_error(self, entry: Entry, error: BaseException) -> None:
        if answers.withdraws(error, is_failure=bool(self.attempt and self.attempt.needs_recovery)):
            entry.withdraw()

    def from_cache(self, cached: Any) -> Any:
        return cached


def _is_an_outcome(error: BaseException) -> bool:
    """Tell whether it is no order to stop, which must not wait for a cache."""
    return isinstance(error, Exception) and not is_abort(error)


def coroutine_error(name: str, coroutine: "CoroutineType[Any, Any, Any]") -> ConfigError:
    coroutine.close()
    return ConfigError(
        f"Breaker {name!r} cannot see how a coroutine from a plain function ends. "
        "Use call_async, or put protect directly on the async function."
    )
