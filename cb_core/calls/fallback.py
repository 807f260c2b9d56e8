"""Choose the fallback that answers a call, and say that it did."""

from collections.abc import Mapping
from inspect import isawaitable
from typing import Any

from cb_core.circuit import libraries, outcomes
from cb_core.circuit.window import Counts
from cb_core.errors import CallTimeoutError, RejectedError
from cb_core.events import FallbackUsed
from cb_core.events.inner_calls import inner_calls
from cb_core.runtime.attempt import Attempt
from cb_core.runtime.options import Answer, CallOptions
from cb_core.runtime.state import BreakerState


def fallback_for(
    options: CallOptions, error: BaseException, attempt: Attempt | None
) -> Answer | None:
    """Return the call site's answer to an error. `attempt` is None if none was admitted."""
    # A cancellation or an abort may count as a failure, but must go on its way.
    if options.fallback is None or not isinstance(error, Exception):
        return None
    if attempt is None:
        if isinstance(error, RejectedError | CallTimeoutError):
            return options.fallback_for(error, rejected=isinstance(error, RejectedError))
    elif attempt.needs_recovery or _is_asked_for(options, error):
        return options.fallback_for(error, rejected=False)
    return None


def _is_asked_for(options: CallOptions, error: Exception) -> bool:
    """A fallback that names an error's exact class answers it, even if the circuit ignores it."""

    def is_named(each: BaseException) -> bool:
        # Naming requests.HTTPError asks for outages and quotas, but not for each 404.
        is_vague = (
            libraries.stands_for_any_status(type(each)) and libraries.error_status(each) != 429
        )
        return type(each) in by_type and not (is_vague or outcomes.is_passing_through(each))

    by_type = options.fallback if isinstance(options.fallback, Mapping) else {}
    return all(map(is_named, outcomes.members(error)))


class RunningFallback:
    """The block in which a fallback runs. An error of its own gets the original as its cause."""

    __slots__ = ("_original", "_state")

    def __init__(self, state: BreakerState, original: BaseException | None) -> None:
        self._state = state
        self._original = original

    def __enter__(self) -> None:
        state = self._state
        state.context.listeners.emit(
            FallbackUsed(state.name, self._original, injected=state.is_rehearsing())
        )

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):
            self._state.note(Counts(fallbacks=1))
            if replay := inner_calls.get():  # The code has said what stands in for this call.
                replay.setback = None
        elif error is not self._original and error.__cause__ is None:
            # Past a frozen class's own __setattr__.
            BaseException.__setattr__(error, "__cause__", self._original)
            # Unlike `raise ... from`, so that a fallback's bug is not taken for a rejection.
            BaseException.__setattr__(error, "__suppress_context__", False)


async def awaited(value: Any) -> Any:
    """Let an async call site have a plain function or fallback."""
    return await value if isawaitable(value) else value
