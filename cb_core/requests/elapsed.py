"""Keep `response.elapsed` the time until the headers, although the adapter also reads the body.

A session sets it when `send` returns, and runs the request's hooks just afterwards.
"""

import time
from datetime import timedelta
from typing import Any

from requests import PreparedRequest, Response

_HEADERS_AT = "_breakerboard_headers_at"


def note_headers(request: PreparedRequest, response: Response) -> None:
    vars(response)[_HEADERS_AT] = time.perf_counter()
    if _leave_out_the_body not in (hooks := request.hooks["response"]):
        hooks.insert(0, _leave_out_the_body)


def _leave_out_the_body(response: Response, **kwargs: Any) -> None:
    if headers_at := vars(response).pop(_HEADERS_AT, None):
        reading = timedelta(seconds=time.perf_counter() - headers_at)
        response.elapsed = max(response.elapsed - reading, timedelta.resolution)
