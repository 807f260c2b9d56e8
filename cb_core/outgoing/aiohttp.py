"""Translates `aiohttp`."""

import asyncio
import inspect
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar

import aiohttp
from aiohttp import ClientRequest, ClientResponse, ClientSession, StreamReader
from aiohttp.abc import AbstractStreamWriter
from aiohttp.base_protocol import BaseProtocol
from aiohttp.connector import Connection
from multidict import CIMultiDict, CIMultiDictProxy

from cb_core.calls.last_good.answers import lowered
from cb_core.errors import ConfigError
from cb_core.outgoing import Function
from cb_core.outgoing.body import Body
from cb_core.outgoing.errors import error_types
from cb_core.outgoing.hooks import Hook, in_force, note_fault, protecting
from cb_core.outgoing.protection import OPTIONS, Breakers, Name, Protection
from cb_core.outgoing.request import (
    IDEMPOTENT,
    READS,
    Contents,
    Reply,
    Request,
    passed_through,
    routes,
)
from cb_core.outgoing.time_limit import TimeLimit
from cb_core.util import values

# What has no public way in aiohttp. The clients' contract tests fail if a name here changes.

SENDING_METHOD = "_request"  # All of a session's public methods call it.


def middlewares_of(session: ClientSession) -> Any:
    return session._middlewares


def unchain(handler: Any) -> tuple[list[Any], Any]:
    """Return the middlewares that a handler would run, and the handler that then sends."""
    middlewares = []
    while getattr(handler, "__module__", None) == "aiohttp.client_middlewares":
        cells = zip(handler.__code__.co_freevars, handler.__closure__, strict=True)
        held = {name: cell.cell_contents for name, cell in cells}
        if held.keys() != {"mw", "next_h"}:
            break
        middlewares.append(held["mw"])
        handler = held["next_h"]
    return middlewares, handler


def has_timed_out(request: ClientRequest) -> bool:
    """Tell whether its total timeout has passed, which reaches a middleware as a cancellation."""
    return bool(getattr(request._timer, "_cancelled", False))


def call_of(request: ClientRequest) -> object:
    """Return what a request shares with its repeat and its redirects, and with no other."""
    return request._timer


def may_repeat(request: ClientRequest) -> bool:
    """Tell whether its session would repeat an idempotent request after a dropped connection."""
    return request.session._retry_connection and not getattr(request.body, "consumed", False)


def swap_timer(reader: StreamReader, timer: Any) -> Any:
    """Replace the context manager that a reader enters around each wait, and return the old one."""
    old, reader._timer = reader._timer, timer
    return old


def reader_of(content: bytes) -> StreamReader:
    loop = asyncio.get_running_loop()
    reader = StreamReader(BaseProtocol(loop), len(content) + 1, loop=loop)
    reader.feed_data(content)
    reader.feed_eof()
    return reader


def response_of(request: ClientRequest, reply: Reply) -> ClientResponse:
    known = {
        "request_info": request.request_info,
        "traces": [],
        "loop": request.loop,
        "session": request.session,
        "stream_writer": SimpleNamespace(output_size=0),
    }
    names = list(inspect.signature(ClientResponse).parameters)[2:]
    arguments: dict[str, Any] = {name: known.get(name) for name in names}
    response = ClientResponse(request.method, request.url, **arguments)
    response.status, response.reason, response.version = *reply[:2], request.version
    response._headers = CIMultiDictProxy(CIMultiDict(reply.headers))
    response._raw_headers = tuple(
        (key.encode(), value.encode(errors="surrogateescape"))
        for key, value in reply.headers.items()
    )
    response.content = reader_of(reply.content)
    return response


# A request of aiohttp, on its way through a session's middlewares.

Handler = Callable[[ClientRequest], Awaitable[ClientResponse]]

# The latest calls that aiohttp has repeated. It does so once, and does not tell its middlewares.
_repeated: deque[object] = deque(maxlen=1000)


