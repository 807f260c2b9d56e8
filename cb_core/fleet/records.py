"""What every kind of record has in common: how a worker holds them, and which copy is the newer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from math import inf
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

from cb_core.events import StateChanged
from cb_core.fleet import codec
from cb_core.fleet.codec import NOT_STORED, Fields, Number
from cb_core.stores.base import JournalEntry
from cb_core.util.clock import Clock
from cb_core.util.process import new_id
from cb_core.util.text import clean_name

BREAKER = "breaker"  # The kind of record that lists a breaker, with the policy its code declares.
SETTINGS = "settings"  # The kind that holds what operators set. Workers only put it back.
CIRCUIT = "circuit"  # The kind that holds the fleet's circuit.

# The kinds of interval that the history keeps of a breaker.
OPEN = "open"  # The circuit was not closed.
FORCED = "forced"  # An operator had forced it open.
PASSING = "passing"  # It was forced closed or in shadow mode, so nothing was refused.

AWAY_SECONDS = 30.0  # After this long without a read, a record may have come and been pruned.
CLOCK_STEP = 5.0  # A larger change in the store's clock is a step, and not drift.

R = TypeVar("R")


def next_timestamp(timestamp: float, now: float) -> float:
    """Return the store's time, or just after the last write if that clock has stepped back."""
    return max(now, timestamp + 0.001)


class StoreClock:
    """The store's time as this worker knows it, and when it last asked."""

    def __init__(self, clock: Clock, interval: float) -> None:
        self.now = clock.monotonic
        self.interval = interval  # Between reads.
        self.offset = clock.time() - clock.monotonic()  # Until the store has answered.
        self.pulled_at = -inf
        self._own, self._wall_offset = clock, self.offset

    def set(self, answer: float, asked: float) -> float:
        """Take in the store's time. If its clock has stepped, return by how much."""
        before, wall_before = self.offset, self._wall_offset
        # The store read its clock between the question and the answer.
        self.offset = min(max(before, answer - self.now()), answer - asked)
        self._wall_offset = self._own.time() - self.now()
        step = self.offset - before
        # A host that wakes from sleep sees every clock but the monotonic one step forward.
        has_slept = step > 0 and abs(step - (self._wall_offset - wall_before)) < CLOCK_STEP
        return step if abs(step) > CLOCK_STEP and self.pulled_at > -inf and not has_slept else 0.0

    def time(self) -> float:
        return self.now() + self.offset

    @property
    def was_away(self) -> bool:
        return self.now() - self.pulled_at > AWAY_SECONDS


class Storable(Protocol):
    def as_stored(self, offset: float) -> tuple[str, float | None]:
        """Return its JSON, and when the store may prune it."""


class Records(dict[str, R]):
    """The records of one kind that a worker knows, by name. Used under the lock."""

    kind: str
    is_urgent = True  # A call or a short-lived process depends on them, so they are read first.
    by_operators = False  # Only operators change them, so the host keeps a copy.
    changes = 0

    def __init__(self, clock: StoreClock) -> None:
        self.clock = clock

    def take(self, name: str, data: str | None) -> bool:
        """Take in the store's copy. Return False if the known one is newer, and is to be put back.

        It raises `ValueError` for damaged data.
        """
        raise NotImplementedError

    def forget(self, name: str) -> None:
        self.pop(name, None)

    def in_force(self) -> list[str]:
        """Return the names of the operators' records that bind calls now."""
        return []

    def moved_in_time(self, name: str, seconds: float) -> str | None:
        """Return a record's JSON with its times moved, unless none of them is yet to come."""
        return None


class Timestamped(Storable, Protocol):
    @property
    def timestamp(self) -> float: ...


S = TypeVar("S", bound=Timestamped)


class NewestRecords(Records[S]):
    """Of two copies the newer wins, unless it is so near its end that it was probably pruned."""

    def read(self, name: str, data: str) -> S | None:
        raise NotImplementedError

    def take(self, name: str, data: str | None) -> bool:
        found, known = None if data is None else self.read(name, data), self.get(name)
        if known and known.timestamp > (found.timestamp if found else 0):
            _, expires = known.as_stored(self.clock.offset)
            may_be_pruned = (expires or inf) < self.clock.time() + 60
            if not may_be_pruned and (self.by_operators or not self.clock.was_away):
                return False
        self.forget(name)
        if found:
            self[name] = found
        return True


class Document(NamedTuple):
    """A record that workers write for each other, and that no circuit depends on."""

    content: Fields = {}
    timestamp: float = 0.0
    expires: float = 0.0  # On the store's clock, as every time in `content` is.

    def followed_by(self, content: Fields, now: float, keep: float) -> "Document":
        return Document(content, next_timestamp(self.timestamp, now), now + keep)

    def as_stored(self, offset: float) -> tuple[str, float]:
        return codec.dump(codec.write(self)), self.expires


NO_DOCUMENT = Document()


class Documents(NewestRecords[Document]):
    def __init__(self, clock: StoreClock, kind: str) -> None:
        super().__init__(clock)
        self.kind = kind

    def read(self, name: str, data: str) -> Document | None:
        try:
            return codec.read(Document, codec.load(data))
        except ValueError:  # A damaged one counts as lost.
            return None


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """An operator's action, or a transition, whose action is the new state."""

    name: Annotated[str, NOT_STORED]
    at: Annotated[datetime, NOT_STORED]
    action: str
    actor: str  # Empty for a transition.
    reason: str
    details: Mapping[str, Any]
    worker: str

    @property
    def fleet(self) -> bool:
        """Tell whether it is a transition of the fleet's circuit, rather than one worker's."""
        return self.details.get("fleet") is True

    @classmethod
    def read(cls, entry: JournalEntry) -> "HistoryEntry":
        blank = {"action": "", "actor": "", "reason": "", "details": {}, "worker": ""}
        name, at = clean_name(entry.name, pattern=True), codec.utc(codec.convert(entry.at, Number))
        return codec.read(cls, blank | codec.load(entry.data), name=name, at=at)


def journal_entry(name: str, at: float, **data: Any) -> JournalEntry:
    """Make the stored form of a `HistoryEntry`."""
    return JournalEntry(new_id(), name, at, bool(data.get("actor")), json.dumps(data))


def transition_entry(change: StateChanged, at: float, worker: str) -> JournalEntry:
    details = {key: getattr(change, key) for key in ("old", "last_error", "shadow", "fleet")}
    details |= {"injected": True} if change.injected else {}
    return journal_entry(
        change.name, at, action=change.new, reason=change.reason, worker=worker, details=details
    )
