"""Protected routes: which breaker a request belongs to, and how its response counts."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

from cb_core.calls.admission import seat, seat_async
from cb_core.calls.breaker import Breaker
from cb_core.circuit.policy import FIELDS
from cb_core.config.priorities import Priority, priority, read_priority
from cb_core.errors import ConfigError
from cb_core.http.url_shapes import Shape, can_match
from cb_core.registry.base import Home
from cb_core.runtime.lane import Lane
from cb_core.runtime.permit import Permit, Stream
from cb_core.util import values
from cb_core.util.text import clean_name, matches, quoted

PathTest = Callable[[str], bool]

# For the WSGI middleware, which sees only paths. A framework adds a function that recognises its
# apps. For one of those, it returns a test for the paths that an operator needs to reach the
# switches, and that no route may close.
operator_page_finders: set[Callable[[object], PathTest | None]] = set()


class Route(NamedTuple):
    pattern: str
    breaker: Breaker | None  # None: what it matches is left unprotected.

    @property
    def is_path(self) -> bool:
        return "/" in self.pattern or self.pattern == "*"


class Routes:
    """The `ROUTES` setting. Reading it declares its breakers."""

    def __init__(self, breakers: Home, given: object) -> None:
        if not isinstance(given, Mapping | None):
            raise ConfigError(
                f"ROUTES must be a dict of patterns and breakers, not {quoted(given)}."
            )
        self.all: list[Route] = []
        for pattern, target in (given or {}).items():
            try:
                self._add(Route(_pattern(pattern), _breaker(breakers, target)))
            except ConfigError as error:
                raise ConfigError(f"{error} (in the route {_shown(pattern)})") from None
        self._searched = [(route.pattern, route.is_path, route.breaker) for route in self.all]

    def _add(self, route: Route) -> None:
        for earlier in self.all:
            is_alike = earlier.is_path == route.is_path and matches(earlier.pattern, route.pattern)
            if is_alike or earlier.pattern in ("*", "/*"):
                raise ConfigError(f"It can never match, since {earlier.pattern!r} comes before it.")
        self.all.append(route)

    def find(self, path: str, name: str | None = None) -> Breaker | None:
        """Return the breaker of the first pattern that fits the path or the view's name."""
        for pattern, is_path, breaker in self._searched:
            subject = path if is_path else name
            if subject == pattern or (subject is not None and matches(pattern, subject)):
                return breaker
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


def _shown(pattern: object) -> str:
    return quoted(pattern.partition("?")[0] if isinstance(pattern, str) else pattern)


def _pattern(given: object) -> str:
    pattern = given.strip() if isinstance(given, str) else ""
    if not pattern:
        raise ConfigError("A pattern is a path such as /api/*, or a view's name.")
    if "/" in pattern and not pattern.startswith(("/", "*")):
        raise ConfigError("A path must start with /, and has no host in it.")
    if any(sign in pattern for sign in "<>^?"):
        raise ConfigError("Only * is special in a pattern, and the query is no part of the path.")
    return pattern


def _breaker(breakers: Home, target: object) -> Breaker | None:
    if target is None:
        return None
    if isinstance(target, tuple | list) and len(target) == 2:
        target = dict(zip(("breaker", "priority"), target, strict=True))
    if not isinstance(target, Mapping):
        return breakers.get(clean_name(target))
    for field in FIELDS.keys() & target.keys():
        raise ConfigError(f"{field} belongs in the breaker's own settings.")
    named = values.known_keys(target, ("breaker", "priority"), "key")
    if "breaker" not in named:
        raise ConfigError("The key breaker is missing.")
    level = named.get("priority")
    return breakers.get(named["breaker"], priority=level and read_priority(level))


