"""`with breaker:` blocks, and how to tell which of them is ending.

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

from cb_core.calls import admission
from cb_core.calls.admission import strike, strike_async
from cb_core.calls.call import Call
from cb_core.calls.generators import GeneratorCall
from cb_core.calls.options import yields
from cb_core.calls.permit import Attempt, Permit, entered
from cb_core.calls.site import CallSite
from cb_core.calls.timeout import AsyncTimeout
from cb_core.circuit.declaration import TIMEOUT
from cb_core.fleet.link import flushed

if TYPE_CHECKING:
    from cb_core.worker.status import Status

_BOTH = frozenset({True, False})
_IN_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class _Block:
    manager: object = None
    attempt: Attempt | None = None
    timeout: AsyncTimeout | None = None
    # For one entered by hand: whether a failure (true) and a success may still be put down to it.
    may_explain = _BOTH

    def exit(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        attempt = self.attempt or _pop_entered_by_hand(self.manager, error).attempt
        self.attempt = None  # A program may keep this method, and call it for other blocks.
        if attempt is None:
            return
        if (path := attempt.fast_path) is None or error is not None:
            attempt.__exit__(kind, error, traceback)
            flushed.__exit__(kind, error, traceback)
        elif attempt.unsettled:  # Unless it was settled by hand.
            attempt.unsettled.clear()
            ended = path.now()
            path.succeed(ended - attempt.started, ended)

    async def exit_async(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        block = self if self.attempt else _pop_entered_by_hand(self.manager, error)
        attempt, block.attempt = block.attempt, None
        try:
            if attempt and block.timeout:
                await block.timeout.__aexit__(kind, error, traceback)
        finally:
            if attempt:
                await attempt.__aexit__(kind, error, traceback)

    # The same, as they are called after a lookup on the class.

    def exit_of(self, manager: object, *exception: Any) -> None:
        self.manager = manager
        self.exit(*exception)

    async def exit_async_of(self, manager: object, *exception: Any) -> None:
        self.manager = manager
        await self.exit_async(*exception)


def _nothing() -> None:
    return None


_lookup = threading.local()  # Its `exit` is a weak reference to this thread's newest `__exit__`.
_entered_by_hand: list[_Block] = []  # And not yet ended.


class _PerBlock:
    """Stands for a method of `_Block`, and binds it to a new block at each lookup."""

    def __init__(self, method: Callable[..., Any], unbound: Callable[..., Any]) -> None:
        self.__func__ = self.__wrapped__ = method  # So that `inspect` and mocks see through it.
        self._unbound = unbound

    def __get__(self, manager: object, owner: type | None = None) -> Callable[..., Any]:
        block = _Block()
        block.manager = manager
        bound = MethodType(self._unbound if manager is None else self.__func__, block)
        _lookup.exit = ref(bound)
        return bound


class Blocks:
    """Makes a call site a context manager, blocking and async."""

    __slots__ = ("_site",)

    def __init__(self, site: CallSite) -> None:
        self._site = site

    def __enter__(self) -> Permit:
        lookup, site = getattr(_lookup, "exit", _nothing), self._site
        block: Any = getattr(lookup(), "__self__", None)
        path = site.ref.fast_path
        started = path.now()
        is_new = block is not None and block.attempt is None and not _entered_by_hand
        if is_new and site.is_plain and (started < path.until or path.admits_plainly(started)):
            attempt = block.attempt = Attempt(path.state, path.ticket, site.options, started)
            attempt.fast_path = path
            return attempt
        block = _claim_lookup(self)
        site.options.check_fits("a blocking `with` block")
        attempt = site.pass_circuit()
        _watch(attempt, lookup if block else None)
        strike(admission.pass_guards(attempt))
        return self._begin(block, attempt, None)

    async def __aenter__(self) -> Permit:
        block, site = _claim_lookup(self), self._site
        site.options.check_fits("an `async with` block", can_time_out=True)
        can_time_out = TIMEOUT in site.options.named or not _is_in_generator(
            through_contextlib=False
        )
        attempt = await site.pass_circuit_async(can_time_out=can_time_out)
        _watch(attempt, ref(block) if block else None)  # The exit's coroutine outlives its method.
        await admission.pass_guards_async(attempt)
        if attempt.fault:
            await strike_async(attempt, attempt.time_limit() if can_time_out else None)
        timeout = AsyncTimeout(attempt) if can_time_out else None
        if timeout:
            await timeout.__aenter__()
        return self._begin(block, attempt, timeout)

    __exit__ = _PerBlock(_Block.exit, _Block.exit_of)
    __aexit__ = _PerBlock(_Block.exit_async, _Block.exit_async_of)

    def _begin(
        self, block: _Block | None, attempt: Attempt, timeout: AsyncTimeout | None
    ) -> Permit:
        if attempt.deadline and (block is None or _is_in_generator(through_contextlib=True)):
            attempt.deadline = None  # It would bind calls that are no part of the block.
        if block is None:
            _entered_by_hand.append(block := _Block())
        block.manager, block.attempt, block.timeout = self, attempt, timeout
        return attempt.__enter__()


def _claim_lookup(manager: Blocks) -> _Block | None:
    """Return the block that is being entered, unless that is done by hand."""
    block: _Block | None = getattr(vars(_lookup).pop("exit", _nothing)(), "__self__", None)
    if block is None or block.attempt or block.manager not in (None, manager):
        return None
    # Inside a block entered by hand, the lookup may be for that one, as in `ExitStack.push`.
    open_by_hand = {each.attempt for each in _entered_by_hand[:]}
    return block if open_by_hand.isdisjoint(entered()) else None


def _pop_entered_by_hand(manager: object, error: BaseException | None) -> _Block:
    """Take this context's innermost such block, or else the oldest."""
    blocks = {b.attempt: b for b in _entered_by_hand[:] if b.manager is manager and b.attempt}
    if not blocks:
        return _Block()
    chosen = blocks[([each for each in entered() if each in blocks] or [next(iter(blocks))])[-1]]
    try:
        _entered_by_hand.remove(chosen)
    except ValueError:  # Another thread has just taken it.
        return _pop_entered_by_hand(manager, error)

    # An older block ends once, so it can explain one success and one failure at most. Any more are
    # a probe's, and a block that never ends cannot keep the circuit open.
    probes = [each for each in blocks if each.state.is_probing((each.probe or each).ticket)]
    older = [b for b in (chosen, *blocks.values()) if b.attempt not in probes]
    failed = error is not None
    if probes and (suspect := next((b for b in older if failed in b.may_explain), None)):
        suspect.may_explain -= {failed}
        for probe in probes:
            probe.void()
            # If the two were confused, this entry now stands for the older block.
            blocks[probe].may_explain = suspect.may_explain if suspect is chosen else frozenset()
    return chosen


