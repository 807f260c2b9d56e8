"""Where the time comes from."""

import time
from typing import Protocol

from cb_core.util import event_loops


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


async def sleep_async(clock: Clock, seconds: float) -> None:
    if hasattr(clock, "sleep"):
        clock.sleep(seconds)
        seconds = 0
    await event_loops.sleep(seconds)
