"""All that a healthy call touches. It takes no lock."""

from collections.abc import Callable, Iterable
from math import inf
from typing import TYPE_CHECKING

from cb_core.circuit import Ticket
from cb_core.window import Counts

if TYPE_CHECKING:
    from cb_core.cell import Cell


class Lane:
    """A call that starts before `open_until` is admitted on `ticket`, and a success only leaves
    its duration here. Before `until` it has no guard to pass either. Anything unusual shuts the
    lane, which sends calls to `Cell.admit`.
    """

    __slots__ = (
        "cell",
        "durations",
        "ended",
        "limit",
        "now",
        "open_until",
        "slow",
        "ticket",
        "until",
    )

    cell: "Cell"  # Unset on a lane that admits nothing.

    def __init__(self, now: Callable[[], float], ticket: Ticket) -> None:
        self.now = now
        self.ticket = ticket
        self.until = self.open_until = -inf
        self.durations: list[float] = []
        self.ended = -inf  # When the newest success did.
        self.slow = inf  # A success that took longer,
        self.limit = 0  # or that makes the buffer longer, must call `cell.fold` at once.

    def shut(self) -> None:
        self.until = self.open_until = -inf

    def drain(self) -> list[float]:
        # Other threads append meanwhile, so only what was copied is deleted.
        durations = self.durations[:]
        del self.durations[: len(durations)]
        return durations


def count(durations: list[float], slow_call: float | None) -> Counts:
    slow: Iterable[bool] = () if slow_call is None else (took > slow_call for took in durations)
    return Counts(calls=len(durations), slow=sum(slow), seconds=sum(durations))
