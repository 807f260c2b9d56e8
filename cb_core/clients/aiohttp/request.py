"""A request of aiohttp, on its way through a session's middlewares."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import aiohttp
from aiohttp import ClientRequest, ClientResponse, StreamReader

from cb_core.clients.aiohttp import internals
from cb_core.clients.body import Body
from cb_core.clients.errors import error_types
from cb_core.clients.request import Contents, Reply, Request
from cb_core.clients.time_limit import TimeLimit
from cb_core.util.headers import lowered

Handler = Callable[[ClientRequest], Awaitable[ClientResponse]]


class Watched:
    """Mixed into a subclass of a client's reader. All the state stays in the wrapped reader."""

    _watched: Any
    _outcome: Body

    def __init__(self, reader: object, body: Body) -> None:
        vars(self).update(_watched=reader, _outcome=body)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_watched"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._watched, name, value)


def _watching(name: str) -> Any:
    async def read(self: Watched, *args: Any, **kwargs: Any) -> Any:
        reader, body = self._watched, self._outcome
        try:
            return await body.read_async(getattr(reader, name), *args, **kwargs)
        finally:
            if reader.is_eof():
                body.end()

    return read


class _WatchedReader(Watched, StreamReader):
    """Its other ways to read all go through these."""

    read, readany, readchunk, readuntil = map(
        _watching, ("read", "readany", "readchunk", "readuntil")
    )


class AiohttpRequest(Request):
    errors = error_types(
        globals(), "Aiohttp", aiohttp.ClientConnectionError, aiohttp.ServerTimeoutError
    )
    response_type = ClientResponse
    is_async = True

    def __init__(self, handler: Handler, _: object, request: ClientRequest) -> None:
        self._handler, self.native, self.method, url = handler, request, request.method, request.url
        self.origin = (url.raw_host, url.port)

    @property
    def url(self) -> str:
        return str(self.native.url)

    def send(self, limit: TimeLimit | None) -> Awaitable[ClientResponse]:
        return self._handler(self.native)

    def has_timed_out(self) -> bool:
        is_cancelled = isinstance(sys.exception(), asyncio.CancelledError)
        return is_cancelled and internals.has_timed_out(self.native)

    def watch(self, response: ClientResponse, body: Body) -> ClientResponse:
        reader = response.content
        if reader.is_eof() or (connection := response.connection) is None or response.status == 101:
            _released(reader, body)
        else:
            connection.add_callback(partial(_released, reader, body))
            response.content = _WatchedReader(reader, body)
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


def _released(reader: StreamReader, body: Body) -> None:
    """The body has arrived, has broken, or was left. Only a broken one has a more exact error."""
    error = reader.exception()
    if error is not None and type(error) is not aiohttp.ClientConnectionError:
        body.attempt.raised(error)
    body.end()
