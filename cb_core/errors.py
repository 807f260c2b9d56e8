"""The exceptions that Breakerboard raises."""

from typing import Any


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
    # `OUTGOING` refused it because the host is failing. If it had been sent, it would have failed.
    _stands_for_a_failure = False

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
    """Every slot is taken, or too many overdue or timed-out calls are still running."""


class LoadShedError(RejectedError):
    """An operator's rule, adaptive control or `max_queue_time` refuses a share of these calls."""


class RateLimitedError(RejectedError):
    """The fleet has used up the breaker's `rate_limit`, or the dependency asked for a pause."""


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
