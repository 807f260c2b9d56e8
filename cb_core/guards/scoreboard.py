"""What each of a site's workers is waiting for, in a file that they all map, as Apache's do.

A worker is a thread that serves requests. It has a row, its *seat*, and writing there takes no
system call. Its process holds a lock on the row, which the system frees on a kill. So neither a
dead worker's row, a recycled process id nor a foreign file can pass for a call.

Times are on the host's monotonic clock.
"""

import fcntl
import mmap
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from ctypes import Structure, c_bool, c_double, c_int64, memset, pointer, sizeof
from pathlib import Path
from typing import Any, NamedTuple

from cb_core.guards import UNKNOWN_OVERDUE
from cb_core.guards.overdue import History
from cb_core.util.text import key_of

DEPTH = 4  # Nested calls that a row has room for.
_HISTORIES = 1024  # Breakers that are remembered,
_CHOICES = 8  # each in one of so many places.
_ENDPOINTS = 4096


class Site(NamedTuple):
    """The size of a server."""

    processes: int  # 0 if it does not say.
    threads: int  # In each.


class Endpoint(Structure):
    _fields_ = (
        ("key", c_int64),
        ("credit", c_int64),
        ("succeeded_at", c_double),
        ("failed_at", c_double),
    )


class Scoreboard:
    """Without a path it is this process's own. A file that cannot be used raises `OSError`."""

    def __init__(self, site: Site, path: Path | None) -> None:
        self.site, self.pid = site, os.getpid()
        # In a reload, old and new workers overlap.
        self._rows = 2 * site.processes * site.threads + 8 if site.processes else 256
        layout = _layout(self._rows)
        self._size, self._fd = sizeof(layout), -1
        if path:
            # It is never closed: closing any descriptor of a file frees all of a process's locks.
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            self._fill()
        self._map = mmap.mmap(self._fd, self._size)
        self.cells: Any = layout.from_buffer(self._map)
        self._own: set[int] = set()  # The rows of this process's threads.
        self._lock = threading.RLock()
        self._histories: dict[str, History] = {}

    @property
    def workers(self) -> int:
        """The workers that can take over from each other.

        A process with threads accepts connections even when all of them are stuck, so there only
        its own count. Where the server does not say, they are those that have been seen.
        """
        if self.site.threads > 1:
            return self.site.threads
        return self.site.processes or max(4, self._rows - self.cells.pids[:].count(0))

    def is_intact(self) -> bool:
        """Tell whether others can still find its file. One that was cut short is made whole."""
        try:
            return self._fd < 0 or self._fill()
        except OSError:
            return False

    def _fill(self) -> bool:
        # With real blocks: touching a mapped page that the disk has no room for kills a process.
        found = os.fstat(self._fd)
        size = found.st_size
        while size < self._size:
            size += os.pwrite(self._fd, bytes(self._size - size), size)
        return found.st_nlink > 0

    # Rows.

    def take_row(self) -> int | None:
        with self._lock:
            for row in range(self._rows):
                if row not in self._own and self._try_lock(row):
                    self._own.add(row)
                    self.clear_row(row, self.pid)
                    return row
        return None

    def free_row(self, row: int) -> None:
        with self._lock:
            self.clear_row(row, 0)
            if self._fd >= 0:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, row)
            self._own.discard(row)

    def clear_row(self, row: int, pid: int) -> None:
        self.cells.keys[row * DEPTH : (row + 1) * DEPTH] = (0,) * DEPTH
        self.cells.pids[row] = pid

    def _try_lock(self, row: int) -> bool:
        try:
            if self._fd >= 0:
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, row)
        except OSError:
            return False
        return True

    def is_running(self, cell: int) -> bool:
        """Tell whether a cell's worker is alive, and is not stopped by a signal or a debugger."""
        row = cell // DEPTH
        with self._lock:
            if row in self._own:
                return True
            if self._try_lock(row):
                self.free_row(row)
                return False
        with suppress(OSError, IndexError):  # Only Linux has the file.
            stat = Path(f"/proc/{self.cells.pids[row]}/stat").read_bytes()
            return stat.rpartition(b")")[2].split()[0] not in (b"T", b"t")
        return True

    def cells_with(self, key: int) -> list[int]:
        """Return the cells of the calls to one breaker."""
        wanted, keys, found = bytes(c_int64(key)), self._map[: 8 * DEPTH * self._rows], []
        at = keys.find(wanted)
        while at >= 0:
            if self.site.threads <= 1 or at // (8 * DEPTH) in self._own:
                found.append(at // 8)
            at = keys.find(wanted, at + 8)
        return found

    def busy_rows(self, apart_from: Iterable[int] = ()) -> list[int]:
        """Return the first cell of each worker that is in a call, but for those cells' workers."""
        rows = list(self._own) if self.site.threads > 1 else range(self._rows)
        keys, left_out = self.cells.keys[::DEPTH], {cell // DEPTH for cell in apart_from}
        return [row * DEPTH for row in rows if keys[row] and row not in left_out]

    def is_flowing(self, cell: int, now: float) -> bool:
        """Tell whether a call keeps getting data, as a download or a stream does."""
        pause = max(self.cells.limits[cell], UNKNOWN_OVERDUE)
        return bool(max(abs(self.cells.times[cell]), now - pause) < self.cells.heard[cell] <= now)

    def has_inner_guard(self, cell: int) -> bool:
        """Tell whether a call waits for another, whose breaker keeps to a share of its own."""
        inner = range(cell + 1, (cell // DEPTH + 1) * DEPTH)
        return any(self.cells.keys[each] and self.cells.enforces[each] for each in inner)

    # What is remembered.

    def history_of(self, name: str) -> History:
        """Return a breaker's. A new one takes the place of one that has long had no calls."""
        known, key = self._histories.get(name), key_of(name)
        if known is not None and known.key == key:
            return known
        places = [self.cells.histories[(key // 2 + n) % _HISTORIES] for n in range(_CHOICES)]
        now = time.monotonic() + 1
        found: History = min(places, key=lambda h: (h.key != key, h.is_plausible(now), h.calm_at))
        if found.key != key or not found.is_plausible(now):
            memset(pointer(found), 0, sizeof(found))
            found.key = key
        if len(self._histories) > _HISTORIES:
            self._histories.clear()
        self._histories[name] = found
        return found

    def endpoint(self, key: int) -> Endpoint:
        """Return an endpoint's place, which may hold another's."""
        found: Endpoint = self.cells.endpoints[key // 2 % _ENDPOINTS]
        return found


def _layout(rows: int) -> type[Structure]:
    class Layout(Structure):
        _fields_ = (
            ("keys", c_int64 * (rows * DEPTH)),  # Each cell's breaker, or 0.
            ("times", c_double * (rows * DEPTH)),  # When its call began, negated while it waits.
            ("limits", c_double * (rows * DEPTH)),  # After how many seconds it is overdue.
            ("heard", c_double * (rows * DEPTH)),  # When data last came, if it keeps coming.
            ("statements", c_int64 * (rows * DEPTH)),  # For a query: a checksum of its text.
            ("enforces", c_bool * (rows * DEPTH)),  # Its breaker is not in shadow mode.
            ("pids", c_int64 * rows),
            ("histories", History * _HISTORIES),
            ("endpoints", Endpoint * _ENDPOINTS),
        )

    return Layout


class Seat:
    """One worker's row, until its thread ends."""

    def __init__(self, board: Scoreboard, row: int) -> None:
        self.board, self.row = board, row
        self.keys, self.times = board.cells.keys, board.cells.times
        self.first, self.end = row * DEPTH, (row + 1) * DEPTH  # Of its cells.
        self.view = ""  # That its request is for, if that has a route.

    def clear(self) -> None:
        """Forget the calls that a request has left unsettled. They hold the worker no longer."""
        self.board.clear_row(self.row, self.board.pid)

    def __del__(self) -> None:
        if self.board.pid == os.getpid():
            self.board.free_row(self.row)
