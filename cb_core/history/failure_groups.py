"""Failures, grouped by type and by place in the code."""

import inspect
import re
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain
from types import FrameType
from typing import Any, NamedTuple

from cb_core.circuit.descriptions import MARKED_AS_FAILURE
from cb_core.stores import json_fields
from cb_core.util.text import one_line

GROUPS = 20  # For each breaker. Past that, those seen longest ago are pooled.
OTHERS = ("other failures", "")

_OURS = ("cb_core.", "cb_django.", "cb_flask.", "requests.", "contextlib.")
_LIBRARIES = tuple({sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib")})


class Occurrences(NamedTuple):
    times: int
    first: float
    last: float
    sample: str  # The newest one's description.

    def plus(self, other: "Occurrences") -> "Occurrences":
        newer = self if self.last > other.last else other
        return Occurrences(self.times + other.times, min(self.first, other.first), *newer[2:])


Groups = dict[tuple[str, str], Occurrences]  # By type and place.


def add(groups: Groups, key: tuple[str, str], seen: Occurrences) -> None:
    groups[key] = groups[key].plus(seen) if key in groups else seen
    if len(groups.keys() - {OTHERS}) > GROUPS:
        oldest = min(groups.keys() - {OTHERS}, key=lambda key: (groups[key].last, key))
        add(groups, OTHERS, groups.pop(oldest))


def group(error: BaseException | None, description: str) -> tuple[str, str]:
    """Return a failure's type and place. Call it on the thread that met the failure."""
    if error is not None:
        kind = type(error).__name__
    elif known := re.fullmatch(r"HTTP \d+|is_failure refused .*", description):
        kind = known[0]
    else:
        kind = MARKED_AS_FAILURE
    raised = list(traceback.walk_tb(error.__traceback__ if error else None))
    place = _place(chain(reversed(raised), traceback.walk_stack(inspect.currentframe())))
    return one_line(kind)[:100], one_line(place)[:200]


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Name the innermost frame of the project's own code, or else of anyone's but ours."""
    second_best = ""
    for frame, line in frames:
        module = str(frame.f_globals.get("__name__", "?"))
        if f"{module}.".startswith(_OURS):
            continue
        is_library = _is_library(frame.f_code.co_filename)
        if not (is_library and second_best):
            second_best = f"{module}:{line} in {frame.f_code.co_name}"
        if not is_library:
            break
    return second_best


@lru_cache(1000)
def _is_library(path: str) -> bool:
    return path.startswith((*_LIBRARIES, "<frozen")) or "-packages" in path


def write(groups: Groups) -> list[dict[str, Any]]:
    return [{"type": k[0], "place": k[1], **seen._asdict()} for k, seen in groups.items()]


def read(fields: Mapping[str, Any]) -> Groups:
    groups: Groups = {}
    for row in json_fields.get(fields, "failures", list, []):
        if not isinstance(row, dict):
            raise ValueError("its failures are of the wrong type")
        times = int(json_fields.amounts({"times": {"": row.get("times")}}, "times")[""])
        moments = (json_fields.number(row, key, 0) for key in ("first", "last"))
        seen = Occurrences._make((times, *moments, json_fields.text(row, "sample")))
        add(groups, (json_fields.text(row, "type"), json_fields.text(row, "place")), seen)
    return groups
