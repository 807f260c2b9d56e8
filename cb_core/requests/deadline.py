"""Limit the total time of a request, on the caller's own thread.

A timeout in `requests` is per read, so a server that drips bytes never meets it. Here each wait on
the socket gets only the time that is left. A pool is adapted for that at its first request with a
deadline, through its `ConnectionCls` and its queue of connections.
"""

import io
import logging
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from http.client import HTTPConnection
from typing import Any

import urllib3
from requests import PreparedRequest
from requests.adapters import BaseAdapter, HTTPAdapter

log = logging.getLogger("breakerboard")

_current: ContextVar["SocketDeadline | None"] = ContextVar("breakerboard_deadline", default=None)


class SocketDeadline:
    """When a request's waits on its socket must end. Like them, it uses the real clock."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.pool_wait = 0.0  # Of those, the seconds spent waiting for a free connection.
        self._at = time.monotonic() + seconds

    def has_passed(self) -> bool:
        return time.monotonic() >= self._at - 0.001  # A socket may round its timeout down.

    def left(self, limit: object = None) -> float:
        """Return how long one wait may take, within its own limit if it has one."""
        left = self._at - time.monotonic()
        if left <= 0:
            raise TimeoutError("the deadline has passed")
        return min(left, limit) if isinstance(limit, int | float) else left

    def clip(self, timeout: Any) -> Any:
        """Shorten the `timeout` of `send`. One that is malformed stays so, for `send` to refuse."""
        if isinstance(timeout, urllib3.Timeout):
            clipped = timeout.clone()
            clipped.total = self.clip(timeout.total)
            return clipped
        if isinstance(timeout, tuple):
            return tuple(map(self.clip, timeout))
        if timeout is None or (isinstance(timeout, int | float) and timeout > self.seconds):
            return self.seconds
        return timeout

    @contextmanager
    def applied(
        self, sender: BaseAdapter, request: PreparedRequest, **route: Any
    ) -> Iterator[None]:
        """Apply the deadline while `sender` sends, and afterwards to the response's body."""
        if not hasattr(HTTPAdapter, "get_connection_with_tls_context"):
            _warn_that_requests_is_too_old()
        elif isinstance(sender, HTTPAdapter):
            with suppress(Exception):  # What is wrong with the URL is for `send` to raise.
                _adapt(sender.get_connection_with_tls_context(request, **route))
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


@cache  # Once.
def _warn_that_requests_is_too_old() -> None:
    log.warning(
        "With this version of requests, the adapter's timeout limits each read but not the whole "
        "request. Upgrade to requests 2.32.2 or newer."
    )


def _adapt(pool: Any) -> None:
    if not isinstance(pool.pool, _Queue):
        pool.ConnectionCls = _with_deadline(pool.ConnectionCls)
        pool.pool = _Queue(pool)


@cache
def _with_deadline(base: type) -> type:
    if issubclass(base, _Connection) or not issubclass(base, HTTPConnection):
        return base
    return type(base.__name__, (_Connection, base), {})  # The name is in urllib3's messages.


class _Queue:
    """Wraps a pool's idle connections. The deadline limits the wait for one, and its use."""

    def __init__(self, pool: Any) -> None:
        self._queue = pool.pool
        self._pool = weakref.proxy(pool)  # A pool closes its sockets when it is freed.
        self._is_standard = type(pool).__module__.startswith("urllib3.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if (deadline := _current.get()) is None:
            return self._queue.get(block, timeout)
        began = time.monotonic()
        try:
            connection = self._queue.get(block, deadline.left(timeout))
        finally:
            deadline.pool_wait += time.monotonic() - began
        if not self._is_standard:
            # Other libraries' pools, such as those for Unix sockets, override this private method
            # and ignore `ConnectionCls`. Nothing public gives their connection before it is used.
            connection = connection or self._pool._new_conn()
        if isinstance(connection, _Connection) or not isinstance(connection, HTTPConnection):
            return connection
        if self._is_standard:
            connection.close()  # It was opened before the pool was adapted.
            return None  # The pool opens a new one.
        if not isinstance(connection.response_class, partial):
            vars(connection)["response_class"] = partial(_response, connection.response_class)
        return connection


class _Connection:
    sock: Any
    timeout: Any

    def connect(self) -> None:
        if deadline := _current.get():
            self.timeout = deadline.left(self.timeout)
        super().connect()  # type: ignore[misc]

    def send(self, data: Any) -> None:
        if (deadline := _current.get()) and self.sock:
            self.sock.settimeout(deadline.left(self.timeout))
        super().send(data)  # type: ignore[misc]

    def response_class(self, sock: Any, *args: Any, **kwargs: Any) -> Any:
        return _response(super().response_class, sock, *args, **kwargs)  # type: ignore[misc]


def _response(response_class: Any, sock: Any, *args: Any, **kwargs: Any) -> Any:
    response = response_class(sock, *args, **kwargs)
    if deadline := _current.get():
        response.fp = io.BufferedReader(_Reader(response.fp.detach(), sock, deadline))
    return response


class _Reader(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, sock: Any, deadline: SocketDeadline) -> None:
        self._raw = raw
        self._socket = sock
        self._deadline = deadline
        self._limit = sock.gettimeout()

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._raw.fileno()

    def readinto(self, buffer: Any) -> int | None:
        self._socket.settimeout(self._deadline.left(self._limit))
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()
