"""`OUTGOING` for `httpx` and `httpx2`."""

from typing import Any

from cb_core.clients.hooks import Hook, protecting
from cb_core.clients.httpx.request import AsyncHttpxRequest, HttpxRequest


def hooks(library: Any) -> list[Hook]:
    return [
        Hook(library.HTTPTransport, "handle_request", protecting(HttpxRequest)),
        Hook(library.AsyncHTTPTransport, "handle_async_request", protecting(AsyncHttpxRequest)),
    ]
