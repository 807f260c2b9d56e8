"""Watch a request's body arrive, so that a slow or vanished visitor is not held against a route."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from cb_core.runtime.attempt import Attempt

_READS = ("read", "read1", "readline", "readlines", "readinto", "readinto1")


class Upload:
    """The body of one request. A middleware may read it before the route admits the request."""

    def __init__(self) -> None:
        self._attempt: Attempt | None = None
        self._is_broken = False

    def belongs_to(self, attempt: Attempt) -> None:
        self._attempt = attempt
        if self._is_broken:
            attempt.ignore()

    def broke(self) -> None:
        """Whatever the view now makes of half a body says nothing of the route."""
        self._is_broken = True
        if self._attempt:
            self._attempt.ignore()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Leave a wait for the visitor out of the call's duration."""
        attempt = self._attempt
        began = attempt.state.context.now() if attempt else 0.0
        try:
            yield
        except Exception:
            self.broke()
            raise
        finally:
            if attempt:
                attempt.started += attempt.state.context.now() - began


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
