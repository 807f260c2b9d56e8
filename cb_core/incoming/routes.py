"""Protected routes: which breaker a request belongs to, and how its response counts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from cb_core.calls.admission import CallSite, admit_at_once
from cb_core.calls.permit import CallPermit, Stream
from cb_core.circuit.outcomes import Blame, blame_for_status
from cb_core.circuit.policy import FIELDS
from cb_core.errors import ConfigError
from cb_core.guards.worker_share import serving
from cb_core.registry.base import BaseRegistry
from cb_core.util import values
from cb_core.util.event_loops import AWAITING
from cb_core.util.text import clean_name, matches, quoted
from cb_core.worker.ambient import priority, read_priority

_READS = ("read", "read1", "readline", "readlines", "readinto", "readinto1")


class Route(NamedTuple):
    pattern: str
    is_path: bool  # Otherwise it is for the names of views.
    site: CallSite | None  # None: what it matches is left unprotected.


class Routes:
    """The `ROUTES` setting. Reading it declares its breakers."""

    def __init__(self, breakers: BaseRegistry, given: object) -> None:
        if not isinstance(given, Mapping | None):
            raise ConfigError(
                f"ROUTES must be a dict of patterns and breakers, not {quoted(given)}."
            )
        self.all: list[Route] = []
        for pattern, target in (given or {}).items():
            try:
                self._add(_pattern(pattern), _as_a_routes(_site_for(breakers, target)))
            except ConfigError as error:
                # Without a query, which may hold a secret.
                shown = pattern.partition("?")[0] if isinstance(pattern, str) else pattern
                raise ConfigError(f"{error} (in the route {quoted(shown)})") from None
        breakers._routed |= {site.ref.name: pattern for pattern, _, site in self.all if site}

    def _add(self, pattern: str, site: CallSite | None) -> None:
        is_path = "/" in pattern or pattern == "*"
        for earlier in self.all:
            is_covered = earlier.is_path == is_path and matches(earlier.pattern, pattern)
            if is_covered or earlier.pattern in ("*", "/*"):
                raise ConfigError(
                    f"It can never match, since {earlier.pattern!r} comes before it. Put it first."
                )
        self.all.append(Route(pattern, is_path, site))

    def find(self, path: str, name: str | None = None) -> CallSite | None:
        """Return the call site of the first pattern that fits the path or the view's name."""
        for pattern, is_path, site in self.all:
            subject = path if is_path else name
            if subject == pattern or (subject is not None and matches(pattern, subject)):
                return site
        return None

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Return the name patterns that fit none of the app's views."""
        known = list(names)
        patterns = (route.pattern for route in self.all if not route.is_path)
        return [p for p in patterns if not any(matches(p, name) for name in known)]


def _pattern(given: object) -> str:
    pattern = given.strip() if isinstance(given, str) else ""
    if not pattern:
        raise ConfigError("A pattern is a path such as /api/*, or a view's name.")
    if "/" in pattern and not pattern.startswith(("/", "*")):
        raise ConfigError("A path must start with /, and has no host in it.")
    if any(char in pattern for char in "<>^?"):
        raise ConfigError("Only * is special in a pattern, and the query is no part of the path.")
    return pattern


def _as_a_routes(site: CallSite | None) -> CallSite | None:
    return site and CallSite(site.ref, replace(site.options, is_route=True))


def _site_for(breakers: BaseRegistry, target: object) -> CallSite | None:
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


class Upload:
    """Watches a body arrive, so that a slow or vanished visitor is not held against a route.

    A middleware may read it before the route admits the request.
    """

    def __init__(self) -> None:
        self._permit: CallPermit | None = None
        self._is_broken = False

    def belongs_to(self, permit: CallPermit) -> None:
        self._permit = permit
        if self._is_broken:
            permit.ignore()

    def broke(self) -> None:
        """Whatever the view now makes of half a body says nothing of the route."""
        self._is_broken = True
        if self._permit:
            self._permit.ignore()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Leave a wait for the visitor out of the call's duration."""
        permit = self._permit
        began = permit.state.context.now() if permit else 0.0
        # Or slow visitors could have the route refuse the others.
        has_left = bool(permit and permit.claim and permit.claim.leave())
        if permit:
            permit.is_paused = True
        try:
            yield
        except Exception:
            self.broke()
            raise
        finally:
            if permit:
                permit.started += permit.state.context.now() - began
                permit.is_paused = False
                if has_left and permit.claim and permit.unsettled:
                    permit.claim.come_back()


