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
    root, seen = error, {id(error)}
    while True:
        wrapped = [root.__cause__, getattr(root, "reason", None), *root.args]
        inner = next(
            (e for e in wrapped if isinstance(e, BaseException) and id(e) not in seen), None
        )
        if inner is None:
            break
        root = inner
        seen.add(id(root))
    return type(error).__name__ + ("" if root is error else f" ({type(root).__name__})")
