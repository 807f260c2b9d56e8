"""`OUTGOING` for urllib3, and so for boto3. A request and urllib3's retries of it are one call."""

import io
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import urllib3
from urllib3 import HTTPConnectionPool, HTTPResponse, exceptions
from urllib3.connection import HTTPConnection, HTTPSConnection

from cb_core.outgoing import Function
from cb_core.outgoing.body import Body, TimeLimit, connecting, current_limit, patch, watch_reads
from cb_core.outgoing.errors import error_types
from cb_core.outgoing.hooks import Hook, hook_library, protecting
from cb_core.outgoing.protection import as_pair
from cb_core.outgoing.request import Contents, Reply, Request, clean_host, default_port, origin_of


@cache  # Once.
def obey_limits() -> None:
    """Cover the waits that urllib3 does not leave to `http.client`."""
    patch(HTTPConnection, "connect", connecting)
    patch(HTTPSConnection, "connect", connecting)
    patch(urllib3.HTTPConnectionPool, "_get_conn", _waiting)


def _waiting(method: Function) -> Function:
    def get_connection(self: Any, timeout: float | None = None) -> Any:
        if (limit := current_limit.get()) is None:
            return method(self, timeout)
        # It must not raise yet: urllib3 would put back a connection that it never took.
        left = max(limit.remaining, 0)
        limit.pause()
        try:
            return method(self, left if timeout is None else min(timeout, left))
        finally:
            limit.resume()

    return get_connection


def failed_to_connect(error: object) -> bool:
    """Take urllib3's error for one try."""
    if isinstance(error, exceptions.MaxRetryError):
        error = error.reason
    if isinstance(error, exceptions.ProxyError):
        error = error.original_error
    # A refused connection and a failed DNS lookup are subclasses of it.
    return isinstance(error, exceptions.ConnectTimeoutError)


# Those of `urlopen` after the method and the URL.
_POSITIONAL = (
    *("body", "headers", "retries", "redirect", "assert_same_host", "timeout", "pool_timeout"),
    *("release_conn", "chunked", "body_pos", "preload_content", "decode_content"),
)


class _Refused(exceptions.MaxRetryError, exceptions.NewConnectionError):
    """urllib3 raises the first for a host that is down, or the second if retries are off."""

    pool = url = conn = reason = None  # type: ignore[assignment]

    def __init__(self) -> None:
        pass


class _TimedOut(exceptions.ReadTimeoutError):
    def __init__(self) -> None:
        self.pool = self.url = None  # type: ignore[assignment]


class Urllib3Call(NamedTuple):
    """What a fallback is given, since urllib3 has no object for a request."""

    method: str
    url: str


class Urllib3Request(Request):
    errors = error_types(globals(), "Urllib3", _Refused, _TimedOut)
    response_type = urllib3.BaseHTTPResponse
    broken = exceptions.ProtocolError

    def __init__(
        self, send: Function, pool: Any, method: str, url: str, *more: Any, **named: Any
    ) -> None:
        self._send, self._pool = send, pool
        self._args, self._kwargs = (method, url, *more), named
        self._named = dict(zip(_POSITIONAL, more, strict=False), **named) if more else named
        self.method, self.is_streamed = method.upper(), not self._named.get("preload_content", True)
        # With a whole URL, the pool may be a proxy's.
        is_whole = url[:1] != "/" and "://" in url
        self.origin = origin_of(url) if is_whole else (pool.scheme, pool.host, pool.port)

    @property
    def native(self) -> Urllib3Call:
        return Urllib3Call(self.method, self.url)

    @property
    def url(self) -> str:
        url, pool = str(self._args[1]), self._pool
        if isinstance(self.origin, str):
            return url
        port = pool.port or default_port(pool.scheme)
        return f"{pool.scheme}://{clean_host(pool.host)}:{port}/{url.removeprefix('/')}"

    @property
    def headers(self) -> Any:
        headers = self._named.get("headers")
        return self._pool.headers if headers is None else headers

    def send(self, limit: TimeLimit | None) -> Any:
        wants_default = self.default_timeout and "timeout" not in self._named
        if wants_default and not isinstance(self._pool.timeout.connect_timeout, int | float):
            connect, read = as_pair(self.default_timeout)
            self._kwargs = {**self._kwargs, "timeout": urllib3.Timeout(connect=connect, read=read)}
        if limit:
            obey_limits()
        return self._send(*self._args, **self._kwargs)

    def read_timeout(self) -> float | None:
        own = self._named.get("timeout", urllib3.Timeout.DEFAULT_TIMEOUT)
        if own is not urllib3.Timeout.DEFAULT_TIMEOUT:
            return as_pair(own)[1]
        return as_pair(self._pool.timeout)[1] or as_pair(self.default_timeout)[1]

    def watch(self, response: Any, body: Body) -> None:
        watch_reads(response, HTTPResponse, body)

    def read(self, response: Any, limit: TimeLimit | None) -> Any:
        return response  # It is asked only after `preload_content` has done it.

    def close(self, response: Any) -> None:
        response.close()
        response.release_conn()

    def can_resend(self) -> bool:
        return isinstance(self._named.get("body"), bytes | str | None)

    def never_left(self, error: BaseException) -> bool:
        retries = self._named.get("retries")
        retries = self._pool.retries if retries is None else retries
        # The error is that of the last try, and an earlier one may have been sent.
        limits = [getattr(retries, kind, retries) for kind in ("total", "read", "status", "other")]
        redirects = self._named.get("redirect", True)
        is_only_try = limits[0] == 0 or (limits[1:] == [0, 0, 0] and not redirects)
        return is_only_try and failed_to_connect(error)

    def contents(self) -> Contents:
        credentials = (self.certificate_of(self._pool), self._named.get("decode_content", True))
        return Contents(self.headers.items(), self._named.get("body"), credentials)

    def keep(self, whole: Any) -> Reply:
        return Reply(whole.status, whole.reason, whole.headers, None, whole.data)

    def restore(self, reply: Reply) -> HTTPResponse:
        return HTTPResponse(
            io.BytesIO(reply.content),
            reply.headers,
            reply.status,
            reason=reply.reason,
            decode_content=False,
            enforce_content_length=False,
        )


def hooks(library: ModuleType) -> list[Hook]:
    return [Hook(HTTPConnectionPool, "urlopen", protecting(Urllib3Request, is_lowest=True))]


hook_library(urllib3)
