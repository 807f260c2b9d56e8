"""The state of a parked call, and what its replays have met."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cb_core.stores import json_fields
from cb_core.stores.parking import DEAD, FLAGGED, REPLAYABLE, STATES, WAITING, Row

__all__ = ["DEAD", "FLAGGED", "REPLAYABLE", "STATES", "WAITING", "Notes", "revised"]

KEPT_ERRORS = 10  # The first, which is why it was parked, and the newest.
_COUNTS = ("attempts", "strikes", "own_waits")
_FLAGS = ("is_outrun", "is_claimed", "is_throttled", "holds_others", "is_overtaken", "is_misplaced")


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
            rest |= {key: number(fields, key, 0) for key in ("due", "requeued_at")}
            return cls(errors, problem=text(fields, "problem"), **rest)
        return cls()


def revised(row: Row, notes: Notes, state: str, place: str | None = None) -> Row:
    """Return a row's next version. A dead call leaves its line."""
    if state == DEAD:
        row = row._replace(order_key="")
    place = place or row.place
    return row._replace(state=state, place=place, notes=notes.write(), version=row.version + 1)
