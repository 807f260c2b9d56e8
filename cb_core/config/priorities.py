"""How much a call matters."""

from contextvars import ContextVar
from enum import StrEnum
from functools import partial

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
