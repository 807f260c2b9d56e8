"""Protected routes, and a 503 for every rejection, around any WSGI app."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Self
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from cb_core.calls.site import CallSite
from cb_core.errors import ConfigError, RejectedError, newest_rejection
from cb_core.http import unavailable
from cb_core.http.route_call import RouteCall
from cb_core.http.routes import PathTest, Routes, operator_page_finders
from cb_core.http.wsgi_stack import apps_within
from cb_core.registry.base import BaseRegistry

__all__ = ["BreakerMiddleware"]

Headers = list[tuple[str, str]]

# Where Flask and Django catch what a view did not. They answer 500, and raise nothing to us.
_LAST_RESORTS = ("flask.app", "django.core.handlers.")


class BreakerMiddleware:
    def __init__(
        self,
        app: WSGIApplication,
        breakers: BaseRegistry | None = None,
        routes: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(app, BaseRegistry) or not callable(app):
            raise ConfigError(f"The first argument is the WSGI app, not {type(app).__name__}.")
        if not isinstance(breakers, BaseRegistry) and (breakers is not None or routes):
            raise ConfigError("Routes need breakers: BreakerMiddleware(app, breakers, routes).")
        self._app = app
        self._routes = Routes(breakers, routes) if breakers and routes else None
        for route in self._routes.all if self._routes else ():
            if not route.is_path:
                raise ConfigError(
                    f"Invalid route {route.pattern!r}: this middleware knows no view's name. "
                    "A path starts with /."
                )

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return _Request(environ, start_response).run(self._app, self._breaker_for(environ))

    def _breaker_for(self, environ: WSGIEnvironment) -> CallSite | None:
        if self._routes is None:
            return None
        # PEP 3333 gives the path's bytes as Latin-1.
        path = environ.get("PATH_INFO", "").encode("latin-1").decode(errors="replace") or "/"
        breaker = self._routes.find(path)
        if breaker and any(is_operators(path) for is_operators in self._operator_pages):
            return None
        return breaker

    @cached_property  # At the first request, when the app has all its pages.
    def _operator_pages(self) -> list[PathTest]:
        """Those of the app that this wraps. Other apps in the process have no say."""
        found = (find(app) for app in apps_within(self._app) for find in [*operator_page_finders])
        return list(filter(None, found))


class _Request:
    """Holds back the app's status and headers until its first bytes, so a 503 can replace them."""

    def __init__(self, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        self._environ = environ
        self._server = start_response
        self._head: tuple[str, Headers] | None = None
        self._has_begun = False  # The server has the head,
        self._server_write: Callable[[bytes], object] = bytes  # and has given us this.
        self._visit: RouteCall | None = None
        self._rejections: list[RejectedError] = []
        self._body: Iterable[bytes] = ()
        self._pieces: Iterator[bytes] | None = None

    def run(self, app: WSGIApplication, breaker: CallSite | None) -> Iterable[bytes]:
        try:
            if breaker:
                self._visit = RouteCall.begin(breaker)
            self._call(app)
            if replacement := self._head and self._judge():
                self.close()
                return replacement
            if self._head and self._is_whole():
                self._send_head()
                if self._visit:
                    self._visit.end()
                return self._body
        except BaseException as error:
            if self._visit:
                self._visit.raised(error)
            self.close()
            if replacement := self._instead_of(error):
                return replacement
            raise
        return self

    def _call(self, app: WSGIApplication) -> None:
        outer = newest_rejection.get()
        newest_rejection.set(self._rejections)
        if self._visit:
            self._visit.enter()
        try:
            self._body = app(self._environ, self._start_response)
        finally:
            if self._visit:
                self._visit.leave()
            newest_rejection.set(outer)

    def _is_whole(self) -> bool:
        """Tell whether the server should get the body itself, for its length or for sendfile."""
        files = self._environ.get("wsgi.file_wrapper")
        return type(self._body) in (list, tuple, files)

    def _judge(self) -> list[bytes] | None:
        """Count the status. Return our own body if it is a framework's 500 for a rejection."""
        status = self._status()
        rejection = self._rejections.pop() if self._rejections else None
        if not (status >= 500 and rejection and _reached_a_last_resort(rejection)):
            rejection = None
        if self._visit:
            self._visit.error = rejection
            self._visit.answered(status)
        return self._instead_of(rejection) if rejection and status == 500 else None

    def _status(self) -> int:
        code = self._head[0][:3] if self._head else ""
        return int(code) if code.isdecimal() else 500

    def _instead_of(self, error: BaseException) -> list[bytes] | None:
        rejection = unavailable.rejection_behind(error)
        if rejection is None or self._has_begun:
            return None
        preferred = unavailable.preferred(self._environ.get("HTTP_ACCEPT", ""))
        text, headers = unavailable.answer(rejection, preferred, unavailable.plain_page)
        body = text.encode()
        self._head = (
            "503 Service Unavailable",
            [*headers.items(), ("Content-Length", str(len(body)))],
        )
        self._send_head()
        return [b"" if self._environ.get("REQUEST_METHOD") == "HEAD" else body]

    # What the app is given.

    def _start_response(self, status: str, headers: Headers, exc_info: Any = None) -> Any:
        if self._has_begun:
            return self._server(status, headers, exc_info)  # It raises, as the PEP says.
        if self._head and not exc_info:
            raise AssertionError("start_response was called twice without exc_info")
        self._head = status, headers
        return self._write

    def _write(self, data: bytes) -> None:
        self._send_head()
        self._server_write(data)

    def _send_head(self) -> None:
        if self._head and not self._has_begun:
            self._server_write = self._server(*self._head)
            self._has_begun = True

    # What the server is given, if the body is made piece by piece.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            with self._visit or nullcontext():
                if self._pieces is None:
                    self._pieces = iter(self._body)
                piece = next(self._pieces, None)
                if self._visit and self._head and not self._has_begun:
                    self._visit.answered(self._status())
                self._send_head()
                if piece is None:
                    raise StopIteration
                return piece
        except StopIteration:
            raise
        except Exception as error:
            if not (replacement := self._instead_of(error)):
                raise
            self._pieces = iter(())
            return replacement[0]

    def close(self) -> None:
        body, self._body = self._body, ()
        self._rejections.clear()
        try:
            if hasattr(body, "close"):
                body.close()
        finally:
            if self._visit:
                self._visit.end()


def _reached_a_last_resort(rejection: RejectedError) -> bool:
    # A traceback begins at the frame that caught the exception.
    trace = rejection.__traceback__
    return bool(trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_LAST_RESORTS))
