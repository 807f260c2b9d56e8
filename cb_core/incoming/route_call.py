"""One request to a protected route, and how its response counts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from cb_core.calls.admission import CallSite, admit_at_once
from cb_core.calls.permit import CallPermit, Stream
from cb_core.circuit.outcomes import Blame, blame_for_status
from cb_core.util.event_loops import AWAITING
from cb_core.worker.ambient import priority

_READS = ("read", "read1", "readline", "readlines", "readinto", "readinto1")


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
        try:
            yield
        except Exception:
            self.broke()
            raise
        finally:
            if permit:
                permit.started += permit.state.context.now() - began


def has_body(environ: Mapping[str, Any]) -> bool:
    has_length = environ.get("CONTENT_LENGTH") not in (None, "", "0")
    return has_length or "HTTP_TRANSFER_ENCODING" in environ


class WsgiInput:
    """Stands in for a WSGI server's input stream, and has just the methods that it has."""

    def __init__(self, stream: Any, environ: Mapping[str, Any]) -> None:
        length = str(environ.get("CONTENT_LENGTH"))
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
    if not has_body(environ):
        return None
    watched = environ["wsgi.input"] = WsgiInput(environ["wsgi.input"], environ)
    return watched.upload


class RouteCall:
    """One request to a protected route. The view runs between `begin` and `leave`."""

    def __init__(self, permit: CallPermit, upload: Upload | None = None) -> None:
        self.error: BaseException | None = None  # What the view raised, if the framework caught it.
        self._stream = Stream(permit)
        level = permit.options.priority
        self._priority = None if level is None else priority(level)
        if upload:
            upload.belongs_to(permit)

    @classmethod
    def begin(cls, site: CallSite, upload: Upload | None = None) -> Self:
        """Admit the request and enter it, or raise the rejection or an injected error."""
        return cls(site.acquire(), upload)._enter()

    @classmethod
    async def begin_async(cls, site: CallSite, upload: Upload | None = None) -> Self:
        permit = admit_at_once(site.ref.fast_path, site.options) or await site.admit(AWAITING)
        return cls(permit, upload)._enter()

    def _enter(self) -> Self:
        if not self._stream.permit.fast_path:
            self._stream.permit.__enter__()
        if self._priority:
            self._priority.__enter__()
        return self

    def leave(self) -> None:
        if self._stream.permit.is_inside:
            self._stream.permit.leave()
            if self._priority:
                self._priority.__exit__()

    def answered(self, status: int) -> bool:
        """Count the status. Return true if the outcome still depends on the body."""
        permit = self._stream.permit
        error, self.error = self.error, None
        blame = blame_for_status(status, permit.policy)
        is_failure = blame is Blame.DEPENDENCY
        if error is not None and (is_failure or status >= 500):
            permit.raised(error)
        elif is_failure:
            permit.fail(None, f"HTTP {status}")
        elif blame is not None:
            permit.ignore()  # Our own 404 says nothing of the dependency, and is no probe.
        return bool(permit.unsettled)

    def settle(self, status: int, is_streamed: bool) -> "RouteCall | None":
        """Count a whole response, or return the call for a `Body` to count when it ends."""
        if self.answered(status) and is_streamed:
            return self
        self.end()
        return None

    def began(self) -> None:
        """Note that the headers are out, for an app that sends its body itself."""
        permit = self._stream.permit
        permit.first_item_took = permit.duration()
        if permit.admission.probe:  # A long stream must not keep every other request waiting.
            permit.success()

    def raised(self, error: BaseException) -> None:
        self._stream.permit.raised(error)

    def abandon(self) -> None:
        """Count it as a request that was cancelled: a failure if it hung, and otherwise nothing."""
        self.raised(BaseException("the client left before the response"))

    def end(self) -> None:
        """Count a success, unless something else was counted."""
        self._stream.permit.success()

    # Around each wait for a chunk of the body.

    def __enter__(self) -> None:
        self._stream.__enter__()
        if self._priority:
            self._priority.__enter__()

    def __exit__(self, *exception: Any) -> None:
        if self._priority:
            self._priority.__exit__()
        self._stream.__exit__(*exception)

    def __del__(self) -> None:
        self._stream.permit.reader_left()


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
