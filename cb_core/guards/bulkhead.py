"""Count the calls that one breaker has running in this process, and queue those that wait.

A freed slot is never handed to a waiter, which only gets woken to try again. So a waiter that is
cancelled, at whatever moment, holds nothing.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import islice
from math import inf

from cb_core.guards.host_slots import HostSlots
from cb_core.policy import Policy
from cb_core.process import locked


class Slot:
    """A place in a bulkhead. It is free again once released or garbage collected."""

    __slots__ = ("_free", "_held", "_is_lent")

    def __init__(self, free: Callable[[], None]) -> None:
        self._free = free
        self._held = True
        self._is_lent = False

    def lend(self) -> "Slot | None":
        """Let one nested call at a time use it. Otherwise a full bulkhead would fail them all."""
        with locked():
            if self._is_lent or not self._held:
                return None
            self._is_lent = True
            return Slot(self._take_back)

    def release(self) -> None:
        with locked():
            is_due, self._held = self._held and not self._is_lent, False
        if is_due:
            self._free()

    def _take_back(self) -> None:
        with locked():
            self._is_lent = False
            is_due = not self._held
        if is_due:
            self._free()

    def __del__(self) -> None:
        if self._held:
            self.release()


class Waiter:
    __slots__ = ("turn",)

    def __init__(self) -> None:
        self.turn: Future[None] | None = None  # Done when it should try again.


class Bulkhead:
    def __init__(self, host: HostSlots) -> None:
        self.in_use = 0
        self.changes = 0  # Grows with each taking and freeing.
        self._host = host
        self._limit = inf  # As the last caller knew it.
        self._queue: deque[Waiter] = deque()

    def take(self, policy: Policy, waiter: Waiter | None = None) -> Slot | None:
        """Return a slot, if one is left over after those who have waited longer."""
        with locked():
            self._limit = policy.max_concurrent or inf
            if not self.has_room_for(waiter):
                return None
            self.in_use += 1
            self.changes += 1
            slot = Slot(self._free)
        if policy.bulkhead == "host" and policy.max_concurrent:
            unlock = self._host.lock(policy.max_concurrent)
            # Without waking anyone, or those who wait for the host would wake each other forever.
            slot._free = partial(self._free, unlock, unlock is not None)
            if unlock is None:
                slot.release()
                return None
        return slot

    def has_room_for(self, waiter: Waiter | None) -> bool:
        """Tell whether this process's own count lets the waiter in. Locked."""
        room = self._limit - self.in_use
        if room > len(self._queue):
            return True
        return waiter is not None and room > 0 and waiter in list(islice(self._queue, int(room)))

    def join(self, waiter: Waiter) -> None:
        with locked():
            self._queue.append(waiter)

    def leave(self, waiter: Waiter) -> None:
        with locked():
            self._queue.remove(waiter)
        self._wake()

    def _free(self, unlock: Callable[[], None] | None = None, wakes: bool = True) -> None:
        try:
            if unlock:
                unlock()
        finally:
            with locked():
                self.in_use -= 1
                self.changes += 1
        if wakes and self._queue:
            self._wake()

    def _wake(self) -> None:
        turns = []
        with locked():
            room = max(0, min(self._limit - self.in_use, len(self._queue)))
            for waiter in list(islice(self._queue, int(room))):
                turns.append(waiter.turn)
                waiter.turn = None
        for turn in filter(None, turns):
            turn.set_result(None)
