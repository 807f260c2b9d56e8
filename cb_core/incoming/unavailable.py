"""The 503 that Django, Flask and the WSGI and ASGI middlewares give for a rejection.

Anyone may read it, so by default it names neither the breaker nor its last error.
"""

import json
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from email.message import Message
from importlib.resources import files
from typing import Any

from cb_core.calls.admission import InjectedStatusError
from cb_core.circuit.libraries import as_rejection, own_status
from cb_core.errors import RejectedError

# The same file is a valid template in Django and in Jinja. A project overrides it under this name.
TEMPLATE = "breakerboard/503.html"
DEFAULT_TEMPLATE = (files("cb_core") / "templates" / TEMPLATE).read_text(encoding="utf-8")

MEDIA_TYPES = ["text/html", "application/problem+json", "application/json"]


def rejection_behind(error: BaseException) -> RejectedError | None:
    """Return the rejection to answer with a 503, unless the view chose a status of its own."""
    return as_rejection(error) if own_status(error) is None else None


def injected_answer(error: InjectedStatusError) -> tuple[int, dict[str, str]]:
    """Return the status and the headers for a route that is rehearsing one. There is no body."""
    return error.status_code, {
        "Content-Type": "text/plain",
        "Content-Length": "0",
        "Cache-Control": "no-store",
        "Breakerboard-Injected": "true",
    }


def preferred(accept: str) -> str | None:
    """Choose among `MEDIA_TYPES`, for an app whose framework we cannot ask."""
    message = Message()

    def weight(offer: str) -> float:
        for item in accept[:1000].split(","):
            del message["Content-Type"]
            message["Content-Type"] = item
            if message.get_content_type() == offer:
                with suppress(ValueError):
                    return float(str(message.get_param("q", "1")))
        return 0.0

    return max(MEDIA_TYPES, key=weight)


def plain_answer(
    rejection: RejectedError, accept: str, method: str | None
) -> tuple[bytes, dict[str, str]]:
    """Like `answer`, without a framework or a template engine."""

    def render(context: dict[str, Any]) -> str:
        return DEFAULT_TEMPLATE.replace("{{ wait }}", context["wait"])

    text, headers = answer(rejection, preferred(accept), render)
    body = text.encode()
    return b"" if method == "HEAD" else body, {**headers, "Content-Length": str(len(body))}


def answer(
    rejection: RejectedError, preferred: str | None, render: Callable[[dict[str, Any]], str]
) -> tuple[str, dict[str, str]]:
    """Return the body and the headers. `preferred` is the client's choice among `MEDIA_TYPES`."""
    seconds = math.ceil(rejection.retry_after)
    if preferred in MEDIA_TYPES[1:]:
        kind = "application/problem+json"
        problem = {
            "type": "about:blank",
            "title": "Service Unavailable",
            "status": 503,
            "detail": "A service that this request depends on is unavailable.",
            "retry_after": seconds,
        }
        body = json.dumps(problem)
    else:
        kind = "text/html; charset=utf-8"
        wait = "1 second" if seconds == 1 else f"{seconds} seconds"
        body = render({"retry_after": seconds, "wait": wait, "rejection": rejection})
    headers = {"Retry-After": str(seconds), "Cache-Control": "no-store", "Vary": "Accept"}
    return body, {"Content-Type": kind, **headers}


# Tell the WSGI or ASGI middleware of a rejection that a view let out and its framework caught.

# While the middleware runs an app, this collects those of the current request.
rejections: ContextVar[list[RejectedError] | None] = ContextVar(
    "breakerboard_uncaught", default=None
)

_unconnected = {"flask", "django.core.signals"}  # Each has a `got_request_exception` signal.


def note_uncaught(error: BaseException | None) -> None:
    if isinstance(error, RejectedError) and (noted := rejections.get()) is not None:
        noted.append(error)


def connect_signals() -> None:
    """Listen to the frameworks that the process has imported so far. This imports none."""
    for name in sys.modules.keys() & _unconnected:
        if signal := getattr(sys.modules[name], "got_request_exception", None):
            signal.connect(_on_exception)
            if name == "flask":
                sys.modules[name].request_started.connect(_watch_error_handlers)
            _unconnected.discard(name)


def _on_exception(sender: object, exception: BaseException | None = None, **extra: object) -> None:
    note_uncaught(
        exception or sys.exception()
    )  # Django passes none, but sends from its `except` block.


def _watch_error_handlers(app: Any, **extra: object) -> None:
    """Flask sends no signal for an exception that a handler takes, so wrap its public method."""
    if rejections.get() is not None and __name__ not in app.extensions:
        handle = app.handle_user_exception

        def note_and_handle(*args: Any, **kwargs: Any) -> Any:
            note_uncaught(sys.exception())
            return handle(*args, **kwargs)

        app.handle_user_exception = app.extensions[__name__] = note_and_handle
