"""Admit an attempt: shedding, the circuit, adaptive control, and then the other guards."""

from collections.abc import Callable, Iterator, Sequence
from math import inf

from cb_core.calls.options import CallOptions
from cb_core.calls.permit import Attempt, entered
from cb_core.circuit.counts import Counts
from cb_core.circuit.machine import NO_EVIDENCE
from cb_core.errors import CircuitOpenError
from cb_core.features.parking import is_replaying
from cb_core.fleet.settings import Fault
from cb_core.guards import Guard, Rejection, Wait
from cb_core.util import clock, event_loops
from cb_core.worker import deadlines
from cb_core.worker.ambient import NORMAL, ambient
from cb_core.worker.state import BreakerState, Path

_LEAST_LEFT = 0.005  # A wait for a slot ends this long before the deadline.


def pass_circuit_fast(path: Path, options: CallOptions) -> Attempt | None:
    """Return an attempt or raise the rejection, if the fast path can tell which."""
    now, level = path.now(), options.priority or ambient()
    if now < path.admits_until:
        attempt = Attempt(
            path.state, path.ticket if options.is_evidence else NO_EVIDENCE, options, now
        )
        if level is not NORMAL:
            attempt.priority = level
            path.state.meter.note_priority(level)
        return attempt
    if now < path.refuses_until and options.errors.open is CircuitOpenError and level is NORMAL:
        raise path.rejection(now)
    return None


def pass_circuit(state: BreakerState, options: CallOptions) -> Attempt:
    """Return an attempt or raise the rejection. A call inside a probe is part of that probe."""
    attempt = Attempt(state, NO_EVIDENCE, options, state.context.now())
    attempt.priority = options.priority or ambient()
    outers = [outer for outer in entered() if outer.state is state]
    for outer in outers:
        if state.is_probing(outer.ticket):
            attempt.probe = outer
            return attempt
        if state.is_ramping(outer.ticket):  # Or the outer call would spend all the credit.
            attempt.ticket = outer.ticket
            return attempt
    if attempt.priority is not NORMAL:
        state.meter.note_priority(attempt.priority)
    if state.context.rules and not outers:  # A nested call has been through the shedding once.
        state.drain()
        for guard in state.guards.get().before_circuit:
            if isinstance(answer := guard.admit(attempt), Rejection):
                _refuse(attempt, answer)
                return attempt
    ticket = state.admit(options)
    attempt.ticket = ticket if options.is_evidence else NO_EVIDENCE
    attempt.started = state.context.now()
    is_limited = state.policy.adaptive and not (outers or ticket.probe or ticket is NO_EVIDENCE)
    if is_limited and (rejection := state.ask_limiter(attempt)):
        _refuse(attempt, rejection)
    if not (outers or is_replaying.get()):
        attempt.fault = state.draw_fault(attempt.priority, is_probe=bool(ticket.probe))
    return attempt


# These two use `try` and not `with`, whose `__exit__` a signal handler could keep from running.


def pass_guards(attempt: Attempt) -> Attempt:
    """Wait until every guard after the circuit admits the attempt, or raise the rejection."""
    try:
        for wait in _waits(attempt) if attempt.policy.has_guards or deadlines.around() else ():
            wait.latch.wait(wait.seconds)
    except BaseException:
        attempt.ignore()
        raise
    return attempt


async def pass_guards_async(attempt: Attempt) -> Attempt:
    try:
        for wait in _waits(attempt) if attempt.policy.has_guards or deadlines.around() else ():
            attempt.may_wait = can_wait(attempt, "max_wait")
            if attempt.may_wait:
                await event_loops.wait(wait.latch, wait.seconds)
    except BaseException:
        attempt.ignore()
        raise
    return attempt


def can_wait(attempt: Attempt, option: str) -> bool:
    """Tell whether the running event loop is one that we know, and warn once if it is not."""
    if event_loops.running():
        return True
    name = attempt.state.name
    attempt.state.context.warnings.once(
        (attempt.state.meter.subject.group or name, option, "event loop"),
        f"The {option} of breaker {name!r} does nothing in a coroutine that neither asyncio "
        f"nor Trio runs. Use one of them, or remove {option}.",
    )
    return False


