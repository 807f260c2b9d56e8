"""Give an attempt the fault that an operator has injected, in place of its work or before it."""

from collections.abc import Callable, Iterator
from math import inf

from cb_core.fleet.injection import Fault
from cb_core.runtime.attempt import Attempt, entered
from cb_core.util import clock

MakeError = Callable[[Fault], Exception | None]
_PAUSE = 1.0  # Seconds of a delay, after which it looks whether the rehearsal has ended.


class InjectedStatusError(Exception):
    """Stands for an HTTP error, where the call is no HTTP client's."""

    def __init__(self, status_code: int) -> None:
        super().__init__(status_code)
        self.status_code = status_code

    def __str__(self) -> str:
        return f"HTTP {self.status_code}, injected by a rehearsal"


def plain_error(fault: Fault) -> Exception | None:
    if isinstance(fault.error, int):
        return InjectedStatusError(fault.error)
    return fault.error_type("injected by a rehearsal") if fault.error_type else None


def strike(attempt: Attempt, limit: float | None = None, make: MakeError = plain_error) -> None:
    """Wait for the latency, and raise the error or the timeout. `limit` is the attempt's."""
    if fault := attempt.fault:
        try:
            for seconds in _pauses(attempt, fault, limit):
                clock.sleep(attempt.state.context.clock, seconds)
        except BaseException as error:
            attempt.raised(error)
            raise
        _after_latency(attempt, fault, limit, make)


async def strike_async(
    attempt: Attempt, limit: float | None = None, make: MakeError = plain_error
) -> None:
    if fault := attempt.fault:
        try:
            for seconds in _pauses(attempt, fault, limit):
                await clock.sleep_async(attempt.state.context.clock, seconds)
        except BaseException as error:
            attempt.raised(error)
            raise
        _after_latency(attempt, fault, limit, make)


def _pauses(attempt: Attempt, fault: Fault, limit: float | None) -> Iterator[float]:
    """Split the delay. If the rehearsal ends meanwhile, the attempt goes on without its fault."""
    left = min(fault.latency or 0, limit or inf)
    while left > 0:
        yield min(left, _PAUSE)
        left -= _PAUSE
        if left > 0 and not attempt.state.injects(fault):
            attempt.fault, attempt.started = None, attempt.state.context.now()
            return


def _after_latency(attempt: Attempt, fault: Fault, limit: float | None, make: MakeError) -> None:
    if not attempt.fault:
        return
    for waiting in {attempt, *entered()}:
        waiting.injected_seconds += min(fault.latency or 0, limit or inf)
    if limit and (fault.latency or 0) >= limit:
        attempt.is_injected = True
        raise attempt.timed_out(limit)
    attempt.delay = fault.latency or 0.0
    attempt.is_injected = fault.error is not None
    if error := make(fault):
        # It stands for the dependency's failure, whichever types `failures` names.
        attempt.raised(error) if fault.is_excused(attempt.policy) else attempt.failure(error)
        raise error
