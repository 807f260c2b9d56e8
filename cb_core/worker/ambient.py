"""What a call inherits from the code around it: its priority, and the replay that it is part of."""

from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from cb_core.errors import RejectedError
from cb_core.util import values


class Priority(StrEnum):
    LOW = "low"
    NORMAL = "normal"
    CRITICAL = "critical"


NORMAL = Priority.NORMAL  # Quicker to reach than an enum's member.

# Those of the blocks and the route that this thread or task is inside, outermost first.
_ambient: ContextVar[tuple[Priority, ...]] = ContextVar("breakerboard_priority", default=())
blocks_are_used = False  # Whether any of them, in this process, was other than normal.


def read_priority(given: object) -> Priority:
    return values.read("priority", given, partial(values.choice, among=list(Priority)))


def ambient() -> Priority:
    """Return the priority of a call whose call site names none."""
    levels = _ambient.get()
    return levels[-1] if levels else NORMAL


class priority:
    """A `with` block whose calls have this priority, unless their call site names its own."""

    def __init__(self, level: str) -> None:
        self._level = level if isinstance(level, Priority) else read_priority(level)

    def __enter__(self) -> None:
        global blocks_are_used
        blocks_are_used = blocks_are_used or self._level is not NORMAL
        _ambient.set((*_ambient.get(), self._level))

    def __exit__(self, *exception: object) -> None:
        _ambient.set(_ambient.get()[:-1])


class Setback(NamedTuple):
    """Why a protected call did not do its work."""

    why: str  # It is stored, so it must hold no secret.
    outcome: object = None  # The error or the response, which may ask for a pause.
    is_failure: bool = True  # Otherwise the call was refused, or was asked to wait.


@dataclass(eq=False, slots=True)
class Replay:
    """Watches the protected calls in a replayed function, which may hide their failures.

    Each call that starts clears `setback`.
    """

    own_options: object  # Those of the replayed call, which tell its attempts from the inner ones.
    setback: Setback | None = None


current_replay: ContextVar[Replay | None] = ContextVar("breakerboard_replay", default=None)


def note_rejection(error: RejectedError) -> None:
    if replay := current_replay.get():
        replay.setback = Setback(type(error).__name__, error, is_failure=False)
