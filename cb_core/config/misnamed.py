"""Find our settings under names that nothing reads, such as CIRCUIT_BREAKER_STORE."""

import re
from collections.abc import Collection, Iterator, Mapping

LIKE_OURS = re.compile(r"(?:CIRCUIT_?BREAKERS?|BREAKERBOARD)(?:_(\w+))?")


def misnamed(
    others: Mapping[str, object], keys: Collection[str], in_force: Mapping[str, object]
) -> Iterator[tuple[str, str]]:
    """Yield each name among `others` that was meant to set one of our `keys`, and that key.

    `in_force` has what is set properly, in lower case. A setting that has the same value is only a
    variable of the project's. A dict with a key that we do not know is another library's.
    """
    for name, value in others.items():
        if not (found := LIKE_OURS.fullmatch(name)):
            continue
        given = {found[1]: value} if found[1] else value
        if not isinstance(given, Mapping):
            continue
        meant = {str(key).upper(): each for key, each in given.items()}
        if meant.keys() <= set(keys):
            for key, each in meant.items():
                if each not in (None, "", in_force.get(key.lower())):
                    yield name, key
