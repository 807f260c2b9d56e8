"""A request of `httpx` or `httpx2`, on its way to a transport."""

from collections.abc import Callable
from math import inf
from typing import Any

from cb_core.clients import uploads
from cb_core.clients.body import Body
from cb_core.clients.httpx.package import package_of
from cb_core.clients.protection import as_pair
from cb_core.clients.request import Contents, Reply, Request
from cb_core.clients.time_limit import TimeLimit

# Of a time limit, for the wait for a connection. It ends first, so that it is known as our own.
_POOL_SHARE = 0.9
_ENCODING = ("content-encoding", "content-length", "transfer-encoding")


class HttpxRequest(Request):
    status_field = "status_code"
    needs_thread = True

    def __init__(self, send: Callable[[Any], Any], transport: object, request: Any) -> None:
        self._package = package = package_of(request.__class__)
        self._send, self._transport, self.errors = send, transport, package.errors
        self.native, self.method, url = request, request.method, request.url
        self.origin, self.response_type = (
            (url.scheme, url.raw_host, url.port),
            package.module.Response,
        )

    @property
    def url(self) -> str:
        return str(self.native.url)

    def send(self, limit: TimeLimit | None) -> Any:
        request = self.native
        if not (limit or self.default_timeout):
            return self._send(request)
        connect, read = as_pair(self.default_timeout)
        own = request.extensions.get("timeout", {})
        defaults = {"connect": connect, "read": read, "write": read, "pool": connect}
        timeouts = {
            key: each if own.get(key) is None else own[key] for key, each in defaults.items()
        }
        if limit and not self.is_async:
            timeouts = {key: limit.left(each) for key, each in timeouts.items()}
        if limit:
            timeouts["pool"] = min(limit.left(timeouts["pool"]), _POOL_SHARE * limit.seconds)
        # The caller may send its request again, so a copy gets these. `copy` would drop the body.
        self._timeouts, twin = timeouts, object.__new__(type(request))
        vars(twin).update(vars(request), extensions={**request.extensions, "timeout": timeouts})
        return self._send(twin)

    def watch(self, response: Any, body: Body) -> Any:
        if response.is_closed or response.status_code == 101:
            body.end()
        elif self.is_async:
            response.stream = self._package.async_stream(response, body)
        else:
            if body.limit:
                self._shorten_reads(body.limit)
            response.stream = self._package.stream(response, body)
        return response

    def _shorten_reads(self, limit: TimeLimit | None) -> None:
        if limit:  # httpcore looks this up once more, as the body begins.
            self._timeouts["read"] = min(self._timeouts["read"] or inf, max(limit.remaining, 0.001))

    def read(self, response: Any, limit: TimeLimit | None) -> Any:
        if response.is_closed:
            return response
        self._shorten_reads(limit)
        try:
            # `left` raises when the time is up.
            raw = b"".join(chunk for chunk in response.stream if not limit or limit.left())
        finally:
            response.stream.close()
        return self._refill(response, raw)

    def _refill(self, response: Any, raw: bytes) -> Any:
        """Leave the response unread, as its client expects, and return a copy that is read."""
        module = self._package.module
        response.stream = module.ByteStream(raw)
        parts = {"headers": response.headers, "extensions": response.extensions}
        whole = module.Response(response.status_code, stream=response.stream, **parts)
        whole.request = self.native
        whole.read()
        return whole

    def read_timeout(self) -> float | None:
        own: float | None = self.native.extensions.get("timeout", {}).get("read")
        return own or as_pair(self.default_timeout)[1]

    def is_own_doing(self, error: BaseException) -> bool:
        source = self.native.stream
        return any(uploads.passed_through(route, source) for route in uploads.routes(error))

    def broken(self, message: str) -> Exception:
        error: Exception = self._package.module.NetworkError(message)
        return error

    def can_resend(self) -> bool:
        return isinstance(self.native.stream, self._package.module.ByteStream)

    def never_left(self, error: BaseException) -> bool:
        module = self._package.module
        is_plain = type(self._transport) in (module.HTTPTransport, module.AsyncHTTPTransport)
        kinds = (module.ConnectError, module.ConnectTimeout, module.PoolTimeout)
        return is_plain and isinstance(error, kinds)

    def contents(self) -> Contents | None:
        if not self.can_resend():
            return None
        headers, body = self.native.headers.multi_items(), b"".join(self.native.stream)
        is_plain = type(self._transport).__module__.partition(".")[0] in ("httpx", "httpx2")
        sender = None if is_plain else self._transport
        return Contents(headers, body, self.certificate_of(self._transport), sender)

    def keep(self, whole: Any) -> Reply:
        headers = {key: value for key, value in whole.headers.items() if key not in _ENCODING}
        return Reply(whole.status_code, whole.reason_phrase, headers, None, whole.content)

    def restore(self, reply: Reply) -> Any:
        module = self._package.module
        stream = module.ByteStream(reply.content)
        return module.Response(reply.status, headers=reply.headers, stream=stream)


class AsyncHttpxRequest(HttpxRequest):
    is_async = True
    needs_thread = False

    async def read(self, response: Any, limit: TimeLimit | None) -> Any:
        if response.is_closed:
            return response
        try:
            raw = b"".join([chunk async for chunk in response.stream])
        finally:
            await response.stream.aclose()
        return self._refill(response, raw)

    def close(self, response: Any) -> Any:
        return response.aclose()
