"""Wake an idle process, so that an incident ends and a message is retried without any call."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from weakref import WeakMethod

from cb_core.util.process import uwsgi_will_fork

_SHORTEST_SECONDS = 0.1


class Alarm:
    """Its thread only sleeps: it holds no connection, and does not keep its owner alive."""

    def __init__(self, method: Callable[[], object]) -> None:
        self._method = WeakMethod(method)
        self._timer: threading.Timer | None = None
        self._rings_at = inf

    def set(self, seconds: float) -> None:
        """Ring in that many seconds at the latest. With `inf`, do not ring."""
        seconds = max(seconds, _SHORTEST_SECONDS)
        rings_at = time.monotonic() + seconds
        if self._rings_at <= rings_at + _SHORTEST_SECONDS < inf:
            return
        if self._timer:
            self._timer.cancel()
        self._timer, self._rings_at = None, inf
        if seconds < inf and not uwsgi_will_fork():
            timer = threading.Timer(seconds, self._ring)
            timer.name, timer.daemon = "breakerboard-alarm", True
            with suppress(RuntimeError):  # Out of threads, or the interpreter is shutting down.
                timer.start()
                self._timer, self._rings_at = timer, rings_at

    def _ring(self) -> None:
        self._rings_at = inf
        if method := self._method():
            method()
