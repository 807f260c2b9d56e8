"""A supervised component, as the code that uses it sees it."""

import logging
import os
from collections.abc import Callable
from types import TracebackType
from typing import Generic, Protocol, TypeVar, cast

from cb_core.errors import ConfigError
from cb_core.fleet.sync import Sync
from cb_core.supervision.checkout import Visit, finish
from cb_core.supervision.plan import Plan
from cb_core.supervision.run import Life
from cb_core.supervision.supervisor import Supervisor
from cb_core.util.clock import Clock
from cb_core.util.text import describe

log = logging.getLogger("breakerboard")

T = TypeVar("T", covariant=True)


class Worker(Protocol):
    """What a component needs from the registry that serves it."""

    clock: Clock
    sync: Sync
    supervisor: Supervisor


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
    def __init__(self, plan: Plan, find: Callable[[], Worker]) -> None:
        self._plan = plan
        self._worker = find()
        self._life: Life | None = None
        self._pid = os.getpid()

    def __enter__(self) -> T:
        self._worker.sync.wait()
        return finish(self._enter(can_await=False))

    async def __aenter__(self) -> T:
        await self._worker.sync.wait_async()
        return await self._enter(can_await=True)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        finish(self._exit(error, can_await=False))

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._exit(error, can_await=True)

    async def _enter(self, *, can_await: bool) -> T:
        if self._life:
            raise ConfigError(f"Call use() on component {self._plan.name!r} for each block.")
        worker, plan = self._worker, self._plan
        visit = Visit(worker.clock, can_await=can_await)
        self._life = await visit.take(worker.supervisor.run(plan), plan.max_wait)
        with self._life.run.locked():
            self._life.run.blocks += 1
        return cast(T, self._life.instance)

    async def _exit(self, error: BaseException | None, *, can_await: bool) -> None:
        life, self._life = cast(Life, self._life), None
        if os.getpid() != self._pid:
            return  # It forked inside the block. The instance is the parent process's to stop.
        try:
            if error is not None:
                self._judge(life, error)
        finally:
            with life.run.locked():
                life.run.end_block()
                life.release()
            await Visit(self._worker.clock, can_await=can_await).stop_the_retired(life.run)

    def _judge(self, life: Life, error: BaseException) -> None:
        with life.run.locked():
            verdict = life.run.judge(error)
        if verdict is None:
            return
        description = describe(verdict.error)
        with life.run.locked():
            said = life.answers_for(verdict.directive) and life.run.fail(*verdict, description)
        if said:
            log.warning("%s", said)
            self._worker.sync.hurry()
