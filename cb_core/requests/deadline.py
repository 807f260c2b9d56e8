"""Hold a whole exchange to a deadline, on the caller's own thread.

A timeout in `requests` is per read, so a server that drips bytes never meets it. Here each wait on
the socket gets only the time that is left. That takes a hand in urllib3's pools and connections,
which get a subclass that does nothing unless a deadline is in force.
"""

import http.client
import io
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import urllib3
from requests import PreparedRequest
from requests.adapters import BaseAdapter, HTTPAdapter

log = logging.getLogger("breakerboard")

_in_force: ContextVar["Deadline | None"] = ContextVar("breakerboard_deadline", default=None)


class Deadline:
    """By the real clock, as sockets' timeouts are."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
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
    def over(self, sender: BaseAdapter, request: PreparedRequest, **options: Any) -> Iterator[None]:
        """Be in force while `sender` sends. The response's body keeps it afterwards."""
        if not hasattr(HTTPAdapter, "get_connection_with_tls_context"):
            _warn_that_requests_is_too_old()
        elif isinstance(sender, HTTPAdapter):
            with suppress(Exception):  # What is wrong with the URL is for `send` to raise.
                _mix(_Pool, sender.get_connection_with_tls_context(request, **options))
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)


@cache  # Once.
def _warn_that_requests_is_too_old() -> None:
    log.warning(
        "With this version of requests, the adapter's timeout limits each read but not the whole "
        "request. Upgrade to requests 2.32.2 or newer."
    )


def _mix(mixin: type, instance: Any) -> None:
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(mixin, instance.__class__)


@cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})  # The name is in urllib3's messages.


class _Pool:
    def _get_conn(self, timeout: float | None = None) -> Any:
        deadline = _in_force.get()
        connection = super()._get_conn(deadline.left(timeout) if deadline else timeout)  # type: ignore[misc]
        if deadline and isinstance(connection, http.client.HTTPConnection):
            _mix(_Connection, connection)
        return connection


class _Connection:
    sock: Any
    timeout: Any

    def connect(self) -> None:
        if deadline := _in_force.get():
            self.timeout = deadline.left(self.timeout)
        super().connect()  # type: ignore[misc]

    def send(self, data: Any) -> None:
        if (deadline := _in_force.get()) and self.sock:
            self.sock.settimeout(deadline.left(self.timeout))
        super().send(data)  # type: ignore[misc]

    def response_class(self, sock: Any, *args: Any, **kwargs: Any) -> Any:
        response = super().response_class(sock, *args, **kwargs)  # type: ignore[misc]
        if deadline := _in_force.get():
            response.fp = io.BufferedReader(_Reader(response.fp.detach(), sock, deadline))
        return response


class _Reader(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, sock: Any, deadline: Deadline) -> None:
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
