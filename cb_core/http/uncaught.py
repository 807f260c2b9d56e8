"""Tell the WSGI or ASGI middleware of a rejection that a view let out and its framework caught."""

import sys
from contextvars import ContextVar
from typing import Any

from cb_core.errors import RejectedError

# While the middleware runs an app, this collects those of the current request.
rejections: ContextVar[list[RejectedError] | None] = ContextVar(
    "breakerboard_uncaught", default=None
)

_unconnected = {"flask", "django.core.signals"}  # Each has a `got_request_exception` signal.


def note(error: BaseException | None) -> None:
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
    note(exception or sys.exception())  # Django passes none, but sends from its `except` block.


def _watch_error_handlers(app: Any, **extra: object) -> None:
    """Flask sends no signal for an exception that a handler takes, so wrap its public method."""
    if rejections.get() is not None and __name__ not in app.extensions:
        handle = app.handle_user_exception

        def note_and_handle(*args: Any, **kwargs: Any) -> Any:
            note(sys.exception())
            return handle(*args, **kwargs)

        app.handle_user_exception = app.extensions[__name__] = note_and_handle
