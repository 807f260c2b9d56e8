"""Hold a parked call for as long as it runs, so that no other replayer takes it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from cb_core.errors import StoreError
from cb_core.parking.notes import WAITING, Notes, revised
from cb_core.parking.park_queue import ParkQueue
from cb_core.stores.parking import Row
from cb_core.util.logs import log
from cb_core.util.process import ends_at_fork

_RENEWALS = 3  # In the length of one lease, so that one of them may fail.
_THREAD = "breakerboard-lease"


class Lease:
    """`take` claims the call, and a thread renews the claim inside a `with` block."""

    def __init__(
        self, queue: ParkQueue, row: Row, seconds: float, store_time: Callable[[], float]
    ) -> None:
        self.row = row  # Its latest version.
        self.notes = Notes.read(row.notes)._replace(problem="")  # Without the claim.
        self._queue, self._seconds, self._store_time = queue, seconds, store_time
        self._sent = row
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._renew, name=_THREAD, daemon=True)

    def take(self) -> bool:
        """Tell whether the call is ours. It is not if someone has changed it since it was read."""
        claim = self.notes._replace(is_claimed=True, due=self._store_time() + self._seconds)
        self._sent = revised(self.row, claim, WAITING)
        if is_ours := bool(self._queue.write(self._sent)):
            self.row = self._sent
        return is_ours

    def give_back(self) -> None:
        self._queue.write(revised(self.row, self.notes, WAITING))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        """Stop renewing it, so that `row` changes no more."""
        self._ended.set()
        self._thread.join()

    @ends_at_fork
    def _renew(self) -> None:
        has_connected = False
        while not self._ended.wait(self._seconds / _RENEWALS):
            has_connected = True
            try:
                self._catch_up()
                if not self.take():
                    log.error("The lease of the parked call %s ended while it ran.", self.row.id)
                    break
            except StoreError as error:
                log.warning("Cannot renew the lease of the parked call %s. %s", self.row.id, error)
        if has_connected:
            with suppress(StoreError):
                self._queue.ask(lambda store: store.end_thread())

    def _catch_up(self) -> None:
        """A renewal that got no answer may have been stored all the same."""
        if self._sent is not self.row:
            stored = self._queue.ask(lambda store: store.get(self.row.id))
            if stored == self._sent:
                self.row = self._sent


def hold_until(wait: Callable[[], object], queue: ParkQueue, id: str, seconds: float) -> None:
    """Keep replayers off a call, and so off those behind it, while an abandoned attempt runs on.

    It could otherwise overwrite what they had written. `wait` returns when it has ended.
    """

    @ends_at_fork
    def hold(lease: Lease) -> None:
        with lease:
            wait()
        with suppress(StoreError):  # Then the lease ends by itself.
            lease.give_back()
            queue.ask(lambda store: store.end_thread())

    with suppress(StoreError):
        row = queue.ask(lambda store: store.get(id))
        if row and row.state == WAITING:
            lease = Lease(queue, row, seconds, lambda: queue.ask(lambda store: store.now()))
            if lease.take():
                threading.Thread(target=hold, args=[lease], name=_THREAD, daemon=True).start()
