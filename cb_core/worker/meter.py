"""Measure one breaker's calls for the status, the history and metrics. Used under the lock."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from cb_core import events
from cb_core.circuit.counts import Counts, Histogram, Recent, histogram_of
from cb_core.circuit.machine import Ticket
from cb_core.circuit.policy import Policy
from cb_core.errors import CircuitOpenError, RejectedError
from cb_core.features.history import Recorder, Subject, pooled
from cb_core.features.history.layout import Totals
from cb_core.util.process import PerProcess
from cb_core.worker import deadlines
from cb_core.worker.ambient import Priority, note_rejection

if TYPE_CHECKING:
    from cb_core.features.adaptive.limiter import Limiter

# What this process has counted since it began, for metrics. Used under the lock.

MOST_HOSTS = 100  # Names made at run time that get a label of their own.


class OwnTotals:
    """It outlives the breakers that make room for others, so that no counter falls."""

    def __init__(self) -> None:
        self.by_label: dict[str, Totals] = {}
        self._hosts: set[str] = set()

    def label(self, subject: Subject) -> str:
        name, group = subject
        if group == "" and len(self._hosts) < MOST_HOSTS:
            self._hosts.add(name)
        return name if group is None or name in self._hosts else pooled(group)

    def add(self, subject: Subject, counts: Counts, took: Histogram) -> None:
        label = self.label(subject)
        if label not in self.by_label:
            self.by_label[label] = Totals()
        self.by_label[label].add(counts, took)


# Measure one breaker's calls for the status, the history and metrics. Used under the lock.


class Meter:
    __slots__ = (
        "_critical",
        "_low",
        "_recorder",
        "_totals",
        "activity",
        "has_priorities",
        "limiter",
        "recent",
        "subject",
    )

    def __init__(self, subject: Subject, recorder: Recorder, totals: PerProcess[OwnTotals]) -> None:
        self.subject = subject
        self.activity = 0  # Grows with everything that is counted.
        self.recent = Recent()
        self.has_priorities = False
        self.limiter: Limiter | None = None  # While the policy is adaptive.
        self._recorder = recorder
        self._totals = totals
        self._low = self._critical = 0

    def note_priority(self, level: Priority) -> None:
        """Count a call that is not normal. Without the lock: only a rule's preview uses this."""
        self.has_priorities = True
        if level is Priority.LOW:
            self._low += 1
        else:
            self._critical += 1

    def calls(self, durations: list[float], at: float, policy: Policy, failures: int = 0) -> Counts:
        """Take in calls that have ended, and return their counts."""
        histogram, limit = histogram_of(durations), policy.slow_call
        slow = 0 if limit is None else sum(took > limit for took in durations)
        if self.limiter:
            self.limiter.count(durations, failures, at)
        self.recent.add(histogram, at, policy.window / 2)
        counts = Counts(len(durations), failures, slow, seconds=sum(durations))
        return self.note(counts, at, histogram)

    def note(self, counts: Counts, at: float, took: Histogram | None = None) -> Counts:
        self.activity += counts.calls or counts.refused or 1
        self._recorder.count(self.subject, at, counts, took or {})
        self._totals.get().add(self.subject, counts, took or {})
        if not (self._low or self._critical):
            return counts
        low, critical, self._low, self._critical = self._low, self._critical, 0, 0
        return counts._replace(low=low, critical=critical)


# All that a healthy call, or a refused one, touches. It takes no lock.
# The breaker's state decides ahead of time what calls will be told, and until when. A call compares
# the clock with that expiry, and leaves its result in a buffer that the state counts later.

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
        if events.anyone_listens:
            self.state.announce_rejection(error, shadow=False)
        note_rejection(error)
        return error


def drain(buffer: list[float]) -> list[float]:
    # Other threads append meanwhile, so only what was copied is deleted.
    taken = buffer[:]
    del buffer[: len(taken)]
    return taken