class AiohttpRequest(Request):
    errors = error_types(
        globals(), "Aiohttp", aiohttp.ClientConnectionError, aiohttp.ServerTimeoutError
    )
    response_type = ClientResponse
    is_async = True

    def __init__(self, handler: Handler, _: object, request: ClientRequest) -> None:
        self._handler, self.native, self.method, url = handler, request, request.method, request.url
        self.origin, self._payload = (url.raw_host, url.port), request.body
        if self.method not in READS:
            self.follows_a_write = call_of(request) in _repeated

    @property
    def url(self) -> str:
        return str(self.native.url)

    def send(self, limit: TimeLimit | None) -> Awaitable[ClientResponse]:
        return self._handler(self.native)

    def has_timed_out(self) -> bool:
        is_cancelled = isinstance(sys.exception(), asyncio.CancelledError)
        return is_cancelled and has_timed_out(self.native)

    def is_own_doing(self, error: BaseException) -> bool:
        # Its payload both reads the source and hands the bytes to a writer.
        return self.native.session.closed or any(
            passed_through(route, self._payload)
            and not any(isinstance(step.owner, AbstractStreamWriter) for step in route)
            for route in routes(error)
        )

    def will_be_repeated(self, error: BaseException) -> bool:
        is_drop = isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError)
        if not is_drop or self.never_left(error) or self.method not in IDEMPOTENT:
            return False
        call = call_of(self.native)
        if self.follows_a_write or call in _repeated or not may_repeat(self.native):
            return False
        _repeated.append(call)
        return True

    def watch(self, response: ClientResponse, body: Body) -> ClientResponse:
        reader = response.content
        if reader.is_eof() or (connection := response.connection) is None or response.status == 101:
            _count(reader, body)
        else:
            _Waits(reader, body).last_as_long_as(connection)
        return response

    async def read(self, response: ClientResponse, limit: TimeLimit | None) -> ClientResponse:
        try:
            self._content = await response.content.read()
        except BaseException:
            response.close()
            raise
        response.content = reader_of(self._content)
        return response

    def broken(self, message: str) -> Exception:
        return aiohttp.ClientConnectionError(message)

    def can_resend(self) -> bool:
        return isinstance(self.native.body, bytes | aiohttp.BytesPayload)

    def never_left(self, error: BaseException) -> bool:
        return isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)

    def contents(self) -> Contents | None:
        request = self.native
        ssl = None if isinstance(request.ssl, bool) else self.certificate_of(request.ssl)
        connector = request.session.connector
        for_proxy = lowered((request.proxy_headers or {}).items())  # The connector adds Host.
        account = frozenset(pair for pair in for_proxy if pair[0] != "host")
        proxy = (str(request.proxy), repr(request.proxy_auth), account)
        socket = getattr(connector, "path", None)  # Behind a Unix socket, the host says nothing.
        credentials = (self.certificate_of(connector), ssl, proxy, socket)
        return None if request.body else Contents(request.headers.items(), b"", credentials)

    def keep(self, whole: ClientResponse) -> Reply:
        headers = {str(key): value for key, value in whole.headers.items()}
        return Reply(whole.status, whole.reason or "", headers, None, self._content)

    def restore(self, reply: Reply) -> ClientResponse:
        return response_of(self.native, reply)


class _Waits:
    """Entered around each of a reader's waits, in place of the timer of aiohttp's own timeout."""

    def __init__(self, reader: StreamReader, body: Body) -> None:
        self._reader, self._body = reader, body
        self._timer = swap_timer(reader, self)
        self._alarm: asyncio.TimerHandle | None = None

    def assert_timeout(self) -> None:
        self._timer.assert_timeout()

    def __enter__(self) -> None:
        try:
            self._timer.__enter__()
        except TimeoutError as error:
            self._body.broke(error)
            raise
        self._body.begin_wait()
        if limit := self._body.limit:
            self._alarm = asyncio.get_running_loop().call_later(limit.remaining, self._cut, limit)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._body.end_wait()
        try:
            self._timer.__exit__(kind, error, traceback)
        except TimeoutError as timeout:  # The timer turns its own cancellation into this.
            self._body.broke(timeout)
            raise
        if error is not None:
            self._body.broke(error)

    def _cut(self, limit: TimeLimit) -> None:
        if not (self._reader.is_eof() or self._reader.exception()):
            self._reader.set_exception(self._body.timed_out(limit))

    def last_as_long_as(self, connection: Connection) -> None:
        """End when it is released or closed. An unread response does not release it."""
        closed = None if connection.protocol is None else connection.protocol.closed

        def end(_: object = None) -> None:
            if closed:
                closed.remove_done_callback(end)
            swap_timer(self._reader, self._timer)
            _count(self._reader, self._body)

        connection.add_callback(end)
        if closed:
            closed.add_done_callback(end)
            closed.remove_done_callback(_take_error)  # One is enough for all of its requests.
            closed.add_done_callback(_take_error)


