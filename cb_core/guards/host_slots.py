"""Slots that a host's workers share: one locked file each, which the system frees on a kill."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from cb_core.text import describe

_held: set[int] = set()  # Descriptors.


def _forget_the_parents() -> None:
    # A child's copy would keep the slot taken after the parent was killed.
    while _held:
        with suppress(OSError):
            os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents)


class HostSlots:
    def __init__(self, key: Callable[[], str], tidy: bool, warn: Callable[[str], None]) -> None:
        self._key = key
        self._tidy = tidy  # Delete a freed slot's file, since there may be no end to the names.
        self._warn = warn

    @cached_property
    def _stem(self) -> str:
        user = os.getuid()
        folder = Path(tempfile.gettempdir(), f"breakerboard-{user}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        # Whoever else could open the files could take every slot.
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != user or found.st_mode & 0o077:
            raise PermissionError(f"{folder} is not a private folder of this user")
        return str(folder / hashlib.sha256(self._key().encode()).hexdigest()[:24])

    def lock(self, limit: int) -> Callable[[], None] | None:
        """Take a slot and return the way to free it, or return None if all are taken."""
        try:
            return self._first_free(limit)
        except Exception:
            self.__dict__.pop("_stem", None)  # A cleaner may have removed the folder.
        try:
            return self._first_free(limit)
        except Exception as error:
            self._warn(
                f"Cannot lock a host's slots ({describe(error)}), so they are counted per process. "
                "Set TMPDIR to a local folder that this user can write to."
            )
            return lambda: None

    def _first_free(self, limit: int) -> Callable[[], None] | None:
        number = 0
        while number < limit:
            path = f"{self._stem}-{number}"
            descriptor, is_ours = os.open(path, os.O_RDWR | os.O_CREAT, 0o600), False
            try:
                if not _filelock().lock_descriptor(descriptor, blocking=False):
                    number += 1
                elif os.fstat(descriptor).st_nlink:  # Or its last holder has just deleted it.
                    unlock = partial(self._unlock, path, descriptor, os.getpid())
                    _held.add(descriptor)
                    is_ours = True
                    return unlock
            finally:
                if not is_ours:
                    os.close(descriptor)
        return None

    def _unlock(self, path: str, descriptor: int, pid: int) -> None:
        if pid != os.getpid():
            return
        _held.discard(descriptor)
        if self._tidy:
            with suppress(OSError):
                if os.fstat(descriptor).st_nlink:
                    Path(path).unlink()
        os.close(descriptor)


@cache
def _filelock() -> ModuleType:
    return import_module("filelock")  # It is slow to import, and few programs need it.
