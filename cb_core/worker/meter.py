"""How a breaker's calls are counted: buffered on its fast path, measured, and noted in a ledger."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from cb_core import events
from cb_core.circuit.counts import Counts, Histogram, Recent, histogram_of
from cb_core.circuit.machine import Admission
from cb_core.circuit.policy import Policy
from cb_core.errors import CircuitOpenError, RejectedError
from cb_core.util.process import PerProcess
from cb_core.worker.ambient import Priority, note_rejection
from cb_core.worker.callers import Usage

BUFFER = 1024  # Successes that may wait to be counted.
FAST_PATH_SECONDS = 1.0  # How long they may wait while more keep coming.
_LEDGER_ENTRIES = 100  # That may wait for the next round of the sync.

_without_init = BaseException.__new__


class Owner(Protocol):
    def count_buffered(self, path: Any) -> None: ...

    def announce_rejection(self, error: RejectedError, *, shadow: bool) -> None: ...


S = TypeVar("S", bound=Owner)


class Batch(NamedTuple):
    """Calls that are counted together. The failures are the last of them."""

    durations: list[float]
    failures: int
    started: float
    ended: float


@dataclass(eq=False, repr=False, slots=True)
class FastPath(Generic[S]):
    """All that a healthy call, or a refused one, touches. It takes no lock.

    The breaker's state decides ahead of time what calls will be told, and until when. A call
    compares the clock with that expiry, and leaves its result in a buffer for the state to count.
    Anything unusual shuts the path. Each admission has its own.
    """

    state: S
    now: Callable[[], float]
    admission: Admission
    running: list[float] = field(default_factory=list)  # The starts of the decorator's calls.
    admits_until: float = -inf  # The circuit admits a call that starts earlier.
    plain_until: float = -inf  # The same, and the call has no guard to pass either.
    until: float = -inf  # The same, and it need not look for an outer deadline or a scoreboard.
    refuses_until: float = -inf
    # The breaker's name, the end of the refusals, the longest wait, the last error, the reason.
    refusal: tuple[str, float, float, str | None, str] = field(init=False)
    durations: list[float] = field(default_factory=list)  # Of successes.
    ended: float = -inf  # When the newest success did,
    began: float = inf  # and about when the oldest did, if the sync has left them to wait.
    failures: list[float] = field(default_factory=list)  # The durations of isolated ones.
    room_for_failures: int = 0  # So many cannot open the circuit,
    failures_until: float = -inf  # if they come by then.
    last_failure: tuple[int, float, float] = (0, 0, 0)  # Successes before it, its start and end.
    refused: list[float] = field(default_factory=list)  # Their times.
    slow: float = inf  # A success that took longer is counted at once,
    limit: int = 0  # and so is one that makes the buffer longer than this.

    def shut(self) -> None:
        self.until = self.plain_until = self.admits_until = self.refuses_until = -inf

    def forget(self) -> None:
        """Drop the buffered calls, and shut."""
        self.durations, self.failures, self.refused, self.last_failure = [], [], [], (0, 0, 0)
        self.shut()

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

    # Under the lock.

    def keep_failure(self, started: float, took: float, now: float) -> bool:
        """Buffer a failure that follows a success, if there is room. Tell whether it did."""
        successes = len(self.durations)
        has_room = now < self.failures_until and len(self.failures) < self.room_for_failures
        if not (has_room and successes > self.last_failure[0] and took <= self.slow):
            return False
        self.failures.append(took)
        self.last_failure = successes, started, now
        return True

    def batches(self) -> Iterator[Batch]:
        """Take the buffered successes and failures."""
        durations, failures = drain(self.durations), self.failures
        successes, *times = self.last_failure
        began, self.began = min(self.began, self.ended), inf
        self.failures, self.last_failure, self.failures_until = [], (0, 0, 0), -inf
        # A failure that no success has followed may begin a run, so it is counted alone.
        last = [failures.pop()] if failures and successes == len(durations) else []
        yield Batch(durations + failures, len(failures), began, self.ended)
        if last:
            yield Batch(last, 1, *times)


def drain(buffer: list[float]) -> list[float]:
    # Other threads append meanwhile, so only what was copied is deleted.
    taken = buffer[:]
    del buffer[: len(taken)]
    return taken


class Subject(NamedTuple):
    """The breaker that a count belongs to."""

    name: str
    group: str | None = None  # For a name made at run time: its adapter's group, or "".


class Counted(NamedTuple):
    subject: Subject
    at: float
    counts: Counts
    latency: Histogram


class Failures(NamedTuple):
    """One or more in a row that are alike."""

    subject: Subject
    kind: str  # The exception's type, or the status.
    place: str  # In the code.
    description: str
    times: list[float]


class Interval(NamedTuple):
    subject: Subject
    kind: str  # `OPEN`, `FORCED` or `PASSING`.
    start: float
    end: float


class Called(NamedTuple):
    """By one run of a view, a task or a command."""

    subject: Subject
    at: float
    kind: str
    caller: str
    usage: Usage


Entry = Counted | Failures | Interval | Called


class Ledger:
    """What has happened in this process, until features take it in. Used under the lock."""

    def __init__(self, take_in: Callable[[Entry], None]) -> None:
        self._take_in = take_in
        self._entries: PerProcess[list[Entry]] = PerProcess(list)

    def add(self, entry: Entry) -> None:
        entries = self._entries.get()
        entries.append(entry)
        if len(entries) > _LEDGER_ENTRIES:
            self.hand_over()

    def add_failure(self, failure: tuple[Subject, str, str, str], at: float) -> None:
        entries = self._entries.get()
        if entries and type(last := entries[-1]) is Failures and last[:4] == failure:
            last.times.append(at)
        else:
            self.add(Failures(*failure, [at]))

    def hand_over(self) -> None:
        entries = self._entries.get()
        while entries:
            self._take_in(entries.pop(0))


class Meter:
    """Measures one breaker's calls. Used under the lock."""

    __slots__ = ("_critical", "_ledger", "_low", "activity", "has_priorities", "recent", "subject")

    def __init__(self, subject: Subject, ledger: Ledger) -> None:
        self.subject = subject
        self.activity = 0  # Grows with everything that is counted.
        self.recent = Recent()
        self.has_priorities = False
        self._ledger = ledger
        self._low = self._critical = 0

    def note_priority(self, level: Priority) -> None:
        """Count a call that is not normal. Without the lock: only a rule's preview uses this."""
        self.has_priorities = True
        if level is Priority.LOW:
            self._low += 1
        else:
            self._critical += 1

    def note_caller(self, kind: str, name: str, usage: Usage, at: float) -> None:
        self._ledger.add(Called(self.subject, at, kind, name, usage))

    def measure(self, batch: Batch, policy: Policy) -> Counts:
        durations, limit = batch.durations, policy.slow_call
        histogram = histogram_of(durations)
        slow = 0 if limit is None else sum(took > limit for took in durations)
        self.recent.add(histogram, batch.ended, policy.window / 2)
        counts = Counts(len(durations), batch.failures, slow, seconds=sum(durations))
        return self.note(counts, batch.ended, histogram)

    def note(self, counts: Counts, at: float, took: Histogram | None = None) -> Counts:
        """Return the counts, with the calls of each priority since the last time."""
        self.activity += counts.calls or counts.refused or 1
        self._ledger.add(Counted(self.subject, at, counts, took or {}))
        if not (self._low or self._critical):
            return counts
        low, critical, self._low, self._critical = self._low, self._critical, 0, 0
        return counts._replace(low=low, critical=critical)
