"""What the WSGI and ASGI middlewares share. They know an app only by its paths and statuses."""

import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from cb_core.calls.admission import CallSite
from cb_core.errors import ConfigError, RejectedError
from cb_core.incoming.routes import RouteCall, Routes
from cb_core.incoming.unavailable import rejection_behind
from cb_core.registry.base import BaseRegistry
from cb_core.worker.wiring import Worker

App = TypeVar("App")

# Each tells whether an operator needs a path to reach the switches of a Django or Flask app in this
# process. The middleware cannot see which apps lie inside its own, so it refuses none of them.
operator_paths: list[Callable[[str], bool]] = []

# While the middleware runs an app, this collects the rejections that the app's framework caught.
rejections: ContextVar[list[RejectedError] | None] = ContextVar(
    "breakerboard_uncaught", default=None
)
_unconnected = {"flask", "django.core.signals"}  # Each has a `got_request_exception` signal.


class BaseMiddleware(Generic[App]):
    _protocol: str

    def __init__(
        self,
        app: App,
        breakers: BaseRegistry | None = None,
        routes: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(app):
            raise ConfigError(
                f"The first argument is the {self._protocol} app, not {type(app).__name__}."
            )
        if not hasattr(breakers, "protect") and (breakers is not None or routes):
            raise ConfigError("Routes need breakers: BreakerMiddleware(app, breakers, routes).")
        self._app: App = app
        self._breakers = breakers
        self._routes = Routes(breakers, routes) if breakers and routes else None
        for pattern in self._routes.unknown(()) if self._routes else ():
            raise ConfigError(
                f"Invalid route {pattern!r}: this middleware knows no view's name. "
                "A path starts with /."
            )

    def _queue_for(self, path: str) -> Worker | None:
        """Return the worker whose `max_queue_time` applies to a path, if any does."""
        worker = self._breakers._worker() if self._breakers else None
        is_timed = worker and worker.config.max_queue_time
        return worker if is_timed and not any(test(path) for test in operator_paths) else None

    def _site_for(self, path: str) -> CallSite | None:
        site = self._routes.find(path) if self._routes else None
        return None if site and any(test(path) for test in operator_paths) else site


class BaseRequest:
    call: RouteCall | None = None  # If it is to a protected route.
    is_head_sent = False

    def __init__(self) -> None:
        self.rejections: list[RejectedError] = []
        _connect_signals()

    def count(self, status: int, caught: BaseException | None = None) -> RejectedError | None:
        """Count the app's status. If it is a framework's 500 for a rejection, return that."""
        error = self.rejections.pop() if self.rejections else caught
        if self.call:
            self.call.error = error if status >= 500 else None
            self.call.answered(status)
        return self.rejection_to_answer(error) if error and status == 500 else None

    def rejection_to_answer(self, error: BaseException) -> RejectedError | None:
        return None if self.is_head_sent else rejection_behind(error)

    def end(self) -> None:
        if self.call:
            self.call.end()


def note_uncaught(error: BaseException | None) -> None:
    """Tell the middleware of an exception that a view let out, and its framework caught."""
    if isinstance(error, RejectedError) and (noted := rejections.get()) is not None:
        noted.append(error)


def _connect_signals() -> None:
    """Listen to the frameworks that the process has imported so far. This imports none."""
    for name in sys.modules.keys() & _unconnected:
        if signal := getattr(sys.modules[name], "got_request_exception", None):
            signal.connect(_on_exception)
            if name == "flask":
                sys.modules[name].request_started.connect(_watch_error_handlers)
            _unconnected.discard(name)


def _on_exception(sender: object, exception: BaseException | None = None, **extra: object) -> None:
    # Django passes none, but sends from its `except` block.
    note_uncaught(exception or sys.exception())


def _watch_error_handlers(app: Any, **extra: object) -> None:
    """Flask sends no signal for an exception that a handler takes, so wrap its public method."""
    if rejections.get() is not None and __name__ not in app.extensions:
        handle = app.handle_user_exception

        def note_and_handle(*args: Any, **kwargs: Any) -> Any:
            note_uncaught(sys.exception())
            return handle(*args, **kwargs)

        app.handle_user_exception = app.extensions[__name__] = note_and_handle
