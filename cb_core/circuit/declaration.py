"""What code and settings say of a breaker. Settings win over code, and code over the defaults."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from cb_core.circuit.outcomes import Matcher
from cb_core.circuit.policy import FIELDS, read_fields, show_field
from cb_core.errors import ConfigError
from cb_core.util import values
from cb_core.util.text import clean_name, covers, quoted, refuse_url, type_and_text, without_port


def read_matcher(option: str, given: object) -> Matcher | None:
    """Read which exceptions an option means: types, their dotted paths, or a predicate."""
    # The value is bound here, because `read` would fold the case of a dotted path.
    return None if given is None else values.read(option, given, lambda _: _match(given))


def _match(given: object) -> Matcher:
    if isinstance(given, str):
        given = given.split(",")
    several = isinstance(given, Iterable) and not isinstance(given, type)
    items = [_imported(item) for item in (given if several else [given])]  # type: ignore[attr-defined]
    if all(_is_exception_type(item) for item in items):
        return tuple(items)
    if len(items) == 1 and items[0] is not None and not isinstance(items[0], type):
        return read_predicate(items[0])  # type: ignore[return-value]
    raise ValueError("expected exception types, their dotted paths, or one function")


def _imported(item: object) -> Any:
    if not isinstance(item, str):
        return item
    import pkgutil  # It is slow to import, and few programs give paths.

    path = item.strip()
    try:
        return pkgutil.resolve_name(path if "." in path else f"builtins.{path}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {quoted(path)} ({type_and_text(error)})") from None


def _is_exception_type(item: object) -> bool:
    return isinstance(item, type) and issubclass(item, BaseException)


def read_predicate(given: object) -> Callable[[Any], object] | None:
    if given is None or (callable(given) and not inspect.iscoroutinefunction(given)):
        return given
    raise ValueError("expected a plain function that returns true or false")


def by_exception_type(given: object) -> dict[type[BaseException], Any] | None:
    """Read a dict whose keys are exception types or tuples of them."""
    if not isinstance(given, Mapping):
        return None
    by_type = {
        kind: value
        for kinds, value in given.items()
        for kind in (kinds if isinstance(kinds, tuple) else [kinds])
    }
    return by_type if all(map(_is_exception_type, by_type)) else None


_MATCHERS = ("failures", "ignore")
CALL_SITE_OPTIONS = (
    *_MATCHERS,
    "retry_on",
    "is_failure",
    "probe",
    "fallback",
    "priority",
    "own_connection",
)

# These change how or how often the work runs, so they act only where the call site allows them.
TIMEOUT, RETRIES = "timeout", "retries"
REQUIRES_OPT_IN = {
    TIMEOUT: "A timeout moves a blocking function to another thread, out of its transaction",
    RETRIES: "A retry can run the work twice",
}


class Declaration(NamedTuple):
    """What one source says of a breaker: the defaults, its code, or its entry in the settings."""

    fields: Mapping[str, Any] = {}  # Of the policy.
    places: Mapping[str, str] = {}  # Where code gave each of them.
    matchers: Mapping[str, Matcher | None] = {}  # In code, these stay with their call site.
    # What call sites opt in to: the guards of REQUIRES_OPT_IN, and the priorities that they name.
    allows: frozenset[str] = frozenset()
    # An OUTGOING pattern's `shadow` is the whole breaker's only until other code uses the breaker.
    is_watched: bool = False
    is_enforced: bool = False

    @property
    def policy(self) -> Mapping[str, Any]:
        return {"shadow": True, **self.fields} if self.is_only_watched else self.fields

    @property
    def is_only_watched(self) -> bool:
        return self.is_watched and not self.is_enforced

    def merged(self, other: "Declaration", name: str) -> "Declaration":
        """Add what more code says, or raise `ConfigError` if the two disagree."""
        for key in self.fields.keys() & other.fields.keys():
            if self.fields[key] != other.fields[key]:
                first, second = (
                    f"{key}={show_field(key, each.fields[key])} at {each.places[key]}"
                    for each in (self, other)
                )
                raise ConfigError(
                    f"Breaker {name!r} is given {first} and {second}. Keep only one of the values."
                )
        if other.is_in(self):
            return self
        return Declaration(
            {**other.fields, **self.fields},
            {**other.places, **self.places},
            allows=self.allows | other.allows,
            is_watched=self.is_watched or other.is_watched,
            is_enforced=self.is_enforced or other.is_enforced,
        )

    def is_in(self, other: "Declaration") -> bool:
        """Tell whether the other says all that this one does, with the same values."""
        has_its_uses = self.is_watched <= other.is_watched and self.is_enforced <= other.is_enforced
        has_its_fields = self.fields.items() <= other.fields.items()
        return has_its_uses and has_its_fields and self.allows <= other.allows

    def allowing(self, *guards: str) -> "Declaration":
        return self._replace(allows=self.allows.union(guards))

    def watching(self) -> "Declaration":
        fields = {key: each for key, each in self.fields.items() if key != "shadow"}
        return self._replace(fields=fields, is_watched=True)

    def enforcing(self) -> "Declaration":
        return self._replace(is_enforced=True)


NO_DECLARATION = Declaration()


def read_entry(given: object, where: str) -> Declaration:
    """Read the defaults, or one breaker's entry in the settings."""
    if given is None:
        return NO_DECLARATION
    if not isinstance(given, Mapping):
        raise ConfigError(f"{where} must be a dict of options, not {quoted(given)}.")
    for option in {*CALL_SITE_OPTIONS} & given.keys() - {*_MATCHERS}:
        raise ConfigError(f"The option {option} belongs in code, at the call site (in {where}).")
    try:
        named = values.known_keys(given, [*FIELDS, *_MATCHERS], "option")
        matchers = {key: read_matcher(key, named.pop(key)) for key in _MATCHERS if key in named}
        return Declaration(read_fields(named), matchers=matchers)
    except ConfigError as error:
        raise ConfigError(f"{error} (in {where})") from None


def read_entries(given: object) -> dict[str, Declaration]:
    """Read the settings of each name and pattern."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ConfigError(f"breakers must be a dict of names and options, not {quoted(given)}.")
    entries = {}
    for raw, options in given.items():
        name = clean_name(raw, pattern=True)
        refuse_url(name)
        if name in entries:
            raise ConfigError(f"The settings of breaker {name!r} are given twice.")
        entries[name] = read_entry(options, f"the settings of breaker {name!r}")
    return entries


def entry_for(
    entries: Mapping[str, Declaration], name: str, parent: str | None = None
) -> Declaration:
    """Merge, option by option, the settings that apply to a breaker.

    Its exact name beats a pattern, and a longer pattern a shorter one. `parent` is the name that
    `protect` was given with `key`, which counts as the pattern `parent/*`, but loses to that.
    """
    ranks = {key: (len(key), 1) for key in reversed([*entries]) if "*" in key and covers(key, name)}
    if parent and parent in entries:
        ranks[parent] = (len(f"{parent}/*"), 0)
    keys = (*sorted(ranks, key=ranks.__getitem__), without_port(name), name)
    found = [entries[key] for key in keys if key in entries]
    if len(found) <= 1:
        return found[0] if found else NO_DECLARATION
    return Declaration(
        {key: value for each in found for key, value in each.fields.items()},
        matchers={key: value for each in found for key, value in each.matchers.items()},
    )


def calling_place() -> str:
    """Return the file and line of the user's code that is calling, for an error message."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_globals.get("__name__", "").startswith("cb_core."):
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown place"
