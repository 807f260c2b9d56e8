"""Protected routes, and a 503 for every rejection, around any ASGI app."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from cb_core.calls.admission import CallSite, InjectedStatusError
from cb_core.calls.last_good.visitor import serving
from cb_core.circuit.libraries import unmasked
from cb_core.fleet.sync import flushing
from cb_core.incoming import queue_time
from cb_core.incoming.middleware import BaseMiddleware, BaseRequest, rejections
from cb_core.incoming.routes import RouteCall, Upload
from cb_core.incoming.unavailable import Answerable, plain_answer
from cb_core.util.event_loops import AWAITING, has_asyncio_loop
from cb_core.worker.wiring import Worker

__all__ = ["BreakerMiddleware"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Any, Any, Any], Awaitable[None]]

# Frameworks send a stream's headers before they start its generator, which may then be refused.
# So the headers wait for the first chunk, but no longer than this: an event stream may be silent.
_HOLD_SECONDS = 0.1


class BreakerMiddleware(BaseMiddleware[Application]):
    _protocol = "ASGI"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with serving(None if scope["type"] == "lifespan" else scope):
            if scope["type"] == "http":
                request, path = _Request(scope, receive, send), _path(scope)
                await request.run(self._app, self._site_for(path), self._queue_for(path))
            else:
                await self._app(scope, receive, send)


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


class _Request(BaseRequest):
    """Passes the app's messages on, unless they are a framework's 500 for a rejection."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__()
        self._scope, self._server_receive, self._server_send = scope, receive, send
        self._upload = Upload()
        self._is_uploading = True
        self._has_begun = self._is_replaced = False
        self._held: tuple[Message, asyncio.Task[None]] | None = None  # The head, and its timer.

    async def run(self, app: Application, site: CallSite | None, timer: Worker | None) -> None:
        """`timer` is the worker whose `max_queue_time` applies."""
        rejections.set(self.rejections)
        try:
            async with flushing:
                if timer:
                    header = dict(self._scope.get("headers", ())).get(b"x-request-start", b"")
                    waited = queue_time.waited(header.decode("latin-1"))
                    await queue_time.check_with(AWAITING, timer, waited, site)
                if site is None:
                    await app(self._scope, self._server_receive, self._send)
                else:
                    await self._run_route(app, site)
            await self._release_head()
        except Exception as error:
            if not (rejection := self.rejection_to_answer(unmasked(error))):
                await self._release_head()
                raise
            if not self._is_replaced:
                await self._answer(rejection)
        finally:
            self._drop_head()

    async def _run_route(self, app: Application, site: CallSite) -> None:
        try:
            call = self.call = await RouteCall.begin_async(site, self._upload)
        except InjectedStatusError as injected:
            await self._answer(injected)
            return
        try:
            await app(self._scope, self._receive, self._send)
        except BaseException as error:
            call.raised(unmasked(error))
            raise
        if not self._has_begun:  # As if it was cancelled: a failure if it hung, or else nothing.
            call.raised(BaseException("the client left before the response"))
        call.leave()
        call.end()

    async def _answer(self, error: Answerable) -> None:
        """Send our own response in place of the app's."""
        self._is_replaced = True
        self._drop_head()
        accept = dict(self._scope.get("headers", ())).get(b"accept", b"").decode("latin-1")
        body, status, headers = plain_answer(error, accept, self._scope.get("method"))
        pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._server_send({"type": "http.response.start", "status": status, "headers": pairs})
        await self._server_send({"type": "http.response.body", "body": body})

    # What the app is given.

    async def _receive(self) -> Message:
        if not self._is_uploading:
            return await self._server_receive()
        with self._upload.waiting():
            message = await self._server_receive()
        self._is_uploading = message.get("more_body", False)
        if message["type"] == "http.disconnect":
            self._upload.broke()
        return message

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and not self._has_begun:
            self._has_begun = True
            # Starlette answers from its `except` block. Django has told us by a signal.
            rejection = self.count(message["status"], sys.exception())
            if self.call:
                self.call.began()
            if rejection:
                await self._answer(rejection)
            elif _is_streamed(message) and has_asyncio_loop():
                self._held = message, asyncio.create_task(self._send_late(message))
                return
        if not self._is_replaced:
            await self._release_head()
            await self._pass_on(message)

    async def _send_late(self, head: Message) -> None:
        await asyncio.sleep(_HOLD_SECONDS)
        await self._pass_on(head)

    async def _release_head(self) -> None:
        """Send the head now, if it is being held."""
        if self._held:
            (head, timer), self._held = self._held, None
            if self.is_head_sent:
                await timer  # It may be sending still, or have found the client gone.
            else:
                timer.cancel()
                await self._pass_on(head)

    def _drop_head(self) -> None:
        if self._held:
            (_, timer), self._held = self._held, None
            timer.cancel()

    async def _pass_on(self, message: Message) -> None:
        self.is_head_sent |= message["type"] == "http.response.start"
        try:
            await self._server_send(message)
        except OSError:  # The client has gone, which is no fault of the route.
            self.end()
            raise
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.end()  # Not later, when the app's background tasks have run.
