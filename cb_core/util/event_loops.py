"""Sleep, wait and use threads, in blocking code and in a coroutine that asyncio or Trio runs.

Steps that wait are written once, as coroutines that take `waits`. With `AWAITING` the caller awaits
them. With `BLOCKING` they never suspend, so `finish` runs them without an event loop.

Neither library is imported here, since that is slow. A program that runs on one has loaded it.
"""

import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from math import inf
from typing import Any, Protocol, TypeVar, cast

from cb_core.errors import ConfigError
from cb_core.util import clock
from cb_core.util.clock import Clock
from cb_core.util.process import Latch

T = TypeVar("T")

_tasks: set[object] = set()  # asyncio holds its tasks only weakly.


class Timeout(Protocol):
    def expired(self) -> bool: ...

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, kind: Any, error: BaseException | None, trace: Any, /) -> None: ...


def running() -> str | None:
    """Return "asyncio" or "trio", or None under any other event loop and outside one."""
    found = None
    if has_asyncio_loop():
        if sys.modules["asyncio"].current_task():
            return "asyncio"
        found = "asyncio"  # Unless Trio is running as this loop's guest.
    if trio := sys.modules.get("trio"):
        with suppress(RuntimeError, AttributeError):  # Not running, or still being imported.
            trio.lowlevel.current_task()
            return "trio"
    return found


def has_asyncio_loop() -> bool:
    """Tell whether this thread is running an asyncio event loop."""
    try:
        sys.modules["asyncio"].get_running_loop()
    except (KeyError, AttributeError, RuntimeError):  # Not imported, not yet whole, or no loop.
        return False
    return True


def _library() -> tuple[Any, Any]:
    """Return the asyncio and Trio modules, with None for the one that is not running."""
    loop = running()
    if loop is None:
        raise ConfigError(
            "Breakerboard can wait in a coroutine only on asyncio or Trio, and neither is running. "
            "Use one of them for a call that has retries or waits for a component."
        )
    return (None, sys.modules[loop]) if loop == "trio" else (sys.modules[loop], None)


class Waits:
    """How a blocking caller waits."""

    can_await = False

    @property
    def are_possible(self) -> bool:
        return True

    async def sleep(self, source: Clock, seconds: float) -> None:
        clock.sleep(source, seconds)

    async def until(self, latch: Latch, seconds: float = inf) -> bool:
        """Wait that long at most, and tell whether it is set. A cancellation does not reach it."""
        return latch.wait(min(seconds, threading.TIMEOUT_MAX))

    async def work(self, blocking: Callable[[], T]) -> T:
        """Do blocking work, off the event loop if there is one that we know."""
        return blocking()


class _CoroutineWaits(Waits):
    can_await = True

    @property
    def are_possible(self) -> bool:
        return running() is not None

    async def sleep(self, source: Clock, seconds: float) -> None:
        asyncio, trio = _library()
        if hasattr(source, "sleep"):
            source.sleep(seconds)
            seconds = 0
        await (trio or asyncio).sleep(seconds)

    async def until(self, latch: Latch, seconds: float = inf) -> bool:
        asyncio, trio = _library()
        if trio:
            event = trio.Event()
            _when_done(latch, trio.lowlevel.current_trio_token().run_sync_soon, event.set)
            with trio.move_on_after(max(seconds, 0)):
                await event.wait()
        else:
            loop = asyncio.get_running_loop()
            woken = loop.create_future()
            _when_done(latch, loop.call_soon_threadsafe, lambda: woken.set_result(None))
            await asyncio.wait([woken], timeout=seconds if seconds < inf else None)
        return latch.done()

    async def work(self, blocking: Callable[[], T]) -> T:
        if not running():
            return blocking()
        asyncio, trio = _library()
        if trio:
            return cast(T, await trio.to_thread.run_sync(blocking, abandon_on_cancel=True))
        return cast(T, await asyncio.to_thread(blocking))


BLOCKING, AWAITING = Waits(), _CoroutineWaits()


def finish(steps: Coroutine[Any, Any, T]) -> T:
    """Run a blocking caller's steps."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking caller's steps were suspended")


def _when_done(latch: Latch, call_soon: Callable[..., object], wake: Callable[[], None]) -> None:
    def tell_the_loop(_: object) -> None:
        with suppress(RuntimeError):  # The loop has ended.
            call_soon(wake)

    latch.add_done_callback(tell_the_loop)


def in_background(work: Coroutine[Any, Any, None]) -> Latch:
    """Run `work`, which handles its own errors, in a task that its caller cannot cancel."""
    ended = Latch()
    asyncio, trio = _library()
    if trio:

        async def run() -> None:
            try:
                await work
            finally:
                ended.set()

        trio.lowlevel.spawn_system_task(run, context=copy_context())
    else:
        task = asyncio.get_running_loop().create_task(work)
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        task.add_done_callback(lambda _: ended.set())
    return ended


def run_briefly(work: Coroutine[Any, Any, None], seconds: float, loop: str | None) -> None:
    """From blocking code, give `work` that long on a new event loop of the named kind."""

    async def limited() -> None:
        with suppress(TimeoutError):
            async with timeout(seconds):
                await work

    if loop == "trio":
        sys.modules["trio"].run(limited)
        return
    import asyncio

    # With a factory, the runner leaves the thread's own loop alone.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(limited())


def timeout(seconds: float, grace: Callable[[], float] | None = None) -> Timeout:
    """Like `asyncio.timeout`: cancel the block after that long, and raise `TimeoutError`.

    On asyncio, whose tasks may outlive their parent, `grace` is first asked for more seconds.
    """
    asyncio, trio = _library()
    if trio:
        return _TrioTimeout(trio.move_on_after(seconds))
    return _LenientTimeout(asyncio, seconds, grace) if grace else asyncio.timeout(seconds)


class _LenientTimeout:
    def __init__(self, asyncio: Any, seconds: float, grace: Callable[[], float]) -> None:
        self._loop, self._timeout = asyncio.get_running_loop(), asyncio.timeout(None)
        self._seconds, self._grace = seconds, grace

    def expired(self) -> bool:
        return bool(self._timeout.expired())

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._timer = self._loop.call_later(self._seconds, self._ask)

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, traceback)

    def _ask(self) -> None:
        if (seconds := self._grace()) < inf:
            self._timeout.reschedule(self._loop.time() + seconds)


class _TrioTimeout:
    def __init__(self, cancel_scope: Any) -> None:
        self._scope = cancel_scope

    def expired(self) -> bool:
        return bool(self._scope.cancel_called)

    async def __aenter__(self) -> None:
        self._scope.__enter__()

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._scope.__exit__(kind, error, traceback):
            raise TimeoutError
