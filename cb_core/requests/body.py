"""Count the outcome of a body that is read after `send` has returned."""

from collections.abc import Callable, Iterator
from typing import Any

import requests
import urllib3

from cb_core.requests.deadline import SocketDeadline
from cb_core.runtime.stream import Stream

# What requests makes of urllib3's errors, so that `failures` and `ignore` can name its types.
_TRANSLATIONS = {
    urllib3.exceptions.ProtocolError: requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.DecodeError: requests.exceptions.ContentDecodingError,
    urllib3.exceptions.ReadTimeoutError: requests.exceptions.ConnectionError,
    urllib3.exceptions.SSLError: requests.exceptions.SSLError,
}


def can_watch(raw: object) -> bool:
    return type(raw) is urllib3.HTTPResponse and not raw.isclosed() and raw.length_remaining != 0


class WatchedBody(urllib3.HTTPResponse):
    """Wraps `response.raw`, and counts a failure if the body breaks, otherwise a success.

    It is a subclass because callers hand `raw` to code that checks its type. All the state stays
    in the wrapped response, so attributes such as `decode_content` are read and set there.
    """

    def __init__(self, raw: object, stream: Stream, deadline: SocketDeadline | None) -> None:
        vars(self).update(_raw=raw, _stream=stream, _deadline=deadline)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._raw, name, value)

    def read(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._raw.read, *args, **kwargs)

    def read1(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._raw.read1, *args, **kwargs)

    def read_chunked(self, *args: Any, **kwargs: Any) -> Any:
        chunks: Iterator[bytes] = self._raw.read_chunked(*args, **kwargs)
        while (chunk := self._watch(next, chunks, None)) is not None:
            yield chunk

    def close(self) -> None:
        self._raw.close()
        if not self._stream.attempt.is_inside:  # Otherwise the read in progress decides.
            self._stream.attempt.success()

    def __del__(self) -> None:
        self._stream.attempt.reader_left()  # The wrapped response closes itself when it is freed.

    def _watch(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stream, deadline = self._stream, self._deadline
        with stream:
            try:
                data = read(*args, **kwargs)
            except urllib3.exceptions.HTTPError as error:
                if deadline and deadline.has_passed():
                    raise stream.attempt.timed_out(
                        deadline.seconds, own_wait=deadline.pool_wait
                    ) from error
                for original, translated in _TRANSLATIONS.items():
                    if isinstance(error, original):
                        stream.attempt.raised(translated(error))
                raise
        if self.isclosed():
            stream.attempt.success()
        return data
