"""Translates `urllib.request`."""

import io
import urllib.request  # noqa: F401
from functools import cache
from http import client
from types import ModuleType, SimpleNamespace
from typing import Any, cast
from urllib.error import URLError

from cb_core.outgoing import Function, patch
from cb_core.outgoing.body import Body, attach, closing, reading
from cb_core.outgoing.errors import error_types
from cb_core.outgoing.hooks import Hook, protecting
from cb_core.outgoing.protection import as_pair
from cb_core.outgoing.request import Contents, Reply, Request, origin_of
from cb_core.outgoing.time_limit import TimeLimit

# `OUTGOING` for `urllib.request`.


class _Unreachable(URLError):
    def __init__(self) -> None:
        super().__init__("a breaker stopped the request")


@cache  # Once.
def _patch_responses() -> None:
    patch(client.HTTPResponse, "read read1 readinto readline peek", reading)
    patch(client.HTTPResponse, "close", closing)


class UrllibRequest(Request):
    errors = error_types(globals(), "Urllib", _Unreachable, _Unreachable)
    response_type = client.HTTPResponse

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
        if limit is None:
            return self._send(self._class, self.native, **self._options)
        with limit.applied():
            return self._send(self._class, self.native, **self._options)

    def watch(self, response: Any, body: Body) -> Any:
        if (
            type(response) is client.HTTPResponse
            and not response.isclosed()
            and response.length != 0
        ):
            _patch_responses()
            attach(response, body)
        else:
            body.end()
        return response

    def read(self, response: Any, limit: TimeLimit | None) -> Any:
        if type(response) is not client.HTTPResponse:  # A mock's.
            return None
        content = response.read()
        copy = self.restore(
            Reply(response.status, response.reason, dict(response.headers), None, content)
        )
        _fill(response, content)
        return copy

    def broken(self, message: str) -> Exception:
        return URLError(message)

    def can_resend(self) -> bool:
        return isinstance(self.native.data, bytes | None)

    def never_left(self, error: BaseException) -> bool:
        return isinstance(error, URLError) and isinstance(error.reason, ConnectionRefusedError)

    def contents(self) -> Contents | None:
        credentials = self.certificate_of(self._handler)
        sent = Contents(self.native.header_items(), self.native.data, credentials)
        return sent if self.can_resend() else None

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
