"""One request to a protected route, and how its response counts."""

from typing import Any, Self

from cb_core.calls.admission import seat, seat_async
from cb_core.calls.breaker import Breaker
from cb_core.config.priorities import Priority, priority
from cb_core.runtime.fast_path import FastPath
from cb_core.runtime.permit import Permit, Stream


class RouteCall:
    """One request to a protected route. The view runs between `enter` and `leave`."""

    def __init__(self, permit: Permit) -> None:
        self.error: BaseException | None = None  # What the view raised, if the framework caught it.
        self._stream = Stream(permit)
        self._priority = priority(permit._options.priority or Priority.NORMAL)
        self._has_priority = permit._options.priority is not None

    @classmethod
    def begin(cls, breaker: Breaker) -> Self:
        """Admit the request, or raise the rejection."""
        return cls(seat(breaker._pass()))

    @classmethod
    async def begin_async(cls, breaker: Breaker) -> Self:
        return cls(await seat_async(await breaker._pass_async(can_time_out=False)))

    def enter(self) -> Self:
        self._stream.permit.__enter__()
        if self._has_priority:
            self._priority.__enter__()
        return self

    def leave(self) -> None:
        if self._stream.permit._inside:
            self._stream.permit._leave()
            if self._has_priority:
                self._priority.__exit__()

    def answered(self, status: int) -> bool:
        """Count the status, and tell whether the outcome is still open, for the body to decide."""
        permit = self._stream.permit
        error, self.error = self.error, None
        is_failure = status in permit._cell.policy.failure_statuses
        if error is not None and (is_failure or status >= 500):
            permit._raised(error)
        elif is_failure:
            permit._fail(None, f"HTTP {status}")
        elif status >= 400:
            permit.ignore()  # A 404 says nothing of the dependency, and must not be the probe.
        return bool(permit._unsettled)

    def settle(self, status: int, is_streamed: bool) -> "RouteCall | None":
        """Count a whole response, or return the visit that its streamed body must carry."""
        if self.answered(status) and is_streamed:
            return self
        self.end()
        return None

    def raised(self, error: BaseException) -> None:
        self._stream.permit._raised(error)

    def end(self) -> None:
        """Count a success, unless something else was counted."""
        self._stream.permit.success()

    # Around each wait for a piece of the body.

    def __enter__(self) -> None:
        self._stream.__enter__()
        if self._has_priority:
            self._priority.__enter__()

    def __exit__(self, *exception: Any) -> None:
        if self._has_priority:
            self._priority.__exit__()
        self._stream.__exit__(*exception)

    def __del__(self) -> None:
        self._stream.permit._let_go()


class FastRouteCall:
    """A visit with no guard and no priority. It becomes a whole one only if it is unusual."""

    __slots__ = ("_breaker", "_lane", "_started", "error")

    def __init__(self, breaker: Breaker, lane: FastPath, started: float) -> None:
        self._breaker, self._lane, self._started = breaker, lane, started
        self.error: BaseException | None = None

    def settle(self, status: int, is_streamed: bool) -> RouteCall | None:
        lane = self._lane
        if is_streamed or status >= 400 or status in lane.cell.policy.failure_statuses:
            return self._whole().settle(status, is_streamed)
        ended = lane.now()
        lane.succeed(ended - self._started, ended)
        return None

    def raised(self, error: BaseException) -> None:
        self._whole().raised(error)

    def leave(self) -> None:
        pass

    def _whole(self) -> RouteCall:
        lane = self._lane
        visit = RouteCall(Permit(lane.cell, lane.ticket, self._breaker._options, self._started))
        visit.error = self.error
        return visit


def begin_fast(breaker: Breaker) -> FastRouteCall | None:
    lane = breaker._gate.lane
    now = lane.now()
    return FastRouteCall(breaker, lane, now) if now < lane.until and breaker._is_plain else None


class _Closing:
    def __init__(self, visit: RouteCall, body: Any) -> None:
        self._visit = visit
        self._body = body
        self._pieces: Any = None

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                self._body.close()
        finally:
            self._visit.end()


class Body(_Closing):
    """A streamed body, which keeps its slot until it ends and is a failure if it breaks."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._visit:
            if self._pieces is None:
                self._pieces = iter(self._body)
            return next(self._pieces)


class AsyncBody(_Closing):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        with self._visit:
            if self._pieces is None:
                self._pieces = aiter(self._body)
            return await anext(self._pieces)
