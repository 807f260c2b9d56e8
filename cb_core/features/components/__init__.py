"""Supervised components: resources that are restarted when they fail."""

import os
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, Generic, TypeVar, cast

from cb_core.errors import ConfigError
from cb_core.features.components.checkout import Checkout
from cb_core.features.components.lifecycle import (
    RESTARTING,
    STOPPED,
    Instance,
    Lifecycle,
    OrderRecords,
)
from cb_core.features.components.plan import Plan
from cb_core.fleet import codec
from cb_core.fleet.sync import Stage
from cb_core.stores.base import COMPONENTS, Page, StoreBusyError
from cb_core.util import event_loops
from cb_core.util.event_loops import AWAITING, BLOCKING, Waits, finish
from cb_core.util.logs import log
from cb_core.worker.wiring import Feature, Worker

HEARTBEAT_SECONDS = 30.0
_BROKEN_HEARTBEAT_SECONDS = 5.0  # Operators are watching then, and may be restarting workers.
LIVE_HEARTBEATS = 2.5  # A worker that has been silent for this many has ended, or is idle.
STOP_SECONDS = 3.0  # How long `close` waits for async stops, outside a loop.
KEEP_SECONDS = 600.0  # A component that no worker has published for this long is not listed.


class Supervisor(Feature):
    """Holds one worker's components, and publishes their state for operators."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._view, self._clock = worker.view, worker.clock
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
        with self._view.locked():
            known, self._is_closed = self.lifecycles, False
            if plan not in known:
                parent = self.lifecycle(plan.parent) if plan.parent else None
                known[plan] = Lifecycle(plan, parent, self.orders, self.worker.context)
            return known[plan]

    def close(self, *, flushes: bool) -> None:
        """Stop every instance, now or when its last user leaves. A later use builds a new one."""
        with self._view.locked():
            self._is_closed = True
            roots = [lifecycle for lifecycle in self.lifecycles.values() if not lifecycle.parent]
            for lifecycle in roots:
                lifecycle.retire()
        for lifecycle in roots:
            finish(Checkout(self._clock, BLOCKING).stop_retired(lifecycle))
            if left := list(lifecycle.to_stop):
                stops = Checkout(self._clock, AWAITING).stop_retired(lifecycle)
                if event_loops.running():
                    event_loops.in_background(stops)
                else:
                    event_loops.run_briefly(stops, STOP_SECONDS, left[0].loop)

    def run(self, stage: Stage) -> None:
        with self._view.locked():
            summaries = {plan.name: _summary(each) for plan, each in self.lifecycles.items()}
        now, offset = self._clock.monotonic(), self._view.offset
        content = (self.worker.identity.worker, self._view.resets, summaries, self._is_closed)
        is_broken = any(each["state"] in (RESTARTING, STOPPED) for each in summaries.values())
        heartbeat = _BROKEN_HEARTBEAT_SECONDS if is_broken else HEARTBEAT_SECONDS
        is_due = content != self._published or now - self._published_at >= heartbeat
        if not (summaries and is_due):
            return
        shifted = {
            name: {**summary, **{key: summary[key] + offset for key in ("since", "retry_at")}}
            for name, summary in summaries.items()
        }
        at = now + offset
        fields = {"at": at, "service": self.worker.config.service, "components": shifted}
        fields["live_until"] = 0 if self._is_closed else at + LIVE_HEARTBEATS * heartbeat
        data = codec.dump(fields)
        try:
            self.worker.store.write_pages([Page(COMPONENTS, content[0], data, at + KEEP_SECONDS)])
        except StoreBusyError:
            raise
        except Exception:  # No call depends on it. The next heartbeat tries again.
            pass
        self._published, self._published_at = content, now


def _summary(lifecycle: Lifecycle) -> Mapping[str, Any]:
    """Times are by this process's monotonic clock."""
    return {
        "state": lifecycle.state,
        "since": lifecycle.since,
        "retry_at": max(lifecycle.retry_at, lifecycle.since),
        "restarts": max(0, lifecycle.starts - 1),
        "reason": lifecycle.gave_up,
        "last_error": lifecycle.last_error,
        "parent": lifecycle.parent.plan.name if lifecycle.parent else "",
        "order": lifecycle.order.timestamp,
    }


FEATURE = Supervisor

T = TypeVar("T", covariant=True)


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
        return Use(self._plan, self._find)


class Use(Generic[T]):
    """The context manager that `Component.use` returns."""

    def __init__(self, plan: Plan, find: Callable[[], Worker]) -> None:
        self._plan = plan
        self._worker = find()
        self._instance: Instance | None = None
        self._pid = os.getpid()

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
        worker, plan = self._worker, self._plan
        await worker.sync.refresh(waits)
        checkout = Checkout(worker.clock, waits)
        self._instance = await checkout.acquire(
            Supervisor.of(worker).lifecycle(plan), plan.max_wait
        )
        with self._instance.lifecycle.locked():
            self._instance.lifecycle.blocks += 1
        return cast(T, self._instance.resource)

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
            await Checkout(self._worker.clock, waits).stop_retired(instance.lifecycle)

    def _handle_error(self, instance: Instance, error: BaseException) -> None:
        lifecycle = instance.lifecycle
        with lifecycle.locked():
            decision = lifecycle.decide(error)
        if decision is None:
            return
        with lifecycle.locked():
            is_current = instance.is_current_for(decision.directive)
            message = is_current and lifecycle.fail(*decision)
        if message:
            log.warning("%s", message)
            self._worker.sync.hurry()