def _waits(attempt: Attempt) -> Iterator[Wait]:
    state = attempt.state
    if deadlines.are_in_use and not attempt.deadline:
        attempt.deadline = deadlines.start(
            state.policy.deadline, state.context.now, attempt.started
        )
    guards: Sequence[Guard] = state.guards.get().after_circuit
    attempt.guards = (*attempt.guards, *guards) if attempt.guards else guards
    attempt.may_wait = bool(state.policy.max_wait) and not state.is_shadowed(attempt.options)
    for guard in guards:
        while isinstance(answer := guard.admit(attempt), Wait):
            left = attempt.deadline.left() if attempt.deadline else inf
            attempt.may_wait = attempt.may_wait and left > _LEAST_LEFT
            if attempt.may_wait:
                yield answer._replace(seconds=min(answer.seconds, left - _LEAST_LEFT))
            attempt.started = state.context.now()  # A wait is no part of the call's duration.
        if answer:
            _refuse(attempt, answer)


def _refuse(attempt: Attempt, rejection: Rejection) -> None:
    """Raise a guard's rejection, which is no evidence against the dependency."""
    state, (kind, reason, retry_after, in_shadow_mode_too) = attempt.state, rejection
    shadow = state.is_shadowed(attempt.options) and not in_shadow_mode_too
    if not shadow:
        attempt.ignore()
    errors, is_full = attempt.options.errors, kind == "full"
    error_type = errors.full if is_full else errors.shed
    counts = Counts(
        refused=1, full=int(is_full), shed=int(not is_full), limited=int(kind == "limited")
    )
    state.refuse(error_type(state.name, retry_after, None, reason), counts, shadow=shadow)


# Give an attempt the fault that an operator has injected, in place of its work or before it.

MakeError = Callable[[Fault], Exception | None]
_PAUSE = 1.0  # Seconds of a delay, after which it looks whether the rehearsal has ended.


class InjectedStatusError(Exception):
    """Stands for an HTTP error, where the call is no HTTP client's."""

    def __init__(self, status_code: int) -> None:
        super().__init__(status_code)
        self.status_code = status_code

    def __str__(self) -> str:
        return f"HTTP {self.status_code}, injected by a rehearsal"


def plain_error(fault: Fault) -> Exception | None:
    if isinstance(fault.error, int):
        return InjectedStatusError(fault.error)
    return fault.error_type("injected by a rehearsal") if fault.error_type else None


def strike(attempt: Attempt, limit: float | None = None, make: MakeError = plain_error) -> None:
    """Wait for the latency, and raise the error or the timeout. `limit` is the attempt's."""
    if fault := attempt.fault:
        try:
            for seconds in _pauses(attempt, fault, limit):
                clock.sleep(attempt.state.context.clock, seconds)
        except BaseException as error:
            attempt.raised(error)
            raise
        _after_latency(attempt, fault, limit, make)


async def strike_async(
    attempt: Attempt, limit: float | None = None, make: MakeError = plain_error
) -> None:
    if fault := attempt.fault:
        try:
            for seconds in _pauses(attempt, fault, limit):
                await clock.sleep_async(attempt.state.context.clock, seconds)
        except BaseException as error:
            attempt.raised(error)
            raise
        _after_latency(attempt, fault, limit, make)


def _pauses(attempt: Attempt, fault: Fault, limit: float | None) -> Iterator[float]:
    """Split the delay. If the rehearsal ends meanwhile, the attempt goes on without its fault."""
    left = min(fault.latency or 0, limit or inf)
    while left > 0:
        yield min(left, _PAUSE)
        left -= _PAUSE
        if left > 0 and not attempt.state.injects(fault):
            attempt.fault, attempt.started = None, attempt.state.context.now()
            return


def _after_latency(attempt: Attempt, fault: Fault, limit: float | None, make: MakeError) -> None:
    if not attempt.fault:
        return
    for waiting in {attempt, *entered()}:
        waiting.injected_seconds += min(fault.latency or 0, limit or inf)
    if limit and (fault.latency or 0) >= limit:
        attempt.is_injected = True
        raise attempt.timed_out(limit)
    attempt.delay = fault.latency or 0.0
    attempt.is_injected = fault.error is not None
    if error := make(fault):
        # It stands for the dependency's failure, whichever types `failures` names.
        attempt.raised(error) if fault.is_excused(attempt.policy) else attempt.failure(error)
        raise error
