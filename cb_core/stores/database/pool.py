"""A few connections for any number of threads, with a limit on every wait."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cb_core.errors import StoreError
from cb_core.stores.database.connection import Connection, Database
from cb_core.util.process import Latch, Thread, per_process_lock, uwsgi_will_fork

IDLE_SECONDS = 10.0  # A connection that is unused for this long is closed.
_CHECK_SECONDS = 0.25


@dataclass(eq=False, slots=True)
class _Loan:
    connection: Connection | None = None
    granted: Latch = field(default_factory=Latch)


class Pool:
    """It belongs to one process. Threads get its connections in the order in which they ask.

    While any is open, a thread closes the idle ones, and cuts those that wait too long for an
    answer: PostgreSQL's drivers have no such limit, and a frozen server obeys none of its own.
    """

    def __init__(self, database: Database, size: int, seconds: float) -> None:
        """A thread waits that long for a free connection, and as long again for its answers."""
        self._seconds = seconds
        self._all = [Connection(database, seconds) for _ in range(size)]
        # Since when each is free. The last is lent first, so that the others become idle.
        self._free = dict.fromkeys(self._all, 0.0)
        self._waiting: deque[_Loan] = deque()
        self._locked = per_process_lock()
        self._keeper = Thread("connections", self._keep, self._locked)

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        loan, is_kept = _Loan(), True
        try:
            with self._locked():
                self._waiting.append(loan)
                self._lend()
            if loan.connection is None:
                loan.granted.wait(self._seconds)
            if loan.connection is None:
                raise StoreError(f"no connection to it was free for {self._seconds:g} s")
            is_kept = not uwsgi_will_fork() and self._keeper.start()
            yield loan.connection
        finally:
            with self._locked():
                if loan.connection:
                    if not is_kept:
                        loan.connection.close()
                    self._free[loan.connection] = time.monotonic()
                elif loan in self._waiting:
                    self._waiting.remove(loan)
                self._lend()

    def _lend(self) -> None:
        while self._waiting and self._free:
            loan = self._waiting.popleft()
            loan.connection, _ = self._free.popitem()
            loan.granted.set()

    def close_unused(self, seconds: float = 0.0) -> None:
        """Close the connections that have been free for that long."""
        with self._locked():
            for connection, since in self._free.items():
                if time.monotonic() - since >= seconds:
                    connection.close()

    def _keep(self) -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            for connection in self._all:
                if time.monotonic() - connection.in_use_since > self._seconds:
                    connection.interrupt()
            self.close_unused(IDLE_SECONDS)
            with self._locked():
                if all(each in self._free and not each.is_open for each in self._all):
                    self._keeper.retire()
                    return
