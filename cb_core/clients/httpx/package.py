"""The classes that we need of our own for each of `httpx` and `httpx2`."""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from cb_core.clients.errors import error_types
from cb_core.clients.httpx.streams import AsyncStream, Stream
from cb_core.runtime.options import Errors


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
    return Package(
        module,
        error_types(globals(), name.capitalize(), *bases),
        type("WatchedStream", (Stream, module.SyncByteStream), {}),
        type("WatchedAsyncStream", (AsyncStream, module.AsyncByteStream), {}),
    )


def __getattr__(name: str) -> Any:
    """Make an error's class for a process that has been sent one in a pickle."""
    if name.startswith("Httpx"):
        _package("httpx2" if name.startswith("Httpx2") else "httpx")
    if name in globals():
        return globals()[name]
    raise AttributeError(name)