def _watch(attempt: Attempt, lifetime: Callable[[], object] | None) -> None:
    """Abandon the attempt if what stands for its block is dropped before the attempt ends."""
    if lifetime and (alive := lifetime()):
        attempt.watcher = ref(alive, lambda _: attempt.abandon())


def _is_in_generator(*, through_contextlib: bool) -> bool:
    """A generator may yield inside its block, and a time limit would then hit its consumer.

    Only the frame that holds the `with` can tell. A `contextmanager` holds it for its caller.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_generator = bool(frame.f_code.co_flags & _IN_GENERATOR)
        caller = frame.f_back and frame.f_back.f_globals.get("__name__")
        is_for_its_caller = through_contextlib and is_generator and caller == "contextlib"
        if not (is_for_its_caller or frame.f_globals.get("__name__") in (__name__, "contextlib")):
            return is_generator
    return False


# The handle that `get` returns.

P = ParamSpec("P")
T = TypeVar("T")


class Breaker(Blocks):
    """One call site's options over the state that all users of a name share."""

    __slots__ = ()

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
        return _without_deadline(self._site.admit())

    async def acquire_async(self) -> Permit:
        self._site.options.check_fits("a permit that is settled by hand")
        return _without_deadline(await self._site.admit_async(can_time_out=False))


def _without_deadline(attempt: Attempt) -> Attempt:
    """A permit may be kept and passed on, so its deadline must not bind whoever holds it."""
    attempt.deadline = None
    return attempt
