"""`with breaker:` blocks, and how to tell which of them is ending.

Threads, tasks and generators share one `Breaker`, and `__exit__` is told nothing of the block that
it ends. A stack for each thread would be wrong for generators and `ExitStack`s, whose blocks end
in any order. But a `with` statement loads `__exit__` just before it calls `__enter__`, and holds it
until the block ends, and so does `ExitStack`. So each lookup makes an `__exit__` for one block.

That also shows when a signal handler has kept `__exit__` from running: it is dropped uncalled.

A block whose `__enter__` is called by hand has no such pairing. If it cannot be told from another,
its outcome is counted but does not move the circuit.
"""

import inspect
import threading
import traceback
from collections.abc import Callable
from types import MethodType
from typing import Any
from weakref import ref

from cb_core.calls import admission
from cb_core.calls.site import CallSite
from cb_core.calls.timeout import AsyncTimeout
from cb_core.config.declaration import TIMEOUT
from cb_core.fleet.flush import flushed
from cb_core.runtime.attempt import Attempt, entered
from cb_core.runtime.permit import Permit

_PRESUMED_LOST = 300.0  # Seconds after which a block entered by hand is not expected to end.


class _Block:
    manager: object = None
    attempt: Attempt | None = None
    timeout: AsyncTimeout | None = None

    def exit(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        attempt = self.attempt or _pop_entered_by_hand(self.manager).attempt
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
        block = self if self.attempt else _pop_entered_by_hand(self.manager)
        try:
            if block.timeout:
                await block.timeout.__aexit__(kind, error, traceback)
        finally:
            if block.attempt:
                await block.attempt.__aexit__(kind, error, traceback)


class _Lookup(threading.local):
    """This thread's newest `__exit__`, held weakly."""

    exit: Callable[[], object] = staticmethod(lambda: None)


_lookup = _Lookup()
_entered_by_hand: list[_Block] = []  # And not yet ended.


class _PerBlock:
    """Stands for a method of `_Block`, and binds it to a new block at each lookup."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.__func__ = method

    def __get__(self, manager: object, owner: type | None = None) -> Callable[..., Any]:
        block = _Block()
        block.manager = manager
        bound = MethodType(self._call_unbound if manager is None else self.__func__, block)
        _lookup.exit = ref(bound)
        return bound

    def _call_unbound(self, block: _Block, manager: object, *exception: object) -> Any:
        block.manager = manager
        return self.__func__(block, *exception)


class Blocks:
    """Makes a call site a context manager, blocking and async."""

    __slots__ = ("_site",)

    def __init__(self, site: CallSite) -> None:
        self._site = site

    def __enter__(self) -> Permit:
        lookup, site = _lookup.exit, self._site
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
        return self._begin(block, admission.pass_guards(attempt), None)

    async def __aenter__(self) -> Permit:
        block, site = _claim_lookup(self), self._site
        site.options.check_fits("an `async with` block", can_time_out=True)
        can_time_out = TIMEOUT in site.options.named or not _is_in_async_generator()
        attempt = await site.pass_circuit_async(can_time_out=can_time_out)
        _watch(attempt, ref(block) if block else None)  # The exit's coroutine outlives its method.
        await admission.pass_guards_async(attempt)
        timeout = AsyncTimeout(attempt) if can_time_out else None
        if timeout:
            await timeout.__aenter__()
        return self._begin(block, attempt, timeout)

    __exit__ = _PerBlock(_Block.exit)
    __aexit__ = _PerBlock(_Block.exit_async)

    def _begin(
        self, block: _Block | None, attempt: Attempt, timeout: AsyncTimeout | None
    ) -> Permit:
        if block is None:
            _entered_by_hand.append(block := _Block())
        block.manager, block.attempt, block.timeout = self, attempt, timeout
        return attempt.__enter__()


def _claim_lookup(manager: Blocks) -> _Block | None:
    """Return the block that is being entered, unless that is done by hand."""
    block: _Block | None = getattr(_lookup.exit(), "__self__", None)
    _lookup.exit = _Lookup.exit
    if block is None or block.attempt or block.manager not in (None, manager):
        return None
    # Inside a block entered by hand, the lookup may be for that one, as in `ExitStack.push`.
    open_by_hand = {each.attempt for each in _entered_by_hand[:]}
    return block if open_by_hand.isdisjoint(entered()) else None


def _pop_entered_by_hand(manager: object) -> _Block:
    """Take this context's innermost such block, or else the newest."""
    blocks = {b.attempt: b for b in _entered_by_hand[:] if b.manager is manager and b.attempt}
    if not blocks:
        return _Block()
    chosen = ([each for each in entered() if each in blocks] or list(blocks))[-1]
    try:
        _entered_by_hand.remove(blocks[chosen])
    except ValueError:  # Another thread has just taken it.
        return _pop_entered_by_hand(manager)
    rivals = [each for each in blocks if each is chosen or each.duration() < _PRESUMED_LOST]
    if len({(each.probe or each).ticket for each in rivals}) > 1:
        for each in rivals:
            each.void()
    return blocks[chosen]


def _watch(attempt: Attempt, lifetime: Callable[[], object] | None) -> None:
    """Abandon the attempt if what stands for its block is dropped before the attempt ends."""
    if lifetime and (alive := lifetime()):
        attempt.watcher = ref(alive, lambda _: attempt.abandon())


def _is_in_async_generator() -> bool:
    """A generator may yield inside its block, and a timeout would then cancel its consumer.

    Only the frame that holds the `async with` can tell.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") not in (__name__, "contextlib"):
            return bool(frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR)
    return False
