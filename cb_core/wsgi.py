"""Protected workers and routes, and a 503 for every rejection, around any WSGI app."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from http.client import responses
from typing import Any, Self
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from cb_core.calls.admission import CallSite, InjectedStatusError
from cb_core.calls.last_good.visitor import serving
from cb_core.incoming import queue_time, workers
from cb_core.incoming.middleware import BaseMiddleware, BaseRequest, rejections
from cb_core.incoming.routes import RouteCall, watch_input
from cb_core.incoming.unavailable import Answerable, plain_answer
from cb_core.worker.wiring import Worker

__all__ = ["BreakerMiddleware"]

Headers = list[tuple[str, str]]


class BreakerMiddleware(BaseMiddleware[WSGIApplication]):
    _protocol = "WSGI"

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        # PEP 3333 gives the path's bytes as Latin-1.
        path = environ.get("PATH_INFO", "").encode("latin-1").decode(errors="replace") or "/"
        workers.begin_request(environ)
        request = _Request(environ, start_response)
        return request.run(self._app, self._site_for(path), self._queue_for(path))


class _Request(BaseRequest):
    """Holds back the app's status and headers until its first bytes, so a 503 can replace them."""

    def __init__(self, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        super().__init__()
        self._environ = environ
        self._server_start = start_response
        self._head: tuple[str, Headers] | None = None  # The status and the headers.
        self._server_write: Callable[[bytes], object] = bytes  # Set when the head is sent.
        self._body: Iterable[bytes] = ()
        self._chunks: Iterator[bytes] | None = None

    def run(
        self, app: WSGIApplication, site: CallSite | None, timer: Worker | None
    ) -> Iterable[bytes]:
        """`timer` is the worker whose `max_queue_time` applies."""
        try:
            try:
                if timer:
                    queue_time.check(timer, queue_time.waited_in_wsgi(self._environ), site)
                self.call = RouteCall.begin(site, watch_input(self._environ)) if site else None
            except InjectedStatusError as injected:
                return [self._answer(injected)]
            self._run_app(app)
            if self._head and (rejection := self.count(self._status())):
                self.close()
                return [self._answer(rejection)]
            # The server gets these as they are, for their length or for sendfile.
            whole = (list, tuple, self._environ.get("wsgi.file_wrapper"))
            if self._head and type(self._body) in whole:
                self._send_head()
                self.end()
                return self._body
        except BaseException as error:
            if self.call:
                self.call.raised(error)
            self.close()
            if rejection := self.rejection_to_answer(error):
                return [self._answer(rejection)]
            raise
        return self

    def end(self) -> None:
        super().end()
        workers.end_request()

    def _run_app(self, app: WSGIApplication) -> None:
        token = rejections.set(self.rejections)
        try:
            with serving(self._environ):
                self._body = app(self._environ, self._start_response)
        finally:
            if self.call:
                self.call.leave()
            rejections.reset(token)

    def _status(self) -> int:
        code = self._head[0][:3] if self._head else ""
        return int(code) if code.isdecimal() else 500

    def _answer(self, error: Answerable) -> bytes:
        """Send our own head in place of the app's, and return the body."""
        accept, method = self._environ.get("HTTP_ACCEPT", ""), self._environ.get("REQUEST_METHOD")
        body, status, headers = plain_answer(error, accept, method)
        self._head = f"{status} {responses.get(status, 'Error')}", list(headers.items())
        self._send_head()
        return body

    # What the app is given.

    def _start_response(self, status: str, headers: Headers, exc_info: Any = None) -> Any:
        if self.is_head_sent:
            return self._server_start(status, headers, exc_info)  # It raises, as the PEP says.
        if self._head and not exc_info:
            raise AssertionError("start_response was called twice without exc_info")
        self._head = status, headers
        return self._write

    def _write(self, data: bytes) -> None:
        self._send_head()
        self._server_write(data)

    def _send_head(self) -> None:
        if self._head and not self.is_head_sent:
            self._server_write = self._server_start(*self._head)
            self.is_head_sent = True

    # What the server is given, if the body is made chunk by chunk.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            with self.call or nullcontext(), serving(self._environ):
                if self._chunks is None:
                    self._chunks = iter(self._body)
                chunk = next(self._chunks, None)
                if self.call and self._head and not self.is_head_sent:
                    self.call.answered(self._status())
                self._send_head()
                if chunk is None:
                    raise StopIteration
                return chunk
        except StopIteration:
            raise
        except Exception as error:
            if not (rejection := self.rejection_to_answer(error)):
                raise
            self._chunks = iter(())
            return self._answer(rejection)

    def close(self) -> None:
        body, self._body = self._body, ()
        self.rejections.clear()
        try:
            if hasattr(body, "close"):
                body.close()
        finally:
            self.end()
