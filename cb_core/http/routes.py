"""The `ROUTES` setting: which breaker a request belongs to."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from cb_core.calls.breaker import Breaker
from cb_core.calls.site import CallSite
from cb_core.circuit.policy import FIELDS
from cb_core.config.priorities import read_priority
from cb_core.errors import ConfigError
from cb_core.http.url_shapes import Shape, can_match
from cb_core.util import values
from cb_core.util.text import clean_name, matches, quoted

PathTest = Callable[[str], bool]

# For the WSGI and ASGI middlewares, which see only paths. A framework adds a function that
# recognises its apps. For one of those, it returns a test for the paths that an operator needs to
# reach the switches, and that no route may close.
operator_page_finders: set[Callable[[object], PathTest | None]] = set()


class Breakers(Protocol):
    def get(self, name: str, **options: Any) -> Breaker: ...


class Route(NamedTuple):
    pattern: str
    site: CallSite | None  # None: what it matches is left unprotected.

    @property
    def is_path(self) -> bool:
        return "/" in self.pattern or self.pattern == "*"


class Routes:
    """The `ROUTES` setting. Reading it declares its breakers."""

    def __init__(self, breakers: Breakers, given: object) -> None:
        if not isinstance(given, Mapping | None):
            raise ConfigError(
                f"ROUTES must be a dict of patterns and breakers, not {quoted(given)}."
            )
        self.all: list[Route] = []
        for pattern, target in (given or {}).items():
            try:
                self._add(Route(_pattern(pattern), _site_for(breakers, target)))
            except ConfigError as error:
                # Without a query, which may hold a secret.
                shown = pattern.partition("?")[0] if isinstance(pattern, str) else pattern
                raise ConfigError(f"{error} (in the route {quoted(shown)})") from None
        self._searched = [(route.pattern, route.is_path, route.site) for route in self.all]

    def _add(self, route: Route) -> None:
        for earlier in self.all:
            is_covered = earlier.is_path == route.is_path and matches(
                earlier.pattern, route.pattern
            )
            if is_covered or earlier.pattern in ("*", "/*"):
                raise ConfigError(
                    f"It can never match, since {earlier.pattern!r} comes before it. Put it first."
                )
        self.all.append(route)

    def find(self, path: str, name: str | None = None) -> CallSite | None:
        """Return the call site of the first pattern that fits the path or the view's name."""
        for pattern, is_path, site in self._searched:
            subject = path if is_path else name
            if subject == pattern or (subject is not None and matches(pattern, subject)):
                return site
        return None

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Return the name patterns that fit none of the app's views."""
        known = list(names)
        patterns = (route.pattern for route in self.all if not route.is_path)
        return [p for p in patterns if not any(matches(p, name) for name in known)]

    def unknown_paths(self, shapes: Iterable[Shape]) -> list[str]:
        """Return the path patterns that fit none of the app's URLs."""
        patterns = [route.pattern for route in self.all if route.is_path]
        for shape in shapes if patterns else ():
            patterns = [pattern for pattern in patterns if not can_match(pattern, shape)]
            if not patterns:
                break
        return patterns


def _pattern(given: object) -> str:
    pattern = given.strip() if isinstance(given, str) else ""
    if not pattern:
        raise ConfigError("A pattern is a path such as /api/*, or a view's name.")
    if "/" in pattern and not pattern.startswith(("/", "*")):
        raise ConfigError("A path must start with /, and has no host in it.")
    if any(char in pattern for char in "<>^?"):
        raise ConfigError("Only * is special in a pattern, and the query is no part of the path.")
    return pattern


def _site_for(breakers: Breakers, target: object) -> CallSite | None:
    if target is None:
        return None
    if isinstance(target, tuple | list) and len(target) == 2:
        target = dict(zip(("breaker", "priority"), target, strict=True))
    if not isinstance(target, Mapping):
        return breakers.get(clean_name(target))._site
    for field in FIELDS.keys() & target.keys():
        raise ConfigError(f"{field} belongs in the breaker's own settings.")
    named = values.known_keys(target, ("breaker", "priority"), "key")
    if "breaker" not in named:
        raise ConfigError('The key breaker is missing. Write {"breaker": "a name"}.')
    level = named.get("priority")
    return breakers.get(named["breaker"], priority=level and read_priority(level))._site
