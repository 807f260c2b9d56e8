"""Supervised components: resources that are restarted when they fail."""

import os
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar, cast

from cb_core.errors import ConfigError
from cb_core.features.components.checkout import Checkout, finish
from cb_core.features.components.lifecycle import Instance
from cb_core.features.components.plan import Plan
from cb_core.features.components.supervisor import Supervisor
from cb_core.fleet.sync import Sync
from cb_core.util.clock import Clock
from cb_core.util.logs import log

# A supervised component, as the code that uses it sees it.

T = TypeVar("T", covariant=True)


class SupervisingWorker(Protocol):
    """What a component needs from the registry that serves it."""

    clock: Clock
    sync: Sync
    supervisor: Supervisor


class Component(Generic[T]):
    """A resource that is built on first use in each process, and again when it breaks."""

    def __init__(self, plan: Plan, find: Callable[[], SupervisingWorker]) -> None:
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

    def __init__(self, plan: Plan, find: Callable[[], SupervisingWorker]) -> None:
        self._plan = plan
        self._worker = find()
        self._instance: Instance | None = None
        self._pid = os.getpid()

    def __enter__(self) -> T:
        self._worker.sync.wait()
        return finish(self._enter(can_await=False))

    async def __aenter__(self) -> T:
        await self._worker.sync.wait_async()
        return await self._enter(can_await=True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        finish(self._exit(error, can_await=False))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._exit(error, can_await=True)

    async def _enter(self, *, can_await: bool) -> T:
        if self._instance:
            raise ConfigError(f"Call use() on component {self._plan.name!r} for each block.")
        worker, plan = self._worker, self._plan
        checkout = Checkout(worker.clock, can_await=can_await)
        self._instance = await checkout.acquire(worker.supervisor.lifecycle(plan), plan.max_wait)
        with self._instance.lifecycle.locked():
            self._instance.lifecycle.blocks += 1
        return cast(T, self._instance.resource)

    async def _exit(self, error: BaseException | None, *, can_await: bool) -> None:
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
            await Checkout(self._worker.clock, can_await=can_await).stop_retired(instance.lifecycle)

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
