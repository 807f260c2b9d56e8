"""The handle that `get` returns, and how it tells which of its `with` blocks is ending.

Threads, tasks and generators share one `Breaker`, and `__exit__` is told nothing of the block that
it ends. A stack for each thread would be wrong for generators and `ExitStack`s, whose blocks end
in any order. But a `with` statement loads `__exit__` just before it calls `__enter__`, and holds it
until the block ends, and so does `ExitStack`. So each lookup makes an `__exit__` for one block.

That also shows when a signal handler has kept `__exit__` from running: it is dropped uncalled.

A block whose `__enter__` is called by hand has no such pairing, and may end on any thread. While
an older one is open, an outcome that could be that one's does not settle the probe.
"""

import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar
from weakref import ref

from cb_core.calls.admission import CallSite, admit_plainly, apply_fault, pass_guards
from cb_core.calls.call import Call
from cb_core.calls.generators import GeneratorCall
from cb_core.calls.options import yields
from cb_core.calls.permit import CallPermit, Permit, entered
from cb_core.calls.timeout import AsyncTimeout
from cb_core.circuit.declaration import TIMEOUT
from cb_core.fleet.sync import flushing
from cb_core.util.event_loops import AWAITING, BLOCKING, Waits, finish

if TYPE_CHECKING:
    from cb_core.worker.status import Status

_BOTH = frozenset({True, False})
_NOT_THE_USERS = (__name__, finish.__module__, "contextlib")
_IN_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


P = ParamSpec("P")
T = TypeVar("T")


