"""Protect an app's workers and routes, and turn a rejection into a 503, whoever handles errors.

No method of the app is replaced, because Flask changes their signatures between releases.
"""

import logging
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

from flask import (
    Flask,
    Request,
    Response,
    after_this_request,
    current_app,
    g,
    got_request_exception,
    has_request_context,
    request,
    request_finished,
    request_started,
)
from flask.typing import ResponseReturnValue
from jinja2 import TemplateNotFound
from werkzeug.exceptions import HTTPException, InternalServerError
from werkzeug.routing import RequestRedirect

from cb_core import Registry, RejectedError
from cb_core.calls.admission import InjectedStatusError
from cb_core.calls.runs import Run, current_run
from cb_core.incoming import queue_time, unavailable, workers
from cb_core.incoming.routes import Body, RouteCall, Routes, watch_input
from cb_core.outgoing import operators
from cb_core.worker.callers import VIEW

Handler = Callable[[Any], Any]

# Despite its underscore, Flask documents this method as the way to the object behind a proxy.
# Going through the proxy for each attribute would slow every request.
_request: Callable[[], Request] = cast(Any, request)._get_current_object
_globals: Callable[[], object] = cast(Any, g)._get_current_object

OPERATOR_PAGE = "breakerboard_operators"  # An attribute of the dashboard's views.
_INSTALLED = "breakerboard.errors"  # A key in the app's extensions.
# Keys in a request's environ.
_CALL = "breakerboard.call"  # Its route call.
_RUN = "breakerboard.run"
_OWNER = "breakerboard.owner"  # The id of the `g` that admitted it.
_HANDLER_RAN = "breakerboard.handler_ran"
_ANSWERED = "breakerboard.answered"  # It has a response, and after_request functions have begun.


def watch_requests(app: Flask) -> None:
    """Put each on the scoreboard, and note its calls for the exposure."""
    request_started.connect(_begin_request, app)
    request_finished.connect(_end_request, app)
    app.teardown_request(_end_without_response)


def _begin_request(app: Flask, **extra: Any) -> None:
    current = _request()
    workers.begin_request(current.environ)
    current.environ[_RUN] = Run(VIEW, lambda: current.endpoint)


def _end_request(app: Flask, response: Response, **extra: Any) -> None:
    workers.end_request()
    run, status = _request().environ.pop(_RUN, None), response.status_code
    # The body of an HTTPException looks streamed too.
    if run and response.is_streamed and not response.direct_passthrough and status < 300:
        response.call_on_close(partial(run.end_with_stream, status))
    elif run:
        run.end_with_status(status)


def _end_without_response(error: BaseException | None) -> None:
    # A copy of the context that another thread runs in is torn down too.
    is_ours = error and _request().environ.get(_RUN) is current_run()
    if is_ours and (run := current_run()):
        run.end_with_status(500)


def protect_routes(app: Flask, registry: Registry, routes: Routes) -> None:
    times_the_queue = bool(registry._worker().config.max_queue_time)

    @app.before_request
    def admit() -> Response | None:
        current = _request()
        endpoint = current.endpoint
        site = routes.find(current.path, endpoint)
        if not (endpoint and (site or times_the_queue)) or _is_operator_page(app, endpoint):
            return None
        if times_the_queue:
            queue_time.check(registry._worker(), queue_time.waited_in_wsgi(current.environ), site)
        if site:
            current.environ[_OWNER] = id(_globals())
            try:
                upload = watch_input(current.environ)
                current.environ[_CALL] = RouteCall.begin(site, upload, endpoint)
            except InjectedStatusError as error:
                return app.response_class(*unavailable.answer(error, ""))
        return None

    # The signal comes after every after_request function, any of which may change the status.
    request_finished.connect(_count, app)
    app.teardown_request(_end)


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


def serves_an_operator() -> bool:
    """By path, since the session is opened before the request is matched to a view."""
    return has_request_context() and is_operator_path(lambda: current_app, request.path)


operators.request_tests.append(serves_an_operator)


def _note(error: BaseException) -> None:
    """Keep what the view raised, to judge it once the status is known."""
    if call := request.environ.get(_CALL):
        call.error = error


def _count(app: Flask, response: Response, **extra: Any) -> None:
    if call := _request().environ.pop(_CALL, None):
        # A file is left as it is, so that the server can send it without Python.
        is_streamed = response.is_streamed and not response.direct_passthrough
        if call.settle(response.status_code, is_streamed):
            response.response = Body(call, response.response)


def _end(error: BaseException | None) -> None:
    """End a request that got no response: it was aborted, or the app propagates exceptions."""
    environ = _request().environ
    # A copy of the context that another thread runs in is torn down too, and has a `g` of its own.
    if _CALL in environ and environ[_OWNER] == id(_globals()):
        environ.pop(_CALL).raised(error or RuntimeError("the request ended without a response"))


