"""Slots that a host's workers share: one locked file each, which the system frees on a kill."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from io import FileIO
from pathlib import Path
from types import ModuleType
from weakref import ref

from cb_core.util.private_folder import private_path
from cb_core.util.text import type_and_text


class _SlotFile(FileIO):
    """Dropping it frees its slot, without a ResourceWarning."""

    __del__ = FileIO.close


_held: set[ref[FileIO]] = set()


def _forget_the_parents() -> None:
    # A child's copy would keep the slot taken after the parent was killed.
    while _held:
        with suppress(OSError):
            if file := _held.pop()():
                file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents)


class HostSlots:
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