class _Block:
    manager: Any = None  # Its `Breaker`, unless it was looked up on the class.
    permit: CallPermit | None = None
    timeout: AsyncTimeout | None = None
    # For one entered by hand: whether a failure (true) and a success may still be put down to it.
    may_explain = _BOTH

    def exit(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        permit = self.permit or _pop_entered_by_hand(self.manager._by_hand, error).permit
        self.permit = None  # A program may keep this method, and call it for other blocks.
        if permit is None:
            return
        if (path := permit.fast_path) is None or error is not None or permit.guards:
            permit.__exit__(kind, error, traceback)
            flushing.__exit__(kind, error, traceback)
        elif permit.unsettled:  # Unless it was settled by hand.
            permit.unsettled.clear()
            ended = path.now()
            path.succeed(ended - permit.started, ended)

    async def exit_async(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        block = self if self.permit else _pop_entered_by_hand(self.manager._by_hand, error)
        permit, block.permit = block.permit, None
        try:
            if permit and block.timeout:
                await block.timeout.__aexit__(kind, error, traceback)
        finally:
            if permit:
                await permit.__aexit__(kind, error, traceback)

    # The same, as they are called after a lookup on the class.

    def exit_of(self, manager: object, *exception: Any) -> None:
        self.manager = manager
        self.exit(*exception)

    async def exit_async_of(self, manager: object, *exception: Any) -> None:
        self.manager = manager
        await self.exit_async(*exception)


_DEAD: Callable[[], Any] = ref(_Block())
_lookup = threading.local()  # Its `exit` is a weak reference to this thread's newest `__exit__`.


class _PerBlock:
    """Stands for a method of `_Block`, and binds it to a new block at each lookup."""

    def __init__(self, method: Callable[..., Any], unbound: Callable[..., Any]) -> None:
        self.__func__ = self.__wrapped__ = method  # So that `inspect` and mocks see through it.
        self._unbound = unbound

    def __get__(self, manager: object, owner: type | None = None) -> Callable[..., Any]:
        block = _Block()
        block.manager, block.permit = manager, None
        bound = MethodType(self._unbound if manager is None else self.__func__, block)
        _lookup.exit = ref(bound)
        return bound


class Breaker:
    """One call site's options over the state that all users of a name share."""

    __slots__ = ("_by_hand", "_is_plain", "_site")

    def __init__(self, site: CallSite) -> None:
        self._site = site
        self._is_plain = site.options.is_plain and not site.options.priority
        self._by_hand: list[_Block] = []  # Those entered by hand, until they end.

    @property
    def name(self) -> str:
        return self._site.ref.name

    def __repr__(self) -> str:
        return f"<Breaker {self.name!r}>"

    def status(self) -> "Status":
        """Return this worker's view. `control.status` gives the view across all workers."""
        worker = self._site.ref.find_worker()
        return worker.statuses.own(worker.states[self.name])

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        kind = GeneratorCall if yields(fn) else Call
        result: T = kind(self._site, fn, args, kwargs).run()
        return result

    async def call_async(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        kind = GeneratorCall if yields(fn) else Call
        result: T = await kind(self._site, fn, args, kwargs).run_async()
        return result

    def acquire(self) -> Permit:
        """Return a permit for the caller to settle, or raise the rejection."""
        self._site.options.check_fits("a permit that is settled by hand")
        return _without_deadline(self._site.acquire())

    async def acquire_async(self) -> Permit:
        self._site.options.check_fits("a permit that is settled by hand")
        return _without_deadline(await self._site.admit(AWAITING))

    def __enter__(self) -> Permit:
        lookup, site = getattr(_lookup, "exit", _DEAD), self._site
        block = getattr(lookup(), "__self__", None)
        if (
            block
            and block.manager is self
            and self._is_plain
            and not (block.permit or self._by_hand)
        ):
            permit = block.permit = admit_plainly(site.ref.fast_path, site.options)
            if permit:
                return permit
        block = self._claim_lookup()
        site.options.check_fits("a blocking `with` block")
        return finish(self._enter(BLOCKING, block, lookup if block else None))

    async def __aenter__(self) -> Permit:
        block = self._claim_lookup()
        self._site.options.check_fits("an `async with` block", can_time_out=True)
        # The exit's coroutine outlives its method, so the block itself is what is watched.
        return await self._enter(AWAITING, block, ref(block) if block else None)

    __exit__ = _PerBlock(_Block.exit, _Block.exit_of)
    __aexit__ = _PerBlock(_Block.exit_async, _Block.exit_async_of)

    async def _enter(
        self,
        waits: Waits,
        block: _Block | None,
        lifetime: Callable[[], object] | None,
    ) -> Permit:
        site, timeout = self._site, None
        can_time_out = waits.can_await and (
            TIMEOUT in site.options.named or not _is_in_generator(through_contextlib=False)
        )
        permit = await site.pass_circuit(waits, can_time_out=can_time_out)
        _watch(permit, lifetime)
        await pass_guards(waits, permit)
        if permit.fault:
            await apply_fault(waits, permit, permit.time_limit() if can_time_out else None)
        if can_time_out:
            await (timeout := AsyncTimeout(permit)).__aenter__()
        if permit.deadline and (block is None or _is_in_generator(through_contextlib=True)):
            permit.deadline = None  # It would bind calls that are no part of the block.
        if block is None:
            self._by_hand.append(block := _Block())
            permit.is_by_hand = True
        block.manager, block.permit, block.timeout = self, permit, timeout
        return permit.__enter__()

    def _claim_lookup(self) -> _Block | None:
        """Return the block that is being entered, unless that is done by hand."""
        bound = vars(_lookup).pop("exit", _DEAD)()
        block: _Block | None = bound and bound.__self__
        if block is None or block.permit or block.manager not in (None, self):
            return None
        # Inside a block entered by hand, the lookup may be for that one, as in `ExitStack.push`.
        return None if any(each.is_by_hand for each in entered()) else block


def _pop_entered_by_hand(open_blocks: list[_Block], error: BaseException | None) -> _Block:
    """Take this context's innermost such block, or else the oldest."""
    blocks = {b.permit: b for b in open_blocks[:] if b.permit}
    if not blocks:
        return _Block()
    chosen = blocks[([each for each in entered() if each in blocks] or [next(iter(blocks))])[-1]]
    try:
        open_blocks.remove(chosen)
    except ValueError:  # Another thread has just taken it.
        return _pop_entered_by_hand(open_blocks, error)

    # An older block ends once, so it can explain one success and one failure at most. Any more are
    # a probe's, and a block that never ends cannot keep the circuit open.
    probes = [each for each in blocks if each.state.is_probing((each.probe or each).admission)]
    older = [b for b in (chosen, *blocks.values()) if b.permit not in probes]
    failed = error is not None
    if probes and (suspect := next((b for b in older if failed in b.may_explain), None)):
        suspect.may_explain -= {failed}
        for probe in probes:
            probe.void()
            # If the two were confused, this entry now stands for the older block.
            blocks[probe].may_explain = suspect.may_explain if suspect is chosen else frozenset()
    return chosen


def _watch(permit: CallPermit, lifetime: Callable[[], object] | None) -> None:
    """Abandon the permit if what stands for its block is dropped before the block ends."""
    if lifetime and (alive := lifetime()):
        permit.watcher = ref(alive, lambda _: permit.abandon())


def _is_in_generator(*, through_contextlib: bool) -> bool:
    """A generator may yield inside its block, and a time limit would then hit its consumer.

    Only the frame that holds the `with` can tell. A `contextmanager` holds it for its caller.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_generator = bool(frame.f_code.co_flags & _IN_GENERATOR)
        caller = frame.f_back and frame.f_back.f_globals.get("__name__")
        is_for_its_caller = through_contextlib and is_generator and caller == "contextlib"
        if not (is_for_its_caller or frame.f_globals.get("__name__") in _NOT_THE_USERS):
            return is_generator
    return False


def _without_deadline(permit: CallPermit) -> CallPermit:
    """A permit may be kept and passed on, so its deadline must not bind whoever holds it."""
    permit.deadline = None
    return permit
