"""Watch a body that is read after `send` has returned."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import requests
import urllib3

from cb_core.requests.deadline import Deadline
from cb_core.runtime.stream import Stream


def watch(raw: object, stream: Stream, deadline: Deadline | None) -> bool:
    """Have the body settle the stream's attempt, and tell whether it will."""
    if type(raw) is not urllib3.HTTPResponse or raw.isclosed() or raw.length_remaining == 0:
        return False
    # Not a proxy: callers hand `raw` to code that wants the real thing.
    raw.__class__ = _WatchedBody
    raw.__dict__["_breakerboard"] = _Watch(stream, deadline, [])
    return True


class _Watch(NamedTuple):
    stream: Stream
    deadline: Deadline | None
    reading: list[bool]  # Not empty during a read.


# What requests makes of urllib3's errors, so that `failures` and `ignore` can name its types.
_TRANSLATIONS = {
    urllib3.exceptions.ProtocolError: requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.DecodeError: requests.exceptions.ContentDecodingError,
    urllib3.exceptions.ReadTimeoutError: requests.exceptions.ConnectionError,
    urllib3.exceptions.SSLError: requests.exceptions.SSLError,
}


class _WatchedBody(urllib3.HTTPResponse):
    """A streamed body that settles its call: a failure if it breaks, otherwise a success."""

    _breakerboard: _Watch

    def read(self, *args: Any, **kwargs: Any) -> bytes:
        with self._reading():
            return super().read(*args, **kwargs)

    def read1(self, *args: Any, **kwargs: Any) -> bytes:
        with self._reading():
            return super().read1(*args, **kwargs)

    def read_chunked(self, *args: Any, **kwargs: Any) -> Any:
        chunks = super().read_chunked(*args, **kwargs)
        while True:
            with self._reading():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def close(self) -> None:
        super().close()
        if not self._breakerboard.reading:
            self._breakerboard.stream.attempt.success()

    def __del__(self) -> None:
        self._breakerboard.stream.attempt.reader_left()
        super().__del__()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        stream, deadline, reading = self._breakerboard
        reading.append(True)
        try:
            with stream:
                try:
                    yield
                except urllib3.exceptions.HTTPError as error:
                    if deadline and deadline.has_passed():
                        raise stream.attempt.timed_out(deadline.seconds) from error
                    for theirs, ours in _TRANSLATIONS.items():
                        if isinstance(error, theirs):
                            stream.attempt.raised(ours(error))
                    raise
        finally:
            reading.pop()
        if self.isclosed():
            stream.attempt.success()
