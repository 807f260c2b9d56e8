"""A parked call as it is stored, and as operators see it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, repeat
from typing import Any, NamedTuple

from cb_core.parking import arguments
from cb_core.stores import json_fields
from cb_core.stores.parking import QueueStats, Row
from cb_core.util.text import scrub

FORMAT = 1  # Of a call's JSON.
WAITING, FLAGGED, DEAD = STATES = ("waiting", "flagged", "dead")
_SHOWN = 1000  # Characters of each argument.
KEPT_ERRORS = 10  # The first, which is why it was parked, and the newest.
_COUNTS = ("attempts", "strikes", "own_waits")
_FLAGS = ("is_outrun", "is_claimed", "is_throttled", "holds_others")


class Payload(NamedTuple):
    function: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    positional: Sequence[str] | None  # The parameters that took `args`, if that is known.
    names_breaker: bool = False  # Its breaker had no name but the function's.
    on_trio: bool = False  # It was parked from a coroutine that Trio ran.

    def write(self) -> str:
        """Its arguments must be encoded already."""
        fields = {key: value for key, value in self._asdict().items() if value is not False}
        return json_fields.dump({"format": FORMAT, **fields})

    @classmethod
    def read(cls, data: str) -> "Payload":
        fields = json_fields.load(data)
        if json_fields.number(fields, "format", 0) != FORMAT:
            raise ValueError("its format is not one that this release reads")
        try:
            args, kwargs = (arguments.decode(fields[key]) for key in ("args", "kwargs"))
        except Exception:
            args = kwargs = None
        if not (isinstance(args, list) and isinstance(kwargs, dict)):
            raise ValueError("its arguments are damaged")
        positional = (
            None if fields.get("positional") is None else json_fields.texts(fields, "positional")
        )
        flags = {key: fields.get(key) is True for key in ("names_breaker", "on_trio")}
        return cls(json_fields.text(fields, "function"), args, kwargs, positional, **flags)


class Notes(NamedTuple):
    """A call's replay history. `due` is by the park store's clock, errors by the main store's."""

    errors: Sequence[tuple[float, str]] = ()
    attempts: int = 0  # Replays that failed,
    strikes: int = 0  # and those of them that count toward the limit.
    is_outrun: bool = False  # Another call has succeeded since its last error.
    is_claimed: bool = False
    due: float = 0.0  # When its lease ends, or else when it may be tried again.
    problem: str = ""  # Why it is flagged, or is dead without having failed.
    is_throttled: bool = False  # The dependency asked it to wait until `due`,
    holds_others: bool = False  # and the breaker's other calls wait with it.
    own_waits: int = 0  # Its earlier waits in a row during which another call succeeded.

    def with_error(self, at: float, text: str) -> "Notes":
        errors = [*self.errors, (at, text)]
        del errors[1 : 1 - KEPT_ERRORS]
        return self._replace(errors=errors)

    def write(self) -> str:
        return json_fields.dump({key: value for key, value in self._asdict().items() if value})

    @classmethod
    def read(cls, data: str) -> "Notes":
        """Damaged notes count as none: they must not keep a call from being delivered."""
        with suppress(ValueError, TypeError):
            fields = json_fields.load(data)
            number, text, get = json_fields.number, json_fields.text, json_fields.get
            errors = [
                (number({"at": at}, "at", 0), text({"text": error}, "text"))
                for at, error in get(fields, "errors", list, [])
            ]
            rest: dict[str, Any] = {key: int(number(fields, key, 0)) for key in _COUNTS}
            rest |= {key: get(fields, key, bool, False) for key in _FLAGS}
            return cls(
                errors, due=number(fields, "due", 0), problem=text(fields, "problem"), **rest
            )
        return cls()


def revised(row: Row, notes: Notes, state: str, place: str | None = None) -> Row:
    """Return a row's next version."""
    place = place or row.place
    return row._replace(state=state, place=place, notes=notes.write(), version=row.version + 1)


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

    @classmethod
    def read(cls, row: Row) -> "ParkedCall":
        notes = Notes.read(row.notes)
        try:
            payload, problem = Payload.read(row.call), notes.problem
        except ValueError as error:
            payload, problem = Payload("", (), {}, None), f"It cannot be read: {error}."
        return cls(
            id=row.id,
            name=row.name,
            function=payload.function,
            state=row.state,
            parked_at=json_fields.utc(row.parked_at),
            attempts=notes.attempts,
            errors=[(json_fields.utc(at), text) for at, text in notes.errors],
            problem=problem or None,
            args=tuple(payload.args),
            kwargs=payload.kwargs,
            _positional=payload.positional or (),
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
