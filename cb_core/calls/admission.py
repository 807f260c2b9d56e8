"""Admit an attempt: shedding, the circuit, adaptive control, and then the other guards."""

from collections.abc import Iterator, Sequence
from math import inf

from cb_core.circuit.machine import NO_EVIDENCE
from cb_core.circuit.window import Counts
from cb_core.config.priorities import NORMAL, ambient
from cb_core.errors import CircuitOpenError
from cb_core.guards.base import Guard, Rejection, Wait
from cb_core.parking.park import is_replaying
from cb_core.runtime import deadlines
from cb_core.runtime.attempt import Attempt, entered
from cb_core.runtime.options import CallOptions
from cb_core.runtime.state import BreakerState, Path
from cb_core.util import event_loops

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
