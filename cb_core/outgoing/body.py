"""The waits for a host: the limit on their total time, and a body that is read later.

A client's own timeout is per read, so a server that drips bytes never meets it. Here each wait on
a socket of `http.client` gets only the time that is left, which takes no thread.
"""

import socket
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, update_wrapper
from http.client import HTTPConnection, HTTPResponse, IncompleteRead
from typing import Any, TypeVar

from cb_core.calls.permit import CallPermit
from cb_core.errors import CallTimeoutError
from cb_core.outgoing import Function
from cb_core.util.logs import log_bug

T = TypeVar("T")

current_limit: ContextVar["TimeLimit | None"] = ContextVar("breakerboard_time_limit", default=None)
_BODY = "_breakerboard_body"  # The attribute of a watched response.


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

    def timed_out(self, permit: CallPermit) -> CallTimeoutError:
        return permit.timed_out(self.seconds, own_wait=self.own_wait)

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
        token = current_limit.set(self)
        try:
            yield
        finally:
            current_limit.reset(token)


class Body:
    """A body that breaks is a failure. One that ends, or that its reader leaves, is a success."""

    # Gives the error that the caller will get, so that `failures` can name its type.
    translate: Callable[[BaseException], BaseException] | None = None
    is_reading = False

    def __init__(self, permit: CallPermit, limit: TimeLimit | None) -> None:
        self.permit, self.limit, self.now = permit, limit, permit.state.context.now
        if limit:
            limit.pause()

    def begin_wait(self) -> None:
        """Note that its reader waits for the host. The time between waits is the reader's own."""
        self.permit.waiting_since = self.now()
        if self.limit:
            self.limit.resume()

    def end_wait(self) -> None:
        if self.permit.claim:
            self.permit.claim.note_data()
        if self.limit:
            self.limit.pause()

    def read(self, read: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self.is_reading = True
        self.begin_wait()
        try:
            return read(*args, **kwargs)
        except BaseException as error:
            self.broke(error)
            raise
        finally:
            self.is_reading = False
            self.end_wait()

    def broke(self, error: BaseException) -> None:
        """Count an error. If the time limit caused it, raise the timeout in its place."""
        if self.limit and self.limit.explains(error):
            raise self.limit.timed_out(self.permit) from error
        self.permit.raised(self.translate(error) if self.translate else error)

    def end(self) -> None:
        if not self.is_reading:  # Otherwise the read in progress decides.
            self.permit.success()

    def leave(self) -> None:
        """Its reader has closed or dropped it. The garbage collector may call this."""
        if self.permit.unsettled and not self.is_reading:
            self.permit.reader_left()

    __del__ = leave


def patch(owner: type, name: str, decorator: Callable[[Function], Function]) -> None:
    """Observe a client's responses or connections, which stay its own objects, of its own types.

    Nothing takes a patch off again, since a response may be read at any later time. So it must pass
    on, unchanged, every call that is not about a protected request.
    """
    method = getattr(owner, name)
    setattr(owner, name, update_wrapper(decorator(method), method))


# Hold `http.client` to the current limit.


@cache  # Once.
def _patch_http_client() -> None:
    patch(HTTPConnection, "connect", connecting)
    patch(HTTPConnection, "send", _sending)
    patch(HTTPResponse, "__init__", _responding)


def connecting(method: Function) -> Function:
    def connect(self: Any, *args: Any, **kwargs: Any) -> Any:
        if limit := current_limit.get():
            is_given = isinstance(self.timeout, int | float | None)
            self.timeout = limit.left(self.timeout if is_given else socket.getdefaulttimeout())
        return method(self, *args, **kwargs)

    return connect


def _sending(method: Function) -> Function:
    def send(self: Any, data: Any) -> Any:
        if limit := current_limit.get():
            return _within(limit, self.sock, method, self, data)
        return method(self, data)

    return send


def _responding(method: Function) -> Function:
    def initialize(self: Any, sock: Any, *args: Any, **kwargs: Any) -> None:
        method(self, sock, *args, **kwargs)
        limit = current_limit.get()
        if limit and type(raw := getattr(self.fp, "raw", None)) is socket.SocketIO:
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


# Watch a response of `http.client` or urllib3 as its owner reads it.


def watch_reads(response: Any, kind: type, body: Body) -> None:
    """`kind` is the client's class. A response of another is a mock's, and has ended."""
    if kind is HTTPResponse:  # Not a subclass, as vcrpy's is.
        has_body = type(response) is HTTPResponse and response.length != 0
    else:
        has_body = issubclass(type(response), kind) and response.length_remaining != 0
    if has_body and not response.isclosed():
        _patch_reads(kind)
        setattr(response, _BODY, body)
    else:
        body.end()


@cache  # Once.
def _patch_reads(kind: type) -> None:
    for decorator, names in (
        (_reading, {"read", "read1", "readinto", "readline", "peek"}),
        (_iterating, {"read_chunked"}),
        (_closing, {"close", "release_conn"}),
    ):
        for name in names & vars(kind).keys():  # Those that it inherits call these.
            patch(kind, name, decorator)


def _reading(method: Function) -> Function:
    def read(self: Any, *args: Any, **kwargs: Any) -> Any:
        body = getattr(self, _BODY, None)
        if body is None or body.is_reading:  # One way to read may call another.
            return method(self, *args, **kwargs)
        data = body.read(method, self, *args, **kwargs)
        _end_if_closed(self, body)
        return data

    return read


def _iterating(method: Function) -> Function:
    def iterate(self: Any, *args: Any, **kwargs: Any) -> Any:
        chunks, body = method(self, *args, **kwargs), getattr(self, _BODY, None)
        return chunks if body is None else _watched_chunks(self, body, chunks)

    return iterate


def _closing(method: Function) -> Function:
    def close(self: Any) -> Any:
        try:
            return method(self)
        finally:
            if body := getattr(self, _BODY, None):
                body.leave()

    return close


def _watched_chunks(response: Any, body: Body, chunks: Iterator[bytes]) -> Iterator[bytes]:
    while (chunk := body.read(next, chunks, None)) is not None:
        yield chunk
    _end_if_closed(response, body)


def _end_if_closed(response: Any, body: Body) -> None:
    try:
        if not (body.permit.unsettled and response.isclosed()):
            return
        # Read in parts, a cut body just ends early: in `http.client`, and in boto3's urllib3.
        if missing := getattr(response, "length", 0) or getattr(response, "length_remaining", 0):
            body.permit.raised(IncompleteRead(b"", missing))
        body.end()
    except Exception as error:
        log_bug("The request is not counted: ending its body", error)
