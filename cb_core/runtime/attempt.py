"""One attempt at a call, from its admission until its outcome is counted."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeVar
from weakref import ref

from cb_core.circuit import outcomes
from cb_core.circuit.machine import NO_EVIDENCE, Ticket
from cb_core.circuit.outcomes import Matcher
from cb_core.circuit.policy import Policy
from cb_core.circuit.window import Counts
from cb_core.config.priorities import NORMAL
from cb_core.errors import CallTimeoutError
from cb_core.guards.base import Guard
from cb_core.guards.slots import Slot, Waiter
from cb_core.parking.park import is_replaying
from cb_core.runtime.options import CallOptions
from cb_core.runtime.permit import Permit
from cb_core.runtime.state import BreakerState, Path
from cb_core.util.logs import log_bug
from cb_core.util.text import scrub

T = TypeVar("T")

# Weak, or a block whose end a signal handler cut short would keep its slot for the thread's life.
_entered: ContextVar[tuple["ref[Attempt]", ...]] = ContextVar("breakerboard_attempts", default=())
# The slots of the calls that this thread is running for others, who may have given up on them.
callers_slots: ContextVar[tuple[tuple[BreakerState, ref[Slot]], ...]] = ContextVar(
    "breakerboard_slots", default=()
)


def entered() -> list["Attempt"]:
    """Return the attempts that this thread or task is inside, outermost first."""
    refs = _entered.get()
    return [attempt for each in refs if (attempt := each()) and attempt.is_inside] if refs else []


class Attempt(Permit):
    # Defaults stand here and not in `__init__`, where every call would pay for them.
    failed = succeeded = False
    is_inside = False  # Its `with` block is running.
    priority = NORMAL
    # For guards.
    guards: Sequence[Guard] = ()  # Those still to be told of its outcome.
    needs_thread = False
    may_wait = True
    slot: Slot | None = None
    waiter: Waiter | None = None
    # For a stream.
    first_item_took: float | None = None
    waiting_since: float | None = None  # For the next item.
    is_success_counted = False
    # Calls inside a probe are part of it, and give it their outcomes.
    probe: "Attempt | None" = None
    inner_success = False
    inner_failure = ""
    # For a `with breaker` block.
    watcher: object = None  # Abandons it if the end of its block is cut short.
    fast_path: Path | None = None  # That admitted it, if it has no guard.

    def __init__(
        self, state: BreakerState, ticket: Ticket, options: CallOptions, started: float
    ) -> None:
        self.state = state
        self.ticket = ticket
        self.options = options
        self.started = started
        self.unsettled = [True]  # Popping is atomic, so one of two racing threads wins.

    @property
    def policy(self) -> Policy:
        return self.state.policy

    def duration(self) -> float:
        if self.first_item_took is None:
            return self.state.context.now() - self.started
        return self.first_item_took

    def outer_slots(self) -> list[Slot]:
        state, outers = self.state, entered()
        slots = (
            [each.slot for each in outers if each.state is state and each.slot] if outers else []
        )
        if lent := callers_slots.get():
            slots += [slot for owner, weak in lent if owner is state and (slot := weak())]
        return slots

    def __enter__(self) -> Self:
        self.is_inside = True
        _entered.set((*map(ref, entered()), ref(self)) if _entered.get() else (ref(self),))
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
        _entered.set(() if _entered.get() == (ref(self),) else tuple(map(ref, entered())))
        if not self.unsettled:
            self._tell_guards()

    # Outcomes.

    def success(self) -> None:
        if not self._settle(succeeded=True) or self.is_success_counted:
            return
        if self.probe:
            self.probe.inner_success = True
        elif self.inner_failure and not self.inner_success:
            # The probe's function hid its failures, and nothing in it showed a recovery.
            self._count_failure(None, self.inner_failure)
        else:
            self.state.succeed(self.ticket, self.started, self.duration())

    def failure(self, error: BaseException | str | None = None) -> None:
        if isinstance(error, BaseException):
            self.fail(error, self.options.describe(error))
        else:
            self.fail(None, scrub(str(error or "")) or "marked as a failure")

    def ignore(self) -> None:
        if not self._settle():
            return
        if self.inner_failure and not self.inner_success:
            self._count_failure(None, self.inner_failure)
        else:
            self.state.ignore(self.ticket)

    def fail(self, error: BaseException | None, description: str, retry_after: float = 0) -> None:
        """Count a failure. The description is stored, so it must hold no secret."""
        if not self._settle(failed=True):
            return
        if self.probe:
            self.probe.inner_failure = description
        else:
            self._count_failure(error, description, retry_after)

    def returned(self, result: T) -> T:
        """Show a result to `is_failure`, and hand it back."""
        if self.options.is_failure is not None:
            try:
                failed = bool(self.options.is_failure(result))
            except Exception as error:
                self._predicate_raised(error)
            else:
                if failed:
                    self.fail(None, f"is_failure refused the result ({type(result).__name__})")
        return result

    def raised(self, error: BaseException) -> None:
        """Count the exception as a failure, or ignore it, as `failures` and `ignore` say."""
        if not self.unsettled:
            return
        since = self.started if self.waiting_since is None else self.waiting_since
        try:
            failed = outcomes.is_failure(
                error,
                self.state.context.now() - since,
                self.state.policy,
                self._matcher("failures", self.options.failures),
                self._matcher("ignore", self.options.ignore),
            )
        except Exception as bug:
            self._predicate_raised(bug)
            return
        if failed:
            self.fail(error, self.options.describe(error))
        else:
            self.ignore()

    def timed_out(self, seconds: float) -> CallTimeoutError:
        """Count the failure, whatever `failures` names, and return the error to raise."""
        error = self.options.errors.timeout(self.state.name, seconds)
        self.state.note(Counts(timeouts=1))
        self.fail(error, f"CallTimeoutError: no answer in {seconds:g} s")
        return error

    def void(self) -> None:
        """Keep its outcome from moving the circuit. If it is a probe, another call may be one."""
        ticket, self.ticket, self.probe = self.ticket, NO_EVIDENCE, None
        if self.unsettled:
            self.state.ignore(ticket)

    # The garbage collector may call the next two on any thread, so they tell no listener.

    def abandon(self) -> None:
        """Free all that it holds, at whichever step it was interrupted. It counts nothing."""
        self.is_inside = False
        if self._settle() and self.ticket.probe:
            self.state.dropped_probes.append(self.ticket)
        self._tell_guards()

    def reader_left(self) -> None:
        """Count a stream that its reader left early as a success, or only failures would count."""
        if not self._settle() or self.is_success_counted:
            return
        path = self.state.fast_path
        if self.probe:
            self.probe.inner_success = True
        elif self.ticket.probe:
            self.state.dropped_probes.append(self.ticket)
        elif self.ticket == path.ticket:
            path.ended = path.now()
            path.durations.append(self.duration())

    def _settle(self, *, failed: bool = False, succeeded: bool = False) -> bool:
        """Tell whether this is the first outcome given."""
        try:
            self.unsettled.pop()
        except IndexError:
            return False
        self.failed, self.succeeded = failed, succeeded
        if not self.is_inside:
            self._tell_guards()
        return True

    def _tell_guards(self) -> None:
        for guard in self.guards:
            guard.outcome(self)
        self.guards, self.watcher = (), None

    def _count_failure(
        self, error: BaseException | None, description: str, retry_after: float = 0
    ) -> None:
        took, ticket = self.duration(), self.ticket
        # A replay's payload may be at fault, also in the calls that it makes through other
        # breakers. So its failure is counted and reported, but does not move the circuit.
        if is_replaying.get():
            self.state.ignore(ticket)
            ticket = NO_EVIDENCE
        self.state.fail(ticket, self.started, took, error, description, retry_after)

    def _matcher(self, option: str, in_code: Matcher | None) -> Matcher | None:
        """Return `failures` or `ignore`: from the breaker's settings, code or the defaults."""
        state = self.state
        if option in state.layer.matchers:
            return state.layer.matchers[option]
        return state.context.defaults.matchers.get(option) if in_code is None else in_code

    def _predicate_raised(self, error: Exception) -> None:
        self.ignore()
        log_bug(f"The call is not counted: a predicate of breaker {self.state.name!r}", error)
