"""Decide what happened in a call, and whose fault it was. Every entry point asks here."""

import errno
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from http import HTTPStatus
from types import FrameType
from typing import Any, NamedTuple

from cb_core.circuit import libraries
from cb_core.circuit.libraries import Clues, examine, lineage
from cb_core.circuit.policy import Policy
from cb_core.util.text import one_line, scrub

Matcher = tuple[type[BaseException], ...] | Callable[[Any], object]


class Blame(IntEnum):
    """In a group of exceptions, the greatest stands."""

    UNKNOWN = 0  # It shows nothing of the dependency, and is ignored.
    REQUEST = 1  # The dependency works, and refused this request. Ignored, but a good probe.
    OURSELVES = 2  # Our own pool or files. Ignored, but a retry or a fallback may follow.
    DEPENDENCY = 3  # A failure.


def blame(
    clues: Clues, waited: float, policy: Policy, failures: Matcher | None, ignore: Matcher | None
) -> Blame:
    """Judge an exception. An error in a predicate propagates."""
    error = clues.chain[0]
    if isinstance(ignore, tuple) and isinstance(error, ignore):
        return _when_left_out(clues, policy)
    is_named = isinstance(failures, tuple) and type(error) in failures
    if isinstance(error, BaseExceptionGroup) and not is_named:
        return max(blame(examine(e), waited, policy, failures, ignore) for e in error.exceptions)
    if not isinstance(error, Exception):
        # A generator is closed while its consumer is busy, not while it waits.
        hung = policy.hung_after is not None and waited >= policy.hung_after
        counts = is_named or (hung and not isinstance(error, GeneratorExit))
        return Blame.DEPENDENCY if counts else Blame.UNKNOWN
    if callable(ignore) and ignore(error):
        return _when_left_out(clues, policy)
    if clues.is_passing_through and not is_named:
        return Blame.UNKNOWN
    if callable(failures):
        is_listed = bool(failures(error))
    else:
        is_listed = failures is None or isinstance(error, failures)
    if not is_listed:
        return _when_left_out(clues, policy)
    if clues.is_own_fault and not is_named:
        return Blame.OURSELVES
    if callable(failures) or (is_named and _is_specific(clues)) or not _is_excused(clues, policy):
        return Blame.DEPENDENCY
    return Blame.UNKNOWN if libraries.is_own_answer(error) else Blame.REQUEST


def blame_for_status(status: int, policy: Policy) -> Blame | None:
    """Judge a response that was returned. None is a plain success."""
    if status in policy.failure_statuses:
        return Blame.DEPENDENCY
    return Blame.REQUEST if status >= 400 else None


def is_passing_through(error: BaseException) -> bool:
    return examine(error).is_passing_through


def members(error: BaseException) -> Iterator[BaseException]:
    """Give the exceptions inside a group, or else the exception itself."""
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from members(each)
    else:
        yield error


def _is_specific(clues: Clues) -> bool:
    """Naming a class such as RateLimitError counts it, whatever its status.

    Naming a client's one error for every status, such as requests.HTTPError, leaves the choice to
    `failure_statuses`.
    """
    return clues.status is None or libraries.own_status(clues.chain[0]) is not None


def _is_excused(clues: Clues, policy: Policy) -> bool:
    if (status := clues.status) is None:
        return libraries.is_refused_mail(clues.chain[0])
    # An exception with a 200 is a stream that broke after its headers.
    return status >= 300 and status not in policy.failure_statuses


def _when_left_out(clues: Clues, policy: Policy) -> Blame:
    """The user's own errors are often left out, and may have a status though nothing was sent."""
    has_answered = libraries.carries_a_reply(clues.chain[0]) and _is_excused(clues, policy)
    return Blame.REQUEST if has_answered else Blame.UNKNOWN


MARKED_AS_FAILURE = "marked as a failure"  # By `permit.failure()`.

