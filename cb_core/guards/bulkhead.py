"""Count the calls that one breaker has running in this process, and queue those that wait.

A freed slot is never handed to a waiter, which only gets woken to try again. So a waiter that is
cancelled, at whatever moment, holds nothing.

A signal handler may raise between any two steps. So a slot exists before it is counted, freeing it
can be done again, and slots and waiters are held by weak references: what a call drops is gone.
Those references call built-in methods, inside which no signal handler runs.
"""

from io import FileIO
from math import inf
from weakref import ref

from cb_core.circuit.policy import Policy
from cb_core.guards.host_slots import HostSlots
from cb_core.util.latch import Latch
from cb_core.util.process import locked


class Slot:
    """A call's place in a bulkhead, once filled. It is free again when released or dropped."""

    __slots__ = ("__weakref__", "_is_wanted", "_loan", "_owner", "files")

    def __init__(self) -> None:
        self.files: list[FileIO] = []  # The locked one, for a slot of the host.
        self._owner: Bulkhead | Slot | None = None
        self._loan: ref[Slot] | None = None
        self._is_wanted = True

    def lend(self, loan: "Slot") -> bool:
        """Let one nested call at a time use it. Otherwise a full bulkhead would fail them all."""
        with locked():
            if (self._loan and self._loan()) or not (self._is_wanted and self._owner):
                return False
            loan._owner = self
            self._loan = ref(loan, self._take_back)
            return True

    def release(self) -> None:
        with locked():
            self._is_wanted = False
            owner = None if self._loan and self._loan() else self._owner
        if owner:
            owner._free(self)
            self._owner = None

    def _free(self, loan: "Slot") -> None:
        self._take_back(ref(loan))

    def _take_back(self, loan: "ref[Slot]") -> None:
        with locked():
            if self._loan == loan:
                self._loan = None
        if not self._is_wanted:
            self.release()


class Waiter:
    __slots__ = ("__weakref__", "turn")

    def __init__(self) -> None:
        self.turn: Latch | None = None  # Set when it should try again.


class Bulkhead:
    def __init__(self, host: HostSlots) -> None:
        self.taken: set[ref[Slot]] = set()
        self._takings = 0
        self._host = host
        self._limit = inf  # As the last caller knew it.
        self._queue: list[ref[Waiter]] = []

    @property
    def changes(self) -> int:
        """A number that grows with each taking and freeing."""
        return 2 * self._takings - len(self.taken)

    def take(
        self, policy: Policy, waiter: Waiter | None = None, slot: Slot | None = None
    ) -> Slot | None:
        """Fill and return the slot, if there is room after those who have waited longer."""
        slot = slot or Slot()
        with locked():
            self._limit = policy.max_concurrent or inf
            if not self.has_room_for(waiter):
                return None
            slot._owner = self
            self._takings += 1
            self.taken.add(ref(slot, self.taken.discard))
        limit = policy.max_concurrent
        if limit and policy.bulkhead == "host" and not self._host.lock(limit, slot.files):
            # Without waking anyone, or those who wait for the host would wake each other forever.
            self.taken.discard(ref(slot))
            slot._owner = None
            return None
        return slot

    def has_room_for(self, waiter: Waiter | None) -> bool:
        """Tell whether this process's own count lets the waiter in. Locked."""
        if self._limit - len(self.taken) > len(self._queue):
            return True
        return waiter is not None and waiter in self._next_in_line()

    def join(self, waiter: Waiter) -> None:
        with locked():
            self._queue.append(ref(waiter, self._queue.remove))

    def leave(self, waiter: Waiter) -> None:
        with locked():
            if ref(waiter) in self._queue:
                self._queue.remove(ref(waiter))
        self._wake()

    def _free(self, slot: Slot) -> None:
        for file in slot.files:
            self._host.unlock(file)
        self.taken.discard(ref(slot))
        if self._queue:
            self._wake()

    def _next_in_line(self) -> list[Waiter]:
        room = max(0, min(self._limit - len(self.taken), len(self._queue)))
        return [waiter for each in self._queue[: int(room)] if (waiter := each())]

    def _wake(self) -> None:
        with locked():
            turns = [waiter.turn for waiter in self._next_in_line()]
        for turn in filter(None, turns):
            turn.set()
