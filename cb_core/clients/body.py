"""Count the outcome of a body that is read after its response has been returned."""

from collections.abc import Callable
from typing import Any, TypeVar

from cb_core.clients.time_limit import TimeLimit
from cb_core.runtime.attempt import Attempt

T = TypeVar("T")


class Body:
    """A body that breaks is a failure. One that ends, or that its reader leaves, is a success."""

    # Gives the error that the caller will get, so that `failures` can name its type.
    translate: Callable[[BaseException], BaseException] | None = None
    is_reading = False

    def __init__(self, attempt: Attempt, limit: TimeLimit | None) -> None:
        self.attempt, self.limit, self.now = attempt, limit, attempt.state.context.now

    def read(self, read: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self.is_reading, began = True, self.now()
        try:
            return read(*args, **kwargs)
        except BaseException as error:
            self.broke(error, began)
            raise
        finally:
            self.is_reading = False

    def broke(self, error: BaseException, waiting_since: float | None = None) -> None:
        """Count an error. If the time limit caused it, raise the timeout in its place."""
        attempt, limit = self.attempt, self.limit
        if limit and limit.explains(error):
            raise attempt.timed_out(limit.seconds, own_wait=limit.pool_wait) from error
        attempt.waiting_since = waiting_since
        attempt.raised(self.translate(error) if self.translate else error)

    def end(self) -> None:
        if not self.is_reading:  # Otherwise the read in progress decides.
            self.attempt.success()

    def leave(self) -> None:
        """Its reader has closed or dropped it. The garbage collector may call this."""
        if self.attempt.unsettled and not self.is_reading:
            self.attempt.reader_left()

    __del__ = leave
