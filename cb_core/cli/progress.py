"""Show how far a long replay has come."""

from collections.abc import Callable
from math import inf

from cb_core.cli.invocation import Write
from cb_core.control import wording
from cb_core.replay.replayer import ReplaySession

EVERY_SECONDS = 5.0


class SessionWithProgress(ReplaySession):
    """A replayer sets `next_start` as it begins each call, so that is where they are counted."""

    def __init__(self, total: int, now: Callable[[], float], write: Write) -> None:
        self._total, self._now, self._write = total, now, write
        self._tried = 0
        self._began = self._shown = now()
        super().__init__()

    @property
    def next_start(self) -> float:
        return self._next_start

    @next_start.setter
    def next_start(self, moment: float) -> None:
        self._next_start = moment
        if moment > -inf:
            self._show()
            self._tried += 1

    def _show(self) -> None:
        now, tried = self._now(), self._tried
        if tried and now - self._shown >= EVERY_SECONDS:
            self._shown, total = now, max(self._total, tried + 1)  # A call may be tried again.
            left = wording.span((now - self._began) / tried * (total - tried))
            self._write(f"Tried {tried:,} of {wording.parked_calls(total)}; about {left} to go.")
