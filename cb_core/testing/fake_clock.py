"""Time that a test moves."""

import time
from datetime import timedelta

from cb_core.util import values


class FakeClock:
    """A clock that moves only when told to. Pass it as `clock=` to `Registry` or `isolated`."""

    def __init__(self) -> None:
        self._began = float(int(time.time()))
        self._elapsed = 0.0

    def advance(self, seconds: float | str | timedelta) -> None:
        step = values.read("seconds", seconds, lambda value: values.duration(value, zero=True))
        self._elapsed += step

    def sleep(self, seconds: float) -> None:
        """Let a retry's pause take no real time."""
        self._elapsed += seconds

    def monotonic(self) -> float:
        return self._elapsed

    def time(self) -> float:
        return self._began + self._elapsed
