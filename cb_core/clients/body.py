"""Count the outcome of a body that is read after its response has been returned."""

from collections.abc import Callable
from typing import Any, TypeVar

from cb_core.clients.time_limit import TimeLimit
from cb_core.errors import CallTimeoutError
from cb_core.runtime.attempt import Attempt

T = TypeVar("T")


class Body:
    """A body that breaks is a failure. One that ends, or that its reader leaves, is a success."""

    # Gives the error that the caller will get, so that `failures` can name its type.
    translate: Callable[[BaseException], BaseException] | None = None
    is_reading = False

    def __init__(self, attempt: Attempt, limit: TimeLimit | None) -> None:
        self.attempt, self.limit, self.now = attempt, limit, attempt.state.context.now
        self.end_wait()

    def begin_wait(self) -> None:
        """Note that its reader waits for the host. The time between waits is the reader's own."""
        self.attempt.waiting_since = self.now()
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
        self.attempt.raised(self.translate(error) if self.translate else error)

    def timed_out(self, limit: TimeLimit) -> CallTimeoutError:
        return self.attempt.timed_out(limit.seconds, own_wait=limit.own_wait)

    def end(self) -> None:
        if not self.is_reading:  # Otherwise the read in progress decides.
            self.attempt.success()

    def leave(self) -> None:
        """Its reader has closed or dropped it. The garbage collector may call this."""
        if self.attempt.unsettled and not self.is_reading:
            self.attempt.reader_left()

    __del__ = leave
