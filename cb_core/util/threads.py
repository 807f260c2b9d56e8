"""A one-time signal between threads that survives an exception from a signal handler.

`threading.Event` and `concurrent.futures.Future` take their lock in Python code. A handler that
raises there, as Celery's soft time limit does, leaves it held, and the next thread hangs for good.
"""

import threading
from collections.abc import Callable
from contextlib import suppress


class Latch:
    __slots__ = ("_callbacks", "_is_set")

    def __init__(self) -> None:
        self._is_set = False
        self._callbacks: list[Callable[[Latch], object]] = []

    def done(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._call_back()

    def add_done_callback(self, callback: Callable[["Latch"], object]) -> None:
        """Have it called once, on the thread that sets the latch or, if it is set, on this one."""
        self._callbacks.append(callback)
        if self._is_set:
            self._call_back()

    def wait(self, seconds: float) -> bool:
        """Block that long at most, and tell whether it is set."""
        lock = threading.Lock()
        lock.acquire()
        self.add_done_callback(lambda _: lock.release())
        lock.acquire(timeout=max(seconds, 0))
        return self._is_set

    def _call_back(self) -> None:
        with suppress(IndexError):  # Popping is atomic, so racing threads share the work.
            while True:
                self._callbacks.pop(0)(self)
