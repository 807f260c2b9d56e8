"""What Django, Flask and the WSGI and ASGI middlewares answer in place of a view.

Anyone may read the 503, so by default it names neither the breaker nor its last error.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from email.message import Message
from importlib.resources import files
from typing import Any, NamedTuple

from cb_core.calls.admission import InjectedStatusError
from cb_core.circuit.libraries import as_rejection, own_status
from cb_core.errors import RejectedError

TEMPLATE = "breakerboard/503.html"  # A project overrides the page under this name.
_PAGE = (files("cb_core") / "templates" / TEMPLATE).read_text(encoding="utf-8")
_HTML, _PROBLEM = "text/html", "application/problem+json"
_OFFERED = (_HTML, _PROBLEM, "application/json", "application/*")

# A rejection, or the status that a route is rehearsing.
Answerable = RejectedError | InjectedStatusError


class Answer(NamedTuple):
    body: bytes
    status: int
    headers: dict[str, str]


def rejection_behind(error: BaseException) -> RejectedError | None:
    """Return the rejection to answer with a 503, unless the view chose a status of its own."""
    return as_rejection(error) if own_status(error) is None else None


def answer(
    error: Answerable, accept: str, render: Callable[[dict[str, Any]], str | None] | None = None
) -> Answer:
    """`render` fills in the project's own `TEMPLATE`, if it has one.

    It must run no context processors, which may call the very dependency that is down.
    """
    headers = {"Cache-Control": "no-store"}
    if isinstance(error, InjectedStatusError):
        headers |= {"Content-Type": "text/plain", "Breakerboard-Injected": "true"}
        return Answer(b"", error.status_code, {**headers, "Content-Length": "0"})
    seconds = math.ceil(error.retry_after)
    if _preferred(accept) == _HTML:
        wait = "1 second" if seconds == 1 else f"{seconds} seconds"
        own = render({"retry_after": seconds, "wait": wait, "rejection": error}) if render else None
        text = _PAGE.replace("{{ wait }}", wait) if own is None else own
        headers["Content-Type"] = f"{_HTML}; charset=utf-8"
    else:
        problem = {
            "type": "about:blank",
            "title": "Service Unavailable",
            "status": 503,
            "detail": "A service that this request depends on is unavailable.",
            "retry_after": seconds,
        }
        text, headers["Content-Type"] = json.dumps(problem), _PROBLEM
    return Answer(text.encode(), 503, {**headers, "Retry-After": str(seconds), "Vary": "Accept"})


def plain_answer(error: Answerable, accept: str, method: str | None) -> Answer:
    """Like `answer`, where no framework sees to the length and to HEAD."""
    body, status, headers = answer(error, accept)
    headers["Content-Length"] = str(len(body))
    return Answer(b"" if method == "HEAD" else body, status, headers)


def _preferred(accept: str) -> str:
    """Return the offered type to which the client gives most weight. Of equals, its first."""
    best, most = _HTML, 0.0
    for item in accept[:1000].split(","):
        header = Message()
        header["Content-Type"] = item
        with suppress(ValueError):
            weight = float(str(header.get_param("q", "1")))
            if weight > most and header.get_content_type() in _OFFERED:
                best, most = header.get_content_type(), weight
    return best
