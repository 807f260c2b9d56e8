"""Protect the routes in the config."""

import logging
import weakref
from collections.abc import Callable
from typing import Any, cast

from flask import Flask, Request, Response, request
from werkzeug.exceptions import HTTPException
from werkzeug.routing import RequestRedirect

from cb_core.routes import Body, Routes, Visit, in_lane

log = logging.getLogger("breakerboard")

_request: Callable[[], Request] = cast(Any, request)._get_current_object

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
        own = _request()
        endpoint = own.endpoint
        breaker = routes.find(own.path, endpoint)
        if breaker and endpoint and not is_operators(app, endpoint):
            own.environ[_VISIT] = in_lane(breaker) or Visit.begin(breaker).enter()

    # Flask inspects a signal's receiver and a teardown function at each request, which takes
    # longer than all that these two do.
    finalize, tear_down = _method(app, "finalize_request"), _method(app, "do_teardown_request")

    def finalize_request(*args: Any, **kwargs: Any) -> Response:
        try:
            response = finalize(*args, **kwargs)
        except Exception as error:  # From an after_request function. Flask will answer 500.
            note(error)
            raise
        return _counted(response)

    def do_teardown_request(*args: Any, **kwargs: Any) -> None:
        _leave(args, kwargs)
        tear_down(*args, **kwargs)

    app.finalize_request = finalize_request  # type: ignore[method-assign]
    app.do_teardown_request = do_teardown_request  # type: ignore[method-assign]


def _method(app: Flask, name: str) -> Callable[..., Any]:
    """Return the app's method as it is now, but for a later patch of its class by a monitor."""
    own: Callable[..., Any] | None = vars(app).get(name)
    return own or (lambda *args, **kwargs: getattr(type(app), name)(app, *args, **kwargs))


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


def _counted(response: Response) -> Response:
    if visit := _request().environ.pop(_VISIT, None):
        visit.leave()
        # A file is left as it is, so that the server can send it without Python.
        is_streamed = response.is_streamed and not response.direct_passthrough
        if carried := visit.settle(response.status_code, is_streamed):
            response.response = Body(carried, response.response)
    return response


def _leave(args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """End a request that got no response: it was aborted, or the app propagates exceptions."""
    if visit := _request().environ.pop(_VISIT, None):
        errors = (each for each in (*args, *kwargs.values()) if isinstance(each, BaseException))
        visit.leave()
        visit.raised(next(errors, RuntimeError("the request ended without a response")))
