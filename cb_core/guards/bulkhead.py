"""Limit the calls that one breaker runs at once, and queue those that may wait for a slot.

A freed slot is never handed to a waiter, which is only woken to try again. So a waiter that is
cancelled, at whatever moment, holds nothing.

A signal handler may raise between any two steps. So a slot exists before it is counted, freeing it
can be repeated, and a bulkhead holds slots and waiters by weak references: what a call drops is
gone. Those references call built-in methods, inside which no signal handler runs.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from io import FileIO
from math import inf
from pathlib import Path
from types import ModuleType
from typing import Protocol
from weakref import ref

from cb_core.circuit.machine import Refusal
from cb_core.circuit.policy import Policy
from cb_core.guards import Guarded, Wait
from cb_core.util.process import Latch, Locked, after_fork, private_path
from cb_core.util.text import type_and_text

_POLL = 0.01  # Nobody wakes a waiter for another process's slot, or for one that was lent,
_SLOW_POLL = 0.25  # or when the operator resizes the bulkhead.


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
            if self._loan and self._loan():
                return False
            # First, so that a `release` on another thread either sees the loan or is seen here.
            self._loan = lent = ref(loan, self._take_back)
            if self._is_wanted and self.owner:
                loan.owner = self
                return True
        self._take_back(lent)
        return False

    def release(self) -> None:
        self._is_wanted, loan = False, self._loan
        if (owner := self.owner) and not (loan and loan()):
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


class _SlotFile(FileIO):
    """Dropping it frees its slot, without a ResourceWarning."""

    __del__ = FileIO.close


_held: set[ref[FileIO]] = set()


@after_fork
def _forget_the_parents() -> None:
    # A child's copy would keep the slot taken after the parent was killed.
    while _held:
        with suppress(OSError):
            if file := _held.pop()():
                file.close()


class HostSlots:
    """Slots that a host's workers share: one locked file each, which the system frees on a kill."""

    def __init__(self, key: Callable[[], str], tidy: bool, warn: Callable[[str], None]) -> None:
        self._key = key
        self._tidy = tidy  # Delete a freed slot's file, since there may be no end to the names.
        self._warn = warn
        self._pid = os.getpid()

    @cached_property
    def _stem(self) -> str:
        return str(private_path(self._key()))  # Whoever else could open it could take every slot.

    def lock(self, limit: int, files: list[FileIO]) -> bool:
        """Tell whether the call may run. A slot's file is put in `files` before it is locked."""
        try:
            return self._lock_one(limit, files)
        except OSError:
            self.__dict__.pop("_stem", None)  # A cleaner may have removed the folder.
        try:
            return self._lock_one(limit, files)
        except OSError as error:
            self._warn(
                f"Cannot lock a host's slots ({type_and_text(error)}), so they are counted per "
                "process. Set TMPDIR to a local folder that this user can write to."
            )
            return True

    def _lock_one(self, limit: int, files: list[FileIO]) -> bool:
        number = 0
        while number < limit:
            file, is_ours = _SlotFile(f"{self._stem}-{number}", "a"), False
            try:
                files.append(file)
                if _filelock().lock_descriptor(file.fileno(), blocking=False):
                    _held.add(ref(file, _held.discard))
                    # Unless its last holder has just deleted it.
                    if is_ours := os.fstat(file.fileno()).st_nlink > 0:
                        return True
                else:
                    number += 1
            finally:
                if not is_ours:
                    file.close()
                    files.clear()
                    _held.discard(ref(file))
        return False

    def unlock(self, file: FileIO) -> None:
        try:
            if self._pid == os.getpid():
                if self._tidy and os.fstat(file.fileno()).st_nlink:
                    Path(str(file.name)).unlink()
                # Closing would not do, if another thread has forked.
                _filelock().unlock_descriptor(file.fileno())
        except (OSError, ValueError):
            pass  # It was closed or deleted already.
        file.close()
        _held.discard(ref(file))


@cache
def _filelock() -> ModuleType:
    return import_module("filelock")  # It is slow to import, and few programs need it.


class Bulkhead:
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

    def admit(self, permit: Guarded) -> Refusal | Wait | None:
        policy = permit.policy
        if permit.waiter is None:
            if not policy.max_concurrent or self._acquire_slot(permit, policy):
                return None
            if not (permit.may_wait and policy.max_wait):
                return _full(policy)
            permit.waiter = Waiter(time.monotonic() + policy.max_wait)
            with self._locked():
                self._queue.append(ref(permit.waiter, self._queue.remove))
        waiter = permit.waiter
        waiter.turn = Latch()  # Before the try, or a slot freed just after would wake nobody.
        left = waiter.until - time.monotonic()
        if self._acquire_slot(permit, policy) or left <= 0 or not permit.may_wait:
            self._leave_queue(waiter)
            return None if permit.slot else _full(policy)
        with self._locked():
            is_next = self._has_room_for(waiter)
        poll = _POLL if is_next or permit.outer_slots() else _SLOW_POLL
        return Wait(waiter.turn, min(left, poll))

    def outcome(self, permit: Guarded) -> None:
        if permit.slot:
            permit.slot.release()
        if permit.waiter:
            self._leave_queue(permit.waiter)

    def free(self, slot: Slot) -> None:
        for file in slot.files:
            self._host.unlock(file)
        self.taken.discard(ref(slot))
        if self._queue:
            self._wake()

    def _acquire_slot(self, permit: Guarded, policy: Policy) -> bool:
        slot = permit.slot = Slot(self._locked)  # Before it is filled, so it can always be freed.
        for outer in permit.outer_slots():
            if outer.lend(slot):
                return True
        if not self._fill(slot, policy, permit.waiter):
            permit.slot = None
        return permit.slot is not None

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


def _full(policy: Policy) -> Refusal:
    reason = f"all {policy.max_concurrent} of this {policy.bulkhead}'s slots are in use"
    return Refusal(reason, kind="full")
