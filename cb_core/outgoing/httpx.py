"""`OUTGOING` and `wrap` for httpx and httpx2. They share no class, and either may be missing."""

from collections.abc import AsyncGenerator, Callable, Iterator
from copy import copy
from functools import cache, partial
from importlib import import_module
from math import inf
from typing import Any, ClassVar, NamedTuple
from weakref import ref

from cb_core.calls.options import Errors
from cb_core.errors import ConfigError
from cb_core.fleet.sync import flushed
from cb_core.outgoing.body import Body, TimeLimit
from cb_core.outgoing.errors import error_types, routes
from cb_core.outgoing.hooks import Hook, protecting
from cb_core.outgoing.protection import Protection, as_pair
from cb_core.outgoing.request import Contents, Reply, Request
from cb_core.util import event_loops
from cb_core.util.event_loops import AWAITING


class _BaseStream:
    """Watches a body as it is read, at the stream that a transport hands its client."""

    def __init__(self, response: Any, body: Body) -> None:
        self._stream, self._body = response.stream, body
        self._response = ref(response)  # A cycle would keep an abandoned response's socket open.
        self._decoder: Any = None

    def _watch_decoder(self) -> None:
        """See a corrupt body, which the client finds above the stream.

        The client has just chosen its decoder, unless this read is raw. No public name gives it.
        """
        decoder = getattr(self._response(), "_decoder", None)
        if decoder is not None and type(decoder).__name__ != "IdentityDecoder":
            self._decoder, decoder.decode = decoder, partial(_decode, decoder.decode, self._body)

    def _end(self) -> None:
        """Call this before closing, which may be cancelled, or break another task's read."""
        if self._decoder is not None:
            vars(self._decoder).pop("decode", None)
        self._body.end()


def _decode(decode: Callable[[bytes], Any], body: Body, data: bytes) -> Any:
    decoded = body.read(decode, data)
    if isinstance(decoded, bytes):
        return decoded
    return iter(partial(body.read, next, iter(decoded), None), None)  # httpx2 decodes lazily.


class Stream(_BaseStream):
    def __iter__(self) -> Iterator[bytes]:
        self._watch_decoder()
        body = self._body
        body.begin_wait()
        try:
            for chunk in self._stream:
                body.end_wait()
                yield chunk
                body.begin_wait()
                if body.limit:
                    body.limit.left()  # It raises if the time is up.
        except GeneratorExit:
            body.leave()
            raise
        except BaseException as error:
            body.broke(error)
            raise

    def close(self) -> None:
        try:
            self._end()
        finally:
            self._stream.close()


class AsyncStream(_BaseStream):
    def __aiter__(self) -> AsyncGenerator[bytes, None]:
        self._watch_decoder()
        return _Chunks(aiter(self._stream), self._body)

    async def aclose(self) -> None:
        try:
            self._end()
        finally:
            await self._stream.aclose()
        if not self._body.permit.fast_path:  # Only the general path has outcomes to flush.
            await flushed(AWAITING)


class _Chunks(AsyncGenerator[bytes, None]):
    """httpx2 closes a generator when its reader leaves, so this has a generator's methods.

    It is not a native one, which the event loop would finalize in a race with the one inside it.
    """

    def __init__(self, chunks: Any, body: Body) -> None:
        self._chunks, self._body = chunks, body

    async def __anext__(self) -> Any:
        body = self._body
        body.begin_wait()
        try:
            if body.limit is None:
                return await anext(self._chunks)
            async with event_loops.timeout(body.limit.left()):
                return await anext(self._chunks)
        except StopAsyncIteration:
            raise
        except BaseException as error:
            body.broke(error)
            raise
        finally:
            body.end_wait()

    def asend(self, value: None) -> Any:
        return self.__anext__()

    def athrow(self, *error: Any) -> Any:
        return self._chunks.athrow(*error)

    async def aclose(self) -> None:
        try:
            if isinstance(self._chunks, AsyncGenerator):
                await self._chunks.aclose()
        except BaseException:  # It was cancelled, so the client will not close the stream.
            self._body.leave()
            raise


class Package(NamedTuple):
    """httpx or httpx2, with the classes of our own that it needs."""

    module: Any
    errors: Errors
    stream: type  # Each client insists on streams of its own package.
    async_stream: type


