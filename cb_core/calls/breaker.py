"""The handle that call sites use."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from math import inf
from sys import _getframe
from types import CodeType, FrameType, TracebackType
from typing import Any, ParamSpec, TypeVar, cast

from cb_core.calls.admission import seat, seat_async
from cb_core.calls.call import Call
from cb_core.calls.fallback import fallback_for
from cb_core.calls.interrupts import WatchedExit, block_being_entered, when_dropped
from cb_core.calls.timeout import Deadline
from cb_core.circuit.machine import BYSTANDER
from cb_core.config.declaration import NO_DECLARATION, REQUIRES_OPT_IN, TIMEOUT
from cb_core.fleet.flush import flushed
from cb_core.runtime import permit as permits
from cb_core.runtime.fast_path import FastPath
from cb_core.runtime.options import CallOptions, Fallback
from cb_core.runtime.permit import LanePermit, Permit
from cb_core.runtime.state import BreakerState
from cb_core.runtime.status import Status
from cb_core.runtime.worker import Worker

P = ParamSpec("P")
T = TypeVar("T")

NO_LANE = FastPath(time.monotonic, BYSTANDER)
_MOST_PLAIN_BLOCKS = 1000  # Code that is compiled at run time must not pile up.
_CAN_SUSPEND = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_without_init = object.__new__
_CAN_TIME_OUT = NO_DECLARATION.allowing(TIMEOUT)


class BreakerRef:
    """Where the call sites of one name find its lane.

    In Django and Flask a call site exists before its breaker does, and which breaker it means can
    change. So a gate begins with a lane that admits nothing, and the general path fills it in.
    """

    __slots__ = ("find", "is_fixed", "lane", "name", "plain_blocks")

    def __init__(
        self, name: str, find: Callable[[], Worker], is_fixed: Callable[[Worker], bool]
    ) -> None:
        self.name = name
        self.lane = NO_LANE
        self.find = find
        self.is_fixed = is_fixed  # Will `find` give this worker to every caller?
        # By id, the code whose blocks end in the frame where they began.
        self.plain_blocks: dict[int, CodeType] = {}


class Breaker:
    """One call site's options over the state that all users of a name share."""

    __slots__ = ("_blocks", "_deadlines", "_gate", "_is_plain", "_options")

    def __init__(self, gate: BreakerRef, options: CallOptions) -> None:
        self._gate = gate
        self._options = options
        self._is_plain = options.is_plain and not options.priority
        self._blocks: dict[FrameType, Permit] = {}  # Each frame's innermost.
        self._deadlines: dict[Permit, Deadline] = {}
        self._watch_blocks(gate.lane.until == -inf)  # Unless it is known to have no bulkhead.

    @property
    def name(self) -> str:
        return self._gate.name

    def __repr__(self) -> str:
        return f"<Breaker {self.name!r}>"

    def status(self) -> Status:
        """Return this worker's view. `control.status` gives the view across all workers."""
        worker = self._gate.find()
        return worker.own_status(worker.states[self.name])

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = Call(self, fn, args, kwargs).run()
        return result

    async def call_async(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        result: T = await Call(self, fn, args, kwargs).run_async()
        return result

    def acquire(self) -> Permit:
        """Return a permit for the caller to settle, or raise the rejection."""
        self._options.check_fits("a permit that is settled by hand")
        return seat(self._pass())

    async def acquire_async(self) -> Permit:
        self._options.check_fits("a permit that is settled by hand")
        return await seat_async(await self._pass_async(can_time_out=False))

    def __enter__(self) -> Permit:
        # The healthy block's path repeats the decorator's, and for the same reason.
        gate, frame = self._gate, _getframe(1)
        lane = gate.lane
        now = lane.now
        started = now()
        if started < lane.until and self._is_plain and id(frame.f_code) in gate.plain_blocks:
            permit = _without_init(LanePermit)
            permit.lane, permit._started, permit._options = lane, started, self._options
            permit._unsettled = [True]
            if self._blocks.setdefault(frame, permit) is not permit:
                permit._below, self._blocks[frame] = self._blocks[frame], permit
            return permit
        block = block_being_entered(self)
        self._options.check_fits("a blocking `with` block")
        return self._enter(seat(self._watched(self._pass(), block, frame)), frame)

    async def __aenter__(self) -> Permit:
        block = block_being_entered(self)
        self._options.check_fits("an `async with` block", can_time_out=True)
        # A generator may yield inside its block, and then its consumer would be cancelled.
        frame = _getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") == "contextlib":
            frame = frame.f_back
        in_generator = frame.f_code.co_flags & CO_ASYNC_GENERATOR
        can_time_out = not in_generator or TIMEOUT in self._options.named
        permit = await self._pass_async(can_time_out=can_time_out)
        await seat_async(self._watched(permit, block, _getframe(1)))
        if can_time_out and permit._cell.policy.timeout:
            deadline = self._deadlines[permit] = Deadline(permit)
            await deadline.__aenter__()
        return self._enter(permit, _getframe(1))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        frame = _getframe(1)
        permit = self._blocks.get(frame)
        if type(permit) is not LanePermit or error is not None or permit._below:
            self._leave(frame).__exit__(kind, error, traceback)
            flushed.__exit__(kind, error, traceback)
            return
        del self._blocks[frame]
        try:
            permit._unsettled.pop()
        except IndexError:  # It was settled by hand.
            return
        lane = permit.lane
        now = lane.now
        lane.ended = ended = now()
        took = ended - permit._started
        lane.durations.append(took)
        if took > lane.slow or len(lane.durations) > lane.limit:
            lane.cell.fold(lane)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        _block: object = None,  # For `WatchedExit`.
    ) -> None:
        permit = self._leave(_getframe(1))
        try:
            if deadline := self._deadlines.pop(permit, None):
                await deadline.__aexit__(kind, error, traceback)
        finally:
            permit.__exit__(kind, error, traceback)
            await flushed.__aexit__(kind, error, traceback)

    # Threads, tasks and generators share a handle. The frame that holds the `with` tells whose
    # block is ending; where an ExitStack hides that frame, the context does.

    def _enter(self, permit: Permit, frame: FrameType) -> Permit:
        permit._below, self._blocks[frame] = self._blocks.get(frame), permit
        return permit.__enter__()

    def _leave(self, frame: FrameType) -> Permit:
        blocks = self._blocks
        if frame in blocks:
            code, known = frame.f_code, self._gate.plain_blocks
            if "__enter__" not in code.co_names and len(known) < _MOST_PLAIN_BLOCKS:
                known[id(code)] = code
        else:
            frames = {permit: began_in for began_in, permit in blocks.copy().items()}
            ours = [permit for permit in permits.entered.get() if permit in frames]
            frame = frames[(ours or list(frames))[-1]]
        return self._pop(frame)

    def _pop(self, frame: FrameType) -> Permit:
        permit = self._blocks[frame]
        if permit._below:
            self._blocks[frame] = permit._below
        else:
            del self._blocks[frame]
        return permit

    # A signal handler that raises can keep `__exit__` from running, and the slot must not be lost.

    def _watched(self, permit: Permit, block: Any, frame: FrameType) -> Permit:
        self._watch_blocks(bool(permit._cell.policy.max_concurrent))
        permit._watch = when_dropped(block, partial(self._abandon, permit, frame))
        return permit

    def _watch_blocks(self, is_needed: bool) -> None:
        # By its class, so that a block without a bulkhead pays nothing.
        if is_needed != isinstance(self, _WatchedBreaker):
            self.__class__ = _WatchedBreaker if is_needed else Breaker

    def _abandon(self, permit: Permit, frame: FrameType) -> None:
        permit._abandon()
        # The garbage collector calls this before it closes a generator, whose block then does end.
        if self._blocks.get(frame) is permit and not frame.f_code.co_flags & _CAN_SUSPEND:
            self._pop(frame)

    def _cell(self) -> BreakerState:
        return self._gate.find().states[self._gate.name]

    def _pass(self) -> Permit:
        if permit := permits.from_lane(self._gate.lane, self._options):
            return permit
        worker = self._gate.find()
        worker.sync.wait(worker.wants_lease(self.name, self._options.probe))
        with flushed:
            return self._admit(worker)

    async def _pass_async(self, *, can_time_out: bool = True) -> Permit:
        if permit := permits.from_lane(self._gate.lane, self._options):
            return permit
        worker = self._gate.find()
        if can_time_out:  # Only now is it known that this handle serves async code.
            worker.states[self.name].declare(_CAN_TIME_OUT)
        await worker.sync.wait_async(worker.wants_lease(self.name, self._options.probe))
        async with flushed:
            return self._admit(worker)

    def _admit(self, worker: Worker) -> Permit:
        gate = self._gate
        cell = worker.states[gate.name]
        if cell.declared.fields:
            _warn_of_idle_guards(cell)
        try:
            return permits.admit(cell, self._options)
        finally:
            if gate.is_fixed(worker):
                gate.lane = cell.lane
                if not gate.is_fixed(worker):  # The gates were emptied between those two lines.
                    gate.lane = NO_LANE

    def _fallback(self, error: BaseException, permit: Permit | None) -> Fallback | None:
        # The wrappers that ask this are never made for a call site with `last_good`.
        return cast(Fallback | None, fallback_for(self._options, error, permit))

    def _raised_in_lane(
        self, error: BaseException, lane: FastPath, started: float
    ) -> Fallback | None:
        permit = Permit(lane.cell, lane.ticket, self._options, started)
        permit._raised(error)
        return self._fallback(error, permit)


class _WatchedBreaker(Breaker):
    __slots__ = ()
    __exit__ = WatchedExit(Breaker.__exit__)
    __aexit__ = WatchedExit(Breaker.__aexit__)


def _warn_of_idle_guards(cell: BreakerState) -> None:
    for guard, why in REQUIRES_OPT_IN.items():
        if cell.layer.policy.get(guard) and guard not in cell.declaration.allows:
            cell.around.warnings.once(
                (cell.name, guard),
                f"The {guard} in the settings of breaker {cell.name!r} does nothing in this "
                f"process. {why}, so the code must name {guard}= too. A route cannot.",
            )
    if not cell.policy.max_concurrent and "max_concurrent" not in cell.declared.fields:
        for field in {"bulkhead", "max_wait"} & {*cell.declaration.fields, *cell.layer.policy}:
            cell.around.warnings.once(
                (cell.name, "bulkhead"),
                f"The {field} of breaker {cell.name!r} does nothing without max_concurrent.",
            )
