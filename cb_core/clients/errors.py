"""The exceptions that a client is given, and how its own are judged and described."""

from typing import Any

from cb_core.circuit.libraries import lineage
from cb_core.errors import BulkheadFullError, CallTimeoutError, CircuitOpenError, LoadShedError
from cb_core.runtime.options import Errors

# Besides a ValueError or a TypeError.
_MISTAKES = {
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
    )


def is_not_the_callers_mistake(error: Exception) -> bool:
    """A malformed URL, header, body or timeout says nothing about the host."""
    if any(not _FROM_THE_SERVER.isdisjoint(lineage(each)) for each in (error, *error.args)):
        return True
    return _MISTAKES.isdisjoint(lineage(error)) and not isinstance(error, ValueError | TypeError)


def describe(error: BaseException) -> str:
    """Name an error and its root cause. Their messages have the URL's path and query in them."""
    chain = [error]
    for outer in chain:  # It grows by one cause at a time.
        inner = [outer.__cause__, getattr(outer, "reason", None), *outer.args]
        chain += [e for e in inner if isinstance(e, BaseException) and e not in chain][:1]
    root = chain[-1]
    return type(error).__name__ + ("" if root is error else f" ({type(root).__name__})")
