"""A request of `requests`, on its way to a transport adapter."""

import io
from collections.abc import Callable
from contextlib import suppress
from inspect import unwrap
from typing import Any

import requests
import urllib3
from requests import PreparedRequest, Response
from requests.adapters import BaseAdapter, HTTPAdapter
from requests.structures import CaseInsensitiveDict

from cb_core.clients.body import Body
from cb_core.clients.names import origin_of
from cb_core.clients.protection import as_pair
from cb_core.clients.request import Contents, Reply, Request
from cb_core.clients.requests import errors
from cb_core.clients.time_limit import TimeLimit
from cb_core.clients.urllib3 import pools
from cb_core.clients.urllib3.body import failed_to_connect, watch

DEFAULT_TIMEOUT = (3.0, 15.0)  # The adapter's: to connect, and between reads.
_POSITIONAL = ("stream", "timeout", "verify", "cert", "proxies")  # Of `send`, after the request.
# What requests makes of urllib3's errors in a body.
_TRANSLATIONS = {
    urllib3.exceptions.ProtocolError: requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.DecodeError: requests.exceptions.ContentDecodingError,
    urllib3.exceptions.ReadTimeoutError: requests.exceptions.ConnectionError,
    urllib3.exceptions.SSLError: requests.exceptions.SSLError,
}


class RequestsRequest(Request):
    errors = errors.ERRORS
    response_type = Response
    status_field = "status_code"

    def __init__(
        self,
        send: Callable[..., Response],
        sender: BaseAdapter,
        request: PreparedRequest,
        *more: Any,
        **named: Any,
    ) -> None:
        """`send` is the sender's own, and the rest are its arguments."""
        self._named = dict(zip(_POSITIONAL, more, strict=False), **named) if more else named
        self.native, self.method = request, request.method or ""
        self.origin, self.is_streamed = (
            origin_of(request.url or ""),
            bool(self._named.get("stream")),
        )
        self._send, self.sender, self._timeout = send, sender, self._named.get("timeout")

    @property
    def url(self) -> str:
        return str(self.native.url)

    def send(self, limit: TimeLimit | None) -> Response:
        timeout = self.default_timeout if self._timeout is None else self._timeout
        if limit is None:
            named = self._named if timeout is self._timeout else {**self._named, "timeout": timeout}
            return self._send(self.native, **named)
        if self._timeout is None and timeout == DEFAULT_TIMEOUT:
            timeout = (DEFAULT_TIMEOUT[0], None)  # Or it would cut a longer limit short.
        pools.obey_limits()
        with limit.applied():
            # An adapter that does not use `http.client` has only its timeout to stop it.
            return self._send(self.native, **{**self._named, "timeout": pools.clip(timeout, limit)})

    def watch(self, response: Response, body: Body) -> Response:
        body.translate = _translated
        watch(response.raw, body)
        return response

    def read(self, response: Response, limit: TimeLimit | None) -> Response:
        """Leave the response unread, as its hooks expect, and return a copy that is read."""
        raw, whole = response.raw, response
        if isinstance(raw, urllib3.HTTPResponse) and not raw.isclosed():
            try:
                content = raw.read(decode_content=False)
            except urllib3.exceptions.HTTPError as error:
                raise _translated(error) from error
            whole = Response()
            vars(whole).update(vars(response), raw=self._refilled(raw, content))
            response.raw = self._refilled(raw, content)
        _ = whole.content
        return whole

    def _refilled(self, raw: urllib3.HTTPResponse, content: bytes) -> urllib3.HTTPResponse:
        return urllib3.HTTPResponse(
            io.BytesIO(content),
            raw.headers,
            raw.status,
            version=raw.version,
            reason=raw.reason,
            preload_content=False,
            decode_content=raw.decode_content,
            original_response=raw._original_response,  # `requests` takes the cookies from it.
            retries=raw.retries,
            enforce_content_length=False,
            request_url=raw.url,
        )

    def read_timeout(self) -> float | None:
        seconds = as_pair(self.default_timeout if self._timeout is None else self._timeout)[-1]
        return seconds if isinstance(seconds, int | float) else None

    def broken(self, message: str) -> Exception:
        return requests.ConnectionError(message)

    def can_resend(self) -> bool:
        body = self.native.body
        if hasattr(body, "seek") and hasattr(body, "__iter__"):
            with suppress(OSError, AttributeError):
                return int(body.tell()) >= 0  # Then `requests` can rewind it.
        return isinstance(body, bytes | str | None)

    def rewind(self) -> None:
        if not isinstance(self.native.body, bytes | str | None):
            requests.utils.rewind_body(self.native)

    def never_left(self, error: BaseException) -> bool:
        # Only if it is from the only try, and not from the last of several.
        sender, send = self.sender, getattr(self._send, "__func__", self._send)
        is_plain = unwrap(send) is unwrap(vars(HTTPAdapter)["send"])
        if not (is_plain and isinstance(sender, HTTPAdapter) and sender.max_retries.total == 0):
            return False
        is_connection_error = isinstance(error, requests.ConnectionError) and bool(error.args)
        return is_connection_error and failed_to_connect(error.args[0])

    def contents(self) -> Contents | None:
        route = self._named
        # An adapter of the user's own class may add credentials.
        is_plain = type(self.sender).__module__.startswith(("requests.", "cb_core."))
        sender = None if is_plain else self.sender
        pool = getattr(getattr(self.sender, "poolmanager", None), "connection_pool_kw", {})
        certificates = (repr(route.get("cert")), pool.get("ssl_context"), pool.get("cert_file"))
        credentials = (certificates, repr(route.get("proxies") or None))
        return Contents(self.native.headers.items(), self.native.body, credentials, sender)

    def keep(self, whole: Response) -> Reply:
        return Reply(whole.status_code, whole.reason, whole.headers, whole.encoding, whole.content)

    def restore(self, reply: Reply) -> Response:
        response = Response()
        response.status_code, response.reason, headers, response.encoding, content = reply
        response.headers, response.raw = CaseInsensitiveDict(headers), io.BytesIO(content)
        return response

    def adopt(self, response: Response) -> Response:
        response.request = response.request or self.native
        response.url = response.url or self.url
        return response


def _translated(error: BaseException) -> BaseException:
    found = (new(error) for old, new in _TRANSLATIONS.items() if isinstance(error, old))
    return next(found, error)
