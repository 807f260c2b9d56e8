"""Spare callers the wait for a park store that has stopped answering."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf

from cb_core.errors import StoreError
from cb_core.util.process import Locked, ends_at_fork, uwsgi_will_fork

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
        try:
            threading.Thread(target=self._check, name="breakerboard-park", daemon=True).start()
        except RuntimeError:  # The process is out of threads, or is shutting down.
            self._down_until = -inf

    @ends_at_fork
    def _check(self) -> None:
        while (began := time.monotonic()) < self._last_call + _IDLE_SECONDS:
            self._down_until = began + _TRUSTED_SECONDS
            with suppress(Exception):
                self._ping()
                break
            if time.monotonic() - began < SLOW_SECONDS:
                break
        self._down_until = -inf
