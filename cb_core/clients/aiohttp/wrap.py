"""`wrap` for aiohttp: each of a session's requests gets one more middleware, after its own."""

from collections.abc import Awaitable
from typing import Any, ClassVar

from aiohttp import ClientRequest, ClientResponse, ClientSession

from cb_core.clients.aiohttp import internals
from cb_core.clients.aiohttp.middleware import BreakerClientMiddleware
from cb_core.clients.aiohttp.request import AiohttpRequest, Handler
from cb_core.clients.protection import Protection
from cb_core.errors import ConfigError


class WrappedMethod:
    name = internals.SENDING_METHOD
    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, session: ClientSession, protection: Protection) -> None:
        middlewares = internals.middlewares_of(session) or ()
        if any(isinstance(each, BreakerClientMiddleware) for each in middlewares):
            raise ConfigError(
                "This session has a breaker's middleware. Use that or wrap, not both."
            )
        self._session, self._protection = session, protection

    def __call__(self, *args: Any, middlewares: Any = None, **kwargs: Any) -> Any:
        session = self._session
        own = internals.middlewares_of(session) if middlewares is None else middlewares
        send = getattr(type(session), self.name)
        return send(session, *args, middlewares=(*(own or ()), self._middleware), **kwargs)

    def _middleware(self, request: ClientRequest, handler: Handler) -> Awaitable[ClientResponse]:
        return self._protection.send_async(AiohttpRequest(handler, None, request))
