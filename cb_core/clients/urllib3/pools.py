"""Hold urllib3's pools and connections to a time limit."""

from functools import cache
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from cb_core.clients.patching import Function, patch
from cb_core.clients.time_limit import TimeLimit, connecting, current


def clip(timeout: Any, limit: TimeLimit) -> Any:
    """Shorten a request's own `timeout`. One that is malformed stays so, to be refused."""
    if isinstance(timeout, urllib3.Timeout):
        clipped = timeout.clone()
        clipped.total = clip(timeout.total, limit)
        return clipped
    if isinstance(timeout, tuple):
        return tuple(clip(part, limit) for part in timeout)
    if timeout is None or (isinstance(timeout, int | float) and timeout > limit.seconds):
        return limit.seconds
    return timeout


@cache  # Once.
def obey_limits() -> None:
    """Cover the waits that urllib3 does not leave to `http.client`."""
    patch(HTTPConnection, "connect", connecting)
    patch(HTTPSConnection, "connect", connecting)
    patch(urllib3.HTTPConnectionPool, "_get_conn", _waiting)


def _waiting(method: Function) -> Function:
    def get_connection(self: Any, timeout: float | None = None) -> Any:
        if (limit := current.get()) is None:
            return method(self, timeout)
        # It must not raise yet: urllib3 would put back a connection that it never took.
        left = max(limit.remaining, 0)
        limit.pause()
        try:
            return method(self, left if timeout is None else min(timeout, left))
        finally:
            limit.resume()

    return get_connection
