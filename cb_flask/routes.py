"""Protect the routes in the config."""

from collections.abc import Callable
from typing import Any, cast

from flask import Flask, Request, Response, g, request, request_finished
from werkzeug.exceptions import HTTPException
from werkzeug.routing import RequestRedirect

from cb_core.calls.admission import InjectedStatusError
from cb_core.incoming import unavailable
from cb_core.incoming.routes import Body, RouteCall, Routes, watch_input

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
        if site and endpoint and not _is_operator_page(app, endpoint):
            current.environ[_OWNER] = id(_globals())
            try:
                current.environ[_CALL] = RouteCall.begin(site, watch_input(current.environ))
            except InjectedStatusError as error:
                return app.response_class(*unavailable.answer(error, ""))
        return None

    # The signal comes after every after_request function, any of which may change the status.
    request_finished.connect(_count, app)
    app.teardown_request(end)


def _is_operator_page(app: Flask, endpoint: str) -> bool:
    """Tell whether an operator may need this view to reach the switches."""
    login = getattr(getattr(app, "login_manager", None), "login_view", None)  # Flask-Login's.
    return endpoint in ("static", login) or hasattr(app.view_functions.get(endpoint), OPERATOR_PAGE)


def is_operator_path(app_ref: Callable[[], Any], path: str) -> bool:
    """The same by path, for the WSGI middleware, while the app lives."""
    if not (app := app_ref()):
        return False
    try:
        endpoint, _ = app.url_map.bind("").match(path)
    except RequestRedirect:
        return not path.endswith("/") and is_operator_path(app_ref, f"{path}/")
    except HTTPException:
        return False
    return _is_operator_page(app, endpoint)


def note(error: BaseException) -> None:
    """Keep what the view raised, to judge it once the status is known."""
    if call := request.environ.get(_CALL):
        call.error = error


def _count(app: Flask, response: Response, **extra: Any) -> None:
    if call := _request().environ.pop(_CALL, None):
        # A file is left as it is, so that the server can send it without Python.
        is_streamed = response.is_streamed and not response.direct_passthrough
        if call.settle(response.status_code, is_streamed):
            response.response = Body(call, response.response)


def end(error: BaseException | None) -> None:
    """End a request that got no response: it was aborted, or the app propagates exceptions."""
    environ = _request().environ
    # A copy of the context that another thread runs in is torn down too, and has a `g` of its own.
    if _CALL in environ and environ[_OWNER] == id(_globals()):
        environ.pop(_CALL).raised(error or RuntimeError("the request ended without a response"))
