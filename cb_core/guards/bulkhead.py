"""Limit the calls that one breaker runs at once, and queue those that may wait for a slot.

A freed slot is never handed to a waiter, which is only woken to try again. So a waiter that is
cancelled, at whatever moment, holds nothing.
"""

import time
from math import inf
from weakref import ref

from cb_core.circuit.policy import Policy
from cb_core.guards.base import Guard, Guarded, Rejection, Wait
from cb_core.guards.host_slots import HostSlots
from cb_core.guards.slots import Slot, Waiter
from cb_core.util.latch import Latch
from cb_core.util.process import Locked

_POLL = 0.01  # Nobody wakes a waiter for another process's slot, or for one that was lent,
_SLOW_POLL = 0.25  # or when the operator resizes the bulkhead.


class Bulkhead(Guard):
    def __init__(self, host: HostSlots, locked: Locked) -> None:
        self.taken: set[ref[Slot]] = set()
        self._times_taken = 0
        self._host = host
        self._locked = locked
        self._limit = inf  # As the last caller knew it.
        self._queue: list[ref[Waiter]] = []

    @property
    def changes(self) -> int:
        """A number that grows whenever a slot is taken or freed."""
        return 2 * self._times_taken - len(self.taken)

    def admit(self, attempt: Guarded) -> Rejection | Wait | None:
        policy = attempt.policy
        if attempt.waiter is None:
            if not policy.max_concurrent or self._acquire_slot(attempt):
                return None
            if not (attempt.may_wait and policy.max_wait):
                return _full(policy)
            attempt.waiter = Waiter(time.monotonic() + policy.max_wait)
            with self._locked():
                self._queue.append(ref(attempt.waiter, self._queue.remove))
        waiter = attempt.waiter
        waiter.turn = Latch()  # Before the try, or a slot freed just after would wake nobody.
        left = waiter.until - time.monotonic()
        if self._acquire_slot(attempt) or left <= 0 or not attempt.may_wait:
            self._leave_queue(waiter)
            return None if attempt.slot else _full(policy)
        with self._locked():
            is_next = self._has_room_for(waiter)
        poll = _POLL if is_next or attempt.outer_slots() else _SLOW_POLL
        return Wait(waiter.turn, min(left, poll))

    def outcome(self, attempt: Guarded) -> None:
        if attempt.slot:
            attempt.slot.release()
        if attempt.waiter:
            self._leave_queue(attempt.waiter)

    def free(self, slot: Slot) -> None:
        for file in slot.files:
            self._host.unlock(file)
        self.taken.discard(ref(slot))
        if self._queue:
            self._wake()

    def _acquire_slot(self, attempt: Guarded) -> bool:
        slot = attempt.slot = Slot(self._locked)  # Before it is filled, so it can always be freed.
        for outer in attempt.outer_slots():
            if outer.lend(slot):
                return True
        if not self._fill(slot, attempt.policy, attempt.waiter):
            attempt.slot = None
        return attempt.slot is not None

    def _fill(self, slot: Slot, policy: Policy, waiter: Waiter | None) -> bool:
        """Count the slot as taken, if there is room after those who have waited longer."""
        with self._locked():
            self._limit = policy.max_concurrent or inf
            if not self._has_room_for(waiter):
                return False
            slot.owner = self
            self._times_taken += 1
            self.taken.add(ref(slot, self.taken.discard))
        limit = policy.max_concurrent
        if limit and policy.bulkhead == "host" and not self._host.lock(limit, slot.files):
            # Without waking anyone, or those who wait for the host would wake each other forever.
            self.taken.discard(ref(slot))
            slot.owner = None
            return False
        return True

    def _has_room_for(self, waiter: Waiter | None) -> bool:
        """Tell whether this process's own count lets the waiter in. Call it under the lock."""
        if self._limit - len(self.taken) > len(self._queue):
            return True
        return waiter is not None and waiter in self._next_in_line()

    def _leave_queue(self, waiter: Waiter) -> None:
        with self._locked():
            if ref(waiter) in self._queue:
                self._queue.remove(ref(waiter))
        self._wake()

    def _next_in_line(self) -> list[Waiter]:
        room = max(0, min(self._limit - len(self.taken), len(self._queue)))
        return [waiter for each in self._queue[: int(room)] if (waiter := each())]

    def _wake(self) -> None:
        with self._locked():
            turns = [waiter.turn for waiter in self._next_in_line()]
        for turn in filter(None, turns):
            turn.set()


def _full(policy: Policy) -> Rejection:
    return Rejection(
        "full", f"all {policy.max_concurrent} of this {policy.bulkhead}'s slots are in use"
    )
