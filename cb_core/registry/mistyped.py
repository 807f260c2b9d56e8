"""Find breakers whose settings are given under a mistyped name.

A name in the settings that this process does not use proves nothing: a module that is imported
later, an adapter or another process may use it. So a name is reported only if it is one slip of the
keyboard away from a name that code does use, and that has no settings of its own.
"""

import re
from collections.abc import Collection
from os.path import commonprefix

_SEPARATORS = re.compile(r"[\W_]+")
_SHORTEST_WORD = 4  # Shorter ones tell real breakers apart, as "uk" and "us" do.


def mistyped_settings(unused: Collection[str], without_settings: Collection[str]) -> list[str]:
    """Compare the settings' unused names with the code's, and word each likely mistake."""
    return [
        f"There are settings for breaker {given!r}, but the code uses {name!r}, which has none. "
        f"If they are meant for {name!r}, correct the name in the settings."
        for name in without_settings
        for given in unused
        if abs(len(given) - len(name)) <= 2 and _is_a_slip(given, name)
    ]


def _is_a_slip(first: str, second: str) -> bool:
    ours, theirs = _SEPARATORS.split(first), _SEPARATORS.split(second)
    if re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False  # Numbered breakers, such as shards, are meant to look alike.
    if "".join(ours) == "".join(theirs):
        return True
    if len(ours) != len(theirs):
        return False
    differing = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b]
    return len(differing) == 1 and _is_one_edit_apart(*differing[0])


def _is_one_edit_apart(first: str, second: str) -> bool:
    """Tell whether one letter was added, dropped or changed, or two were swapped."""
    if max(len(first), len(second)) < _SHORTEST_WORD:
        return False
    same = len(commonprefix([first, second]))  # noqa: RUF071
    a, b = first[same:], second[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]
