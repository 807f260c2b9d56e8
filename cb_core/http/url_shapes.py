"""Tell whether a route's path pattern can match any of a framework's URLs.

A framework describes each URL as a shape: fixed text and wildcards. Where it cannot tell, it
gives a wildcard, so that a pattern which does match is never reported.
"""

from collections.abc import Sequence
from enum import Enum


class Wildcard(Enum):
    SEGMENT = "any text without a slash"
    ANY = "any text"


Shape = Sequence[str | Wildcard]


def can_match(pattern: str, shape: Shape) -> bool:
    """Tell whether some path fits both the shape and the pattern, in which `*` is any text."""
    wanted = [Wildcard.ANY if char == "*" else char for char in pattern]
    offered = [char for part in shape for char in (part if isinstance(part, str) else [part])]
    # Each pair says how much of the two can be used up by one and the same text.
    pending, seen = [(0, 0)], set()
    while pending:
        i, j = place = pending.pop()
        if place == (len(wanted), len(offered)):
            return True
        if place in seen:
            continue
        seen.add(place)
        left = wanted[i] if i < len(wanted) else None
        right = offered[j] if j < len(offered) else None
        if isinstance(left, Wildcard) or _absorbs(right, left):
            pending.append((i + 1, j))
        if isinstance(right, Wildcard) or _absorbs(left, right):
            pending.append((i, j + 1))
        if left == right:
            pending.append((i + 1, j + 1))
    return False


def _absorbs(wildcard: str | Wildcard | None, char: str | Wildcard | None) -> bool:
    if char is None:
        return False
    return wildcard is Wildcard.ANY or (wildcard is Wildcard.SEGMENT and char != "/")
