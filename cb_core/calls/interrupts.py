"""Notice that a `with` block has ended although its `__exit__` was cut short.

Python may run a signal handler just as `__exit__` starts, before any `try` in it. If the handler
raises, nothing of ours runs. But a `with` statement looks `__exit__` up before it enters the block,
and holds the result for exactly as long as the block lasts. So each block gets an `__exit__` of its
own, and a weak reference tells when that is dropped.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from inspect import iscoroutinefunction
from typing import Any
from weakref import ref


class _Block:
    """It lives for as long as one block does."""

    def __init__(self, manager: object) -> None:
        self.manager = manager


# The block that this thread or task is about to enter.
_entering: ContextVar[ref[_Block] | None] = ContextVar("breakerboard_block", default=None)


class WatchedExit:
    """Stands in a class for `__exit__`, or for an `__aexit__` that takes a `_block` keyword."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self._is_async = iscoroutinefunction(method)

    def __get__(self, manager: object, owner: type | None = None) -> Callable[..., Any]:
        if manager is None:
            return self._method
        block = _Block(manager)
        _entering.set(ref(block))
        if self._is_async:  # The coroutine outlives the function that it came from.
            return partial(self._method, manager, _block=block)
        bound = partial(self._method, manager)
        vars(bound)["block"] = block
        return bound


def block_being_entered(manager: object) -> ref[_Block] | None:
    """Call this first in `__enter__`. There is no block if that was called by hand."""
    found = _entering.get()
    if found is None:
        return None
    _entering.set(None)
    return found if (block := found()) and block.manager is manager else None


def when_dropped(block: ref[_Block] | None, clean_up: Callable[[], None]) -> object:
    """Run `clean_up` once the block has ended, unless the result has been dropped by then."""
    return ref(alive, lambda _: clean_up()) if block and (alive := block()) else None
