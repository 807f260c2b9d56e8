"""All that a healthy call, or a refused one, touches. It takes no lock."""

from collections.abc import Callable, Iterable
from math import inf
from typing import TYPE_CHECKING

from cb_core.circuit.machine import Ticket
from cb_core.circuit.window import Counts
from cb_core.errors import CircuitOpenError, newest_rejection
from cb_core.events import CallRejected, listeners

if TYPE_CHECKING:
    from cb_core.runtime.state import BreakerState

BUFFER = 1024  # Calls that may wait to be folded into the circuit.

_without_init = BaseException.__new__


class FastPath:
    """A call that starts before `open_until` is admitted on `ticket`, and a success only leaves
    its duration here. Before `until` it has no guard to pass either. One that starts before
    `barred_until` is refused, and only leaves its time. Anything unusual shuts the lane, which
    sends calls to `BreakerState.admit`.
    """

    __slots__ = (
        "bar",
        "barred_until",
        "cell",
        "durations",
        "ended",
        "limit",
        "now",
        "open_until",
        "refused",
        "slow",
        "ticket",
        "until",
    )

    cell: "BreakerState"  # Unset on a lane that admits nothing.
    bar: tuple[str, float, float, str | None, str]  # Name, end, longest wait, last error, reason.

    def __init__(self, now: Callable[[], float], ticket: Ticket) -> None:
        self.now = now
        self.ticket = ticket
        self.until = self.open_until = self.barred_until = -inf
        self.durations: list[float] = []
        self.refused: list[float] = []
        self.ended = -inf  # When the newest success did.
        self.slow = inf  # A success that took longer,
        self.limit = 0  # or that makes the buffer longer, must call `cell.fold` at once.

    def shut(self) -> None:
        self.until = self.open_until = self.barred_until = -inf

    def succeed(self, took: float, ended: float) -> None:
        self.ended = ended
        self.durations.append(took)
        if took > self.slow or len(self.durations) > self.limit:
            self.cell.fold(self)

    def rejection(self, now: float) -> CircuitOpenError:
        """Count and announce a call that starts before `barred_until`, and return its error."""
        name, end, longest, last_error, reason = self.bar
        wait = end - now if end < inf else longest
        # Not through `__init__`, which would double a refusal's cost.
        error = _without_init(CircuitOpenError, name, wait, last_error, reason)
        error.__dict__ = {
            "name": name,
            "retry_after": wait,
            "last_error": last_error,
            "reason": reason,
        }
        if (noted := newest_rejection.get()) is not None:
            noted[:] = [error]
        self.refused.append(now)
        if len(self.refused) > BUFFER or self.cell.lane is not self:
            self.cell.fold(self)
        if listeners.rejections_are_heard:
            self.cell.around.listeners.emit(CallRejected(name, error, False))
        return error


def drain(buffer: list[float]) -> list[float]:
    # Other threads append meanwhile, so only what was copied is deleted.
    taken = buffer[:]
    del buffer[: len(taken)]
    return taken


def count(durations: list[float], slow_call: float | None) -> Counts:
    slow: Iterable[bool] = () if slow_call is None else (took > slow_call for took in durations)
    return Counts(calls=len(durations), slow=sum(slow), seconds=sum(durations))
