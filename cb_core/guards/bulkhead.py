"""Count the calls that one breaker has running in this process, and queue those that wait.

A freed slot is never handed to a waiter, which only gets woken to try again. So a waiter that is
cancelled, at whatever moment, holds nothing. A signal handler may raise between any two steps, so a
slot exists before it is counted, and freeing it can be done again.
"""

from collections import deque
from io import FileIO
from itertools import islice
from math import inf

from cb_core.guards.host_slots import HostSlots
from cb_core.latch import Latch
from cb_core.policy import Policy
from cb_core.process import locked


class Slot:
    """A place in a bulkhead. It is free again once released or garbage collected."""

    __slots__ = ("_borrower", "_is_free", "_is_wanted", "_owner", "files")

    def __init__(self, owner: "Bulkhead | Slot") -> None:
        self.files: list[FileIO] = []  # The locked one, for a slot of the host.
        self._owner = owner
        self._borrower = 0
        self._is_wanted = True
        self._is_free = False

    def lend(self) -> "Slot | None":
        """Let one nested call at a time use it. Otherwise a full bulkhead would fail them all."""
        with locked():
            if self._borrower or not self._is_wanted:
                return None
            loan = Slot(self)
            self._borrower = id(loan)
            return loan

    def release(self) -> None:
        with locked():
            self._is_wanted = False
            if self._borrower or self._is_free:
                return
        self._owner._free(self)
        self._is_free = True

    def _free(self, loan: "Slot") -> None:
        with locked():
            if self._borrower == id(loan):
                self._borrower = 0
        if not self._is_wanted:
            self.release()

    def __del__(self) -> None:
        if not getattr(self, "_is_free", True):
            self.release()


class Waiter:
    __slots__ = ("turn",)

    def __init__(self) -> None:
        self.turn: Latch | None = None  # Set when it should try again.


class Bulkhead:
    def __init__(self, host: HostSlots) -> None:
        self.taken: set[int] = set()  # The slots' ids.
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
            slot = Slot(self)
            self.taken.add(id(slot))
            self.changes += 1
        limit = policy.max_concurrent
        if limit and policy.bulkhead == "host" and not self._host.lock(limit, slot.files):
            # Without waking anyone, or those who wait for the host would wake each other forever.
            self.taken.discard(id(slot))
            slot._is_free = True
            return None
        return slot

    def has_room_for(self, waiter: Waiter | None) -> bool:
        """Tell whether this process's own count lets the waiter in. Locked."""
        room = self._limit - len(self.taken)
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

    def _free(self, slot: Slot) -> None:
        if slot.files:
            self._host.unlock(slot.files[0])
        self.taken.discard(id(slot))
        self.changes += 1
        if self._queue:
            self._wake()

    def _wake(self) -> None:
        turns = []
        with locked():
            room = max(0, min(self._limit - len(self.taken), len(self._queue)))
            for waiter in list(islice(self._queue, int(room))):
                turns.append(waiter.turn)
                waiter.turn = None
        for turn in filter(None, turns):
            turn.set()
