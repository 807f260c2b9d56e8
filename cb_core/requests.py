"""The transport adapter for `requests`. Make one with `breakers.adapter()`."""

import requests as _requests  # noqa: F401  First, since OUTGOING may then import our module for it.

from cb_core.outgoing.requests import (
    BreakerAdapter,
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
