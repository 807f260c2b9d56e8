"""Reads and writes the queue of parked calls."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import inf
from operator import attrgetter, methodcaller
from typing import TypeVar

from cb_core.circuit.libraries import is_abort
from cb_core.errors import StoreError
from cb_core.parking.backoff import Backoff
from cb_core.parking.notes import DEAD, WAITING, Notes
from cb_core.parking.store_health import StoreHealth
from cb_core.parking.watch import BacklogWatch
from cb_core.stores.base import Store
from cb_core.stores.busy import describe_store_error, retry_while_busy
from cb_core.stores.parking import ParkStore, QueueStats, Row, UnknownResultError
from cb_core.util.logs import Warnings
from cb_core.util.process import Locked, PerProcess

T = TypeVar("T")

PAGE = 100  # Rows that are read or changed at once.
BUSY_SECONDS = 5.0  # How long a locked SQLite file is tried.
_TIME_DIGITS = 14

# Each running test's list of the calls that it has parked.
watchers: dict[object, list[tuple["ParkQueue", str]]] = {}


class ParkQueue:
    def __init__(
        self,
        store: Store,
        now: Callable[[], float],
        locked: Locked,
        interval: float = 0.5,
        max_wait: float = 0.25,
    ) -> None:
        self._locked = locked
        self.origin = store
        self.now = now  # By the clock of the breakers' store, which may not be the park store.
        # Entered around each replayed call. Flask puts its app context here, for example.
        self.around_replay: Callable[[], AbstractContextManager[object]] = nullcontext
        self.backoffs: defaultdict[str, Backoff] = defaultdict(Backoff)  # They outlast a replay.
        self.last_parked = -inf
        self.on_parked: Callable[[str], None] = lambda name: None  # It takes the breaker's name.
        self._store: ParkStore | None = None
        self._allowed: dict[tuple[str, int], int] = {}  # Calls until a backlog is counted again.
        self._last_place = 0
        self._warnings = Warnings()
        ping = methodcaller("ping")
        self._health = PerProcess(lambda: StoreHealth(lambda: self.ask(ping), locked))
        self._watch = PerProcess(lambda: BacklogWatch(self.ask, now, locked, interval, max_wait))
        self._parked_under: set[str] = set()  # By this process, since their backlog was empty.

    @property
    def store(self) -> ParkStore:
        self._store = self._store or self.origin.parking()
        return self._store

    @property
    def is_open(self) -> bool:
        return self._store is not None

    def ask(self, operation: Callable[[ParkStore], T]) -> T:
        """Run an operation on the store. It retries a busy store, and raises only `StoreError`."""
        try:
            return retry_while_busy(lambda: operation(self.store), BUSY_SECONDS)
        except Exception as error:
            if is_abort(error):
                raise
            kind = UnknownResultError if isinstance(error, UnknownResultError) else StoreError
            why = describe_store_error(error)
            raise kind(f"Cannot use {self._store or self.origin}: {why}.") from None

    def write(self, *rows: Row) -> int:
        """Store the next versions of rows. Return how many nobody else had changed."""
        return self.ask(lambda store: store.replace(rows)) if rows else 0

    def unless_down(self) -> AbstractContextManager[None]:
        """Be entered around a caller's use of the store, to spare it the wait in an outage."""
        return self._health.get().unless_down()

    def _ask_unless_down(self, operation: Callable[[ParkStore], T]) -> T:
        with self.unless_down():
            return self.ask(operation)

    def is_known_empty(self, name: str, circumstances: object) -> bool:
        """Tell, without I/O, whether a breaker is known to have no waiting or flagged calls."""
        if not self.origin.blocking:
            return not self.store.has_backlog(name)
        if not self.origin.shared:
            return name not in self._parked_under
        return self._watch.get().known(name, circumstances) is False

    def may_have_backlog(self, name: str, circumstances: object) -> bool:
        """It may wait briefly for the store."""
        if not (self.origin.blocking and self.origin.shared):
            return True
        watch = self._watch.get()
        known = watch.known(name, circumstances)
        return watch.wait(name) if known is None else known

    def stats(self) -> Sequence[QueueStats]:
        stats = self.ask(lambda store: store.stats())
        self._parked_under &= {stat.name for stat in stats if stat.state != DEAD}
        return stats

    def close(self) -> None:
        if watch := self._watch.peek():
            watch.close()

    def add(self, id: str, name: str, call: str, order_key: str, error: str, most: int) -> None:
        """Store a call, or raise `StoreError`."""
        self.ask(lambda store: store.check_caller())
        self._check_backlog(name, most)
        now = self.now()
        notes = Notes().with_error(now, error).write()
        row = Row(id, name, WAITING, self.place_at_back(id), now, 1, notes, call)
        if order_key:
            row = row._replace(order_key=order_key, turn=int(row.place[:_TIME_DIGITS], 16))
        try:
            self._ask_unless_down(lambda store: store.add(row))
        finally:  # It may be stored even after an error.
            self._parked_under.add(name)
            self._watch.get().note_parked(name)
        self.last_parked = now
        self.on_parked(name)
        for parked in list(watchers.values()):
            parked.append((self, id))
        if not self.store.durable:
            self._warnings.once(
                name,
                f"Breaker {name!r} parked a call in memory, which is not durable: it is lost when "
                "this process ends, and no other can replay it. Give the registry a park_store.",
            )

    def _check_backlog(self, name: str, most: int) -> None:
        # Counting a long backlog is slow, and a stored count would be one row that every
        # transaction waits for. So this process counts again after using 1% of the room left.
        with self._locked():
            allowed = self._allowed[name, most] = self._allowed.get((name, most), 0) - 1
        if allowed < 0:
            held = self._ask_unless_down(lambda store: store.count(name))
            if held >= most:
                raise StoreError(f"Its backlog has {held:,} calls, and max_backlog is {most:,}.")
            self._allowed[name, most] = (most - held - 1) // 100

    def place_at_back(self, id: str, behind: str = "") -> str:
        """Return a place at the back of the queue, and after `behind` even if clocks disagree."""
        with self._locked():
            last = max(self._last_place, int(behind[:_TIME_DIGITS] or "0", 16))
            self._last_place = micros = max(last + 1, int(self.now() * 1e6))
        return f"{micros:0{_TIME_DIGITS}x}{id[:16]}"

    def walk(
        self, stats: Iterable[QueueStats], is_wanted: Callable[[str], bool] = bool
    ) -> Iterator[Row]:
        """Yield the rows that the queues held, in order, for as long as their breaker is wanted."""

        def rows(stat: QueueStats) -> Iterator[Row]:
            after = ""
            while after < stat.last_place and is_wanted(stat.name):
                found = self.ask(methodcaller("rows", stat.name, stat.state, after, PAGE))
                yield from (row for row in found if row.place <= stat.last_place)
                after = found[-1].place if found else stat.last_place

        return heapq.merge(*map(rows, stats), key=attrgetter("place"))
