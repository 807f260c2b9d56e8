"""One attempt at a call, from its admission until its outcome is counted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from math import inf
from typing import Any, Self, TypeVar
from weakref import ref

from cb_core.calls.options import CallOptions
from cb_core.calls.runs import Sighting, current_run, sight
from cb_core.circuit import libraries, outcomes
from cb_core.circuit.counts import Counts
from cb_core.circuit.libraries import as_rejection
from cb_core.circuit.machine import NO_EVIDENCE, Admission
from cb_core.circuit.outcomes import Blame, Matcher, describe, describe_note
from cb_core.circuit.policy import Policy
from cb_core.circuit.rates import AUTO
from cb_core.errors import CallTimeoutError
from cb_core.fleet.settings import Fault
from cb_core.fleet.sync import flushed
from cb_core.guards import LEAST_OVERDUE, Guard
from cb_core.guards.bulkhead import Slot, Waiter
from cb_core.guards.long_queries import Query
from cb_core.guards.worker_share import Claim
from cb_core.util.event_loops import AWAITING
from cb_core.util.logs import log_bug
from cb_core.util.text import place_of
from cb_core.worker.ambient import NORMAL, Replay, Setback, current_replay
from cb_core.worker.deadlines import Deadline
from cb_core.worker.state import BreakerPath, BreakerState


class Permit(ABC):
    """Permission to make one call. The first outcome given stands, and later ones do nothing.

    As a context manager it settles itself by how the block ends.
    """

    @abstractmethod
    def success(self) -> None:
        """Count a success."""

    @abstractmethod
    def failure(self, error: BaseException | str | None = None) -> None:
        """Count a failure, whatever `failures` and `ignore` would make of it."""

    @abstractmethod
    def ignore(self) -> None:
        """Count nothing. If the call was a probe, another call may be one."""

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None: ...

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.__exit__(kind, error, traceback)
        await flushed(AWAITING, error)


T = TypeVar("T")

# Weak, or a block whose end a signal handler cut short would keep its slot for the thread's life.
_entered: ContextVar[tuple["ref[CallPermit]", ...]] = ContextVar("breakerboard_permits", default=())
# The slots of the calls that this thread is running for others, who may have given up on them.
callers_slots: ContextVar[tuple[tuple[BreakerState, ref[Slot]], ...]] = ContextVar(
    "breakerboard_slots", default=()
)


def entered() -> list["CallPermit"]:
    """Return the permits whose blocks this thread or task is inside, outermost first."""
    refs = _entered.get()
    return [permit for each in refs if (permit := each()) and permit.is_inside] if refs else []


class CallPermit(Permit):
    # Defaults stand here and not in `__init__`, where every call would pay for them.
    failed = succeeded = False
    needs_recovery = False  # A retry or a fallback may follow it.
    deadline: Deadline | None = None  # Its call's.
    is_inside = False  # Its `with` block is running.
    priority = NORMAL
    # For guards.
    guards: Sequence[Guard] = ()  # Those still to be told of its outcome.
    needs_thread = False
    may_wait = False
    slot: Slot | None = None
    waiter: Waiter | None = None
    claim: Claim | None = None  # On its worker.
    query: Query | None = None  # If it is a database's call.
    may_be_cut = False  # It only reads, so it may be given a time limit that nobody asked for.
    is_paused = False  # It waits for its visitor or its turn, and not for the dependency.
    has_turn_to_lend = False  # Under `rate_limit`, to a call of the same breaker inside it.
    was_throttled = False  # It got a 429, and that is no failure.
    # In a rehearsal.
    fault: Fault | None = None
    delay = 0.0  # The seconds of its timeout that the fault has used.
    injected_seconds = 0.0  # Of delays, also in the calls inside it.
    is_injected = False  # A rehearsal caused its outcome.
    # For a stream.
    first_item_took: float | None = None
    waiting_since: float | None = None  # For the next item.
    is_success_counted = False
    # Calls inside a probe are part of it, and give it their outcomes.
    probe: "CallPermit | None" = None
    inner_success = False
    inner_failure = ""
    is_by_hand = False  # Its `with breaker` block was entered by calling `__enter__`.
    watcher: object = None  # Abandons it if the end of its `with breaker` block is cut short.
    replay: Replay | None = None  # Of the replay that it is, or is inside.
    sighting: Sighting | None = None  # If a view, a task or a command makes it.

    def __init__(
        self,
        state: BreakerState,
        admission: Admission,
        options: CallOptions,
        started: float,
        fast_path: BreakerPath | None = None,
    ) -> None:
        self.state = state
        self.admission = admission
        self.options = options
        self.started = started
        self.fast_path = fast_path  # That admitted it, if no call inside it need know of it.
        self.unsettled = [True]  # Popping is atomic, so one of two racing threads wins.
        running = state.in_flight.permits
        running.add(ref(self, running.discard))
        if replay := current_replay.get():
            self.replay, replay.setback = replay, None
        if current_run() and not options.is_route and (sighting := sight(state, options)):
            self.sighting, self.guards = sighting, (sighting,)

    @property
    def policy(self) -> Policy:
        return self.state.policy

    @property
    def is_probe(self) -> bool:
        """Tell whether it is a probe, or a part of one."""
        return bool(self.admission.probe or self.probe)

    @property
    def awaits_a_reply(self) -> bool:
        """Tell whether the dependency itself has yet to begin its answer."""
        is_held_here = self.is_paused or self.fault or (self.waiter and not self.slot)
        is_awaited = self.first_item_took is None and not (is_held_here or self.replay)
        return is_awaited and (self.query is None or self.query.is_stuck(self.duration()))

    @property
    def overdue_after(self) -> float | None:
        """On a worker, the limit that `worker_share` goes by."""
        if self.query:  # It awaits a reply only once it is known to be stuck.
            return LEAST_OVERDUE
        return self.claim.overdue_after if self.claim else None

    @property
    def cut_after(self) -> float | None:
        """Its time limit, if it is a probe past its breaker's share of the workers."""
        return self.claim.cut_after if self.claim else None

    @property
    def _timeout(self) -> float:
        return min(self.policy.timeout or inf, self.cut_after or inf)

    def duration(self) -> float:
        if self.first_item_took is None:
            return self.state.context.now() - self.started
        return self.first_item_took

    def outer_slots(self) -> list[Slot]:
        state, slots = self.state, []
        if _entered.get():
            slots += [each.slot for each in entered() if each.state is state and each.slot]
        if lent := callers_slots.get():
            slots += [slot for owner, weak in lent if owner is state and (slot := weak())]
        return slots

    def __enter__(self) -> Self:
        self.is_inside = True
        if self.fast_path:
            return self
        _entered.set((*map(ref, entered()), ref(self)) if _entered.get() else (ref(self),))
        if self.deadline:
            self.deadline.bind()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.leave()
        if error is None:
            self.success()
        else:
            self.raised(error)

    def leave(self) -> None:
        """End its block without giving an outcome."""
        # Not a token's reset: a generator may leave in another context than it entered.
        self.is_inside = False
        if not self.fast_path:
            _entered.set(() if _entered.get() == (ref(self),) else tuple(map(ref, entered())))
        if self.deadline:
            self.deadline.lift()
        if not self.unsettled:
            self._tell_guards()

    # Outcomes.

    def success(self) -> None:
        if self.replay and self._is_replayed_call and (setback := self.replay.setback):
            self._hid(setback)
        if not self._settle(succeeded=True) or self.is_success_counted:
            return
        if self.probe:
            self.probe.inner_success = True
        elif self.inner_failure and not self.inner_success:
            # The probe's function hid its failures, and nothing in it showed a recovery.
            self._count_failure(None, self.inner_failure)
        else:
            path, took = self.state.fast_path, self.duration()
            if self.admission == path.admission and self.started < path.admits_until:
                path.succeed(took, path.now())
            else:
                self.state.succeed(self.admission, self.started, took)

    def failure(self, error: BaseException | str | None = None) -> None:
        with_text = self.state.context.error_text
        if isinstance(error, BaseException):
            self.fail(error, describe(error, with_text=with_text), libraries.retry_after(error))
        else:
            self.fail(None, describe_note(str(error or ""), with_text=with_text))

    def ignore(self) -> None:
        if not self._settle():
            return
        if self.inner_failure and not self.inner_success:
            self._count_failure(None, self.inner_failure)
        else:
            self.state.ignore(self.admission)

    def give_back(self) -> None:
        """It will not be used, so there was no call."""
        if self.sighting:
            self.sighting.withdraw()
        self.ignore()

    def fail(self, error: BaseException | None, description: str, retry_after: float = 0) -> None:
        """Count a failure. The description is stored, so it must hold no secret."""
        if not self._settle(failed=True):
            return
        self.needs_recovery = True
        if self.replay:
            self._tell_replay(Setback(description, error))
        if self.probe:
            self.probe.inner_failure = description
        else:
            self._count_failure(error, description, retry_after)

    def returned(self, result: T, fn: Callable[..., Any], *, was_awaited: bool = False) -> T:
        """Judge what `fn` returned, and hand it back. A good result settles nothing yet."""
        if result is False and self.replay and self._is_replayed_call:
            self.replay.setback = self.replay.setback or Setback("It returned False")
        is_refused = self.options.is_failure is not None and self._is_refused(result)
        if not outcomes.is_plain(result):
            if outcomes.is_response(result):
                if is_refused or self.options.is_failure is None:  # Or it has the last word.
                    self.responded(result, recovers=is_refused)
            elif not is_refused and (work := outcomes.deferred(result, was_awaited=was_awaited)):
                self._deferred(work, fn)
        if is_refused:
            self.fail(None, f"is_failure refused the result ({type(result).__name__})")
        return result

    def _is_refused(self, result: object) -> bool:
        """Tell whether the call site's `is_failure` calls the result a failure."""
        try:
            return self.options.is_failure is not None and bool(self.options.is_failure(result))
        except Exception as error:
            self._predicate_raised(error)
            return False

    def responded(self, response: object, *, recovers: bool) -> None:
        """Count a response as a failure if its status is one."""
        status = libraries.response_status(response)
        if status and outcomes.blame_for_status(status, self.policy) is Blame.DEPENDENCY:
            self.is_injected = self.is_injected or self._is_made_up(response)
            self.fail(None, f"HTTP {status}", libraries.retry_after(response))
            self.needs_recovery = self.failed and recovers
        if status == 429 or self.policy.rate_limit == AUTO:
            self.is_injected = self.is_injected or self._is_made_up(response)
            self.note_quota(response, is_429=status == 429)
        if self.replay and (self.failed or status == 429):
            self._tell_replay(Setback(f"HTTP {status}", response, is_failure=self.failed))

    def raised(self, error: BaseException) -> None:
        """Count the exception as a failure, or ignore it, as `failures` and `ignore` say."""
        if not self.unsettled:
            return
        state, since = self.state, self.waiting_since
        waited = state.context.now() - (self.started if since is None else since)
        try:
            clues = libraries.examine(error)
            blame = outcomes.blame(clues, waited, state.policy, *self._matchers())
            if blame is Blame.UNKNOWN and clues.is_passing_through:
                blame = max(self._blame_for_refusal(e, waited) for e in outcomes.members(error))
        except Exception as bug:
            self._predicate_raised(bug)
            return
        if self.replay and (blame is Blame.OURSELVES or clues.status == 429):
            self._tell_replay(Setback(describe(error), error, is_failure=False))
        if blame is Blame.DEPENDENCY:
            description = describe(error, with_text=state.context.error_text, clues=clues)
            self.fail(error, description, libraries.retry_after(error))
        elif blame is Blame.REQUEST and self.is_probe:
            self.success()
            self.succeeded = False  # The probe did, but not the call.
            self.is_success_counted = True
        else:
            self.needs_recovery = blame is Blame.OURSELVES
            self.ignore()
            if as_rejection(error) and not (self.probe or self.inner_failure or self.replay):
                # No evidence, but a caller was refused.
                marked = int(libraries.is_injected(error))
                state.note(Counts(refused_inside=1, injected=marked, injected_refusals=marked))
        if clues.status and not (clues.is_passing_through or libraries.is_own_answer(error)):
            self.note_quota(error, is_429=clues.status == 429, is_a_call=self.is_success_counted)

    def note_quota(self, outcome: object, *, is_429: bool, is_a_call: bool = True) -> None:
        """Count a 429, and let `auto` read a response or an error that carries one.

        It `is_a_call` if the circuit counts it as a success, since the dependency did answer.
        """
        if self.options.is_route or self.was_throttled:  # A route's 429 is for its own visitor.
            return
        if is_429 and not self.failed:
            self.was_throttled, injected = True, int(self.is_injected)
            self.state.note(Counts(throttled=1, throttled_calls=int(is_a_call), injected=injected))
        if self.policy.rate_limit == AUTO and not self.is_injected:
            self.state.context.quotas().note_reply(self, outcome, is_429=is_429)

    def _blame_for_refusal(self, error: BaseException, waited: float) -> Blame:
        """Count it if `OUTGOING` refused a request inside this call, which would have failed.

        A route is left out, since it serves other pages too, which may not need that host. So is a
        replay, which waits for a refusal to end.
        """
        rejection = as_rejection(error)
        if not (rejection and rejection._stands_for_a_failure) or self.options.is_route:
            return Blame.UNKNOWN
        if self.replay or rejection.name == self.state.name:
            return Blame.UNKNOWN
        clues = libraries.examine(error, as_if_sent=True)
        blame = outcomes.blame(clues, waited, self.policy, *self._matchers())
        return blame if blame is Blame.DEPENDENCY else Blame.UNKNOWN

    def time_limit(self, *, inherits: bool = True) -> float | None:
        """Return how long it may run from now, where it can be interrupted."""
        seconds = max(self._timeout - self.delay, 1e-6)
        if deadline := self.deadline:
            seconds = min(seconds, max(deadline.left() if inherits else deadline.own_left(), 1e-6))
        return seconds if seconds < inf else None

    def timed_out(self, seconds: float, *, own_wait: float = 0.0) -> CallTimeoutError:
        """Count the end of `time_limit`, whatever `failures` names, and return the error to raise.

        `own_wait` is the part of it that was spent on this side, as in a connection pool.
        """
        timeout = self._timeout
        seconds = min(seconds + self.delay, timeout)
        limit = self.deadline.nearest().seconds if self.deadline and seconds < timeout else seconds
        limit = limit if limit < inf else seconds  # An outer call may have ended meanwhile.
        error = self.options.errors.timeout(self.state.name, limit)
        self.state.note(Counts(timeouts=1))
        # A dependency that was left less than half of the usual time is not to blame.
        if seconds - own_wait >= min(timeout, limit) / 2:
            self.fail(error, f"CallTimeoutError (no answer in {limit:g} s)")
        else:
            self.needs_recovery = self.needs_recovery or bool(self.unsettled)
            self._tell_replay(Setback(describe(error), error, is_failure=False))
            self.ignore()
        return error

    def void(self) -> None:
        """Keep its outcome from moving the circuit. If it is a probe, another call may be one."""
        admission, self.admission, self.probe = self.admission, NO_EVIDENCE, None
        if self.unsettled:
            self.state.ignore(admission)

    # In a replay.

    @property
    def _is_replayed_call(self) -> bool:
        return self.replay is not None and self.options is self.replay.own_options

    def _tell_replay(self, setback: Setback) -> None:
        if self.replay and not self._is_replayed_call:
            self.replay.setback = setback

    def _hid(self, setback: Setback) -> None:
        """The function returned, but it is no success, which would show that an outage is over."""
        if not setback.is_failure:
            self.ignore()
        elif self._settle(failed=True):
            self._count_failure(None, setback.why)

    # The garbage collector may call the next two on any thread, so they tell no listener.

    def abandon(self) -> None:
        """Free all that it holds, at whichever step it was interrupted. It counts nothing."""
        self.is_inside = False
        if self.deadline:
            self.deadline.is_binding = False
        if self._settle() and self.admission.probe:
            self.state.dropped_probes.append(self.admission)
        self._tell_guards()

    def reader_left(self) -> None:
        """Count a stream that its reader left early as a success, or only failures would count."""
        if not self._settle() or self.is_success_counted:
            return
        path = self.state.fast_path
        if self.probe:
            self.probe.inner_success = True
        elif self.admission.probe:
            self.state.dropped_probes.append(self.admission)
        elif self.admission == path.admission:
            path.ended = path.now()
            path.durations.append(self.duration())

    def _settle(self, *, failed: bool = False, succeeded: bool = False) -> bool:
        """Tell whether this is the first outcome given."""
        try:
            self.unsettled.pop()
        except IndexError:
            return False
        self.failed, self.succeeded = failed, succeeded
        if (self.guards or self.watcher) and not self.is_inside:
            self._tell_guards()
        return True

    def _tell_guards(self) -> None:
        for guard in self.guards:
            guard.outcome(self)
        self.guards, self.watcher = (), None

    def _count_failure(
        self, error: BaseException | None, description: str, retry_after: float = 0
    ) -> None:
        took, admission = self.duration(), self.admission
        # A replay's payload may be at fault, also in the calls that it makes through other
        # breakers. So its failure is counted and reported, but does not move the circuit.
        if self.replay:
            self.state.ignore(admission)
            admission = NO_EVIDENCE
        is_injected = self.is_injected = self.is_injected or self._is_injected(error, took)
        if is_injected and error is not None:
            libraries.mark_as_injected(error)
        self.state.fail(
            admission, self.started, took, error, description, retry_after, is_injected=is_injected
        )

    def _is_injected(self, error: BaseException | None, took: float) -> bool:
        """Tell whether an injected delay caused the error, or a fault in a call inside this one."""
        if isinstance(error, CallTimeoutError) and self.injected_seconds > took / 2:
            return True
        if error is None or not (libraries.any_is_injected or self.state.context.allows_injection):
            return False
        return libraries.is_injected(error) or self._is_made_up(libraries.peek(error, "response"))

    def _is_made_up(self, response: object) -> bool:
        # Any server could send the header, so it means nothing where there are no rehearsals.
        return self.state.context.allows_injection and libraries.is_made_up(response)

    def _matchers(self) -> tuple[Matcher | None, Matcher | None]:
        """Return `failures` and `ignore`: from the breaker's settings, code or the defaults."""
        options, own = self.options, self.state.entry.matchers
        defaults = self.state.context.defaults.matchers
        failures = defaults.get("failures") if options.failures is None else options.failures
        ignore = defaults.get("ignore") if options.ignore is None else options.ignore
        failures = own.get("failures", failures)
        return options.default_failures if failures is None else failures, own.get("ignore", ignore)

    def _deferred(self, work: outcomes.Deferred, fn: Callable[..., Any]) -> None:
        state = self.state
        message = (
            f"{place_of(fn)} returns {work.what}, whose failures the breaker cannot see. "
            f"{work.cure}."
        )
        state.note_blind_spot(message)
        state.context.warnings.once(message, f"Breaker {state.name!r}: {message}")
        # Work that has not begun is no success. But if the function itself can fail, its returns
        # must count too, or a few errors would be all that the circuit saw.
        if not (work.has_begun or self.is_probe or state.has_failed_lately()):
            self.ignore()
            self.succeeded = True

    def _predicate_raised(self, error: Exception) -> None:
        self.ignore()
        log_bug(f"The call is not counted: a predicate of breaker {self.state.name!r}", error)


