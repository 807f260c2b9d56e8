"""The transport adapter for `requests`. Make one with `breakers.adapter()`."""

from cb_core.clients.requests.adapter import BreakerAdapter
from cb_core.clients.requests.errors import (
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
