"""The exceptions that Breakerboard raises."""

from typing import Any

_MOST_WRAPPERS = 20  # Around a rejection.


class ConfigError(ValueError):
    """An option, setting or name is wrong. Nothing was changed."""


class StoreError(Exception):
    """The store did not take a change or answer a question. A protected call never raises it."""


class ParkError(Exception):
    """A call could not be parked, so it has no receipt. Its cause is why it was to be parked."""

    # If the store may have taken the call before it stopped answering, this is the call's id.
    id: str | None = None


class RejectedError(Exception):
    """A breaker refused the call, so nothing ran."""

    _refuser = "Breaker"
    # The refused request may be a retry, by some SDK, of a write that was sent.
    _may_be_a_retry = False

    def __init__(
        self, name: str, retry_after: float = 1.0, last_error: str | None = None, reason: str = ""
    ) -> None:
        # The arguments are set afterwards: a subclass that is also an OSError would read them as
        # an errno and its text.
        super().__init__()
        self.args = (name, retry_after, last_error, reason)
        self.name = name
        self.retry_after = max(float(retry_after), 0.001)
        self.last_error = last_error
        self.reason = reason

    def __str__(self) -> str:
        reason = f": {self.reason}" if self.reason else ""
        last_error = f" Last error: {self.last_error}" if self.last_error else ""
        return (
            f"{self._refuser} {self.name!r} refused the call{reason}. "
            f"Try again in {max(self.retry_after, 0.1):.1f} s.{last_error}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Attributes that others attach, such as a request and its headers, stay out of pickles.
        return type(self), self.args


class CircuitOpenError(RejectedError):
    """The circuit is open, is being probed, is ramping up, or was forced open."""


class BulkheadFullError(RejectedError):
    """Every slot is taken, or too many timed-out calls are still running."""


class LoadShedError(RejectedError):
    """An operator's rule, or adaptive control, refuses a share of these calls."""


class ComponentUnavailableError(RejectedError):
    """A supervised component is being restarted, or is stopped."""

    _refuser = "Component"


class CallTimeoutError(TimeoutError):
    """An attempt passed its deadline. The work may have been done, or may still be running."""

    def __init__(self, name: str, timeout: float) -> None:
        super().__init__()
        self.args = (name, timeout)
        self.name = name
        self.timeout = timeout

    def __str__(self) -> str:
        return f"Breaker {self.name!r} gave up on the call after {self.timeout:g} s."

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


def find_rejection(error: BaseException, *, implicit: bool = False) -> RejectedError | None:
    """Return the rejection that `error` is or wraps, unless something may have run before it.

    With `implicit`, an error that was raised while a rejection was being handled also counts as
    wrapping it. A backup provider's failure looks the same, so the result then proves nothing.
    """
    rejection = _explanation(error, implicit, ())
    if rejection is None or _is_a_refused_fallback(rejection):
        return None
    if rejection is error:
        return rejection
    # tenacity's RetryError shows only how the last of its attempts ended.
    attempts = getattr(getattr(error, "last_attempt", None), "attempt_number", 1)
    return None if rejection._may_be_a_retry or attempts > 1 else rejection


def as_rejection(error: BaseException) -> RejectedError | None:
    """Return the rejection that wholly explains `error`, with no other fault beside it.

    It says why the call ended. Only `find_rejection` says that it is safe to make the call again.
    """
    return _explanation(error, False, ())


def _explanation(
    error: BaseException, implicit: bool, wrappers: tuple[int, ...]
) -> RejectedError | None:
    if isinstance(error, RejectedError):
        return error
    if id(error) in wrappers or len(wrappers) >= _MOST_WRAPPERS:
        return None
    wrappers = (*wrappers, id(error))
    held = _held_by(error)
    if implicit and not held and error.__context__:
        held = [error.__context__]
    found = [_explanation(each, implicit, wrappers) for each in held]
    if not found or None in found:
        return None
    # Another error that arose while the rejection was being handled is from work done after it.
    handled = error.__context__
    is_later = handled and handled not in held and _arose_during(handled, found[0])
    return None if is_later and not implicit else found[0]


def _held_by(error: BaseException) -> list[BaseException]:
    """Return the errors that this one was made from on purpose."""
    if isinstance(error, BaseExceptionGroup):
        return list(error.exceptions)
    held = [*error.args]
    if isinstance(named := getattr(error, "kwargs", None), dict):  # botocore's arguments.
        held += named.values()
    # `raise ... from` hides the context. The cause that we give a fallback's error does not.
    if error.__suppress_context__:
        held.append(error.__cause__)
    return list({id(each): each for each in held if isinstance(each, BaseException)}.values())


def _arose_during(error: BaseException, earlier: BaseException | None) -> bool:
    context = error.__context__
    for _ in range(_MOST_WRAPPERS):
        if context is None or context is earlier:
            break
        context = context.__context__
    return context is earlier


def _is_a_refused_fallback(rejection: RejectedError) -> bool:
    """Tell whether it refused a fallback that was answering a failure, and not a rejection."""
    answered = None if rejection.__suppress_context__ else rejection.__cause__
    return answered is not None and as_rejection(answered) is None
