"""The transport adapter for `requests`. Make one with `breakers.adapter()`."""

from cb_core.requests.adapter import BreakerAdapter
from cb_core.requests.errors import (
    RequestBulkheadFullError,
    RequestRejectedError,
    RequestShedError,
    RequestTimeoutError,
)

__all__ = [
    "BreakerAdapter",
    "RequestBulkheadFullError",
    "RequestRejectedError",
    "RequestShedError",
    "RequestTimeoutError",
]
