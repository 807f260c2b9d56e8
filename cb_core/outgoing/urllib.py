"""`OUTGOING` for `urllib.request`."""

import io
import socket
from http import client
from types import ModuleType, SimpleNamespace
from typing import Any, cast
from urllib.error import URLError

from cb_core.outgoing import Function
from cb_core.outgoing.body import Body, TimeLimit, watch_reads
from cb_core.outgoing.errors import error_types
from cb_core.outgoing.hooks import Hook, protecting
from cb_core.outgoing.protection import as_pair
from cb_core.outgoing.request import Contents, Reply, Request, origin_of


class _Unreachable(URLError):
    def __init__(self) -> None:
        super().__init__("a breaker stopped the request")


class UrllibRequest(Request):
    errors = error_types(globals(), "Urllib", _Unreachable, _Unreachable)
    response_type = client.HTTPResponse
    broken = URLError

    def __init__(
        self, send: Function, handler: object, http_class: type, req: Any, **options: Any
    ) -> None:
        self.native, self.method = req, req.get_method().upper()
        self.origin = origin_of(req.full_url)
        self._send, self._handler, self._class, self._options = send, handler, http_class, options

    @property
    def url(self) -> str:
        return str(self.native.full_url)

    def send(self, limit: TimeLimit | None) -> Any:
        if self.default_timeout and not isinstance(self.native.timeout, int | float):
            self.native.timeout = as_pair(self.default_timeout)[1]  # It has one for both.
        return self._send(self._class, self.native, **self._options)

    def read_timeout(self) -> float | None:
        own = self.native.timeout
        if isinstance(own, int | float):
            return own
        return as_pair(self.default_timeout)[1] or (own and socket.getdefaulttimeout())

    def watch(self, response: Any, body: Body) -> None:
        watch_reads(response, client.HTTPResponse, body)

    def read(self, response: Any, limit: TimeLimit | None) -> Any:
        if type(response) is not client.HTTPResponse:  # A mock's.
            return None
        content, headers = response.read(), dict(response.headers)
        _fill(response, content)
        return self.restore(Reply(response.status, response.reason, headers, None, content))

    def can_resend(self) -> bool:
        return isinstance(self.native.data, bytes | None)

    def never_left(self, error: BaseException) -> bool:
        return isinstance(error, URLError) and isinstance(error.reason, ConnectionRefusedError)

    def contents(self) -> Contents:
        credentials = self.certificate_of(self._handler)
        return Contents(self.native.header_items(), self.native.data, credentials)

    def keep(self, whole: Any) -> Reply:
        return Reply(whole.status, whole.reason, whole.headers, None, whole.kept)

    def restore(self, reply: Reply) -> client.HTTPResponse:
        response = client.HTTPResponse(cast(Any, SimpleNamespace(makefile=lambda _: None)))
        response.headers = client.HTTPMessage()
        for name, value in reply.headers.items():
            response.headers[name] = value
        status, reason = reply[:2]
        fields = {"status": status, "code": status, "reason": reason, "msg": reason}
        vars(response).update(fields, url=self.url, kept=reply.content)
        _fill(response, reply.content)
        return response


def _fill(response: Any, content: bytes) -> None:
    response.fp = io.BufferedReader(io.BytesIO(content))
    response.length, response.chunked = len(content), False


def hooks(library: ModuleType) -> list[Hook]:
    return [Hook(library.AbstractHTTPHandler, "do_open", protecting(UrllibRequest))]
