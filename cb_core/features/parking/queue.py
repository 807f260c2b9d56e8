"""The queue of parked calls, and what this process knows about it."""

import heapq
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf
from operator import attrgetter, methodcaller
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

from cb_core.circuit.libraries import is_abort
from cb_core.errors import StoreError
from cb_core.features.parking.records import DEAD, WAITING, Notes
from cb_core.fleet.sync import IDLE_SECONDS
from cb_core.stores.base import describe_store_error, retry_while_busy
from cb_core.stores.parking import ParkStore, QueueStats, Row, UnknownResultError
from cb_core.util.event_loops import BLOCKING, Waits
from cb_core.util.logs import Warnings, log
from cb_core.util.process import Latch, PerProcess, Thread, uwsgi_will_fork
from cb_core.worker.wiring import Worker

T = TypeVar("T")

PAGE = 100  # Rows that are read or changed at once.
BUSY_SECONDS = 5.0  # How long a locked SQLite file is tried.
_SLOW_SECONDS = 0.25  # A store that fails faster costs a caller nothing, so each may try it.
_TRUSTED_SECONDS = 15.0  # A ping that has hung for this long says nothing about the present.
_LEAST_WAIT = 1.0  # For a reading, since a process's first has to connect.
_TIME_DIGITS = 14

# Each running test's list of the calls that it has parked.
watchers: dict[object, list[tuple["ParkQueue", str]]] = {}


@dataclass(slots=True, eq=False, repr=False)
class Backoff:
    """How this process's replayers hold back from one breaker. It outlasts a replay."""

    failures: int = 0  # In a row, since the last pause.
    failed_at: float = -inf  # By the breakers' store's clock, as workers' successes are.
    pauses: int = 0  # In a row.
    paused_until: float = -inf  # By the monotonic clock.
    reason: str = ""
    is_requested: bool = False  # The dependency asked for the last pause.

    def forget_failures(self) -> None:
        self.failures, self.pauses, self.paused_until, self.is_requested = 0, 0, -inf, False


class ParkQueue:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._locked = worker, worker.locked
        self.origin = worker.config.park_store
        self.now = worker.store_time  # Of the breakers' store, which may not be the park store.
        self.backoffs: defaultdict[str, Backoff] = defaultdict(Backoff)
        self.watch = PerProcess(lambda: StoreWatch(self, worker))
        self._store: ParkStore | None = None
        self._allowed: dict[tuple[str, int], int] = {}  # Calls until a backlog is counted again.
        self._last_place = 0
        self._warnings = Warnings()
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

    def read_clock(self) -> Callable[[], float]:
        """Ask the park store for its time, and return a function that tells it from then on."""
        offset = self.ask(lambda store: store.now()) - self._worker.now()
        return lambda: self._worker.now() + offset

    def has_backlog(self, name: str, circumstances: object) -> bool | None:
        """Tell without I/O whether any call may be waiting or flagged. None: it must be read."""
        if not self.origin.blocking:
            return self.store.has_backlog(name)
        if not self.origin.shared:
            return name in self._parked_under
        return self.watch.get().known(name, circumstances)

    def stats(self) -> Sequence[QueueStats]:
        stats = self.ask(lambda store: store.stats())
        self._parked_under &= {stat.name for stat in stats if stat.state != DEAD}
        return stats

    def start_checking_store(self) -> bool:
        """Tell of a store that refuses calls before an outage does. False: ask again later."""

        def check() -> None:
            with suppress(Exception):  # It is down, and is asked again with each parked call.
                if refusal := self.origin.parking_refusal():
                    log.error("No call can be parked in %s: %s.", self.origin, refusal)

        return self.origin.durable or not self.origin.blocking or self.watch.get().submit(check)

    def close(self) -> None:
        if watch := self.watch.peek():
            watch.close()

    def add(self, id: str, name: str, call: str, order_key: str, error: str, most: int) -> None:
        """Store a call, or raise `StoreError`."""
        self.ask(lambda store: store.check_caller())
        self._check_backlog(name, most)
        now, watch = self.now(), self.watch.get()
        notes = Notes().with_error(now, error).write()
        row = Row(id, name, WAITING, self.place_at_back(id), now, 1, notes, call)
        if order_key:
            row = row._replace(order_key=order_key, turn=int(row.place[:_TIME_DIGITS], 16))
        try:
            with watch.unless_down():
                self.ask(lambda store: store.add(row))
        finally:  # It may be stored even after an error.
            self._parked_under.add(name)
            watch.note_parked(name)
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
            with self.watch.get().unless_down():
                held = self.ask(lambda store: store.count(name))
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


class _Reading(NamedTuple):
    has_backlog: bool = False
    at: float = -inf
    circumstances: object = None  # The breaker's, as of before the read.