class Stream:
    """Counts a generator or a streamed body. Enter it around each wait for an item.

    The call's duration is the time to its first item, and that item settles a probe: a long
    stream must not keep every other call waiting.
    """

    def __init__(self, permit: CallPermit) -> None:
        self.permit = permit
        self.has_begun = False

    def __enter__(self) -> None:
        self.permit.waiting_since = self.permit.state.context.now()
        self.permit.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.permit.leave()
        if isinstance(error, StopIteration | StopAsyncIteration):
            self.permit.success()
        elif isinstance(error, GeneratorExit) and self.has_begun:
            self.permit.reader_left()
        elif error is not None:
            self.permit.raised(error)
        elif not self.has_begun:
            self._begin()
        elif self.permit.claim:
            self.permit.claim.note_data()

    def _begin(self) -> None:
        self.has_begun = True
        first = self.permit
        first.first_item_took, first.delay, first.fault = first.duration(), 0.0, None
        if first.admission.probe and first.unsettled:
            slot, guards, first.slot, first.guards = first.slot, first.guards, None, ()
            first.success()
            # A later break counts as the failure of an ordinary call.
            state, setback = first.state, first.replay.setback if first.replay else None
            rest = self.permit = CallPermit(
                state, state.fast_path.admission, first.options, state.context.now()
            )
            if rest.replay:  # It is no new call, so what the first part met still stands.
                rest.replay.setback = setback
            rest.first_item_took, rest.is_success_counted = 0.0, True
            rest.slot, rest.guards, rest.deadline = slot, guards, first.deadline
            if rest.sighting:
                rest.sighting.withdraw()
            rest.claim, rest.sighting = first.claim, first.sighting
