"""Protected routes, and a 503 for every rejection, around any ASGI app."""

import sys
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

from cb_core.errors import RejectedError
from cb_core.fleet.flush import flushed
from cb_core.guards.visitors.current import serving
from cb_core.http import unavailable, uncaught
from cb_core.http.app_routes import AppRoutes
from cb_core.http.route_call import RouteCall
from cb_core.registry.base import BaseRegistry

__all__ = ["BreakerMiddleware"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class BreakerMiddleware:
    def __init__(
        self,
        app: Callable[[Any, Any, Any], Awaitable[None]],
        breakers: BaseRegistry | None = None,
        routes: Mapping[str, Any] | None = None,
    ) -> None:
        self._app = app
        self._routes = AppRoutes("ASGI", app, breakers, routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with serving(None if scope["type"] == "lifespan" else scope):
            await (self._serve if scope["type"] == "http" else self._app)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, site = _Request(scope, send), self._routes.find(_path(scope))
        uncaught.connect_signals()
        uncaught.rejections.set(request.rejections)
        try:
            async with flushed:
                if site is None:
                    return await self._app(scope, receive, request.send)
                call = request.call = (await RouteCall.begin_async(site)).enter()
                try:
                    await self._app(scope, receive, request.send)
                except BaseException as error:
                    call.raised(error)
                    raise
                else:
                    request.app_returned()
                finally:
                    call.leave()
        except Exception as error:
            rejection = unavailable.rejection_behind(error)
            if rejection is None or (request.has_begun and not request.is_replaced):
                raise
            if not request.is_replaced:
                await request.refuse(rejection)
        return None


def _path(scope: Scope) -> str:
    """Return the path without the prefix that the app is mounted at. Servers differ in that."""
    path, prefix = scope["path"], scope.get("root_path", "").rstrip("/")
    is_inside = prefix and f"{path}/".startswith(f"{prefix}/")
    return str(path[len(prefix) :] if is_inside else path) or "/"


class _Request:
    """Passes the app's messages on, unless they are a framework's 500 for a rejection."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope, self._send = scope, send
        self.call: RouteCall | None = None
        self.rejections: list[RejectedError] = []
        self.has_begun = self.is_replaced = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and not self.has_begun:
            await self._begin(message["status"])
        if self.is_replaced:
            return
        try:
            await self._send(message)
        except OSError:  # The client has gone, which is no fault of the route.
            self._end()
            raise
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._end()  # Not later, when the app's background tasks have run.

    async def _begin(self, status: int) -> None:
        self.has_begun, error = True, None
        if status >= 500:
            # Starlette answers from its `except` block. Django has told us by a signal.
            error = self.rejections.pop() if self.rejections else sys.exception()
        if self.call:
            self.call.error = error
            self.call.answered(status)
            self.call.began()
        if status == 500 and error and (rejection := unavailable.rejection_behind(error)):
            await self.refuse(rejection)

    def app_returned(self) -> None:
        if self.call and not self.has_begun:
            self.call.abandon()  # The client left first, so the outcome is not known.
        self._end()

    def _end(self) -> None:
        if self.call:
            self.call.end()

    async def refuse(self, rejection: RejectedError) -> None:
        self.is_replaced = True
        accept = dict(self._scope.get("headers", ())).get(b"accept", b"").decode("latin-1")
        body, headers = unavailable.plain_answer(rejection, accept, self._scope.get("method"))
        encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 503, "headers": encoded})
        await self._send({"type": "http.response.body", "body": body})