class StoreWatch:
    """The thread that asks the park store in the background, so that callers need not.

    It is not the sync's thread, since either store may hang while the other works.
    """

    def __init__(self, queue: ParkQueue, worker: Worker) -> None:
        self._queue, self._locked = queue, worker.locked
        self._interval = worker.config.sync_interval
        self._patience = max(worker.config.max_store_wait or 0, _LEAST_WAIT)
        self._thread = Thread("parking", self._run, worker.locked)
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._readings: dict[str, _Reading] = {}
        self._wanted: dict[str, tuple[float, object]] = {}  # Its last call's time, circumstances.
        self._is_late = False  # The store is slow or down, so nobody waits for a reading.
        self._down_until = self._last_use = -inf  # By the real clock, as the store's timeouts are.
        self._why_down = ""

    def submit(self, job: Callable[[], object]) -> bool:
        """Have the thread read the backlogs now and then do the job. Tell whether it will."""
        if uwsgi_will_fork():
            return False
        self._jobs.put(job)
        return self._thread.start()

    def close(self) -> None:
        """End the thread. A later call starts it again."""
        self._wanted.clear()
        self._last_use = -inf
        if self._thread.is_running:
            self._jobs.put(lambda: None)
            self._thread.join(0 if self._is_late or self._is_down else _LEAST_WAIT)

    def _run(self) -> None:
        pid = os.getpid()
        while True:
            jobs = self._next_jobs()
            if os.getpid() != pid:  # Under gevent it is a greenlet, which a forked child inherits.
                return
            since = time.monotonic() - IDLE_SECONDS
            wanted = {name: c for name, (at, c) in self._wanted.copy().items() if at > since}
            self._read(wanted)
            for job in jobs:
                job()
            with self._locked():
                if not wanted and self._jobs.empty():
                    self._thread.retire()
                    self._is_late = False
                    break
        with suppress(StoreError):
            self._queue.ask(lambda store: store.end_thread())

    def _next_jobs(self) -> list[Callable[[], object]]:
        """Wait for a job, or for one interval."""
        jobs = []
        with suppress(Empty):
            jobs.append(self._jobs.get(timeout=self._interval))
            while True:
                jobs.append(self._jobs.get_nowait())
        return jobs

    # Which breakers have a backlog. They are read for as long as they have calls.

    def known(self, name: str, circumstances: object) -> bool | None:
        """Tell whether the breaker has a backlog, or return None if the caller must `refresh`.

        A reading is trusted for two intervals, and only while its breaker's circumstances stay the
        same: calls were probably parked if its circuit has moved or an operator has switched it.
        """
        self._wanted[name] = time.monotonic(), circumstances
        reading = self._readings.get(name, _Reading())
        is_fresh = 0 <= self._queue.now() - reading.at < 2 * self._interval
        if is_fresh and reading.circumstances == circumstances:
            return reading.has_backlog
        return reading.has_backlog if self._is_late and self._thread.is_running else None

    async def refresh(self, waits: Waits, name: str) -> bool:
        """Wait briefly for a new reading, and tell whether the breaker may have a backlog."""
        is_read = Latch()
        if not self.submit(is_read.set):
            return True
        if not await (waits if waits.are_possible else BLOCKING).until(is_read, self._patience):
            self._is_late = True
        return self._readings.get(name, _Reading()).has_backlog

    def note_parked(self, name: str) -> None:
        with self._locked():
            self._readings[name] = self._readings.get(name, _Reading())._replace(has_backlog=True)

    def _read(self, wanted: dict[str, object]) -> None:
        began = time.monotonic()
        try:
            for name, circumstances in wanted.items():
                before, asked = self._readings.get(name), self._queue.now()
                found = self._queue.ask(methodcaller("has_backlog", name))
                with self._locked():
                    has_parked_since = self._readings.get(name) is not before
                    self._readings[name] = _Reading(found or has_parked_since, asked, circumstances)
        except StoreError:
            self._is_late = True
        else:
            self._is_late = time.monotonic() - began > self._patience

    # Whether the store is down. It counts as down only while the thread is waiting for it, so the
    # first answer ends that at once, and an old failure never turns a call away.

    @property
    def _is_down(self) -> bool:
        return time.monotonic() < self._down_until

    @contextmanager
    def unless_down(self) -> Iterator[None]:
        """Spare a caller the wait: raise `StoreError` in place of the block's use of the store."""
        self._last_use = began = time.monotonic()
        if self._is_down:
            raise StoreError(f"The store was not tried, since it is down. {self._why_down}")
        try:
            yield
        except StoreError as error:
            if time.monotonic() - began >= _SLOW_SECONDS and not self._is_down:
                self._why_down, self._down_until = str(error), time.monotonic() + _TRUSTED_SECONDS
                if not self.submit(self._ping_until_it_answers):
                    self._down_until = -inf
            raise

    def _ping_until_it_answers(self) -> None:
        while (began := time.monotonic()) < self._last_use + IDLE_SECONDS:
            with suppress(StoreError):
                self._queue.ask(methodcaller("ping"))
                break
            if time.monotonic() - began < _SLOW_SECONDS:
                break
            self._down_until = time.monotonic() + _TRUSTED_SECONDS
        self._down_until = -inf
