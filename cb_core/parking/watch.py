"""Know whether a breaker has parked calls, so that a healthy call need not ask the store."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from operator import methodcaller
from queue import Empty, SimpleQueue
from typing import NamedTuple

from cb_core.errors import StoreError
from cb_core.stores.parking import ParkStore
from cb_core.util.process import Locked, ends_at_fork, uwsgi_will_fork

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
        self._thread: threading.Thread | None = None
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
        return reading.has_backlog if self._is_late and self._thread else None

    def wait(self, name: str) -> bool:
        """Wait briefly for a new reading, and tell whether the breaker may have a backlog."""
        request: SimpleQueue[None] = SimpleQueue()
        self._requests.put(request)
        if not self._keep_running():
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
        if thread := self._thread:
            self._requests.put(SimpleQueue())
            with suppress(RuntimeError):  # Another caller is only now starting it.
                thread.join(0 if self._is_late else _LEAST_WAIT)

    def _keep_running(self) -> bool:
        if uwsgi_will_fork():
            return False
        with self.locked():
            if self._thread is None:
                thread = threading.Thread(
                    target=self._run, name="breakerboard-backlog", daemon=True
                )
                with suppress(RuntimeError):  # The process is out of threads, or is shutting down.
                    thread.start()
                    self._thread = thread
            return self._thread is not None

    @ends_at_fork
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
                    self._thread, self._is_late = None, False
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
