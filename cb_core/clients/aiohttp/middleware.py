"""The middleware for a `ClientSession`."""

from collections.abc import Awaitable
from typing import Any

from aiohttp import ClientRequest, ClientResponse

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
        return self._protection.send_async(AiohttpRequest(handler, None, request))
