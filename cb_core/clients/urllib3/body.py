"""Watch a urllib3 response that is read later, as is the `raw` of a streamed one in `requests`."""

from collections.abc import Iterator
from typing import Any

import urllib3

from cb_core.clients.body import Body, WatchedFile


class WatchedResponse(WatchedFile, urllib3.HTTPResponse):
    def read_chunked(self, *args: Any, **kwargs: Any) -> Any:
        chunks: Iterator[bytes] = self._watched.read_chunked(*args, **kwargs)
        while (chunk := self._watch(next, chunks, None)) is not None:
            yield chunk


def watched(raw: Any, body: Body) -> Any:
    if type(raw) is urllib3.HTTPResponse and not raw.isclosed() and raw.length_remaining != 0:
        return WatchedResponse(raw, body)
    body.end()
    return raw


def failed_to_connect(error: object) -> bool:
    """Take urllib3's error for one try."""
    if isinstance(error, urllib3.exceptions.MaxRetryError):
        error = error.reason
    if isinstance(error, urllib3.exceptions.ProxyError):
        error = error.original_error
    # A refused connection and a failed DNS lookup are subclasses of it.
    return isinstance(error, urllib3.exceptions.ConnectTimeoutError)
