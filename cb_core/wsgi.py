"""Protected routes, and a 503 for every rejection, around any WSGI app."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from http.client import responses
from typing import Any, Self
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from cb_core.calls.admission import CallSite, InjectedStatusError
from cb_core.calls.last_good.visitor import serving
from cb_core.errors import RejectedError
from cb_core.incoming import unavailable
from cb_core.incoming.route_call import RouteCall, watch_input
from cb_core.incoming.routes import AppRoutes
from cb_core.registry.base import BaseRegistry

__all__ = ["BreakerMiddleware"]

Headers = list[tuple[str, str]]


class BreakerMiddleware:
    def __init__(
        self,
        app: WSGIApplication,
        breakers: BaseRegistry | None = None,
        routes: Mapping[str, Any] | None = None,
    ) -> None:
        self._app = app
        self._routes = AppRoutes("WSGI", app, breakers, routes)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        # PEP 3333 gives the path's bytes as Latin-1.
        path = environ.get("PATH_INFO", "").encode("latin-1").decode(errors="replace") or "/"
        return _Request(environ, start_response).run(self._app, self._routes.find(path))


class _Request:
    """Holds back the app's status and headers until its first bytes, so a 503 can replace them."""

    def __init__(self, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        self._environ = environ
        self._server_start = start_response
        self._head: tuple[str, Headers] | None = None  # The status and the headers.
        self._is_head_sent = False
        self._server_write: Callable[[bytes], object] = bytes  # Set when the head is sent.
        self._call: RouteCall | None = None
        self._rejections: list[RejectedError] = []
        self._body: Iterable[bytes] = ()
        self._chunks: Iterator[bytes] | None = None

    def run(self, app: WSGIApplication, site: CallSite | None) -> Iterable[bytes]:
        try:
            if site and not self._admit(site):
                return []
            self._run_app(app)
            if replacement := self._head and self._count_status():
                self.close()
                return replacement
            if self._head and self._is_whole():
                self._send_head()
                if self._call:
                    self._call.end()
                return self._body
        except BaseException as error:
            if self._call:
                self._call.raised(error)
            self.close()
            if replacement := self._503_for(error):
                return replacement
            raise
        return self

    def _admit(self, site: CallSite) -> bool:
        """Tell whether the app should run. If not, an injected status has been sent."""
        try:
            self._call = RouteCall.begin(site, watch_input(self._environ))
        except InjectedStatusError as error:
            status, headers = unavailable.injected_answer(error)
            self._server_start(f"{status} {responses.get(status, 'Error')}", [*headers.items()])
        return self._call is not None

    def _run_app(self, app: WSGIApplication) -> None:
        unavailable.connect_signals()
        token = unavailable.rejections.set(self._rejections)
        try:
            with serving(self._environ):
                self._body = app(self._environ, self._start_response)
        finally:
            if self._call:
                self._call.leave()
            unavailable.rejections.reset(token)

    def _is_whole(self) -> bool:
        """Tell whether the server should get the body itself, for its length or for sendfile."""
        files = self._environ.get("wsgi.file_wrapper")
        return type(self._body) in (list, tuple, files)

    def _count_status(self) -> list[bytes] | None:
        """Count the status. Return our own body if it is a framework's 500 for a rejection."""
        status = self._status()
        rejection = self._rejections.pop() if self._rejections and status >= 500 else None
        if self._call:
            self._call.error = rejection
            self._call.answered(status)
        return self._503_for(rejection) if rejection and status == 500 else None

    def _status(self) -> int:
        code = self._head[0][:3] if self._head else ""
        return int(code) if code.isdecimal() else 500

    def _503_for(self, error: BaseException) -> list[bytes] | None:
        rejection = unavailable.rejection_behind(error)
        if rejection is None or self._is_head_sent:
            return None
        accept, method = self._environ.get("HTTP_ACCEPT", ""), self._environ.get("REQUEST_METHOD")
        body, headers = unavailable.plain_answer(rejection, accept, method)
        self._head = "503 Service Unavailable", list(headers.items())
        self._send_head()
        return [body]

    # What the app is given.

    def _start_response(self, status: str, headers: Headers, exc_info: Any = None) -> Any:
        if self._is_head_sent:
            return self._server_start(status, headers, exc_info)  # It raises, as the PEP says.
        if self._head and not exc_info:
            raise AssertionError("start_response was called twice without exc_info")
        self._head = status, headers
        return self._write

    def _write(self, data: bytes) -> None:
        self._send_head()
        self._server_write(data)

    def _send_head(self) -> None:
        if self._head and not self._is_head_sent:
            self._server_write = self._server_start(*self._head)
            self._is_head_sent = True

    # What the server is given, if the body is made chunk by chunk.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            with self._call or nullcontext(), serving(self._environ):
                if self._chunks is None:
                    self._chunks = iter(self._body)
                chunk = next(self._chunks, None)
                if self._call and self._head and not self._is_head_sent:
                    self._call.answered(self._status())
                self._send_head()
                if chunk is None:
                    raise StopIteration
                return chunk
        except StopIteration:
            raise
        except Exception as error:
            if not (replacement := self._503_for(error)):
                raise
            self._chunks = iter(())
            return replacement[0]

    def close(self) -> None:
        body, self._body = self._body, ()
        self._rejections.clear()
        try:
            if hasattr(body, "close"):
                body.close()
        finally:
            if self._call:
                self._call.end()
