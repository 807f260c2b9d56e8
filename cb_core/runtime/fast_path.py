"""All that a healthy call, or a refused one, touches. It takes no lock.

The breaker's state decides ahead of time what calls will be told, and until when. A call compares
the clock with that expiry, and leaves its result in a buffer that the state counts later.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from cb_core.circuit.machine import Ticket
from cb_core.errors import CircuitOpenError, RejectedError
from cb_core.events import listeners
from cb_core.events.inner_calls import note_rejection
from cb_core.runtime import deadlines

BUFFER = 1024  # Calls that may wait to be counted.

_without_init = BaseException.__new__


class Owner(Protocol):
    def count_buffered(self, path: Any) -> None: ...

    def announce_rejection(self, error: RejectedError, *, shadow: bool) -> None: ...


S = TypeVar("S", bound=Owner)


class Failure(NamedTuple):
    started: float
    duration: float
    ended: float
    successes_before: int  # In the buffer.


@dataclass(eq=False, repr=False, slots=True)
class FastPath(Generic[S]):
    """Each ticket has its own. Anything unusual shuts it, which sends calls to the general path."""

    state: S
    now: Callable[[], float]
    ticket: Ticket
    admits_until: float = -inf  # The circuit admits a call that starts earlier, on `ticket`.
    plain_until: float = -inf  # The same, and the call has no guard to pass either.
    until: float = -inf  # The same, and it need not look for an outer call's deadline.
    refuses_until: float = -inf
    # The breaker's name, the end of the refusals, the longest wait, the last error, the reason.
    refusal: tuple[str, float, float, str | None, str] = field(init=False)
    durations: list[float] = field(default_factory=list)  # Of successes.
    ended: float = -inf  # When the newest success did,
    began: float = inf  # and about when the oldest did, if the sync has left them to wait.
    failures: list[Failure] = field(default_factory=list)  # That cannot open the circuit.
    refused: list[float] = field(default_factory=list)  # Their times.
    slow: float = inf  # A success that took longer is counted at once,
    limit: int = 0  # and so is one that makes the buffer longer than this.

    def shut(self) -> None:
        self.until = self.plain_until = self.admits_until = self.refuses_until = -inf

    def admits_plainly(self, now: float) -> bool:
        """Tell whether a call may simply run. Where `now < until`, it need not ask."""
        return now < self.plain_until and not deadlines.around()

    def succeed(self, took: float, ended: float) -> None:
        self.ended = ended
        self.durations.append(took)
        if took > self.slow or len(self.durations) > self.limit:
            self.state.count_buffered(self)

    def rejection(self, now: float) -> CircuitOpenError:
        """Count and announce a call that starts before `refuses_until`, and return its error."""
        name, end, longest, last_error, reason = self.refusal
        wait = end - now if end < inf else longest
        # Not through `__init__`, which would double a refusal's cost.
        error = _without_init(CircuitOpenError, name, wait, last_error, reason)
        error.__dict__ = {
            "name": name,
            "retry_after": wait,
            "last_error": last_error,
            "reason": reason,
        }
        self.refused.append(now)
        if len(self.refused) > BUFFER or self.refuses_until == -inf:
            self.state.count_buffered(self)
        if listeners.anyone_listens:
            self.state.announce_rejection(error, shadow=False)
        note_rejection(error)
        return error


def drain(buffer: list[float]) -> list[float]:
    # Other threads append meanwhile, so only what was copied is deleted.
    taken = buffer[:]
    del buffer[: len(taken)]
    return taken
