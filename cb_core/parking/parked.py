"""A parked call as it is stored, and as operators see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, repeat
from typing import Any, NamedTuple

from cb_core.parking import arguments
from cb_core.parking.notes import DEAD, STATES, Notes
from cb_core.stores import json_fields
from cb_core.stores.parking import QueueStats, Row
from cb_core.util.text import scrub

FORMAT = 1  # Of a call's JSON.
_SHOWN = 1000  # Characters of each argument.


class Payload(NamedTuple):
    function: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    positional: Sequence[str] | None  # The parameters that took `args`, if that is known.
    names_breaker: bool = False  # Its breaker had no name but the function's.
    on_trio: bool = False  # It was parked from a coroutine that Trio ran.
    order_key: str = ""  # The row loses its own when it leaves the line. Requeueing restores it.
    surroundings: Mapping[str, Any] = {}
    ages: bool = False  # `max_age` applies. Releases before 0.2 promised delivery at any age.

    def write(self) -> str:
        """Its arguments and surroundings must be encoded already."""
        defaults = self._field_defaults
        fields = {k: v for k, v in self._asdict().items() if k not in defaults or v != defaults[k]}
        return json_fields.dump({"format": FORMAT, **fields})

    @classmethod
    def read(cls, data: str) -> "Payload":
        fields = json_fields.load(data)
        if json_fields.number(fields, "format", 0) != FORMAT:
            raise ValueError("its format is not one that this release reads")
        try:
            args, kwargs = (arguments.decode(fields[key]) for key in ("args", "kwargs"))
            surroundings = arguments.decode(fields.get("surroundings", {}))
        except Exception:
            args = kwargs = surroundings = None
        if not (
            isinstance(args, list) and isinstance(kwargs, dict) and isinstance(surroundings, dict)
        ):
            raise ValueError("its arguments are damaged")
        positional = (
            None if fields.get("positional") is None else json_fields.texts(fields, "positional")
        )
        return cls(
            function=json_fields.text(fields, "function"),
            args=args,
            kwargs=kwargs,
            positional=positional,
            names_breaker=fields.get("names_breaker") is True,
            on_trio=fields.get("on_trio") is True,
            order_key=json_fields.text(fields, "order_key"),
            surroundings=surroundings,
            ages=fields.get("ages") is True,
        )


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
            next_try=json_fields.utc(notes.due) if notes.due and row.state != DEAD else None,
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
