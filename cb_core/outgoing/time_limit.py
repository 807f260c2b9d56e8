"""The limit on a request's total time, and how `http.client` is held to it without a thread.

A client's own timeout is per read, so a server that drips bytes never meets it. Here each wait on
the socket gets only the time that is left.
"""

import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from cb_core.errors import CallTimeoutError
from cb_core.outgoing import Function, patch

current: ContextVar["TimeLimit | None"] = ContextVar("breakerboard_time_limit", default=None)


class TimeLimit:
    """When a request's waits must end. Like them, it uses the real clock."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.own_wait = 0.0  # Of those, the seconds that went on this program's pool or reader.
        self._at = time.monotonic() + seconds
        self._paused_at: float | None = None

    def pause(self) -> None:
        """Note that the host is not being waited for. The time still runs."""
        self._paused_at = time.monotonic()

    def resume(self) -> None:
        if self._paused_at is not None:
            self.own_wait += time.monotonic() - self._paused_at
        self._paused_at = None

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
        """Hold `http.client` to it meanwhile, and afterwards the responses that it has begun."""
        _patch_http_client()
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)


@cache  # Once.
def _patch_http_client() -> None:
    patch(HTTPConnection, "connect", connecting)
    patch(HTTPConnection, "send", _sending)
    patch(HTTPResponse, "__init__", _responding)


def connecting(method: Function) -> Function:
    def connect(self: Any, *args: Any, **kwargs: Any) -> Any:
        if limit := current.get():
            is_given = isinstance(self.timeout, int | float | None)
            self.timeout = limit.left(self.timeout if is_given else socket.getdefaulttimeout())
        return method(self, *args, **kwargs)

    return connect


def _sending(method: Function) -> Function:
    def send(self: Any, data: Any) -> Any:
        if limit := current.get():
            return _within(limit, self.sock, method, self, data)
        return method(self, data)

    return send


def _responding(method: Function) -> Function:
    def initialize(self: Any, sock: Any, *args: Any, **kwargs: Any) -> None:
        method(self, sock, *args, **kwargs)
        if (limit := current.get()) and type(raw := getattr(self.fp, "raw", 0)) is socket.SocketIO:
            # Every read of the socket goes through this. A cycle would keep the socket open.
            read = partial(_within, limit, sock, socket.SocketIO.readinto, weakref.proxy(raw))
            vars(raw)["readinto"] = read

    return initialize


def _within(limit: TimeLimit, sock: Any, wait: Function, *args: Any) -> Any:
    """Shorten the socket's timeout for one wait."""
    sock = getattr(sock, "socket", sock)  # pyOpenSSL's keeps the real one there.
    if not hasattr(sock, "gettimeout"):  # It has yet to connect, or is a mock.
        return wait(*args)
    own = sock.gettimeout()
    sock.settimeout(limit.left(own))
    try:
        return wait(*args)
    finally:
        with suppress(OSError):  # It has been closed.
            sock.settimeout(own)
