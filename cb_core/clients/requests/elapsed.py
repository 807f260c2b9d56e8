"""Read a response's body, and keep its `elapsed` the time until the headers, as in `requests`.

A session sets that when `send` returns, and runs the request's hooks just afterwards.
"""

import time
from datetime import timedelta
from typing import Any

from requests import PreparedRequest, Response

_READING = "_breakerboard_reading"
_NEGLIGIBLE = 0.001  # Seconds. The body came with the headers.


def read_body(request: PreparedRequest, response: Response) -> None:
    began = time.perf_counter()
    _ = response.content
    if (seconds := time.perf_counter() - began) > _NEGLIGIBLE:
        vars(response)[_READING] = timedelta(seconds=seconds)
        if _leave_out_the_body not in (hooks := request.hooks["response"]):
            hooks.insert(0, _leave_out_the_body)


def _leave_out_the_body(response: Response, **kwargs: Any) -> None:
    if reading := vars(response).pop(_READING, None):
        response.elapsed = max(response.elapsed - reading, timedelta.resolution)
