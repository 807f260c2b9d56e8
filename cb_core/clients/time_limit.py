"""The limit on a request's total time, and how `http.client` is held to it without a thread.

A client's own timeout is per read, so a server that drips bytes never meets it. Here each wait on
the socket gets only the time that is left.
"""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from http.client import HTTPConnection
from typing import Any

from cb_core.errors import CallTimeoutError

current: ContextVar["TimeLimit | None"] = ContextVar("breakerboard_time_limit", default=None)


class TimeLimit:
    """When a request's waits must end. Like them, it uses the real clock."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.pool_wait = 0.0  # Of those, the seconds spent waiting for a free connection.
        self._at = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return self._at - time.monotonic()

    def explains(self, error: BaseException) -> bool:
        """Tell whether a client raised this because the time is up."""
        has_passed = self.remaining <= 0.001  # A socket may round its timeout down.
        is_clients = isinstance(error, Exception) and not isinstance(error, CallTimeoutError)
        return has_passed and is_clients

    def left(self, own: object = None) -> float:
        """Return how long one wait may take, within its own limit if it has one."""
        left = self.remaining
        if left <= 0:
            raise TimeoutError("the time is up")
        return min(left, own) if isinstance(own, int | float) else left

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Hold a `LimitedConnection` to it meanwhile, and afterwards that connection's response."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)


@cache
def limited(base: type) -> type:
    """Return the subclass of a connection class that keeps to the current limit."""
    if issubclass(base, LimitedConnection) or not issubclass(base, HTTPConnection):
        return base
    return type(base.__name__, (LimitedConnection, base), {})  # The name is in urllib3's messages.


class LimitedConnection:
    sock: Any
    timeout: Any

    def connect(self) -> None:
        if limit := current.get():
            self.timeout = limit.left(self.timeout)
        super().connect()  # type: ignore[misc]

    def send(self, data: Any) -> None:
        if (limit := current.get()) and self.sock:
            self.sock.settimeout(limit.left(self.timeout))
        super().send(data)  # type: ignore[misc]

    def response_class(self, sock: Any, *args: Any, **kwargs: Any) -> Any:
        return limited_response(super().response_class, sock, *args, **kwargs)  # type: ignore[misc]


def limited_response(response_class: Any, sock: Any, *args: Any, **kwargs: Any) -> Any:
    response = response_class(sock, *args, **kwargs)
    if limit := current.get():
        response.fp = io.BufferedReader(_Reader(response.fp.detach(), sock, limit))
    return response


class _Reader(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, sock: Any, limit: TimeLimit) -> None:
        self._raw = raw
        self._socket = sock
        self._limit = limit
        self._own_timeout = sock.gettimeout()

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._raw.fileno()

    def readinto(self, buffer: Any) -> int | None:
        self._socket.settimeout(self._limit.left(self._own_timeout))
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()
