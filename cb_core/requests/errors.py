"""The adapter's exceptions, and how it judges and describes those of `requests`."""

import requests

from cb_core.errors import BulkheadFullError, CallTimeoutError, CircuitOpenError, LoadShedError
from cb_core.runtime.options import Errors


class RequestRejectedError(CircuitOpenError, requests.ConnectionError):
    """A rejection that code written for `requests` already handles. It holds no request."""


class RequestBulkheadFullError(BulkheadFullError, requests.ConnectionError):
    """The same, for a request that found no slot."""


class RequestShedError(LoadShedError, requests.ConnectionError):
    """The same, for a request that a rule shed."""


class RequestTimeoutError(CallTimeoutError, requests.ReadTimeout):
    """The request passed its deadline. It may have been sent."""


ERRORS = Errors(
    RequestRejectedError, RequestBulkheadFullError, RequestTimeoutError, RequestShedError
)


def is_not_the_callers_mistake(error: Exception) -> bool:
    # A malformed URL, header, body or timeout is one of these, and says nothing about the host.
    return not isinstance(error, ValueError | TypeError)


def describe(error: BaseException) -> str:
    """Name an error and its root cause. Their messages have the URL's path and query in them."""
    chain = [error]
    for outer in chain:  # It grows by one cause at a time.
        inner = [outer.__cause__, getattr(outer, "reason", None), *outer.args]
        chain += [e for e in inner if isinstance(e, BaseException) and e not in chain][:1]
    root = chain[-1]
    return type(error).__name__ + ("" if root is error else f" ({type(root).__name__})")
