"""aiohttp: the middleware, and `OUTGOING` and `wrap`, which add one after a request's own.

Its private names are used where it has no public way. The contract tests fail if one changes.
"""

import asyncio
import inspect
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
from aiohttp.helpers import TimerNoop
from multidict import CIMultiDict, CIMultiDictProxy

from cb_core.calls.last_good.answers import READS, lowered
from cb_core.errors import ConfigError
from cb_core.outgoing import Function
from cb_core.outgoing.body import Body, TimeLimit
from cb_core.outgoing.errors import error_types, routes
from cb_core.outgoing.hooks import Hook, hook_library, in_force, note_fault, protecting
from cb_core.outgoing.protection import OPTIONS, Breakers, Name, Protection
from cb_core.outgoing.request import IDEMPOTENT, Contents, Reply, Request
from cb_core.util import values

Handler = Callable[[ClientRequest], Awaitable[ClientResponse]]

# The latest calls that aiohttp has repeated. It does so once, and does not tell its middlewares.
# A call is known by its timer, which only a request's repeat and redirects share.
_repeated: deque[object] = deque(maxlen=1000)


class AiohttpRequest(Request):
    errors = error_types(
        globals(), "Aiohttp", aiohttp.ClientConnectionError, aiohttp.ServerTimeoutError
    )
    response_type = ClientResponse
    broken = aiohttp.ClientConnectionError
    is_async = True

    def __init__(self, handler: Handler, _: object, request: ClientRequest) -> None:
        self._handler, self.native, self.method, url = handler, request, request.method, request.url
        self.origin, self._payload = (url.raw_host, url.port), request.body
        self.follows_a_write = self.method not in READS and request._timer in _repeated

    def send(self, limit: TimeLimit | None) -> Awaitable[ClientResponse]:
        return self._handler(self.native)

    def has_timeout(self) -> bool | None:
        """A middleware sees a request's `total`, but only its session's `sock_read`."""
        own, sessions = self.native._timer, self.native.session.timeout
        if not isinstance(own, TimerNoop):
            return True
        # The request has a timeout of its own, or else its session's total would be running.
        return None if sessions.total else bool(sessions.sock_read)

    def has_timed_out(self, error: BaseException) -> bool:
        """Its total timeout reaches a middleware as a cancellation."""
        is_cancelled = isinstance(error, asyncio.CancelledError)
        return is_cancelled and getattr(self.native._timer, "_cancelled", False)

    def is_excused(self, error: BaseException) -> bool:
        is_own_doing = self.native.session.closed or self._broke_in_source(error)
        return is_own_doing or self._will_be_repeated(error)

    def _broke_in_source(self, error: BaseException) -> bool:
        """Its payload both reads the source and hands the bytes to a writer."""
        return any(
            any(owner is self._payload for owner, _ in route)
            and not any(isinstance(owner, AbstractStreamWriter) for owner, _ in route)
            for route in routes(error)
        )

    def _will_be_repeated(self, error: BaseException) -> bool:
        """Tell whether aiohttp will hide a dropped connection, and send the request again."""
        is_drop = isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError)
        if not is_drop or self.never_left(error) or self.method not in IDEMPOTENT:
            return False
        request = self.native
        if not request.session._retry_connection or getattr(request.body, "consumed", False):
            return False
        if self.follows_a_write or request._timer in _repeated:
            return False
        _repeated.append(request._timer)
        return True

    def watch(self, response: ClientResponse, body: Body) -> None:
        reader = response.content
        if reader.is_eof() or (connection := response.connection) is None or response.status == 101:
            _count(reader, body)
        else:
            _Waits(reader, body).last_as_long_as(connection)

    async def read(self, response: ClientResponse, limit: TimeLimit | None) -> ClientResponse:
        try:
            self._content = await response.content.read()
        except BaseException:
            response.close()
            raise
        response.content = _reader_of(self._content)
        return response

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
        request = self.native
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
        response.content = _reader_of(reply.content)
        return response


def _reader_of(content: bytes) -> StreamReader:
    loop = asyncio.get_running_loop()
    reader = StreamReader(BaseProtocol(loop), len(content) + 1, loop=loop)
    reader.feed_data(content)
    reader.feed_eof()
    return reader


class _Waits:
    """Entered around each of a reader's waits, in place of the timer of aiohttp's own timeout."""

    def __init__(self, reader: StreamReader, body: Body) -> None:
        self._reader, self._body = reader, body
        self._timer: Any = reader._timer
        reader._timer = self  # type: ignore[assignment]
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
            self._reader.set_exception(limit.timed_out(self._body.permit))

    def last_as_long_as(self, connection: Connection) -> None:
        """End when it is released or closed. An unread response does not release it."""
        closed = None if connection.protocol is None else connection.protocol.closed

        def end(_: object = None) -> None:
            if closed:
                closed.remove_done_callback(end)
            self._reader._timer = self._timer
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


_matching = protecting(AiohttpRequest)


def _by_pattern(request: ClientRequest, handler: Handler) -> Any:
    return _matching(handler, None, (request,), {})


def _with_middleware(middleware: Function, session: ClientSession, kwargs: Any) -> dict[str, Any]:
    own = kwargs.get("middlewares")  # They replace the session's.
    own = session._middlewares if own is None else own
    return {**kwargs, "middlewares": (*(own or ()), middleware)}


def _request(send: Function, session: ClientSession, args: Any, kwargs: Any) -> Any:
    try:
        if in_force:
            kwargs = _with_middleware(_by_pattern, session, kwargs)
    except Exception as error:
        note_fault(error)
    return send(*args, **kwargs)


def hooks(library: ModuleType) -> list[Hook]:
    return [Hook(ClientSession, WrappedMethod.name, _request)]


def _protect(protection: Protection, request: ClientRequest, handler: Handler) -> Any:
    return protection.send_async(AiohttpRequest(handler, None, request))


class BreakerClientMiddleware:
    def __init__(
        self, breakers: Breakers, name: Name, group: str | None, options: dict[str, Any]
    ) -> None:
        options = values.known_keys(options, OPTIONS, "option")
        self._protection = Protection(breakers, name, group, options)
        self._protection.declare(breakers)

    def __call__(self, request: ClientRequest, handler: Handler) -> Any:
        if not self._protection.options.last_good:
            return _protect(self._protection, request, handler)
        # A later middleware may add credentials, which must be in the key even if the breaker
        # refuses the request. So it runs first. OUTGOING's stays last, and steps aside.
        later, handler = _unchain(handler)
        place = later.index(_by_pattern) if _by_pattern in later else len(later)
        later.insert(place, partial(_protect, self._protection))
        for middleware in reversed(later):
            handler = partial(_run, middleware, handler)
        return handler(request)


def _unchain(handler: Any) -> tuple[list[Any], Any]:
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


async def _run(middleware: Any, handler: Handler, request: ClientRequest) -> ClientResponse:
    response: ClientResponse = await middleware(request, handler)
    return response


class WrappedMethod:
    name = "_request"  # All of a session's public methods call it.
    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, session: ClientSession, protection: Protection) -> None:
        middlewares = session._middlewares or ()
        if any(isinstance(each, BreakerClientMiddleware) for each in middlewares):
            raise ConfigError(
                "This session has a breaker's middleware. Use that or wrap, not both."
            )
        self._session, self._middleware = session, partial(_protect, protection)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        kwargs = _with_middleware(self._middleware, session, kwargs)
        return type(session)._request(session, *args, **kwargs)


hook_library(aiohttp)
