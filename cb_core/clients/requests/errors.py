"""The exceptions that code written for `requests` is given."""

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
