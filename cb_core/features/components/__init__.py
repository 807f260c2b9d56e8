"""Supervised components: resources that are restarted when they fail."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from inspect import isawaitable, iscoroutine
from math import inf
from typing import Generic, TypeVar, cast

from cb_core.circuit.libraries import is_abort
from cb_core.circuit.outcomes import without_text
from cb_core.errors import ComponentUnavailableError, ConfigError, RejectedError
from cb_core.features.components.lifecycle import (
    RESTARTING,
    STOPPED,
    Instance,
    Lifecycle,
    OrderRecords,
    PendingStart,
    WorkerPage,
)
from cb_core.features.components.plan import RESTART, RESUME, Plan
from cb_core.fleet import codec
from cb_core.fleet.sync import Stage
from cb_core.stores.base import COMPONENTS, Page, StoreBusyError
from cb_core.util import event_loops
from cb_core.util.event_loops import AWAITING, BLOCKING, Waits, finish
from cb_core.util.logs import log, log_bug
from cb_core.worker.ambient import note_rejection
from cb_core.worker.wiring import Feature, Worker

T = TypeVar("T", covariant=True)

_HEARTBEAT_SECONDS = 30.0
_BROKEN_HEARTBEAT_SECONDS = 5.0  # Operators are watching then, and may be restarting workers.
_LIVE_HEARTBEATS = 2.5  # A worker that has been silent for this many has ended, or is idle.
STOP_SECONDS = 3.0  # How long `close` waits for async stops, outside a loop.
_KEEP_SECONDS = 600.0  # A component that no worker has published for this long is not listed.
_POLL_SECONDS = 1.0  # How often a waiting caller checks for an operator's order.


class Supervisor(Feature):
    """Holds one worker's components, and publishes their state for operators."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.orders = worker.view.keep(OrderRecords(worker.view.clock))
        # By process id. A child keeps its parent's, since collecting one might close its socket.
        self._lifecycles: dict[int, dict[Plan, Lifecycle]] = {}
        self._published: object = None
        self._published_at = -inf
        self._is_closed = False

    @property
    def lifecycles(self) -> dict[Plan, Lifecycle]:
        return self._lifecycles.setdefault(os.getpid(), {})

    def lifecycle(self, plan: Plan) -> Lifecycle:
        with self.worker.locked():
            known, self._is_closed = self.lifecycles, False
            if plan not in known:
                parent = self.lifecycle(plan.parent) if plan.parent else None
                known[plan] = Lifecycle(plan, parent, self.orders, self.worker.context)
            return known[plan]

    def close(self, *, flushes: bool) -> None:
        """Stop every instance, now or when its last user leaves. A later use builds a new one."""
        with self.worker.locked():
            self._is_closed = True
            roots = [lifecycle for lifecycle in self.lifecycles.values() if not lifecycle.parent]
            for lifecycle in roots:
                lifecycle.retire()
        for lifecycle in roots:
            finish(_stop_retired(lifecycle, BLOCKING))
            if left := list(lifecycle.to_stop):
                stops = _stop_retired(lifecycle, AWAITING)
                if event_loops.running():
                    event_loops.in_background(stops)
                else:
                    event_loops.run_briefly(stops, STOP_SECONDS, left[0].loop)

    def run(self, stage: Stage) -> None:
        worker, now = self.worker, self.worker.now()
        with worker.locked():
            summaries = {plan.name: each.summary() for plan, each in self.lifecycles.items()}
        content = (worker.identity.worker, worker.view.resets, summaries, self._is_closed)
        is_broken = any(each.state in (RESTARTING, STOPPED) for each in summaries.values())
        heartbeat = _BROKEN_HEARTBEAT_SECONDS if is_broken else _HEARTBEAT_SECONDS
        is_due = content != self._published or now - self._published_at >= heartbeat
        if not (summaries and is_due):
            return
        offset = worker.view.offset
        live_until = 0 if self._is_closed else now + offset + _LIVE_HEARTBEATS * heartbeat
        page = WorkerPage(now, worker.config.service, summaries, live_until)
        data, expires = codec.dump(codec.write(page, offset)), now + offset + _KEEP_SECONDS
        try:
            worker.store.write_pages([Page(COMPONENTS, worker.identity.worker, data, expires)])
        except StoreBusyError:
            raise
        except Exception:  # No call depends on it. The next heartbeat tries again.
            pass
        self._published, self._published_at = content, now


FEATURE = Supervisor


