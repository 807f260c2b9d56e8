"""The transport adapter for `requests`. Make one with `breakers.adapter()`."""

from cb_core.outgoing.requests import (
    BreakerAdapter,
    RequestBulkheadFullError,
    RequestRateLimitedError,
    RequestRejectedError,
    RequestShedError,
    RequestTimeoutError,
)

__all__ = [
    "BreakerAdapter",
    "RequestBulkheadFullError",
    "RequestRateLimitedError",
    "RequestRejectedError",
    "RequestShedError",
    "RequestTimeoutError",
]
