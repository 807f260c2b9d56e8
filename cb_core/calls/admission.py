"""Get a slot for a call that the circuit has admitted, or refuse it."""

import time
from contextvars import ContextVar
from weakref import ref

from cb_core.circuit.window import Counts
from cb_core.guards.bulkhead import Slot, Waiter
from cb_core.runtime.permit import Permit, entered
from cb_core.util import event_loops
from cb_core.util.latch import Latch
from cb_core.util.process import locked

RETRY_AFTER = 1.0  # What a refused caller is told.
_POLL = 0.01  # Nobody wakes a waiter for another process's slot, or for one that was lent,
_SLOW_POLL = 0.25  # or when the operator resizes the bulkhead.

# The slots of the calls that this thread is running for others, who may have given up on them.
working_in: ContextVar[tuple[tuple[object, ref[Slot]], ...]] = ContextVar(
    "breakerboard_slots", default=()
)


# These two use `try` and not `with`, whose `__exit__` a signal handler could keep from running.


def seat(permit: Permit) -> Permit:
    wait = None
    try:
        if permit._cell.policy.max_concurrent and not _try(permit):
            wait = _Wait(permit)
            while turn := wait.next_turn():
                turn.wait(wait.seconds)
            wait.end()
    except BaseException:
        _give_up(permit, wait)
        raise
    return permit


async def seat_async(permit: Permit) -> Permit:
    wait = None
    try:
        if permit._cell.policy.max_concurrent and not _try(permit):
            wait = _Wait(permit)
            while (turn := wait.next_turn()) and can_wait(permit, "max_wait"):
                await event_loops.wait(turn, wait.seconds)
            wait.end()
    except BaseException:
        _give_up(permit, wait)
        raise
    return permit


def _give_up(permit: Permit, wait: "_Wait | None") -> None:
    if wait:
        wait.leave()
    permit.ignore()


def can_wait(permit: Permit, option: str) -> bool:
    """Tell whether the running event loop is one that we know, and warn once if it is not."""
    if event_loops.running():
        return True
    cell = permit._cell
    cell.around.warnings.once(
        (cell.name, option, "event loop"),
        f"The {option} of breaker {cell.name!r} does nothing in a coroutine that neither asyncio "
        f"nor Trio runs. Use one of them, or remove {option}.",
    )
    return False


def refuse(permit: Permit, reason: str, *, shadow: bool = False) -> None:
    """Raise the bulkhead's rejection, which is no evidence against the dependency.

    In shadow mode it is only counted and announced.
    """
    cell = permit._cell
    if not shadow:
        permit.ignore()
    cell.note(Counts(shadowed=1) if shadow else Counts(refused=1, full=1))
    cell.refuse(permit._options.errors.full(cell.name, RETRY_AFTER, None, reason), shadow=shadow)


def _lenders(permit: Permit) -> list[Slot]:
    cell, outers = permit._cell, entered.get()
    slots = [slot for o in outers if o._cell is cell and (slot := o._slot)] if outers else []
    if working := working_in.get():
        slots += [slot for owner, weak in working if owner is cell and (slot := weak())]
    return slots


def _try(permit: Permit, waiter: Waiter | None = None) -> bool:
    cell = permit._cell
    lenders, bulkhead = _lenders(permit), cell.guards.get().bulkhead
    slot = permit._slot = Slot()  # Before it is filled, so that the permit can always free it.
    for outer in lenders:
        if outer.lend(slot):
            return True
    permit._slot = bulkhead.take(cell.policy, waiter, slot)
    return permit._slot is not None


class _Wait:
    """A place in the queue for a slot."""

    def __init__(self, permit: Permit) -> None:
        self.seconds = 0.0  # The longest to wait for the turn.
        self._permit = permit
        self._cell = cell = permit._cell
        self._bulkhead = cell.guards.get().bulkhead
        self._waiter = Waiter()
        self._is_shadow = cell.is_shadow()
        self._until = time.monotonic() + (0 if self._is_shadow else cell.policy.max_wait)

    def next_turn(self) -> Latch | None:
        """Try for a slot, and return what to wait for, or None if the wait is over."""
        left = self._until - time.monotonic()
        if left <= 0 and not self.seconds:
            return None  # It may not wait, and has had its try.
        if not self._waiter.turn:
            self._bulkhead.join(self._waiter)
        turn = Latch()
        self._waiter.turn = turn  # Before the try, or a slot freed just after would wake nobody.
        if _try(self._permit, self._waiter) or left <= 0:
            return None
        with locked():
            is_next = self._bulkhead.has_room_for(self._waiter)
        self.seconds = min(left, _POLL if is_next or _lenders(self._permit) else _SLOW_POLL)
        return turn

    def leave(self) -> None:
        self._bulkhead.leave(self._waiter)

    def end(self) -> None:
        """Leave the queue, and refuse the call if it has no slot."""
        permit, cell = self._permit, self._cell
        self.leave()
        if permit._slot:
            permit._started = permit._waiting_since = cell.around.now()
        else:
            policy = cell.policy
            reason = f"all {policy.max_concurrent} of this {policy.bulkhead}'s slots are in use"
            refuse(permit, reason, shadow=self._is_shadow)
