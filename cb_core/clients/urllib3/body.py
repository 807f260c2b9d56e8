"""Watch a urllib3 response that is read later, as is the `raw` of one in `requests`."""

from functools import cache

from urllib3 import HTTPResponse, exceptions

from cb_core.clients import files
from cb_core.clients.body import Body
from cb_core.clients.patching import patch


def watch(raw: object, body: Body) -> None:
    if isinstance(raw, HTTPResponse) and not raw.isclosed() and raw.length_remaining != 0:
        _patch_responses()
        files.attach(raw, body)
    else:
        body.end()


@cache  # Once.
def _patch_responses() -> None:
    patch(HTTPResponse, "read read1", files.reading)
    patch(HTTPResponse, "read_chunked", files.iterating)
    patch(HTTPResponse, "close release_conn", files.closing)


def failed_to_connect(error: object) -> bool:
    """Take urllib3's error for one try."""
    if isinstance(error, exceptions.MaxRetryError):
        error = error.reason
    if isinstance(error, exceptions.ProxyError):
        error = error.original_error
    # A refused connection and a failed DNS lookup are subclasses of it.
    return isinstance(error, exceptions.ConnectTimeoutError)