class Component(Generic[T]):
    """A resource that is built on first use in each process, and again when it breaks."""

    def __init__(self, plan: Plan, find: Callable[[], Worker]) -> None:
        self._plan = plan
        self._find = find

    @property
    def name(self) -> str:
        return self._plan.name

    def __repr__(self) -> str:
        return f"<Component {self.name!r}>"

    def use(self) -> "Use[T]":
        """Give the instance to a `with` or `async with` block, or raise the rejection."""
        return Use(self._plan, self._find())


class Use(Generic[T]):
    """The context manager that `Component.use` returns."""

    def __init__(self, plan: Plan, worker: Worker) -> None:
        self._plan, self._worker = plan, worker
        self._instance: Instance | None = None
        self._pid = os.getpid()
        self._began = 0.0
        self._waited = 0.0  # For other callers' builds, which a fake clock does not see.

    def __enter__(self) -> T:
        return finish(self._enter(BLOCKING))

    async def __aenter__(self) -> T:
        return await self._enter(AWAITING)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        finish(self._exit(error, BLOCKING))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._exit(error, AWAITING)

    async def _enter(self, waits: Waits) -> T:
        if self._instance:
            raise ConfigError(f"Call use() on component {self._plan.name!r} for each block.")
        await self._worker.sync.refresh(waits)
        self._began, self._waited = self._worker.now(), 0.0
        lifecycle = Supervisor.of(self._worker).lifecycle(self._plan)
        self._instance = await self._acquire(lifecycle, waits)
        with lifecycle.locked():
            lifecycle.blocks += 1
        return cast(T, self._instance.resource)

    async def _acquire(self, lifecycle: Lifecycle, waits: Waits) -> Instance:
        """Become a user of its instance, or of an ancestor's, and build that if need be."""
        cause, max_wait = None, self._plan.max_wait
        while True:
            with lifecycle.locked():
                lifecycle.apply_orders()
            await _stop_retired(lifecycle, waits)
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
                built = await self._start(lifecycle, mine, waits)
                if isinstance(built, Instance):
                    return built
                cause = built
            elif cool_down > 0:
                await waits.sleep(self._worker.clock, min(cool_down + 1e-6, _POLL_SECONDS))
            elif other and not await waits.until(other.ended, min(left, _POLL_SECONDS)):
                self._waited += min(left, _POLL_SECONDS)

    async def _start(
        self, lifecycle: Lifecycle, pending: PendingStart, waits: Waits
    ) -> Instance | Exception | None:
        """Return the new instance, or why `start` failed, or None if it came too late."""
        plan, parent = lifecycle.plan, None
        try:
            parent = await self._acquire(lifecycle.parent, waits) if lifecycle.parent else None
            try:
                resource = plan.start(*[parent.resource] if parent and plan.takes_parent else [])
                if waits.can_await and isawaitable(resource):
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

    async def _exit(self, error: BaseException | None, waits: Waits) -> None:
        instance, self._instance = cast(Instance, self._instance), None
        if os.getpid() != self._pid:
            return  # It forked inside the block. The instance is the parent process's to stop.
        try:
            if error is not None:
                self._handle_error(instance, error)
        finally:
            with instance.lifecycle.locked():
                instance.lifecycle.end_block()
                instance.release()
            await _stop_retired(instance.lifecycle, waits)

    def _handle_error(self, instance: Instance, error: BaseException) -> None:
        with instance.lifecycle.locked():
            decision = instance.lifecycle.decide(error)
            if not (decision and instance.is_current_for(decision.directive)):
                return
            message = instance.lifecycle.fail(*decision)
        if message:
            log.warning("%s", message)
            self._worker.sync.hurry()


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


async def _stop_retired(lifecycle: Lifecycle, waits: Waits) -> None:
    """Stop the tree's instances that nobody uses any more."""
    postponed = []
    try:
        while lifecycle.to_stop:
            with lifecycle.locked():
                instance = lifecycle.to_stop.popleft() if lifecycle.to_stop else None
            if instance and not await _stop(instance, waits):
                postponed.append(instance)
    finally:
        lifecycle.to_stop.extend(postponed)


async def _stop(instance: Instance, waits: Waits) -> bool:
    """Return False if its `stop` must be awaited, and this caller cannot await."""
    plan = instance.lifecycle.plan
    if instance.stopping is None:
        with _stopping(instance):
            result = plan.stop(instance.resource) if plan.stop else None
            instance.stopping = result if isawaitable(result) else None
    if instance.stopping and waits.can_await and not event_loops.running():
        await _finish_stopping(instance)
    elif instance.stopping and waits.can_await:
        # The caller's cancellation must not leave it half stopped.
        await waits.until(event_loops.in_background(_finish_stopping(instance)))
    return waits.can_await or instance.stopping is None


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
