"""Where the time comes from, and how pauses grow."""

import time
from typing import Protocol


class Clock(Protocol):
    """A clock that also has `sleep(seconds)` is asked to make the pauses between retries."""

    def monotonic(self) -> float:
        """Seconds that only move forward. Every decision inside a process uses these."""

    def time(self) -> float:
        """Seconds since 1970, for the stores that have no server to ask."""


class SystemClock:
    # The built-ins themselves: a method around them would double their cost on the hot path.
    monotonic = staticmethod(time.monotonic)
    time = staticmethod(time.time)


def sleep(clock: Clock, seconds: float) -> None:
    getattr(clock, "sleep", time.sleep)(seconds)


def backoff(first: float, times: int, longest: float, factor: float = 2.0) -> float:
    """Return the pause that follows so many earlier ones."""
    return min(first * factor ** min(times, 100), longest)  # The power must not overflow.
