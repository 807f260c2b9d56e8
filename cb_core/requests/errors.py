"""The adapter's exceptions, and how it judges and describes those of `requests`."""

import requests
import urllib3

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
    # But requests has the same error for a malformed header in the response.
    is_in_response = any(isinstance(each, urllib3.exceptions.InvalidHeader) for each in error.args)
    return is_in_response or not isinstance(error, ValueError | TypeError)


def never_left(outcome: object) -> bool:
    """Tell whether an attempt failed before it had a connection, so that nothing was sent."""
    error = outcome.__cause__ if isinstance(outcome, RequestTimeoutError) else outcome
    if not (isinstance(error, requests.ConnectionError) and error.args):
        return False
    reason = getattr(error.args[0], "reason", None)
    if isinstance(reason, urllib3.exceptions.ProxyError):
        reason = reason.original_error
    # A refused connection and a failed DNS lookup are subclasses of it.
    return isinstance(reason, urllib3.exceptions.ConnectTimeoutError)


def describe(error: BaseException) -> str:
    """Name an error and its root cause. Their messages have the URL's path and query in them."""
    chain = [error]
    for outer in chain:  # It grows by one cause at a time.
        inner = [outer.__cause__, getattr(outer, "reason", None), *outer.args]
        chain += [e for e in inner if isinstance(e, BaseException) and e not in chain][:1]
    root = chain[-1]
    return type(error).__name__ + ("" if root is error else f" ({type(root).__name__})")