class Visit:
    """One request to a protected route. The view runs between `enter` and `leave`."""

    def __init__(self, permit: Permit) -> None:
        self.error: BaseException | None = None  # What the view raised, if the framework caught it.
        self._stream = Stream(permit)
        self._priority = priority(permit._options.priority or Priority.NORMAL)
        self._has_priority = permit._options.priority is not None

    @classmethod
    def begin(cls, breaker: Breaker) -> Self:
        """Admit the request, or raise the rejection."""
        return cls(seat(breaker._pass()))

    @classmethod
    async def begin_async(cls, breaker: Breaker) -> Self:
        return cls(await seat_async(await breaker._pass_async(can_time_out=False)))

    def enter(self) -> Self:
        self._stream.permit.__enter__()
        if self._has_priority:
            self._priority.__enter__()
        return self

    def leave(self) -> None:
        if self._stream.permit._inside:
            self._stream.permit._leave()
            if self._has_priority:
                self._priority.__exit__()

    def answered(self, status: int) -> bool:
        """Count the status, and tell whether the outcome is still open, for the body to decide."""
        permit = self._stream.permit
        error, self.error = self.error, None
        is_failure = status in permit._cell.policy.failure_statuses
        if error is not None and (is_failure or status >= 500):
            permit._raised(error)
        elif is_failure:
            permit._fail(None, f"HTTP {status}")
        elif status >= 400:
            permit.ignore()  # A 404 says nothing of the dependency, and must not be the probe.
        return bool(permit._unsettled)

    def settle(self, status: int, is_streamed: bool) -> "Visit | None":
        """Count a whole response, or return the visit that its streamed body must carry."""
        if self.answered(status) and is_streamed:
            return self
        self.end()
        return None

    def raised(self, error: BaseException) -> None:
        self._stream.permit._raised(error)

    def end(self) -> None:
        """Count a success, unless something else was counted."""
        self._stream.permit.success()

    # Around each wait for a piece of the body.

    def __enter__(self) -> None:
        self._stream.__enter__()
        if self._has_priority:
            self._priority.__enter__()

    def __exit__(self, *exception: Any) -> None:
        if self._has_priority:
            self._priority.__exit__()
        self._stream.__exit__(*exception)

    def __del__(self) -> None:
        self._stream.permit._let_go()


class LaneVisit:
    """A visit with no guard and no priority. It becomes a whole one only if it is unusual."""

    __slots__ = ("_breaker", "_lane", "_started", "error")

    def __init__(self, breaker: Breaker, lane: Lane, started: float) -> None:
        self._breaker, self._lane, self._started = breaker, lane, started
        self.error: BaseException | None = None

    def settle(self, status: int, is_streamed: bool) -> Visit | None:
        lane = self._lane
        if is_streamed or status >= 400 or status in lane.cell.policy.failure_statuses:
            return self._whole().settle(status, is_streamed)
        ended = lane.now()
        lane.succeed(ended - self._started, ended)
        return None

    def raised(self, error: BaseException) -> None:
        self._whole().raised(error)

    def leave(self) -> None:
        pass

    def _whole(self) -> Visit:
        lane = self._lane
        visit = Visit(Permit(lane.cell, lane.ticket, self._breaker._options, self._started))
        visit.error = self.error
        return visit


def in_lane(breaker: Breaker) -> LaneVisit | None:
    lane = breaker._gate.lane
    now = lane.now()
    return LaneVisit(breaker, lane, now) if now < lane.until and breaker._is_plain else None


class _Closing:
    def __init__(self, visit: Visit, body: Any) -> None:
        self._visit = visit
        self._body = body
        self._pieces: Any = None

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                self._body.close()
        finally:
            self._visit.end()


class Body(_Closing):
    """A streamed body, which keeps its slot until it ends and is a failure if it breaks."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._visit:
            if self._pieces is None:
                self._pieces = iter(self._body)
            return next(self._pieces)


class AsyncBody(_Closing):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        with self._visit:
            if self._pieces is None:
                self._pieces = aiter(self._body)
            return await anext(self._pieces)
