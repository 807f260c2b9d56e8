"""Sort what a protected function returns: a plain value, a response, or work that is not done."""

import sys
from collections.abc import Coroutine
from typing import NamedTuple

from cb_core.circuit.libraries import lineage

# Types whose instances need no look. It is filled as they are met, so a call only tests for one.
PLAIN_TYPES: set[type] = set()
_MOST_TYPES = 1000  # A program may make classes at run time, as mocks do.

_RESPONSES = {
    "aiohttp.client_reqrep.ClientResponse",
    "httpx.Response",
    "httpx2.Response",
    "requests.models.Response",
    "urllib3.response.BaseHTTPResponse",
}
_QUERY_SETS = {"django.db.models.query.QuerySet", "django.db.models.query.RawQuerySet"}
_FUTURES = {"_asyncio.Future", "asyncio.futures.Future", "concurrent.futures._base.Future"}
_SDK_MANAGERS = ("StreamManager", "ResponseContextManager")  # They send when they are entered.


class Deferred(NamedTuple):
    what: str
    cure: str
    has_begun: bool = False  # The dependency has answered, and only the rest is unseen.


_AWAITABLE = Deferred("an awaitable", "Protect an `async def` that awaits it")
_FUTURE = Deferred("a future", "Protect the function that does the work, or wait for its result")
_GENERATOR = Deferred("a generator", "Protect the generator function, or `yield from` it")
_CONTEXT = Deferred("a context manager", "Protect a function that has the whole `with` block in it")
_QUERY_SET = Deferred("a QuerySet that has not run", "Return `list(...)` of it")
_STREAM = Deferred("a stream", "Protect a generator that yields its items", has_begun=True)


def is_plain(result: object) -> bool:
    try:
        return type(result) in PLAIN_TYPES
    except TypeError:  # A metaclass can make a class unhashable.
        return True


def is_response(result: object) -> bool:
    return not _RESPONSES.isdisjoint(lineage(result))


def is_unread(result: object) -> bool:
    """Tell whether it is a streamed `requests` response or a QuerySet, and has not been read.

    Neither library has a public way to tell.
    """
    fields = getattr(result, "__dict__", {})
    return fields.get("_content") is False or fields.get("_result_cache", ()) is None


def deferred(result: object, *, was_awaited: bool) -> Deferred | None:
    """Say what unfinished work the result is, if any. Note its type if that is never so."""
    kind, names = type(result), lineage(result)
    if names & _QUERY_SETS:
        return _QUERY_SET if is_unread(result) else None
    if names & _FUTURES:
        return _FUTURE
    if names & {"builtins.generator", "builtins.async_generator"}:
        return _GENERATOR
    if "contextlib._GeneratorContextManagerBase" in names or kind.__name__.endswith(_SDK_MANAGERS):
        return _CONTEXT
    if "unittest.mock.NonCallableMock" in names or is_response(result):
        return None
    members = {name for base in kind.__mro__ for name in vars(base)}
    if "__await__" in members:  # Clients and pools that a coroutine has opened are, too.
        return _AWAITABLE if not was_awaited or isinstance(result, Coroutine) else None
    is_iterator = members & {"__next__", "__anext__"}
    is_file_or_cursor = members & {"read", "fetchone"}
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    if is_iterator and not (is_file_or_cursor or is_standard):
        return _STREAM
    if len(PLAIN_TYPES) >= _MOST_TYPES:
        PLAIN_TYPES.clear()
    PLAIN_TYPES.add(kind)
    return None
