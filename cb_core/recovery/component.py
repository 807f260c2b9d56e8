"""A supervised component, as the code that uses it sees it."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from types import TracebackType
from typing import Generic, TypeVar, cast

from cb_core.errors import ConfigError, as_rejection
from cb_core.process import locked
from cb_core.recovery.plan import Plan
from cb_core.recovery.run import Life
from cb_core.recovery.visit import Visit, finish
from cb_core.text import describe
from cb_core.worker import Worker

log = logging.getLogger("breakerboard")

T = TypeVar("T", covariant=True)

# The blocks that this thread or task is inside.
_uses: ContextVar[tuple["Use[object]", ...]] = ContextVar("breakerboard_uses", default=())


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
        self._judged: BaseException | None = None  # By a descendant, in a block inside this one.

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
        _uses.set((*(use for use in _uses.get() if use._life), self))
        return cast(T, self._life.instance)

    async def _exit(self, error: BaseException | None, *, can_await: bool) -> None:
        life, self._life = cast(Life, self._life), None
        _uses.set(tuple(use for use in _uses.get() if use._life))
        try:
            if error is not None and error is not self._judged and not as_rejection(error):
                self._judge(life, error)
        finally:
            self._judged = None
            with locked():
                life.release()
            await Visit(self._worker.clock, can_await=can_await).stop_the_retired(life.run)

    def _judge(self, life: Life, error: BaseException) -> None:
        directive = self._plan.directive(error)
        if directive is None:
            return
        # The error is about to pass through the ancestors' blocks, and is not theirs.
        for use in _uses.get():
            if self._plan.descends_from(use._plan):
                use._judged = error
        description = describe(error)
        with locked():
            said = life is life.run.life and life.run.fail(directive, error, description)
        if said:
            log.warning("%s", said)
            self._worker.sync.hurry()
