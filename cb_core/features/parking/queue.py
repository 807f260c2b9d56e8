"""Reads and writes the queue of parked calls."""

import heapq
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from math import inf
from operator import attrgetter, methodcaller
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

from cb_core.circuit.libraries import is_abort
from cb_core.errors import StoreError
from cb_core.features.parking.backoff import Backoff
from cb_core.features.parking.records import DEAD, WAITING, Notes
from cb_core.stores.base import Store, describe_store_error, retry_while_busy
from cb_core.stores.parking import ParkStore, QueueStats, Row, UnknownResultError
from cb_core.util.logs import Warnings
from cb_core.util.process import Locked, PerProcess, Thread, uwsgi_will_fork

# Spare callers the wait for a park store that has stopped answering.

SLOW_SECONDS = 0.25  # A store that fails faster costs a caller nothing, so each may try it.
_TRUSTED_SECONDS = 15.0  # A check that has hung for this long says nothing about the present.
_IDLE_SECONDS = 30.0  # The checks end this long after the last call.


class StoreHealth:
    """One process's view of the store. It goes by the real clock, as the store's timeouts do.

    The store is known to be down only while a background check waits for it. So the first answer
    ends that at once, and an old failure never turns a call away.
    """

    def __init__(self, ping: Callable[[], object], locked: Locked) -> None:
        self._locked = locked
        self._ping = ping
        self._down_until = -inf
        self._last_call = -inf
        self._why = ""

    @contextmanager
    def unless_down(self) -> Iterator[None]:
        """Raise `StoreError` if the store is down, and start checking it if the block fails."""
        self._last_call = began = time.monotonic()
        if began < self._down_until:
            raise StoreError(f"The store was not tried, since it is down. {self._why}")
        try:
            yield
        except StoreError as error:
            if time.monotonic() - began >= SLOW_SECONDS and not uwsgi_will_fork():
                self._start_checking(str(error))
            raise

    def _start_checking(self, why: str) -> None:
        with self._locked():
            now = time.monotonic()
            if now < self._down_until:
                return
            self._why, self._down_until = why, now + _TRUSTED_SECONDS
        if not Thread("park", self._check).start():
            self._down_until = -inf

    def _check(self) -> None:
        while (began := time.monotonic()) < self._last_call + _IDLE_SECONDS:
            self._down_until = began + _TRUSTED_SECONDS
            with suppress(Exception):
                self._ping()
                break
            if time.monotonic() - began < SLOW_SECONDS:
                break
        self._down_until = -inf


# Know whether a breaker has parked calls, so that a healthy call need not ask the store.

IDLE_SECONDS = 60.0  # A breaker without calls for this long is no longer read.
_LEAST_WAIT = 1.0  # A process's first read has to connect.


class _Reading(NamedTuple):
    has_backlog: bool = False
    at: float = -inf
    circumstances: object = None  # The breaker's, as of before the read.


@dataclass(eq=False, repr=False)
class BacklogWatch:
    """One process's knowledge. A thread reads the store while calls are being made.

    A reading is trusted for two intervals, and only while its breaker's circumstances stay the
    same: calls were probably parked if its circuit has moved or an operator has switched it.
    """

    ask: Callable[[Callable[[ParkStore], object]], object]  # It raises only `StoreError`.
    now: Callable[[], float]
    locked: Locked
    interval: float
    max_wait: float

    def __post_init__(self) -> None:
        self._readings: dict[str, _Reading] = {}
        self._wanted: dict[str, tuple[float, object]] = {}  # Its last call's time, circumstances.
        self._thread = Thread("backlog", self._run, self.locked)
        # Each asks for a read now, and is told when that is done.
        self._requests: SimpleQueue[SimpleQueue[None]] = SimpleQueue()
        self._is_late = False  # The store is slow or down, so nobody waits for it.

    def known(self, name: str, circumstances: object) -> bool | None:
        """Tell whether the breaker has a backlog, or return None if the caller must `wait`."""
        self._wanted[name] = time.monotonic(), circumstances
        reading = self._readings.get(name, _Reading())
        is_fresh = 0 <= self.now() - reading.at < 2 * self.interval
        if is_fresh and reading.circumstances == circumstances:
            return reading.has_backlog
        return reading.has_backlog if self._is_late and self._thread.is_running else None

    def wait(self, name: str) -> bool:
        """Wait briefly for a new reading, and tell whether the breaker may have a backlog."""
        request: SimpleQueue[None] = SimpleQueue()
        self._requests.put(request)
        if uwsgi_will_fork() or not self._thread.start():
            return True
        try:
            request.get(timeout=max(self.max_wait, _LEAST_WAIT))
        except Empty:
            self._is_late = True
        return self._readings.get(name, _Reading()).has_backlog

    def note_parked(self, name: str) -> None:
        with self.locked():
            self._readings[name] = self._readings.get(name, _Reading())._replace(has_backlog=True)

    def close(self) -> None:
        """End the thread. A later call starts it again."""
        self._wanted.clear()
        if self._thread.is_running:
            self._requests.put(SimpleQueue())
            self._thread.join(0 if self._is_late else _LEAST_WAIT)

    def _run(self) -> None:
        pid = os.getpid()
        while True:
            requests = self._next_requests()
            if os.getpid() != pid:  # Under gevent it is a greenlet, which a forked child inherits.
                return
            since = time.monotonic() - IDLE_SECONDS
            wanted = {name: c for name, (at, c) in self._wanted.copy().items() if at > since}
            self._read(wanted)
            for request in requests:
                request.put(None)
            with self.locked():
                if not wanted and self._requests.empty():
                    self._thread.retire()
                    self._is_late = False
                    break
        with suppress(StoreError):
            self.ask(lambda store: store.end_thread())

    def _next_requests(self) -> list[SimpleQueue[None]]:
        """Wait for a request, or for one interval."""
        requests = []
        with suppress(Empty):
            requests.append(self._requests.get(timeout=self.interval))
            while True:
                requests.append(self._requests.get_nowait())
        return requests

    def _read(self, wanted: dict[str, object]) -> None:
        began = time.monotonic()
        try:
            for name, circumstances in wanted.items():
                before, asked = self._readings.get(name), self.now()
                found = bool(self.ask(methodcaller("has_backlog", name)))
                with self.locked():
                    has_parked_since = self._readings.get(name) is not before
                    self._readings[name] = _Reading(found or has_parked_since, asked, circumstances)
        except StoreError:
            self._is_late = True
        else:
            self._is_late = time.monotonic() - began > max(self.max_wait, _LEAST_WAIT)


# Reads and writes the queue of parked calls.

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
