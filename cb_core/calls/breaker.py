"""The handle that `get` returns."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from cb_core.calls.blocks import Blocks
from cb_core.calls.call import Call
from cb_core.calls.generators import GeneratorCall
from cb_core.calls.kinds import yields
from cb_core.runtime.attempt import Attempt
from cb_core.runtime.permit import Permit

if TYPE_CHECKING:
    from cb_core.runtime.status import Status

P = ParamSpec("P")
T = TypeVar("T")


class Breaker(Blocks):
    """One call site's options over the state that all users of a name share."""

    __slots__ = ()

    @property
    def name(self) -> str:
        return self._site.ref.name

    def __repr__(self) -> str:
        return f"<Breaker {self.name!r}>"

    def status(self) -> "Status":
        """Return this worker's view. `control.status` gives the view across all workers."""
        worker = self._site.ref.find_worker()
        return worker.statuses.own(worker.states[self.name])

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        kind = GeneratorCall if yields(fn) else Call
        result: T = kind(self._site, fn, args, kwargs).run()
        return result

    async def call_async(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        kind = GeneratorCall if yields(fn) else Call
        result: T = await kind(self._site, fn, args, kwargs).run_async()
        return result

    def acquire(self) -> Permit:
        """Return a permit for the caller to settle, or raise the rejection."""
        self._site.options.check_fits("a permit that is settled by hand")
        return _without_deadline(self._site.admit())

    async def acquire_async(self) -> Permit:
        self._site.options.check_fits("a permit that is settled by hand")
        return _without_deadline(await self._site.admit_async(can_time_out=False))


def _without_deadline(attempt: Attempt) -> Attempt:
    """A permit may be kept and passed on, so its deadline must not bind whoever holds it."""
    attempt.deadline = None
    return attempt
