"""Where the time comes from."""

import time
from typing import Protocol


class Clock(Protocol):
    def monotonic(self) -> float:
        """Seconds that only move forward. Every decision inside a process uses these."""

    def time(self) -> float:
        """Seconds since 1970, for the stores that have no server to ask."""


class SystemClock:
    # The built-ins themselves: a method around them would double their cost on the hot path.
    monotonic = staticmethod(time.monotonic)
    time = staticmethod(time.time)
