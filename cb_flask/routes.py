"""Protect the routes in the config."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from flask import Flask, Request, Response, g, request, request_finished
from werkzeug.exceptions import HTTPException
from werkzeug.routing import RequestRedirect

from cb_core.calls.admission import InjectedStatusError
from cb_core.incoming import unavailable
from cb_core.incoming.route_call import Body, RouteCall, watch_input
from cb_core.incoming.routes import PathTest, Routes

# Despite its underscore, Flask documents this method as the way to the object behind a proxy.
# Going through the proxy for each attribute would slow every request.
_request: Callable[[], Request] = cast(Any, request)._get_current_object
_globals: Callable[[], object] = cast(Any, g)._get_current_object

_OWNER = "breakerboard.owner"  # In the environ: the id of the `g` that admitted the request.
_CALL = "breakerboard.call"  # In the environ: the request's route call.
OPERATOR_PAGE = "breakerboard_operators"  # An attribute of the dashboard's views.


def install(app: Flask, routes: Routes) -> None:
    @app.before_request
    def admit() -> Response | None:
        current = _request()
        endpoint = current.endpoint
        site = routes.find(current.path, endpoint)
        if site and endpoint and not is_operator_page(app, endpoint):
            current.environ[_OWNER] = id(_globals())
            upload = watch_input(current.environ)
            try:
                call = RouteCall.begin(site, upload)
            except InjectedStatusError as error:
                return app.response_class(b"", *unavailable.injected_answer(error))
            current.environ[_CALL] = call
        return None

    # The signal comes after every after_request function, any of which may change the status.
    request_finished.connect(_count, app)
    app.teardown_request(end)


def is_operator_page(app: Flask, endpoint: str) -> bool:
    """Tell whether an operator may need this view to reach the switches."""
    login = getattr(getattr(app, "login_manager", None), "login_view", None)  # Flask-Login's.
    return endpoint in ("static", login) or hasattr(app.view_functions.get(endpoint), OPERATOR_PAGE)


def operator_paths(app: object) -> PathTest | None:
    """The same by path, for the WSGI middleware, if `app` is a Flask app with the dashboard."""
    if not isinstance(app, Flask):
        return None
    has_dashboard = any(hasattr(view, OPERATOR_PAGE) for view in app.view_functions.values())
    return partial(_is_operator_path, app) if has_dashboard else None


def _is_operator_path(app: Flask, path: str) -> bool:
    try:
        endpoint, _ = app.url_map.bind("").match(path)
    except RequestRedirect:
        return not path.endswith("/") and _is_operator_path(app, f"{path}/")
    except HTTPException:
        return False
    return is_operator_page(app, endpoint)


def note(error: BaseException) -> None:
    """Keep what the view raised, to judge it once the status is known."""
    if call := request.environ.get(_CALL):
        call.error = error


def _count(app: Flask, response: Response, **extra: Any) -> None:
    if call := _request().environ.pop(_CALL, None):
        call.leave()
        # A file is left as it is, so that the server can send it without Python.
        is_streamed = response.is_streamed and not response.direct_passthrough
        if unfinished := call.settle(response.status_code, is_streamed):
            response.response = Body(unfinished, response.response)


def end(error: BaseException | None) -> None:
    """End a request that got no response: it was aborted, or the app propagates exceptions."""
    environ = _request().environ
    # A copy of the context that another thread runs in is torn down too, and has a `g` of its own.
    if _CALL in environ and environ[_OWNER] == id(_globals()):
        call = environ.pop(_CALL)
        call.leave()
        call.raised(error or RuntimeError("the request ended without a response"))