# What may stand before the colon. Before 0.2, the note given to `permit.failure` stood alone.
_SUMMARY = re.compile(
    rf"(HTTP \d+|is_failure refused the result|{MARKED_AS_FAILURE}|[A-Z_]\w*|[a-z]*error|timeout)"
    r"( \([\w ,./'-]+\))*"
)
# These are OSErrors whose `errno` is a code of their own library's.
_OWN_NUMBERS = {"ssl.SSLError", "socket.gaierror", "socket.herror"}


def describe(error: BaseException, *, with_text: bool = False, clues: Clues | None = None) -> str:
    """Describe a failure for the store, a page or a log.

    An exception's text may hold anything, such as a customer's address. So a description has only
    its type, and a status or errno with the standard words for it, as in "ConnectionError
    (ConnectionRefusedError, errno 111, Connection refused)". `with_text` adds a colon and the
    scrubbed text, and `without_text` takes that off wherever more than operators could read it.
    """
    chain, status, *_ = clues or examine(error)
    root, details = chain[-1], []
    if type(root) is not type(error):
        details.append(_type_name(root))
    if status:
        details.append(f"HTTP {status:d}")
        with suppress(ValueError):
            details.append(HTTPStatus(status).phrase)
    if isinstance(root, OSError) and _OWN_NUMBERS.isdisjoint(lineage(root)):
        number = libraries.peek(root, "errno")
        if isinstance(number, int) and number in errno.errorcode:
            details.append(f"errno {number}, {os.strerror(number)}")
    summary = _type_name(error) + (f" ({', '.join(details)})" if details else "")
    if with_text:
        with suppress(Exception):  # A broken __str__ must not replace the caller's exception.
            return f"{summary}: {text}" if (text := scrub(str(error))) else summary
    return summary


def _type_name(error: BaseException) -> str:
    name = type(error).__name__
    return name if name.isidentifier() else one_line(name)


def describe_note(note: str, *, with_text: bool) -> str:
    """Describe a failure that the code marked as one, with or without saying why."""
    shown = scrub(note) if with_text else ""
    return MARKED_AS_FAILURE + (f": {shown}" if shown else "")


def without_text(description: str) -> str:
    summary = description.partition(": ")[0]
    if summary and not _SUMMARY.fullmatch(summary):
        summary = MARKED_AS_FAILURE
    return summary


# Types of result that need no look. It is filled as they are met, so a call only tests for one.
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


# The packages that only carry a call, and so say nothing of who made it.
_CARRIERS = {
    *("cb_core", "cb_django", "cb_flask", "contextlib", "asyncio", "socket", "ssl", "smtplib"),
    *("http", "urllib", "urllib3", "requests", "aiohttp", "redis"),
    *("httpx", "httpcore", "httpx2", "httpcore2"),
}
# Among the scripts is a server's launcher, such as gunicorn's.
_LIBRARIES = tuple({sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib", "scripts")})


def failure_group(error: BaseException | None, description: str) -> tuple[str, str]:
    """Return a failure's type and place. Call it on the thread that met the failure.

    The place is the innermost frame of the project's own code, or else of the calling package.
    """
    if error is not None:
        kind = type(error).__name__
    elif known := re.fullmatch(r"HTTP \d+|is_failure refused .*", description):
        kind = known[0]
    else:
        kind = MARKED_AS_FAILURE
    place = ""
    for frame, line in _innermost_first(error):
        module, code = str(frame.f_globals.get("__name__", "?")), frame.f_code
        if module.partition(".")[0] in _CARRIERS:
            continue
        is_library = _is_library(code.co_filename)
        if not (is_library and place):
            place = f"{module}:{line} in {code.co_name}"
        if not is_library:
            break
    return kind, place


def _innermost_first(error: BaseException | None) -> Iterator[tuple[FrameType, int]]:
    yield from reversed(list(traceback.walk_tb(None if error is None else error.__traceback__)))
    yield from traceback.walk_stack(inspect.currentframe())


@lru_cache(1000)
def _is_library(path: str) -> bool:
    return path.startswith((*_LIBRARIES, "<frozen")) or "-packages" in path
