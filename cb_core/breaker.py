"""The handle that call sites use."""

import sys
import time
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from types import CoroutineType, TracebackType
from typing import Any, ParamSpec, TypeVar, cast

from cb_core import permit as permits
from cb_core.cell import Cell
from cb_core.circuit import BYSTANDER
from cb_core.errors import ConfigError, RejectedError
from cb_core.events import FallbackUsed
from cb_core.lane import Lane
from cb_core.options import CallOptions, Fallback
from cb_core.permit import Permit
from cb_core.status import Status
from cb_core.worker import Worker

P = ParamSpec("P")
T = TypeVar("T")

NO_LANE = Lane(time.monotonic, BYSTANDER)


class Gate:
    """Where the call sites of one name find its lane.

    In Django and Flask a call site exists before its breaker does, and which breaker it means can
    change. So a gate begins with a lane that admits nothing, and the general path fills it in.
    """

    __slots__ = ("find", "is_fixed", "lane", "name")

    def __init__(
        self, name: str, find: Callable[[], Worker], is_fixed: Callable[[Worker], bool]
    ) -> None:
        self.name = name
        self.lane = NO_LANE
        self.find = find
        self.is_fixed = is_fixed  # Will `find` give this worker to every caller?


class Breaker:
    """One call site's options over the state that all users of a name share."""

    __slots__ = ("_entered", "_options", "_gate")

    def __init__(self, gate: Gate, options: CallOptions) -> None:
        self._gate = gate
        self._options = options
        self._entered: dict[Permit, int] = {}

    @property
    def name(self) -> str:
        return self._gate.name

    def __repr__(self) -> str:
        return f"<Breaker {self.name!r}>"

    def status(self) -> Status:
        """Return this worker's view. `control.status` gives the view across all workers."""
        worker = self._gate.find()
        return worker.own_status(worker.cells[self.name])

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        permit = None
        try:
            permit = self.acquire()
            with permit:
                result = fn(*args, **kwargs)
                if isinstance(result, CoroutineType):
                    permit.ignore()
                    raise self._unseen(result)
                return permit._returned(result)
        except BaseException as error:
            fallback = self._fallback(error, permit)
            if fallback is None:
                raise
            return cast(T, fallback(error, *args, **kwargs))

    async def call_async(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        permit = None
        try:
            permit = await self.acquire_async()
            with permit:
                return permit._returned(await fn(*args, **kwargs))
        except BaseException as error:
            fallback = self._fallback(error, permit)
            if fallback is None:
                raise
            return cast(T, await awaited(fallback(error, *args, **kwargs)))

    def acquire(self) -> Permit:
        """Return a permit for the caller to settle, or raise the rejection."""
        if permit := self._from_lane():
            return permit
        worker = self._gate.find()
        worker.sync.wait(worker.wants_lease(self.name, self._options.probe))
        return self._admit(worker)

    async def acquire_async(self) -> Permit:
        if permit := self._from_lane():
            return permit
        worker = self._gate.find()
        await worker.sync.wait_async(worker.wants_lease(self.name, self._options.probe))
        return self._admit(worker)

    def __enter__(self) -> Permit:
        return self._enter(self.acquire())

    async def __aenter__(self) -> Permit:
        return self._enter(await self.acquire_async())

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave().__exit__(kind, error, traceback)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave().__exit__(kind, error, traceback)

    # Threads, tasks and generators share a handle. The frame that holds the `with` tells whose
    # block is ending; where an ExitStack hides that frame, the context does.

    def _enter(self, permit: Permit) -> Permit:
        self._entered[permit] = id(sys._getframe(2))
        return permit.__enter__()

    def _leave(self) -> Permit:
        frame, entered = id(sys._getframe(2)), self._entered
        ours = [permit for permit in permits.entered.get() if permit in entered]
        same = [permit for permit in ours if entered.get(permit) == frame] or [
            permit for permit, began_in in entered.copy().items() if began_in == frame
        ]
        permit = (same or ours or list(entered))[-1]
        del entered[permit]
        return permit

    def _unseen(self, coroutine: "CoroutineType[Any, Any, Any]") -> ConfigError:
        coroutine.close()
        return ConfigError(
            f"Breaker {self.name!r} cannot see how a coroutine from a plain function ends. "
            "Use call_async, or put protect directly on the async function."
        )

    def _from_lane(self) -> Permit | None:
        lane = self._gate.lane
        now = lane.now()
        return Permit(lane.cell, lane.ticket, self._options, now) if now < lane.until else None

    def _admit(self, worker: Worker) -> Permit:
        gate = self._gate
        cell = worker.cells[gate.name]
        permit = permits.admit(cell, self._options)
        if gate.is_fixed(worker):
            gate.lane = cell.lane
            if not gate.is_fixed(worker):  # The gates were emptied between those two lines.
                gate.lane = NO_LANE
        return permit

    def _fallback(self, error: BaseException, permit: Permit | None) -> Fallback | None:
        if permit is None and not isinstance(error, RejectedError):
            return None
        cell = permit._cell if permit else self._gate.find().cells[self.name]
        return answer(cell, self._options, error, permit)

    def _raised_in_lane(self, error: BaseException, lane: Lane, started: float) -> Fallback | None:
        permit = Permit(lane.cell, lane.ticket, self._options, started)
        permit._raised(error)
        return self._fallback(error, permit)


def answer(
    cell: Cell, options: CallOptions, error: BaseException, permit: Permit | None
) -> Fallback | None:
    """Return the fallback for this breaker's own rejection (no permit) or a counted failure."""
    rejected = permit is None and isinstance(error, RejectedError)
    # A cancellation or an abort may count as a failure, but must go on its way.
    failed = permit is not None and permit._failed and isinstance(error, Exception)
    fallback = options.fallback_for(error, rejected=rejected) if rejected or failed else None
    if fallback is not None:
        cell.around.listeners.emit(FallbackUsed(cell.name, error))
    return fallback


async def awaited(value: Any) -> Any:
    """Let an async call site have a plain fallback."""
    return await value if isawaitable(value) else value
