"""A request of `requests`, on its way to a transport adapter."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import cache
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
from cb_core.clients.requests import elapsed, errors
from cb_core.clients.time_limit import TimeLimit
from cb_core.clients.urllib3 import pools
from cb_core.clients.urllib3.body import failed_to_connect, watched
from cb_core.util.logs import log

DEFAULT_TIMEOUT = (3.0, 15.0)  # The adapter's: to connect, and between reads.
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
        stream: bool = False,
        timeout: Any = None,
        **route: Any,
    ) -> None:
        """`send` is the sender's own. `route` is `verify`, `cert` and `proxies`."""
        self.native, self.method, self.is_streamed = request, request.method or "", bool(stream)
        self.origin = origin_of(request.url or "")
        self._send, self._sender, self._timeout, self._route = send, sender, timeout, route

    @property
    def url(self) -> str:
        return str(self.native.url)

    def send(self, limit: TimeLimit | None) -> Response:
        timeout = self.default_timeout if self._timeout is None else self._timeout
        if limit is None:
            return self._send(self.native, stream=self.is_streamed, timeout=timeout, **self._route)
        if self._timeout is None and timeout == DEFAULT_TIMEOUT:
            timeout = (DEFAULT_TIMEOUT[0], None)  # Or it would cut a longer limit short.
        if not hasattr(HTTPAdapter, "get_connection_with_tls_context"):
            _warn_that_requests_is_too_old()
        elif isinstance(self._sender, HTTPAdapter):
            with suppress(Exception):  # What is wrong with the URL is for `send` to raise.
                route = {"verify": True, **self._route}
                pools.adapt(self._sender.get_connection_with_tls_context(self.native, **route))
        with limit.applied():
            timeout = pools.clip(timeout, limit)
            return self._send(self.native, stream=self.is_streamed, timeout=timeout, **self._route)

    def watch(self, response: Response, body: Body) -> Response:
        body.translate = _translated
        response.raw = watched(response.raw, body)
        return response

    def read(self, response: Response, limit: TimeLimit | None) -> Response:
        elapsed.read_body(self.native, response)
        return response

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
        sender, is_plain = self._sender, getattr(self._send, "__func__", None) is HTTPAdapter.send
        if not (is_plain and isinstance(sender, HTTPAdapter) and sender.max_retries.total == 0):
            return False
        is_connection_error = isinstance(error, requests.ConnectionError) and bool(error.args)
        return is_connection_error and failed_to_connect(error.args[0])

    def contents(self) -> Contents | None:
        route = self._route
        # An adapter of the user's own class may add credentials.
        is_plain = type(self._sender).__module__.startswith(("requests.", "cb_core."))
        sender = None if is_plain else self._sender
        pool = getattr(getattr(self._sender, "poolmanager", None), "connection_pool_kw", {})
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


@cache  # Once.
def _warn_that_requests_is_too_old() -> None:
    log.warning(
        "With this version of requests, the adapter's timeout limits each read but not the whole "
        "request. Upgrade to requests 2.32.2 or newer."
    )
