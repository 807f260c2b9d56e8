"""Choose the fallback that answers a call, and say that it did."""

from inspect import isawaitable
from typing import Any

from cb_core.circuit.window import Counts
from cb_core.errors import RejectedError
from cb_core.events import FallbackUsed
from cb_core.runtime.attempt import Attempt
from cb_core.runtime.options import Answer, CallOptions
from cb_core.runtime.state import BreakerState


def fallback_for(
    options: CallOptions, error: BaseException, attempt: Attempt | None
) -> Answer | None:
    """Return the answer to this breaker's own rejection (no attempt), or to a counted failure."""
    if options.fallback is None:
        return None
    rejected = attempt is None and isinstance(error, RejectedError)
    # A cancellation or an abort may count as a failure, but must go on its way.
    failed = attempt is not None and attempt.failed and isinstance(error, Exception)
    return options.fallback_for(error, rejected=rejected) if rejected or failed else None


class RunningFallback:
    """The block in which a fallback runs. An error of its own gets the original as its cause."""

    __slots__ = ("_original", "_state")

    def __init__(self, state: BreakerState, original: BaseException | None) -> None:
        self._state = state
        self._original = original

    def __enter__(self) -> None:
        self._state.context.listeners.emit(FallbackUsed(self._state.name, self._original))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):
            self._state.note(Counts(fallbacks=1))
        elif error is not self._original and error.__cause__ is None:
            # Past a frozen class's own __setattr__.
            BaseException.__setattr__(error, "__cause__", self._original)
            # Unlike `raise ... from`, so that a fallback's bug is not taken for a rejection.
            BaseException.__setattr__(error, "__suppress_context__", False)


async def awaited(value: Any) -> Any:
    """Let an async call site have a plain fallback."""
    return await value if isawaitable(value) else value
