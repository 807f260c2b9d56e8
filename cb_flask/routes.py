"""Protect the routes in the config."""

import logging
import weakref
from collections.abc import Callable
from typing import Any

from flask import Flask, Response, request, request_finished
from werkzeug.exceptions import HTTPException
from werkzeug.routing import RequestRedirect

from cb_core.routes import Body, Routes, Visit

log = logging.getLogger("breakerboard")

_VISIT = "breakerboard.visit"  # Its key in the request's environ.
OPERATORS = "breakerboard_operators"  # An attribute of the dashboard's views.


def install(app: Flask, routes: Routes) -> None:
    unchecked = [True]  # The app's views are all known only by its first request.

    @app.before_request
    def admit() -> None:
        if unchecked:
            unchecked.clear()
            for pattern in routes.unknown(app.view_functions):
                log.warning("The route %r fits no endpoint, so it protects nothing.", pattern)
        endpoint = request.endpoint
        breaker = routes.find(request.path, endpoint)
        if breaker and endpoint and not is_operators(app, endpoint):
            visit = request.environ[_VISIT] = Visit.begin(breaker)
            visit.enter()

    request_finished.connect(_count, app)
    app.teardown_request(_leave)


def is_operators(app: Flask, endpoint: str) -> bool:
    """Tell whether an operator may need this view to reach the switches."""
    login = getattr(getattr(app, "login_manager", None), "login_view", None)  # Flask-Login's.
    return endpoint in ("static", login) or hasattr(app.view_functions.get(endpoint), OPERATORS)


def operators_paths(app: Flask) -> Callable[[str], bool]:
    """The same by path, for the WSGI middleware."""
    reference = weakref.ref(app)

    def is_operators_path(path: str) -> bool:
        if (app := reference()) is None:
            return False
        try:
            endpoint, _ = app.url_map.bind("").match(path)
        except RequestRedirect:
            return not path.endswith("/") and is_operators_path(f"{path}/")
        except HTTPException:
            return False
        return is_operators(app, endpoint)

    return is_operators_path


def note(error: BaseException) -> None:
    """Keep what the view raised, to judge it once the status is known."""
    if visit := request.environ.get(_VISIT):
        visit.error = error


def _count(app: Flask, response: Response, **extra: Any) -> None:
    visit = request.environ.pop(_VISIT, None)
    if visit is None:
        return
    visit.leave()
    is_open = visit.answered(response.status_code)
    # A file is left as it is, so that the server can send it without Python.
    if is_open and response.is_streamed and not response.direct_passthrough:
        response.response = Body(visit, response.response)
    else:
        visit.end()


def _leave(error: BaseException | None) -> None:
    """End a request that got no response: it was aborted, or the app propagates exceptions."""
    if visit := request.environ.pop(_VISIT, None):
        visit.leave()
        visit.raised(error or RuntimeError("the request ended without a response"))
