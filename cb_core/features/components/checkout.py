"""Get a component's instance, building it if need be, and give it back."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from inspect import isawaitable, iscoroutine
from typing import TypeVar, cast

from cb_core.circuit.libraries import is_abort
from cb_core.circuit.outcomes import without_text
from cb_core.errors import ComponentUnavailableError, ConfigError, RejectedError
from cb_core.features.components.lifecycle import Instance, Lifecycle, PendingStart
from cb_core.features.components.plan import RESTART, RESUME
from cb_core.util import event_loops
from cb_core.util.clock import Clock
from cb_core.util.event_loops import Waits
from cb_core.util.logs import log, log_bug
from cb_core.worker.ambient import note_rejection

T = TypeVar("T")

_POLL_SECONDS = 1.0  # How often a waiting caller checks for an operator's order.


class Checkout:
    """Acquires or stops instances for one caller, who either blocks or awaits."""

    def __init__(self, clock: Clock, waits: Waits) -> None:
        self._clock = clock
        self._waits = waits
        self._began = clock.monotonic()
        self._waited = 0.0  # For other callers' builds, which a fake clock does not see.

    async def acquire(self, lifecycle: Lifecycle, max_wait: float) -> Instance:
        cause = None
        while True:
            with lifecycle.locked():
                lifecycle.apply_orders()
            await self.stop_retired(lifecycle)
            with lifecycle.locked():
                if instance := lifecycle.instance:
                    instance.users += 1
                    return instance
                now, other = lifecycle.now(), lifecycle.pending
                mine = lifecycle.claim_start(now)
                # Callers wait out a first start. `max_wait` limits only the wait for a restart.
                has_failed = lifecycle.is_recovering or lifecycle.parent_failed
                limit = max_wait if has_failed else max(max_wait, lifecycle.plan.start_timeout)
                left = limit - max(now - self._began, self._waited)
                cool_down = lifecycle.retry_at - now
                if not mine and (lifecycle.why_stopped or left <= 0 or cool_down > left):
                    raise _rejection(lifecycle, cool_down) from cause
            if mine:
                built = await self._start(lifecycle, mine, max_wait)
                if isinstance(built, Instance):
                    return built
                cause = built
            elif cool_down > 0:
                await self._waits.sleep(self._clock, min(cool_down + 1e-6, _POLL_SECONDS))
            elif other and not await self._waits.until(other.ended, min(left, _POLL_SECONDS)):
                self._waited += min(left, _POLL_SECONDS)

    async def _start(
        self, lifecycle: Lifecycle, pending: PendingStart, max_wait: float
    ) -> Instance | Exception | None:
        """Return the new instance, or why `start` failed, or None if it came too late."""
        plan, parent = lifecycle.plan, None
        try:
            parent = await self.acquire(lifecycle.parent, max_wait) if lifecycle.parent else None
            try:
                resource = plan.start(*[parent.resource] if parent and plan.takes_parent else [])
                if self._waits.can_await and isawaitable(resource):
                    resource = await resource
            except Exception as error:
                if isinstance(error, RejectedError) or is_abort(error):
                    raise
                _start_failed(lifecycle, pending, error)
                return error
            if iscoroutine(resource):
                resource.close()
                raise ConfigError(
                    f"Component {plan.name!r} starts with a coroutine: use `async with`."
                )
            with lifecycle.locked():
                instance = Instance(lifecycle, resource, parent, event_loops.running())
                parent = None  # The instance holds it now.
                if lifecycle.adopt(instance, pending):
                    return instance
                instance.release()
                return None
        finally:
            with lifecycle.locked():
                if parent:
                    parent.release()
                if lifecycle.pending is pending:
                    lifecycle.pending = None
            pending.ended.set()

    async def stop_retired(self, lifecycle: Lifecycle) -> None:
        """Stop the tree's instances that nobody uses any more."""
        postponed = []
        try:
            while lifecycle.to_stop:
                with lifecycle.locked():
                    instance = lifecycle.to_stop.popleft() if lifecycle.to_stop else None
                if instance and not await self._stop(instance):
                    postponed.append(instance)
        finally:
            lifecycle.to_stop.extend(postponed)

    async def _stop(self, instance: Instance) -> bool:
        """Return False if its `stop` must be awaited, and this caller cannot await."""
        plan = instance.lifecycle.plan
        if instance.stopping is None:
            with _stopping(instance):
                result = plan.stop(instance.resource) if plan.stop else None
                instance.stopping = result if isawaitable(result) else None
        if instance.stopping and self._waits.can_await and not event_loops.running():
            await _finish_stopping(instance)
        elif instance.stopping and self._waits.can_await:
            # The caller's cancellation must not leave it half stopped.
            await self._waits.until(event_loops.in_background(_finish_stopping(instance)))
        return self._waits.can_await or instance.stopping is None


@contextmanager
def _stopping(instance: Instance) -> Iterator[None]:
    """Log a stop's error, and free the parent unless something is left to await."""
    try:
        yield
    except Exception as error:
        if is_abort(error):
            raise
        log_bug(f"The stop of component {instance.lifecycle.plan.name!r}", error)
    finally:
        with instance.lifecycle.locked():
            if instance.parent and instance.stopping is None:
                instance.parent.release()


async def _finish_stopping(instance: Instance) -> None:
    rest, instance.stopping = instance.stopping, None
    with _stopping(instance):
        await cast(Awaitable[object], rest)


def _start_failed(lifecycle: Lifecycle, pending: PendingStart, error: Exception) -> None:
    messages = []
    with lifecycle.locked():
        for directive in (lifecycle.plan.directive(error) or RESUME, RESTART):
            # There is no instance to resume, so restart if the directive changed nothing.
            if pending.generation == lifecycle.generation and not lifecycle.instance:
                messages.append(lifecycle.fail(directive, error))
    for line in filter(None, messages):
        log.warning("%s", line)


def _rejection(lifecycle: Lifecycle, cool_down: float) -> ComponentUnavailableError:
    plan = lifecycle.plan
    if lifecycle.why_stopped:
        reason, wait = lifecycle.why_stopped, plan.cool_down.longest_cool_down
    else:
        reason = "it is restarting" if lifecycle.is_recovering else "it is still starting"
        wait = cool_down if cool_down > 0 else 1.0
    last_error = without_text(lifecycle.last_error) or None
    error = ComponentUnavailableError(plan.name, wait, last_error, reason)
    note_rejection(error)
    return error
