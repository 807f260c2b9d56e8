"""A call's place in a bulkhead, and its place in the queue for one.

A signal handler may raise between any two steps. So a slot exists before it is counted, freeing it
can be repeated, and a bulkhead holds slots and waiters by weak references: what a call drops is
gone. Those references call built-in methods, inside which no signal handler runs.
"""

from io import FileIO
from typing import Protocol
from weakref import ref

from cb_core.util.latch import Latch
from cb_core.util.process import Locked


class Owner(Protocol):
    """A bulkhead, or the slot of an outer call that lent its place."""

    def free(self, slot: "Slot", /) -> None: ...


class Slot:
    """A call's place in a bulkhead, once filled. It is free again when released or dropped."""

    __slots__ = ("__weakref__", "_is_wanted", "_loan", "_locked", "files", "owner")

    def __init__(self, locked: Locked) -> None:
        self._locked = locked
        self.files: list[FileIO] = []  # The locked one, for a slot of the host.
        self.owner: Owner | None = None
        self._loan: ref[Slot] | None = None
        self._is_wanted = True

    def lend(self, loan: "Slot") -> bool:
        """Let one nested call at a time use it. Otherwise a full bulkhead would fail them all."""
        with self._locked():
            if (self._loan and self._loan()) or not (self._is_wanted and self.owner):
                return False
            loan.owner = self
            self._loan = ref(loan, self._take_back)
            return True

    def release(self) -> None:
        with self._locked():
            self._is_wanted = False
            owner = None if self._loan and self._loan() else self.owner
        if owner:
            owner.free(self)
            self.owner = None

    def free(self, loan: "Slot") -> None:
        self._take_back(ref(loan))

    def _take_back(self, loan: "ref[Slot]") -> None:
        with self._locked():
            if self._loan == loan:
                self._loan = None
        if not self._is_wanted:
            self.release()


class Waiter:
    __slots__ = ("__weakref__", "turn", "until")

    def __init__(self, until: float) -> None:
        self.until = until  # By the real clock.
        self.turn: Latch | None = None  # Set when it should try again.
