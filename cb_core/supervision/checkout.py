"""Get a component's instance, building it if need be, and give it back.

The steps are written once, as coroutines. A blocking caller's never suspend.
"""

import logging
from collections.abc import Awaitable, Coroutine, Iterator
from contextlib import contextmanager
from inspect import isawaitable, iscoroutine
from typing import Any, TypeVar, cast

from cb_core.circuit.libraries import is_abort
from cb_core.errors import ComponentUnavailableError, ConfigError, RejectedError
from cb_core.supervision.plan import RESTART, RESUME
from cb_core.supervision.run import Build, Life, Run
from cb_core.util import clock, event_loops
from cb_core.util.clock import Clock
from cb_core.util.latch import Latch
from cb_core.util.logs import log_bug
from cb_core.util.text import describe

log = logging.getLogger("breakerboard")

T = TypeVar("T")

_LOOK_AGAIN = 1.0  # While waiting, in case of an operator's order.


def finish(steps: Coroutine[Any, Any, T]) -> T:
    """Run a blocking caller's steps."""
    try:
        steps.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking caller's steps were suspended")


class Visit:
    def __init__(self, clock: Clock, *, can_await: bool) -> None:
        self._clock = clock
        self._can_await = can_await
        self._began = clock.monotonic()
        self._waited = 0.0  # For other callers' builds, which a fake clock does not see.

    async def take(self, run: Run, max_wait: float) -> Life:
        cause = None
        while True:
            with run.locked():
                run.obey()
            await self.stop_the_retired(run)
            with run.locked():
                if life := run.life:
                    life.users += 1
                    return life
                now, other, mine = run.now(), run.build, None
                if not run.why_stopped and now >= max(run.retry_at, other.until if other else now):
                    mine = run.build = Build(Latch(), now + run.plan.start_timeout, run.era)
                # Without a failure behind it, a start is no reason to refuse anybody.
                has_failed = run.is_recovering or run.fell_with_parent
                patience = max_wait if has_failed else max(max_wait, run.plan.start_timeout)
                left = patience - max(now - self._began, self._waited)
                cool_down = run.retry_at - now
                if not mine and (run.why_stopped or left <= 0 or cool_down > left):
                    raise _rejection(run, cool_down) from cause
            if mine:
                built = await self._build(run, mine, max_wait)
                if isinstance(built, Life):
                    return built
                cause = built
            elif cool_down > 0:
                await self._sleep(min(cool_down + 1e-6, _LOOK_AGAIN))
            elif other:
                await self._wait_for(other.ended, min(left, _LOOK_AGAIN))

    async def _build(self, run: Run, build: Build, max_wait: float) -> Life | Exception | None:
        """Return the new life, or why `start` failed, or None if the instance is not wanted."""
        plan, parent = run.plan, None
        try:
            parent = await self.take(run.parent, max_wait) if run.parent else None
            try:
                instance = plan.start(*[parent.instance] if parent and plan.takes_parent else [])
                if self._can_await and isawaitable(instance):
                    instance = await instance
            except Exception as error:
                if isinstance(error, RejectedError) or is_abort(error):
                    raise
                _start_failed(run, build, error)
                return error
            if iscoroutine(instance):
                instance.close()
                raise ConfigError(
                    f"Component {plan.name!r} starts with a coroutine: use `async with`."
                )
            with run.locked():
                life, parent = Life(run, instance, parent, event_loops.running()), None
                if run.adopt(life, build):
                    return life
                life.release()
                return None
        finally:
            with run.locked():
                if parent:
                    parent.release()
                if run.build is build:
                    run.build = None
            build.ended.set()

    async def stop_the_retired(self, run: Run) -> None:
        """Stop the tree's instances that nobody uses any more."""
        postponed = []
        try:
            while run.to_stop:
                with run.locked():
                    life = run.to_stop.popleft() if run.to_stop else None
                if life and not await self._stop(life):
                    postponed.append(life)
        finally:
            run.to_stop.extend(postponed)

    async def _stop(self, life: Life) -> bool:
        """Tell whether it is done with, which it is not if it must be awaited and cannot be."""
        plan = life.run.plan
        if life.stopping is None:
            with _stopping(life):
                result = plan.stop(life.instance) if plan.stop else None
                life.stopping = result if isawaitable(result) else None
        if life.stopping and self._can_await and not event_loops.running():
            await _finish_stopping(life)
        elif life.stopping and self._can_await:
            # The caller's cancellation must not leave it half stopped.
            await event_loops.wait(event_loops.in_background(_finish_stopping(life)))
        return self._can_await or life.stopping is None

    async def _sleep(self, seconds: float) -> None:
        if self._can_await:
            await clock.sleep_async(self._clock, seconds)
        else:
            clock.sleep(self._clock, seconds)

    async def _wait_for(self, ended: Latch, seconds: float) -> None:
        if self._can_await:
            await event_loops.wait(ended, seconds)
        else:
            ended.wait(seconds)
        self._waited += 0 if ended.done() else seconds


@contextmanager
def _stopping(life: Life) -> Iterator[None]:
    """Log a stop's error, and free the parent unless something is left to await."""
    try:
        yield
    except Exception as error:
        if is_abort(error):
            raise
        log_bug(f"The stop of component {life.run.plan.name!r}", error)
    finally:
        with life.run.locked():
            if life.parent and life.stopping is None:
                life.parent.release()


async def _finish_stopping(life: Life) -> None:
    rest, life.stopping = life.stopping, None
    with _stopping(life):
        await cast(Awaitable[object], rest)


def _start_failed(run: Run, build: Build, error: Exception) -> None:
    description, said = describe(error), []
    with run.locked():
        for directive in (run.plan.directive(error) or RESUME, RESTART):
            # There is no instance to resume, so what changes nothing is followed by a restart.
            if build.era == run.era and not run.life:
                said.append(run.fail(directive, error, description))
    for line in filter(None, said):
        log.warning("%s", line)


def _rejection(run: Run, cool_down: float) -> ComponentUnavailableError:
    if run.why_stopped:
        reason, wait = run.why_stopped, run.plan.cool_down.longest_cool_down
    else:
        reason = "it is restarting" if run.is_recovering else "it is still starting"
        wait = cool_down if cool_down > 0 else 1.0
    return ComponentUnavailableError(run.plan.name, wait, run.last_error or None, reason)
