"""Protected routes, and a 503 for every rejection, around any ASGI app."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

from cb_core.calls.admission import CallSite, InjectedStatusError
from cb_core.calls.last_good.visitor import serving
from cb_core.circuit.libraries import unmasked
from cb_core.errors import RejectedError
from cb_core.fleet.sync import flushing
from cb_core.incoming import unavailable
from cb_core.incoming.route_call import RouteCall, Upload
from cb_core.incoming.routes import AppRoutes
from cb_core.registry.base import BaseRegistry
from cb_core.util.event_loops import has_asyncio_loop

__all__ = ["BreakerMiddleware"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# Frameworks send a stream's headers before they start its generator, which may then be refused.
# So the headers wait for the first chunk, but no longer than this: an event stream may be silent.
_HOLD_SECONDS = 0.1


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
        request, site = _Request(scope, receive, send), self._routes.find(_path(scope))
        unavailable.connect_signals()
        unavailable.rejections.set(request.rejections)
        try:
            async with flushing:
                if site is None:
                    await self._app(scope, receive, request.send)
                else:
                    await self._serve_route(scope, request, site)
            await request.release_head()
        except Exception as error:
            rejection = unavailable.rejection_behind(unmasked(error))
            if rejection is None or request.is_head_sent:
                await request.release_head()
                raise
            if not request.is_replaced:
                await request.refuse(rejection)
        finally:
            request.drop_head()

    async def _serve_route(self, scope: Scope, request: "_Request", site: CallSite) -> None:
        try:
            call = request.call = await RouteCall.begin_async(site, request.upload)
        except InjectedStatusError as error:
            await request.answer(*unavailable.injected_answer(error), b"")
            return
        try:
            await self._app(scope, request.receive, request.send)
        except BaseException as error:
            call.raised(unmasked(error))
            raise
        else:
            request.app_returned()
        finally:
            call.leave()


def _path(scope: Scope) -> str:
    """Return the path without the prefix that the app is mounted at. Servers differ in that."""
    path, prefix = scope["path"], scope.get("root_path", "").rstrip("/")
    is_inside = prefix and f"{path}/".startswith(f"{prefix}/")
    return str(path[len(prefix) :] if is_inside else path) or "/"


def _is_streamed(head: Message) -> bool:
    headers = head.get("headers", ())
    if not isinstance(headers, list | tuple):  # Looking through an iterator would use it up.
        return False
    return head["status"] < 300 and all(name.lower() != b"content-length" for name, _ in headers)


class _Request:
    """Passes the app's messages on, unless they are a framework's 500 for a rejection."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.upload = Upload()
        self._is_uploading = True
        self.call: RouteCall | None = None
        self.rejections: list[RejectedError] = []
        self.has_begun = self.is_head_sent = self.is_replaced = False
        self._held: tuple[Message, asyncio.Task[None]] | None = None  # The head, and its timer.

    async def receive(self) -> Message:
        if not self._is_uploading:
            return await self._receive()
        with self.upload.waiting():
            message = await self._receive()
        self._is_uploading = message.get("more_body", False)
        if message["type"] == "http.disconnect":
            self.upload.broke()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and not self.has_begun:
            await self._begin(message["status"])
            if not self.is_replaced and _is_streamed(message) and has_asyncio_loop():
                self._held = message, asyncio.create_task(self._send_late(message))
                return
        if not self.is_replaced:
            await self.release_head()
            await self._pass_on(message)

    async def _send_late(self, head: Message) -> None:
        await asyncio.sleep(_HOLD_SECONDS)
        await self._pass_on(head)

    async def release_head(self) -> None:
        """Send the head now, if it is being held."""
        if self._held:
            (head, timer), self._held = self._held, None
            if self.is_head_sent:
                await timer  # It may be sending still, or have found the client gone.
            else:
                timer.cancel()
                await self._pass_on(head)

    def drop_head(self) -> None:
        if self._held:
            (_, timer), self._held = self._held, None
            timer.cancel()

    async def _pass_on(self, message: Message) -> None:
        self.is_head_sent |= message["type"] == "http.response.start"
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
        accept = dict(self._scope.get("headers", ())).get(b"accept", b"").decode("latin-1")
        body, headers = unavailable.plain_answer(rejection, accept, self._scope.get("method"))
        await self.answer(503, headers, body)

    async def answer(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        """Send a response in place of the app's."""
        self.is_replaced = True
        self.drop_head()
        encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
        await self._send({"type": "http.response.body", "body": body})
