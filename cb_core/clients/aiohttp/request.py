"""A request of aiohttp, on its way through a session's middlewares."""

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import ClientRequest, ClientResponse, StreamReader
from aiohttp.abc import AbstractStreamWriter
from aiohttp.connector import Connection

from cb_core.clients import uploads
from cb_core.clients.aiohttp import internals
from cb_core.clients.body import Body
from cb_core.clients.errors import error_types
from cb_core.clients.request import IDEMPOTENT, READS, Contents, Reply, Request
from cb_core.clients.time_limit import TimeLimit
from cb_core.util.headers import lowered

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
            self.follows_a_write = internals.call_of(request) in _repeated

    @property
    def url(self) -> str:
        return str(self.native.url)

    def send(self, limit: TimeLimit | None) -> Awaitable[ClientResponse]:
        return self._handler(self.native)

    def has_timed_out(self) -> bool:
        is_cancelled = isinstance(sys.exception(), asyncio.CancelledError)
        return is_cancelled and internals.has_timed_out(self.native)

    def is_own_doing(self, error: BaseException) -> bool:
        # Its payload both reads the source and hands the bytes to a writer.
        return self.native.session.closed or any(
            uploads.passed_through(route, self._payload)
            and not any(isinstance(step.owner, AbstractStreamWriter) for step in route)
            for route in uploads.routes(error)
        )

    def will_be_repeated(self, error: BaseException) -> bool:
        is_drop = isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError)
        if not is_drop or self.never_left(error) or self.method not in IDEMPOTENT:
            return False
        call = internals.call_of(self.native)
        if self.follows_a_write or call in _repeated or not internals.may_repeat(self.native):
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
        response.content = internals.reader_of(self._content)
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
        return internals.response_of(self.native, reply)


class _Waits:
    """Entered around each of a reader's waits, in place of the timer of aiohttp's own timeout."""

    def __init__(self, reader: StreamReader, body: Body) -> None:
        self._reader, self._body = reader, body
        self._timer = internals.swap_timer(reader, self)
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
            internals.swap_timer(self._reader, self._timer)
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
        body.attempt.raised(error)
    body.end()
