"""The `ROUTES` setting: which breaker a request belongs to."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

from cb_core.calls.admission import CallSite
from cb_core.calls.breaker import Breaker
from cb_core.circuit.policy import FIELDS
from cb_core.errors import ConfigError
from cb_core.util import values
from cb_core.util.text import clean_name, matches, quoted
from cb_core.worker.ambient import read_priority

# Tell whether a route's path pattern can match any of a framework's URLs.
# A framework describes each URL as a shape: fixed text and wildcards. Where it cannot tell, it
# gives a wildcard, so that a pattern which does match is never reported.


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


# The `ROUTES` setting: which breaker a request belongs to.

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


# Find the framework's app inside a stack of WSGI or ASGI middleware.
# There is no standard name for the app that a middleware wraps, so this follows every callable that
# it holds: in an attribute, a closure, or a global that its function names. It runs once, at the
# first request to a protected route, so that no route can close the pages with the switches.

_MAX_OBJECTS = 2000


def apps_within(app: object) -> list[object]:
    """Return `app` and the callables that it may pass a request to, nearest first."""
    found: dict[int, object] = {}
    pending = deque([app])
    while pending and len(found) < _MAX_OBJECTS:
        current = pending.popleft()
        if id(current) not in found:
            found[id(current)] = current
            pending.extend(filter(_may_be_an_app, _held_by(current)))
    return list(found.values())


def _may_be_an_app(value: object) -> bool:
    # A lazy proxy is left alone: `isinstance` would evaluate it, and that may raise.
    is_proxy = any("__class__" in vars(kind) for kind in type(value).__mro__[:-1])
    return callable(value) and not is_proxy and not isinstance(value, type)


def _held_by(app: object) -> Iterator[object]:
    if isinstance(app, MethodType):
        yield app.__self__
    elif isinstance(app, partial):
        yield from (app.func, *app.args, *app.keywords.values())
    elif isinstance(app, FunctionType):
        yield from map(app.__globals__.get, app.__code__.co_names)
        yield from app.__defaults__ or ()
        for cell in app.__closure__ or ():
            with suppress(ValueError):  # The variable has no value.
                yield cell.cell_contents
    else:
        for value in list(getattr(app, "__dict__", {}).values()):
            yield from value[:] if type(value) is list else [value]  # A router has a list.
        yield from (getattr(app, name, None) for name in getattr(type(app), "__slots__", ()))


# The routes of the WSGI and ASGI middlewares, which know an app only by its paths.


class AppRoutes:
    def __init__(
        self, protocol: str, app: object, breakers: Breakers | None, given: object
    ) -> None:
        if not callable(app):
            raise ConfigError(
                f"The first argument is the {protocol} app, not {type(app).__name__}."
            )
        if not hasattr(breakers, "protect") and (breakers is not None or given):
            raise ConfigError("Routes need breakers: BreakerMiddleware(app, breakers, routes).")
        self._app = app
        self._routes = Routes(breakers, given) if breakers and given else None
        for route in self._routes.all if self._routes else ():
            if not route.is_path:
                raise ConfigError(
                    f"Invalid route {route.pattern!r}: this middleware knows no view's name. "
                    "A path starts with /."
                )

    def find(self, path: str) -> CallSite | None:
        site = self._routes.find(path) if self._routes else None
        return None if site and any(test(path) for test in self._operator_pages) else site

    @cached_property  # At the first request, when the app has all its pages.
    def _operator_pages(self) -> list[PathTest]:
        """Tests for the paths that no route may close. Only the wrapped app's pages count."""
        found = (find(app) for app in apps_within(self._app) for find in [*operator_page_finders])
        return list(filter(None, found))