def _take_error(closed: asyncio.Future[None]) -> None:
    """Or asyncio would log it as never retrieved. aiohttp makes this future only if asked."""
    if not closed.cancelled():
        closed.exception()


def _count(reader: StreamReader, body: Body) -> None:
    """The body has arrived, has broken, or was left. Only a broken one has a more exact error."""
    error = reader.exception()
    if error is not None and type(error) is not aiohttp.ClientConnectionError:
        body.permit.raised(error)
    body.end()


# `OUTGOING` for aiohttp: every request gets one more middleware, after its own.

_send = protecting(AiohttpRequest)


def outgoing_middleware(request: ClientRequest, handler: Handler) -> Any:
    return _send(handler, None, (request,), {})


def _request(send: Function, session: ClientSession, args: Any, kwargs: Any) -> Any:
    try:
        if in_force:
            own = kwargs.get("middlewares")  # They replace the session's.
            own = middlewares_of(session) if own is None else own
            kwargs = {**kwargs, "middlewares": (*(own or ()), outgoing_middleware)}
    except Exception as error:
        note_fault(error)
    return send(*args, **kwargs)


def hooks(library: ModuleType) -> list[Hook]:
    if "middlewares" not in inspect.signature(ClientSession).parameters:
        raise TypeError("it has no middlewares, which came with 3.12")
    return [Hook(ClientSession, SENDING_METHOD, _request)]


# The middleware for a `ClientSession`.


class BreakerClientMiddleware:
    def __init__(
        self, breakers: Breakers, name: Name, group: str | None, options: dict[str, Any]
    ) -> None:
        options = values.known_keys(options, OPTIONS, "option")
        self._protection = Protection(breakers, name, group, options)
        self._protection.declare(breakers)

    def __call__(self, request: ClientRequest, handler: Handler) -> Awaitable[ClientResponse]:
        if not self._protection.options.last_good:
            return self._send(request, handler)
        # A later middleware may add credentials, which must be in the key even if the breaker
        # refuses the request. So it runs first. OUTGOING's stays last, and steps aside.
        later, handler = unchain(handler)
        place = later.index(outgoing_middleware) if outgoing_middleware in later else len(later)
        later.insert(place, self._send)
        for middleware in reversed(later):
            handler = partial(_run, middleware, handler)
        return handler(request)

    def _send(self, request: ClientRequest, handler: Handler) -> Awaitable[ClientResponse]:
        return self._protection.send_async(AiohttpRequest(handler, None, request))


async def _run(middleware: Any, handler: Handler, request: ClientRequest) -> ClientResponse:
    response: ClientResponse = await middleware(request, handler)
    return response


# `wrap` for aiohttp: each of a session's requests gets one more middleware, after its own.


class WrappedMethod:
    name = SENDING_METHOD
    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, session: ClientSession, protection: Protection) -> None:
        middlewares = middlewares_of(session) or ()
        if any(isinstance(each, BreakerClientMiddleware) for each in middlewares):
            raise ConfigError(
                "This session has a breaker's middleware. Use that or wrap, not both."
            )
        self._session, self._protection = session, protection

    def __call__(self, *args: Any, middlewares: Any = None, **kwargs: Any) -> Any:
        session = self._session
        own = middlewares_of(session) if middlewares is None else middlewares
        send = getattr(type(session), self.name)
        return send(session, *args, middlewares=(*(own or ()), self._middleware), **kwargs)

    def _middleware(self, request: ClientRequest, handler: Handler) -> Awaitable[ClientResponse]:
        return self._protection.send_async(AiohttpRequest(handler, None, request))