def answer_rejections(app: Flask) -> None:
    # The last handler registered for a class wins, and the app's own should.
    registered = app.error_handler_spec[None][None]
    if RejectedError not in registered:
        app.register_error_handler(RejectedError, _respond)
    # Handlers go by class, and an SDK may wrap a rejection in an exception of any class.
    if Exception not in registered:
        app.register_error_handler(Exception, _leave_unhandled)
    request_started.connect(_watch_for_answer, app)
    got_request_exception.connect(_on_unhandled, app)
    app.extensions[_INSTALLED] = True


def watch_handlers(app: Flask) -> None:
    """Wrap the error handlers, once the app and its blueprints have registered them all.

    Flask sends no signal for an exception that a handler takes, and it prefers a blueprint's
    handler for `Exception` to the app's handler for `RejectedError`.
    """
    for by_status in app.error_handler_spec.values():
        for handlers in by_status.values():
            for kind, handler in handlers.items():
                handlers[kind] = _watched(handler, is_catch_all=kind is Exception)
    logging.getLogger(app.name).addFilter(_should_log)  # This is `app.logger`.


def _watched(handler: Handler, *, is_catch_all: bool) -> Handler:
    @wraps(handler, updated=())
    def watched(error: Exception) -> Any:
        run = current_app.ensure_sync(handler)
        if _is_flasks_own_500(error):
            return run(error)
        request.environ[_HANDLER_RAN] = True
        try:
            if is_catch_all and (rejection := unavailable.rejection_behind(error)):
                return _run_catch_all(run, error, rejection)
            return run(error)
        finally:
            _note(error)

    return watched


def _run_catch_all(handler: Handler, error: Exception, rejection: RejectedError) -> Any:
    """Keep its answer, unless that is a 500 or it raises the error again."""
    try:
        response = current_app.make_response(handler(error))
    except Exception as raised:
        if raised is not error:
            raise
    else:
        if response.status_code != 500:
            return response
        return _handle(rejection)
    # A handler that passed on an SDK's error may still want the rejection inside it.
    return _handle(rejection, ask_catch_all=rejection is not error)


def _is_flasks_own_500(error: Exception) -> bool:
    """Tell whether Flask made this error to stand for an exception that no handler took."""
    return isinstance(error, InternalServerError) and error.original_exception is not None


def _leave_unhandled(error: Exception) -> HTTPException:
    """Do what Flask does with an error that has no handler."""
    if isinstance(error, HTTPException) and (
        _is_flasks_own_500(error) or not current_app.trap_http_exception(error)
    ):
        return error
    raise error


def _handle(rejection: RejectedError, *, ask_catch_all: bool = False) -> ResponseReturnValue:
    """Call the handler that Flask would choose, by default leaving out those for `Exception`."""
    for scope in (*request.blueprints, None):
        handlers = current_app.error_handler_spec[scope][None]
        for kind in type(rejection).__mro__:
            if kind in handlers and (ask_catch_all or kind is not Exception):
                answer: ResponseReturnValue = current_app.ensure_sync(handlers[kind])(rejection)
                return answer
    return _respond(rejection)


# Flask-RESTX and Flask-RESTful ask none of the app's handlers. They send `got_request_exception`,
# log the exception and answer 500. For a rejection, that answer is replaced and nothing is logged.


def _watch_for_answer(app: Flask, **extra: Any) -> None:
    after_this_request(_mark_answered)  # It runs before every after_request function.


def _mark_answered(response: Response) -> Response:
    request.environ[_ANSWERED] = True
    return response


def _on_unhandled(app: Flask, exception: BaseException, **extra: Any) -> None:
    _replace_500(exception)


def _should_log(record: logging.LogRecord) -> bool:
    # With a handler of its own for `Exception`, Flask-RESTX sends no signal, and only logs.
    # Only Flask's `log_exception` counts: a rejection that the app logs itself stays in the log.
    error = record.exc_info[1] if record.exc_info else None
    if error is None or record.funcName != "log_exception" or not has_request_context():
        return True
    return not (_INSTALLED in current_app.extensions and _replace_500(error))


def _replace_500(error: BaseException) -> bool:
    """If the error is a rejection, have the request answered as one, and return true."""
    if not has_request_context():
        return False
    if _ANSWERED in request.environ:
        # An after_request function raised it. The view has run, so no 503 may invite a retry.
        _end(error)
        return False
    _note(error)
    if _HANDLER_RAN in request.environ:  # The handler raised it, or left it unhandled.
        return False
    rejection = unavailable.rejection_behind(error)
    if rejection is not None:
        after_this_request(partial(_instead_of_500, rejection))
    return rejection is not None


def _instead_of_500(rejection: RejectedError, response: Response) -> Response:
    if response.status_code != 500 or _HANDLER_RAN in request.environ:
        return response
    try:
        return current_app.make_response(_handle(rejection))
    except Exception:  # Raising here would skip the app's after_request functions.
        current_app.logger.exception("The error handler for a rejected call failed.")
        return response


def _respond(rejection: RejectedError) -> Response:
    accept = request.headers.get("Accept", "")
    return current_app.response_class(*unavailable.answer(rejection, accept, _render))


def _render(context: dict[str, Any]) -> str | None:
    try:
        template = current_app.jinja_env.get_template(unavailable.TEMPLATE)
    except TemplateNotFound:
        return None
    return template.render(context)
