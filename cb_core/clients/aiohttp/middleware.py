"""The middleware for a `ClientSession`."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

from aiohttp import ClientRequest, ClientResponse

from cb_core.clients.aiohttp import internals
from cb_core.clients.aiohttp.hook import outgoing_middleware
from cb_core.clients.aiohttp.request import AiohttpRequest, Handler
from cb_core.clients.protection import OPTIONS, Breakers, Name, Protection
from cb_core.util import values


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
        later, handler = internals.unchain(handler)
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
