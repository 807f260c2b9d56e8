"""What has no public way in aiohttp. The clients' contract tests fail if a name here changes."""

import asyncio
import inspect
from types import SimpleNamespace
from typing import Any

from aiohttp import ClientRequest, ClientResponse, ClientSession, StreamReader
from aiohttp.base_protocol import BaseProtocol
from multidict import CIMultiDict, CIMultiDictProxy

from cb_core.clients.request import Reply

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
