"""Watch a response of `http.client` or urllib3 as its owner reads it, without replacing it.

The response is given its `Body` as an attribute. The methods of its class are decorated with the
functions here, which do nothing for a response that has none.
"""

from collections.abc import Iterator
from http.client import IncompleteRead
from typing import Any

from cb_core.clients.body import Body
from cb_core.clients.patching import Function
from cb_core.util.logs import log_bug

_BODY = "_breakerboard_body"


def attach(response: object, body: Body) -> None:
    setattr(response, _BODY, body)


def reading(method: Function) -> Function:
    def read(self: Any, *args: Any, **kwargs: Any) -> Any:
        body = getattr(self, _BODY, None)
        if body is None or body.is_reading:  # One way to read may call another.
            return method(self, *args, **kwargs)
        data = body.read(method, self, *args, **kwargs)
        _end_if_closed(self, body)
        return data

    return read


def iterating(method: Function) -> Function:
    def iterate(self: Any, *args: Any, **kwargs: Any) -> Any:
        chunks, body = method(self, *args, **kwargs), getattr(self, _BODY, None)
        return chunks if body is None else _watched_chunks(self, body, chunks)

    return iterate


def closing(method: Function) -> Function:
    def close(self: Any) -> Any:
        try:
            return method(self)
        finally:
            if body := getattr(self, _BODY, None):
                body.leave()

    return close


def _watched_chunks(response: Any, body: Body, chunks: Iterator[bytes]) -> Iterator[bytes]:
    while (chunk := body.read(next, chunks, None)) is not None:
        yield chunk
    _end_if_closed(response, body)


def _end_if_closed(response: Any, body: Body) -> None:
    try:
        if not (body.attempt.unsettled and response.isclosed()):
            return
        # Read in parts, a cut body just ends early: in `http.client`, and in boto3's urllib3.
        if missing := getattr(response, "length", 0) or getattr(response, "length_remaining", 0):
            body.attempt.raised(IncompleteRead(b"", missing))
        body.end()
    except Exception as error:
        log_bug("The request is not counted: ending its body", error)