class _WsgiInput:
    """Stands in for a WSGI server's input stream, and has just the methods that it has."""

    def __init__(self, stream: Any, length: str) -> None:
        self.upload = Upload()
        self._stream = stream
        self._missing = int(length) if length.isdecimal() and len(length) < 20 else 0

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_stream"), name)
        return partial(self._read, name, found) if name in _READS else found

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        line: bytes = self.readline()
        if not line:
            raise StopIteration
        return line

    def _read(self, name: str, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.upload.waiting():
            result = read(*args, **kwargs)
        parts = result if isinstance(result, list) else [result or b""]
        got = result if isinstance(result, int) else sum(map(len, parts))
        self._missing -= got
        # Most servers raise nothing when a body stops short of its length. They just return less.
        size = next(iter([*args, *kwargs.values()]), None)
        is_short = name == "read" and (size is None or size < 0 or got < size)
        if self._missing > 0 and (is_short or (not got and size != 0)):
            self.upload.broke()
        return result


def watch_input(environ: dict[str, Any]) -> Upload | None:
    """Watch the body of a WSGI request, if it has one."""
    length = environ.get("CONTENT_LENGTH")
    if length in (None, "", "0") and "HTTP_TRANSFER_ENCODING" not in environ:
        return None
    watched = environ["wsgi.input"] = _WsgiInput(environ["wsgi.input"], str(length))
    return watched.upload


class RouteCall:
    """One request to a protected route. The view runs between `begin` and `leave`."""

    # Defaults stand here and not in `__init__`, where every request would pay for them.
    error: BaseException | None = None  # What the view raised, if the framework caught it.
    _priority: priority | None = None
    _stream: Stream | None = None

    def __init__(self, permit: CallPermit, upload: Upload | None) -> None:
        self._permit = permit
        if upload:
            upload.belongs_to(permit)
        if not permit.fast_path:  # There it has no guard and no priority, so it needs no block.
            permit.__enter__()
            if permit.options.priority:
                self._priority = priority(permit.options.priority)
                self._priority.__enter__()

    @classmethod
    def begin(cls, site: CallSite, upload: Upload | None = None, view: str = "") -> Self:
        """Admit the request and enter it, or raise the rejection or an injected error."""
        if seat := serving.seat:
            seat.view = view
        return cls(site.acquire(), upload)

    @classmethod
    async def begin_async(cls, site: CallSite, upload: Upload | None = None) -> Self:
        permit = admit_at_once(site.ref.fast_path, site.options) or await site.admit(AWAITING)
        return cls(permit, upload)

    def leave(self) -> None:
        if self._permit.is_inside:
            self._permit.leave()
            if self._priority:
                self._priority.__exit__()

    def answered(self, status: int) -> None:
        """Count an error's status. After any other, the outcome depends on the body."""
        permit = self._permit
        error, self.error = self.error, None
        blame = blame_for_status(status, permit.state.policy)
        if blame is None:
            return
        if error is not None and (blame is Blame.DEPENDENCY or status >= 500):
            permit.raised(error)
        elif blame is Blame.DEPENDENCY:
            permit.fail(None, f"HTTP {status}")
        else:
            permit.ignore()  # Our own 404 says nothing of the dependency, and is no probe.

    def settle(self, status: int, is_streamed: bool) -> bool:
        """Leave, and count a framework's response. Return true if a `Body` must count its end."""
        self.leave()
        self.answered(status)
        if is_streamed and self._permit.unsettled:
            return True
        self._permit.success()
        return False

    def began(self) -> None:
        """Note that the headers are out, for an app that sends its body itself."""
        self._permit.first_item_took = self._permit.duration()
        if self._permit.admission.probe:  # A long stream must not keep other requests waiting.
            self._permit.success()

    def raised(self, error: BaseException) -> None:
        """Leave, and count an exception that ended the request."""
        self.leave()
        self._permit.raised(error)

    def end(self) -> None:
        """Count a success, unless something else was counted."""
        self._permit.success()

    # Around each wait for a chunk of the body.

    def __enter__(self) -> None:
        self._stream = self._stream or Stream(self._permit)
        self._stream.__enter__()
        if self._priority:
            self._priority.__enter__()

    def __exit__(self, *exception: Any) -> None:
        if self._priority:
            self._priority.__exit__()
        if self._stream:
            self._stream.__exit__(*exception)
            self._permit = self._stream.permit  # The rest of a probe's body has a new one.

    def __del__(self) -> None:
        if self._permit.unsettled:
            self._permit.reader_left()


class _BaseBody:
    def __init__(self, call: RouteCall, body: Any) -> None:
        self._call = call
        self._body = body
        self._chunks: Any = None

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                self._body.close()
        finally:
            self._call.end()


class Body(_BaseBody):
    """A streamed body, which keeps its slot until it ends and is a failure if it breaks."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._call:
            if self._chunks is None:
                self._chunks = iter(self._body)
            return next(self._chunks)


class AsyncBody(_BaseBody):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        with self._call:
            if self._chunks is None:
                self._chunks = aiter(self._body)
            return await anext(self._chunks)
