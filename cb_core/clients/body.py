"""Count the outcome of a body that is read after its response has been returned."""

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, TypeVar

from cb_core.clients.time_limit import TimeLimit
from cb_core.runtime.attempt import Attempt
from cb_core.runtime.options import CallOptions
from cb_core.runtime.state import Path
from cb_core.util import event_loops

T = TypeVar("T")


class Body:
    """A body that breaks is a failure. One that ends, or that its reader leaves, is a success."""

    attempt: Attempt
    limit: TimeLimit | None = None
    # Gives the error that the caller will get, so that `failures` can name its type.
    translate: Callable[[BaseException], BaseException] | None = None
    now: Callable[[], float]
    _is_reading = False

    def __init__(self, attempt: Attempt, limit: TimeLimit | None) -> None:
        self.attempt, self.limit, self.now = attempt, limit, attempt.state.context.now

    def read(self, read: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self._is_reading, began = True, self.now()
        try:
            return read(*args, **kwargs)
        except BaseException as error:
            self.broke(error, began)
            raise
        finally:
            self._is_reading = False

    async def read_async(self, read: Callable[..., Awaitable[T]], *args: Any, **kwargs: Any) -> T:
        self._is_reading, began = True, self.now()
        try:
            if self.limit is None:
                return await read(*args, **kwargs)
            async with event_loops.timeout(self.limit.left()):
                return await read(*args, **kwargs)
        except BaseException as error:
            self.broke(error, began)
            raise
        finally:
            self._is_reading = False

    def broke(self, error: BaseException, waiting_since: float | None = None) -> None:
        """Count an error. If the time limit caused it, raise the timeout in its place."""
        attempt, limit = self.attempt, self.limit
        if limit and limit.explains(error):
            raise attempt.timed_out(limit.seconds, own_wait=limit.pool_wait) from error
        attempt.waiting_since = waiting_since
        attempt.raised(self.translate(error) if self.translate else error)

    def end(self) -> None:
        if not self._is_reading:  # Otherwise the read in progress decides.
            self.attempt.success()

    def __del__(self) -> None:
        if self.attempt.unsettled:
            self.attempt.reader_left()


class FastBody(Body):
    """Of a request on the fast path. It gets an attempt only if it ends unusually."""

    def __init__(self, path: Path, options: CallOptions, started: float) -> None:
        self._unsettled, self._options, self._started = [path], options, started
        self._path, self.now, self._took = path, path.now, path.now() - started

    @cached_property
    def attempt(self) -> Attempt:  # type: ignore[override]
        attempt = Attempt(self._path.state, self._path.ticket, self._options, self._started)
        attempt.first_item_took = self._took
        if not self._unsettled:
            attempt.unsettled.clear()
        self._unsettled.clear()
        return attempt

    def end(self) -> None:
        if self._unsettled and not self._is_reading:
            self._unsettled.clear()
            self._path.succeed(self._took, self.now())

    def __del__(self) -> None:
        if self._unsettled:
            self.attempt.reader_left()


class Watched:
    """Mixed into a subclass of a client's reader, since callers hand it to code that checks types.

    All the state stays in the wrapped reader, so attributes are read and set there.
    """

    _watched: Any
    _outcome: Body

    def __init__(self, reader: object, body: Body) -> None:
        vars(self).update(_watched=reader, _outcome=body)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_watched"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._watched, name, value)

    def __del__(self) -> None:
        pass  # The wrapped reader closes itself when it is freed.


class WatchedFile(Watched):
    """For a blocking response of `http.client` or urllib3."""

    def read(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._watched.read, *args, **kwargs)

    def read1(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._watched.read1, *args, **kwargs)

    def close(self) -> None:
        self._watched.close()
        self._outcome.end()

    def _watch(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        data = self._outcome.read(read, *args, **kwargs)
        if self._watched.isclosed():
            self._ended()
        return data

    def _ended(self) -> None:
        self._outcome.end()
