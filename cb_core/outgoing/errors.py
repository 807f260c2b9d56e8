"""The exceptions that a client is given, and how its own are judged."""

import re
from collections.abc import Iterator
from traceback import walk_tb
from typing import Any

from cb_core.calls.options import Errors
from cb_core.circuit.libraries import lineage, wrapped_errors
from cb_core.errors import (
    BulkheadFullError,
    CallTimeoutError,
    CircuitOpenError,
    LoadShedError,
    RateLimitedError,
)

_BUGS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, NameError)
_MISTAKES = {
    "h11._util.LocalProtocolError",
    "http.client.InvalidURL",
    "urllib3.exceptions.HostChangedError",
    *(
        f"{package}.{name}"
        for package in ("httpx", "httpx2")
        for name in ("LocalProtocolError", "StreamError", "UnsupportedProtocol")
    ),
}
# Each is a ValueError, and is about the server.
_FROM_THE_SERVER = {"ssl.SSLError", "urllib3.exceptions.InvalidHeader"}
_CLOSED_BY_US = "anyio.ClosedResourceError"  # Inside httpx's error, if its client is closed.
# The methods of a connection that read an upload's source, in urllib3 and in `http.client`. To
# reach the socket, they call another of its methods.
_READERS = ("request", "_send_output", "_read_readable")


def error_types(module: dict[str, Any], prefix: str, refused: type, timed_out: type) -> Errors:
    """Make errors that are both ours and a client's, so that its callers' handlers catch them.

    They are put among the module's globals, where pickle finds them.
    """

    def both(name: str, ours: type, theirs: type) -> Any:
        kind = type(prefix + name, (ours, theirs), {"__module__": module["__name__"]})
        return module.setdefault(kind.__name__, kind)

    return Errors(
        both("RejectedError", CircuitOpenError, refused),
        both("BulkheadFullError", BulkheadFullError, refused),
        both("TimeoutError", CallTimeoutError, timed_out),
        both("ShedError", LoadShedError, refused),
        both("RateLimitedError", RateLimitedError, refused),
    )


def is_not_the_callers_mistake(error: Exception) -> bool:
    """A malformed URL, header, body or timeout says nothing about the host."""
    if any(not _FROM_THE_SERVER.isdisjoint(lineage(each)) for each in (error, *error.args)):
        return True
    if any(_CLOSED_BY_US in lineage(each) for each in wrapped_errors(error)):
        return False
    return _MISTAKES.isdisjoint(lineage(error)) and not isinstance(error, _BUGS)


def last_status(error: BaseException) -> int | None:
    """Return the status that used up urllib3's retries. Only its error's message has it."""
    root = wrapped_errors(error)[-1]
    is_about_a_status = "urllib3.exceptions.ResponseError" in lineage(root)
    found = is_about_a_status and re.search(r"\b\d{3}\b", str(root))
    return int(found[0]) if found else None


def routes(error: BaseException) -> Iterator[list[tuple[object, str]]]:
    """Give the methods that the error, and each that it wraps, passed through: `self` and a name.

    This tells an error of an upload's source, such as a file or another download, from its host's.
    Both may be of any type, and the source itself is never wrapped.
    """
    for each in wrapped_errors(error):
        # Our caller is no method, and must be left out: its locals would tie the error in a cycle.
        frames = [frame for frame, _ in walk_tb(each.__traceback__)]
        methods = [frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",)]
        yield [(frame.f_locals.get("self"), frame.f_code.co_name) for frame in methods]


def broke_in_source(error: BaseException) -> bool:
    """Judge the error of a client that sends through `http.client`."""
    for route in routes(error):
        steps = [step for step in route if "http.client.HTTPConnection" in lineage(step[0])]
        names = [name for connection, name in steps if connection is steps[0][0]]
        if names and names[-1] in _READERS:
            return True
    return False
