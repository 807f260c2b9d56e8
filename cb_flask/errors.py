"""Turn a rejection into a 503, whoever else handles the app's errors.

No method of the app is replaced, because Flask changes their signatures between releases.
"""

import logging
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from flask import (
    Flask,
    Response,
    after_this_request,
    current_app,
    got_request_exception,
    has_request_context,
    request,
    request_started,
)
from flask.typing import ResponseReturnValue
from jinja2 import TemplateNotFound
from werkzeug.exceptions import HTTPException, InternalServerError

from cb_core import RejectedError
from cb_core.incoming import unavailable
from cb_flask import routes

Handler = Callable[[Any], Any]

_INSTALLED = "breakerboard.errors"  # A key in the app's extensions.
# Keys in a request's environ.
_HANDLER_RAN = "breakerboard.handler_ran"
_ANSWERED = "breakerboard.answered"  # It has a response, and after_request functions have begun.


def install(app: Flask) -> None:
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
            routes.note(error)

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
        routes.end(error)
        return False
    routes.note(error)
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
