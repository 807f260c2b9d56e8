"""The classes that we need of our own for each of `httpx` and `httpx2`."""

import sys
from collections.abc import AsyncIterator, Iterator
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from cb_core.clients.body import Body
from cb_core.clients.errors import error_types
from cb_core.fleet.flush import flushed
from cb_core.runtime.options import Errors
from cb_core.util import event_loops


class _BaseStream:
    """It tells its `Body` how the reading ends, directly, since each call adds to every request."""

    undecodable: type[Exception]

    def __init__(self, response: Any, body: Body) -> None:
        self._stream, self._headers, self._body = response.stream, response.headers, body

    def _closed_during(self, error: BaseException) -> None:
        """The client decodes above the transport, and closes the stream as it handles the error."""
        if isinstance(error, self.undecodable):
            self._body.broke(error)
        elif isinstance(error, GeneratorExit) and "content-encoding" in self._headers:
            self._body.attempt.ignore()  # In httpx2, that error looks like a reader who left.


class _Stream(_BaseStream):
    def __iter__(self) -> Iterator[bytes]:
        body = self._body
        since = body.now()
        try:
            for chunk in self._stream:
                yield chunk
                since = body.now()
                if body.limit:
                    body.limit.left()  # It raises if the time is up.
        except GeneratorExit:
            raise
        except BaseException as error:
            body.broke(error, since)
            raise

    def close(self) -> None:
        self._stream.close()
        if error := sys.exception():
            self._closed_during(error)
        self._body.end()


class _AsyncStream(_BaseStream):
    """Not a generator, which Trio and asyncio would have to finalize if its reader left."""

    _chunks: Any = None

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._chunks = aiter(self._stream)
        return self

    async def __anext__(self) -> Any:
        body = self._body
        since = body.now()
        try:
            if body.limit is None:
                return await anext(self._chunks)
            async with event_loops.timeout(body.limit.left()):
                return await anext(self._chunks)
        except StopAsyncIteration:
            self._chunks = None
            raise
        except BaseException as error:
            body.broke(error, since)
            raise

    async def aclose(self) -> None:
        try:
            if hasattr(self._chunks, "aclose"):
                await self._chunks.aclose()
        finally:
            await self._stream.aclose()
        if error := sys.exception():
            self._closed_during(error)
        self._body.end()
        if not self._body.attempt.fast_path:  # Only the general path has outcomes to flush.
            await flushed.__aexit__(None, None, None)


class Package(NamedTuple):
    module: Any
    errors: Errors
    stream: type  # Each client insists on streams of its own package.
    async_stream: type


@cache
def package_of(request_type: type) -> Package:
    names = (kind.__module__.partition(".")[0] for kind in request_type.__mro__)
    return _package(next(name for name in names if name in ("httpx", "httpx2")))


@cache
def _package(name: str) -> Package:
    module = import_module(name)

    def without_message(base: Any) -> type:
        return type(base.__name__, (base,), {"__init__": lambda self: base.__init__(self, "")})

    bases = map(without_message, (module.ConnectError, module.ReadTimeout))
    fields = {"undecodable": module.DecodingError}
    return Package(
        module,
        error_types(globals(), name.capitalize(), *bases),
        type("WatchedStream", (_Stream, module.SyncByteStream), fields),
        type("WatchedAsyncStream", (_AsyncStream, module.AsyncByteStream), fields),
    )


def __getattr__(name: str) -> Any:
    """Make an error's class for a process that has been sent one in a pickle."""
    if name.startswith("Httpx"):
        _package("httpx2" if name.startswith("Httpx2") else "httpx")
    if name in globals():
        return globals()[name]
    raise AttributeError(name)
