"""A parked call as it is stored, and as operators see it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, repeat
from typing import Annotated, Any, NamedTuple

from cb_core.features.parking import arguments
from cb_core.fleet import codec
from cb_core.stores.parking import DEAD, FLAGGED, REPLAYABLE, STATES, WAITING, QueueStats, Row
from cb_core.util.text import one_line, scrub

__all__ = ["DEAD", "FLAGGED", "REPLAYABLE", "STATES", "WAITING", "Notes", "revised"]

FORMAT = 1  # Of a call's JSON.
KEPT_ERRORS = 10  # The first, which is why it was parked, and the newest.
_SHOWN = 1000  # Characters of each argument.

_ERRORS = codec.Form(
    list[tuple[codec.Number, str]], lambda errors, _: [(at, one_line(text)) for at, text in errors]
)


class Notes(NamedTuple):
    """A call's replay history. `due` is by the park store's clock, errors by the main store's."""

    errors: Annotated[Sequence[tuple[float, str]], _ERRORS] = ()
    attempts: int = 0  # Replays that failed,
    own_failures: int = 0  # and those of them that count toward `max_attempts`.
    others_succeeded: bool = False  # Since its last error.
    is_claimed: bool = False
    due: float = 0.0  # When its lease ends, or else when it may be tried again.
    problem: str = ""  # Why it is flagged, or is dead without having failed.
    is_throttled: bool = False  # The dependency asked it to wait until `due`.
    requeued_at: float = 0.0  # Its age counts from then.
    is_overtaken: bool = False  # A later call passed it while it was flagged.
    is_misplaced: bool = False  # A replay was stopped because its surroundings were wrong.

    def is_held(self, now: float) -> bool:
        return self.is_claimed and now < self.due

    def with_error(self, at: float, text: str) -> "Notes":
        errors = [*self.errors, (at, text)]
        del errors[1 : 1 - KEPT_ERRORS]
        return self._replace(errors=errors)

    def write(self) -> str:
        return codec.dump(codec.write(self))

    @classmethod
    def read(cls, data: str) -> "Notes":
        """Damaged notes count as none: they must not keep a call from being delivered."""
        with suppress(ValueError):
            return codec.read(cls, codec.load(data))
        return cls()


def revised(row: Row, notes: Notes, state: str, place: str | None = None) -> Row:
    """Return a row's next version. A dead call leaves its line."""
    if state == DEAD:
        row = row._replace(order_key="")
    place = place or row.place
    return row._replace(state=state, place=place, notes=notes.write(), version=row.version + 1)


def _encoded(kind: type) -> codec.Form:
    """Return the form of a list or a dict that `arguments.encode` has been applied to."""

    def read(stored: object, _: float) -> object:
        with suppress(Exception):
            if isinstance(value := arguments.decode(stored), kind):
                return value
        raise ValueError("its arguments are damaged")

    return codec.Form(kind, read)


def program_of(service: str) -> str:
    """Tell apart the programs that share a store, even a Django and a Flask one with no name."""
    return " ".join([service, *sorted(arguments.surroundings)])


class Payload(NamedTuple):
    function: str
    args: Annotated[Sequence[Any], _encoded(list)]
    kwargs: Annotated[Mapping[str, Any], _encoded(dict)]
    positional: list[str] | None = None  # The parameters that took `args`, if that is known.
    names_breaker: bool = False  # Its breaker had no name but the function's.
    on_trio: bool = False  # It was parked from a coroutine that Trio ran.
    order_key: str = ""  # The row loses its own when it leaves the line. Requeueing restores it.
    surroundings: Annotated[Mapping[str, Any], _encoded(dict)] = {}
    ages: bool = False  # `max_age` applies. Releases before 0.2 promised delivery at any age.
    program: str = ""  # As `program_of` names the one that parked it.

    def write(self) -> str:
        """Its arguments and surroundings must be encoded already."""
        return codec.dump({"format": FORMAT, **codec.write(self)})

    @classmethod
    def read(cls, data: str) -> "Payload":
        fields = codec.load(data)
        if fields.get("format") != FORMAT:
            raise ValueError("its format is not one that this release reads")
        return codec.read(cls, fields)


@dataclass(frozen=True, slots=True)
class ParkedCall:
    id: str
    name: str
    function: str
    state: str
    parked_at: datetime
    attempts: int
    errors: Sequence[tuple[datetime, str]]
    problem: str | None
    # Out of the repr, which ends up in logs.
    args: tuple[Any, ...] = field(repr=False)
    kwargs: Mapping[str, Any] = field(repr=False)
    _positional: Sequence[str] = field(repr=False, default=())
    # It is left alone until then by a replayer that keeps running. None: it need not wait.
    next_try: datetime | None = None

    @classmethod
    def read(cls, row: Row) -> "ParkedCall":
        notes = Notes.read(row.notes)
        try:
            payload, problem = Payload.read(row.call), notes.problem
        except ValueError as error:
            payload, problem = Payload("", (), {}), f"It cannot be read: {error}."
        return cls(
            id=row.id,
            name=row.name,
            function=payload.function,
            state=row.state,
            parked_at=codec.utc(row.parked_at),
            attempts=notes.attempts,
            errors=[(codec.utc(at), text) for at, text in notes.errors],
            problem=problem or None,
            args=tuple(payload.args),
            kwargs=payload.kwargs,
            _positional=payload.positional or (),
            next_try=codec.utc(notes.due) if notes.due and row.state != DEAD else None,
        )

    def _arguments(self) -> list[str]:
        """Return them for a person to read, without what looks like a secret."""
        names = chain((f"{name}=" for name in self._positional), repeat(""))
        texts = [f"{name}{value!r}" for name, value in zip(names, self.args, strict=False)]
        texts += [f"{name}={value!r}" for name, value in self.kwargs.items()]
        return [scrub(text, _SHOWN, keep_uuids=True) for text in texts]


@dataclass(frozen=True, slots=True)
class Backlog:
    """One breaker's parked calls."""

    name: str
    waiting: int
    flagged: int
    dead: int
    age: float | None  # Seconds since the oldest one that is not dead was parked.

    @classmethod
    def of(cls, stats: Sequence[QueueStats], now: float) -> "Backlog":
        waiting, flagged, dead = (sum(p.size for p in stats if p.state == s) for s in STATES)
        ages = [max(0.0, now - stat.oldest) for stat in stats if stat.state != DEAD]
        return cls(stats[0].name, waiting, flagged, dead, max(ages, default=None))


@dataclass(slots=True)
class Replayed:
    """What one replay did."""

    delivered: int = 0
    failed: int = 0
    dead: int = 0  # Newly: they reached `max_attempts` or `max_age`.
    flagged: int = 0  # Newly.
    left: int = 0  # Still waiting or flagged.
    refused: dict[str, str] = field(default_factory=dict)  # Why each breaker let no more through.
