"""Count the outcome of a body that is read after its response has been returned."""

from collections.abc import Callable, Iterator
from http.client import IncompleteRead
from typing import Any, TypeVar

from cb_core.calls.permit import CallPermit
from cb_core.errors import CallTimeoutError
from cb_core.outgoing import Function
from cb_core.outgoing.time_limit import TimeLimit
from cb_core.util.logs import log_bug

T = TypeVar("T")


class Body:
    """A body that breaks is a failure. One that ends, or that its reader leaves, is a success."""

    # Gives the error that the caller will get, so that `failures` can name its type.
    translate: Callable[[BaseException], BaseException] | None = None
    is_reading = False

    def __init__(self, permit: CallPermit, limit: TimeLimit | None) -> None:
        self.permit, self.limit, self.now = permit, limit, permit.state.context.now
        self.end_wait()

    def begin_wait(self) -> None:
        """Note that its reader waits for the host. The time between waits is the reader's own."""
        self.permit.waiting_since = self.now()
        if self.limit:
            self.limit.resume()

    def end_wait(self) -> None:
        if self.limit:
            self.limit.pause()

    def read(self, read: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self.is_reading = True
        self.begin_wait()
        try:
            return read(*args, **kwargs)
        except BaseException as error:
            self.broke(error)
            raise
        finally:
            self.is_reading = False
            self.end_wait()

    def broke(self, error: BaseException) -> None:
        """Count an error. If the time limit caused it, raise the timeout in its place."""
        if self.limit and self.limit.explains(error):
            raise self.timed_out(self.limit) from error
        self.permit.raised(self.translate(error) if self.translate else error)

    def timed_out(self, limit: TimeLimit) -> CallTimeoutError:
        return self.permit.timed_out(limit.seconds, own_wait=limit.own_wait)

    def end(self) -> None:
        if not self.is_reading:  # Otherwise the read in progress decides.
            self.permit.success()

    def leave(self) -> None:
        """Its reader has closed or dropped it. The garbage collector may call this."""
        if self.permit.unsettled and not self.is_reading:
            self.permit.reader_left()

    __del__ = leave


# Watch a response of `http.client` or urllib3 as its owner reads it, without replacing it.
# The response is given its `Body` as an attribute. The methods of its class are decorated with the
# functions here, which do nothing for a response that has none.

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
        if not (body.permit.unsettled and response.isclosed()):
            return
        # Read in parts, a cut body just ends early: in `http.client`, and in boto3's urllib3.
        if missing := getattr(response, "length", 0) or getattr(response, "length_remaining", 0):
            body.permit.raised(IncompleteRead(b"", missing))
        body.end()
    except Exception as error:
        log_bug("The request is not counted: ending its body", error)