@cache
def package_of(request_type: type) -> Package:
    names = (kind.__module__.partition(".")[0] for kind in request_type.__mro__)
    return _package(next(name for name in names if name in ("httpx", "httpx2")))


@cache
def _package(name: str) -> Package:
    module = import_module(name)

    def without_message(base: Any) -> type:
        return type(base.__name__, (base,), {"__init__": lambda self: base.__init__(self, "")})

    bases = map(without_message, (module.ConnectError, module.ReadTimeout))
    return Package(
        module,
        error_types(globals(), name.capitalize(), *bases),
        type("WatchedStream", (Stream, module.SyncByteStream), {}),
        type("WatchedAsyncStream", (AsyncStream, module.AsyncByteStream), {}),
    )


def __getattr__(name: str) -> Any:
    """Make an error's class for a process that has been sent one in a pickle."""
    if name.startswith("Httpx"):
        _package("httpx2" if name.startswith("Httpx2") else "httpx")
    if name in globals():
        return globals()[name]
    raise AttributeError(name)


# Of a time limit, for the wait for a connection. It ends first, so that it is known as our own.
_POOL_SHARE = 0.9
_ENCODING = ("content-encoding", "content-length", "transfer-encoding")


class HttpxRequest(Request):
    status_field = "status_code"
    needs_thread = True

    def __init__(self, send: Callable[[Any], Any], transport: object, request: Any) -> None:
        self._package = package = package_of(request.__class__)
        self._send, self._transport, self.errors = send, transport, package.errors
        self.response_type, self.broken = package.module.Response, package.module.NetworkError
        self.native, self.method, url = request, request.method, request.url
        self.origin = (url.scheme, url.raw_host, url.port)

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

    def watch(self, response: Any, body: Body) -> None:
        if response.is_closed or response.status_code == 101:
            body.end()
        elif self.is_async:
            response.stream = self._package.async_stream(response, body)
        else:
            self._shorten_reads(body.limit)
            response.stream = self._package.stream(response, body)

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

    def is_excused(self, error: BaseException) -> bool:
        source = self.native.stream
        return any(owner is source for route in routes(error) for owner, _ in route)

    def can_resend(self) -> bool:
        return isinstance(self.native.stream, self._package.module.ByteStream)

    def never_left(self, error: BaseException) -> bool:
        module = self._package.module
        is_plain = type(self._transport) in (module.HTTPTransport, module.AsyncHTTPTransport)
        kinds = (module.ConnectError, module.ConnectTimeout, module.PoolTimeout)
        return is_plain and isinstance(error, kinds)

    def contents(self) -> Contents:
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


def hooks(library: Any) -> list[Hook]:
    return [
        Hook(library.HTTPTransport, "handle_request", protecting(HttpxRequest)),
        Hook(library.AsyncHTTPTransport, "handle_async_request", protecting(AsyncHttpxRequest)),
    ]


class _Transport(NamedTuple):
    """Serves one request. The client itself opens and closes the real transport."""

    chosen: Any
    protection: Protection

    def handle_request(self, request: Any) -> Any:
        chosen = self.chosen
        return self.protection.send(HttpxRequest(chosen.handle_request, chosen, request))

    def handle_async_request(self, request: Any) -> Any:
        chosen = self.chosen
        return self.protection.send_async(
            AsyncHttpxRequest(chosen.handle_async_request, chosen, request)
        )


class WrappedMethod:
    # It is private, but nothing public sees the choice among a client's mounts and proxies.
    name = "_transport_for_url"
    defaults: ClassVar[dict[str, Any]] = {"default_timeout": None}

    def __init__(self, client: Any, protection: Protection) -> None:
        if not hasattr(client, self.name):
            raise ConfigError("wrap cannot protect this version of httpx. Upgrade Breakerboard.")
        if not hasattr(client, "aclose"):
            protection.options.check_fallbacks_are_sync()
        # A cycle would keep an abandoned client's sockets open. But a copy may outlive the client.
        self._client, self._for_copies, self._protection = ref(client), copy(client), protection

    def __call__(self, url: Any) -> _Transport:
        client = self._client() or self._for_copies
        # The class's method is looked up each time, since a mock such as respx may replace it.
        return _Transport(type(client)._transport_for_url(client, url), self._protection)
