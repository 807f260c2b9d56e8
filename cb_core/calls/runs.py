"""Note which view, task or command makes each call, and what the call's trouble does to it.

A *run* is one request to a view, or one execution of a task or a command. It adds up its calls to
each breaker, and hands them to that breaker's worker when it ends. A call may end inside the
garbage collector, so that step takes no lock.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any
from weakref import ref

from cb_core.calls.options import CallOptions, Client
from cb_core.util.logs import log_bug
from cb_core.util.process import after_fork
from cb_core.worker import callers
from cb_core.worker.callers import (
    CLIENT,
    COMMAND,
    FAILED,
    FALLBACK,
    HANDLED,
    HAS_FALLBACK,
    HAS_TIMEOUT,
    INSIDE,
    IS_SPARED,
    NO,
    REFUSED,
    UNSEEN,
    VIEW,
    YES,
    Usage,
)
from cb_core.worker.state import BreakerState
from cb_core.worker.wiring import shut_fast_paths

# A run that goes on, as a daemon's does, hands its calls over after so long, or so many breakers.
_LONG_SECONDS = 10.0
_MOST_BREAKERS = 200
_MOST_NESTED = 8  # Of the calls around a call, those that are looked at.

_run: ContextVar["Run | None"] = ContextVar("breakerboard_run", default=None)
current_run = _run.get  # Every call asks, and this runs no Python code.
_latest: ContextVar["Sighting | None"] = ContextVar("breakerboard_sighting", default=None)


class Run:
    """Making one begins it. `find_name` is asked later, since middleware runs before the view."""

    # Defaults stand here and not in `__init__`, where every request would pay for them.
    has_ended = False
    _uses: "dict[BreakerState, _Use] | None" = None

    def __init__(self, kind: str, find_name: Callable[[], str | None]) -> None:
        self.kind, self._find_name = kind, find_name
        outer, self._since = current_run(), monotonic()
        # Weakly, or runs that nothing ends, as when an app's teardown raises, would form a chain.
        self._outer = ref(outer) if outer else None
        _run.set(self)
        if kind not in callers.expected:
            callers.expected.add(self if kind == COMMAND else kind)
            shut_fast_paths()

    def end_with_status(self, status: int) -> None:
        self.end(str(status) if status >= 400 else None)

    def end_with_stream(self, status: int) -> None:
        """For a streamed body's `close`. A server calls that in a `finally`, also if it broke."""
        error = sys.exception()
        # A visitor who leaves makes a write fail, or has the response cancelled.
        is_cancelled = not isinstance(error, Exception | SystemExit | None)
        if is_cancelled or isinstance(error, BrokenPipeError | ConnectionResetError):
            self.abandon()
        else:
            self.end_with_status(500 if error else status)

    def abandon(self) -> None:
        """End it with no outcome."""
        for use in list((self._uses or {}).values()):
            use.troubles.clear()
        self.end()

    def end(self, harm: str | None = None, *, may_exit: bool = False) -> None:
        """`harm` is its outcome, unless it did its job. It `may_exit` without running `atexit`."""
        if current_run() is self:
            _run.set(self._outer() if self._outer else None)
        if self.has_ended:
            return
        self.has_ended = True
        callers.expected.discard(self)
        if self._uses:
            with _surviving():
                self._finish(self._uses, harm, may_exit)
        self._uses, self._find_name = None, str  # A context that was copied may live on.

    def use_of(self, state: BreakerState) -> "_Use":
        uses = self._uses = self._uses or {}
        is_full = len(uses) > _MOST_BREAKERS
        if is_full or (uses and monotonic() - self._since > _LONG_SECONDS):
            with _surviving():
                self._hand_over(uses)
        if is_full:
            awaited = [each for each in list(uses.items()) if each[1].running or each[1].troubles]
            uses = self._uses = dict(awaited[-_MOST_BREAKERS // 2 :])
        return uses.get(state) or uses.setdefault(state, _Use())

    def _finish(self, uses: "dict[BreakerState, _Use]", harm: str | None, may_exit: bool) -> None:
        all_uses = list(uses.values())
        is_explained = any(use.is_unanswered for use in all_uses)
        for use in all_uses:
            if outcome := use.outcome(harm, is_explained=is_explained):
                use.answers.update((trouble, outcome) for trouble in use.troubles)
        # After a long task, the worker's sync may have gone idle.
        flushes = may_exit or (self.kind != VIEW and monotonic() - self._since > _LONG_SECONDS)
        self._hand_over(uses)
        for sync in {state.context.sync for state in list(uses)} if flushes else ():
            sync.flush()

    def _hand_over(self, uses: "dict[BreakerState, _Use]") -> None:
        now = monotonic()
        took, self._since = now - self._since, now
        name = callers.stored_name(self._find_name())
        for state, use in list(uses.items()):
            usage = use.take(now, took)
            with state.context.locked():
                state.meter.note_caller(self.kind, name, usage, state.context.now())


@contextmanager
def _surviving() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log_bug("A caller is left out of the exposure: recording it", error)


class _Use:
    """One run's calls to one breaker."""

    calls = running = 0
    seconds = 0.0  # In which at least one was running,
    _since = 0.0  # besides those since this time, if one is.
    slowest = 0.0  # Of those that succeeded.
    is_unanswered = False  # The last failed or was refused, and no fallback stood in for it.
    has_fallen_back = False
    is_only_a_route = True
    _is_counted = False  # As a run.

    def __init__(self) -> None:
        self.answers: set[tuple[str, str]] = set()
        self.troubles: set[str] = set()
        self.troubled_inside: set[_Use] = set()

    def begin_call(self) -> None:
        if not self.running:
            self._since = monotonic()
        self.running += 1

    def end_call(self) -> None:
        self.running -= 1
        if not self.running:
            self.seconds += monotonic() - self._since

    def outcome(self, harm: str | None, *, is_explained: bool) -> str | None:
        """Return what its trouble did to the run, or None if a later call made it good.

        A fallback's result may itself break a page. So it takes the blame too, unless the harm
        `is_explained` by some call that had no fallback.
        """
        if harm and harm.startswith("4") and not self.is_unanswered:
            harm = None  # The visitor's request is the likelier cause.
        is_covered = self.has_fallen_back and not self.is_unanswered
        if harm and not (is_covered and is_explained):
            return harm
        return FALLBACK if is_covered else HANDLED if self.is_unanswered else None

    def take(self, now: float, run_seconds: float) -> Usage:
        seconds = self.seconds + (now - self._since if self.running else 0)
        calls, answers, self.answers = max(self.calls, 0), self.answers, set()
        runs = int(bool(calls) and not self._is_counted)
        self._is_counted |= bool(calls)
        self.calls, self.seconds, self._since = 0, 0.0, now
        return Usage(
            runs, calls, seconds, run_seconds, self.slowest, tuple(answers), self.is_only_a_route
        )


class Sighting:
    """One attempt, as its run sees it. It is among its permit's guards, to hear how that ends."""

    _has_ended = False
    _is_judged = False  # Something has shown whether it has a timeout, or that nothing can.

    def __init__(self, run: Run, state: BreakerState, options: CallOptions) -> None:
        latest = _latest.get()
        around = (latest, *latest._outers()) if latest and latest._run is run else ()
        outers = [each for each in around if each._may_hold_calls()][:_MOST_NESTED]
        self._run: Run = run
        self._client: Client = options.client
        self._around: list[ref[Sighting]] = list(map(ref, outers))
        self._is_limited: bool = any(outer._is_limited for outer in outers)
        # A plain fallback answers only its own breaker's refusals.
        self._answers_errors: bool = options.answers_errors
        is_covered = any(each._answers_errors for each in (self, *outers))
        self._has_fallback = YES if is_covered else NO if options.fallback is None else REFUSED
        self._began = monotonic()
        self._use = run.use_of(state)
        self._use.calls += 1
        self._use.is_only_a_route &= options.is_route
        self._use.begin_call()
        _latest.set(self)

    def withdraw(self) -> None:
        """Count nothing, since the attempt was not admitted this way."""
        if self._end():
            self._use.calls -= 1

    def note_preparation(self) -> None:
        """It only prepared for a call, as connecting does. Its time and timeout still count."""
        self._use.calls -= 1

    def note_spared(self) -> None:
        self._use.answers.add((IS_SPARED, YES))

    def note_timeout(self, has_timeout: bool | None) -> None:
        """Say whether the attempt would be given up in a hang. None: there is no telling."""
        self._is_judged = True
        self._is_limited = self._is_limited or bool(has_timeout)
        if has_timeout is None and not self._is_limited:
            return
        self._use.answers.add((HAS_TIMEOUT, YES if self._is_limited else NO))
        # A function's cache lookup may have a timeout while its real work has none.
        if not self._is_limited or self._client in (Client.HTTP, Client.FUNCTION):
            for outer in self._outers():
                if not outer._is_limited:
                    outer._is_judged = True
                    outer._use.answers.add((HAS_TIMEOUT, INSIDE if self._is_limited else NO))

    def outcome(self, permit: Any) -> None:
        if not self._end():
            return
        if permit.fault:
            self._excuse()
        if self._is_limited:
            self._use.answers.add((HAS_TIMEOUT, YES))
        elif self._client is Client.FUNCTION and not self._is_judged:
            self._use.answers.add((HAS_TIMEOUT, UNSEEN))
        self._describe()
        if permit.failed:
            self._note_trouble(FAILED)
        elif permit.succeeded:
            self._use.slowest = max(self._use.slowest, monotonic() - self._began)
            self._use.is_unanswered = False

    def refused(self) -> None:
        self._end()
        self._excuse()
        self._describe()
        self._note_trouble(REFUSED)

    def _end(self) -> bool:
        """Tell whether it had not ended before."""
        if self._has_ended:
            return False
        self._has_ended = True
        self._use.end_call()
        return True

    def _describe(self) -> None:
        self._use.answers.update([(HAS_FALLBACK, self._has_fallback), (CLIENT, self._client.value)])

    def _excuse(self) -> None:
        """Its work did not run, and that may be where the timeout is."""
        for each in (self, *self._outers()):
            each._is_judged = True

    def _note_trouble(self, trouble: str) -> None:
        self._use.troubles.add(trouble)
        self._use.is_unanswered = True
        for outer in self._outers():
            outer._use.troubled_inside.add(self._use)

    def _outers(self) -> list["Sighting"]:
        """Return the calls that it is inside, the innermost first."""
        return [outer for each in self._around if (outer := each())]

    def _may_hold_calls(self) -> bool:
        return not self._has_ended and self._client in (Client.FUNCTION, Client.BACKEND)


def sight(state: BreakerState, options: CallOptions) -> Sighting | None:
    run = current_run()
    return Sighting(run, state, options) if run and not run.has_ended else None


def note_refusal(state: BreakerState, options: CallOptions) -> None:
    if sighting := sight(state, options):
        sighting.refused()


def note_fallback(state: BreakerState) -> None:
    """A fallback has answered for the breaker's last call, and so for the calls inside that."""
    run = current_run()
    if run and not run.has_ended:
        use = run.use_of(state)
        for each in (use, *use.troubled_inside):
            each.has_fallen_back, each.is_unanswered = True, False
        use.troubled_inside.clear()


def note_timeout(has_timeout: bool | None) -> None:
    """Say it of the call that this code is running in."""
    sighting = _latest.get()
    if sighting and not sighting._has_ended:
        sighting.note_timeout(has_timeout)


@after_fork
def _leave_the_parents_run() -> None:
    _run.set(None)
