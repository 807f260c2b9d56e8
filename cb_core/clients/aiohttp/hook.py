"""`OUTGOING` for aiohttp: every request gets one more middleware, after its own."""

import inspect
from types import ModuleType
from typing import Any

from aiohttp import ClientRequest, ClientSession

from cb_core.clients.aiohttp import internals
from cb_core.clients.aiohttp.request import AiohttpRequest, Handler
from cb_core.clients.hooks import Function, Hook, in_force, note_fault, protecting

_send = protecting(AiohttpRequest)


def outgoing_middleware(request: ClientRequest, handler: Handler) -> Any:
    return _send(handler, None, (request,), {})


def _request(send: Function, session: ClientSession, args: Any, kwargs: Any) -> Any:
    try:
        if in_force:
            own = kwargs.get("middlewares")  # They replace the session's.
            own = internals.middlewares_of(session) if own is None else own
            kwargs = {**kwargs, "middlewares": (*(own or ()), outgoing_middleware)}
    except Exception as error:
        note_fault(error)
    return send(*args, **kwargs)


def hooks(library: ModuleType) -> list[Hook]:
    if "middlewares" not in inspect.signature(ClientSession).parameters:
        raise TypeError("it has no middlewares, which came with 3.12")
    return [Hook(ClientSession, internals.SENDING_METHOD, _request)]
