"""Turn a rejection into a 503."""

from typing import Any

from flask import Flask, Response, current_app, request
from jinja2 import TemplateNotFound

from cb_core import RejectedError, unavailable
from cb_flask import routes


def install(app: Flask) -> None:
    # The last handler registered for a class wins, and the app's own should.
    if RejectedError not in app.error_handler_spec[None][None]:
        app.register_error_handler(RejectedError, _respond)

    # Handlers go by class, so none could catch a rejection that an SDK wrapped without also
    # taking every other error. This sees only what no handler wanted.
    handle = app.handle_user_exception

    def handle_user_exception(e: Exception) -> Any:
        routes.note(e)
        try:
            return handle(e)
        except Exception as unhandled:
            rejection = unavailable.rejection_behind(e) if unhandled is e else None
            if rejection is None:
                raise
        return handle(rejection)

    app.handle_user_exception = handle_user_exception  # type: ignore[method-assign]


def _respond(rejection: RejectedError) -> Response:
    preferred = request.accept_mimetypes.best_match(unavailable.OFFERS)
    body, headers = unavailable.answer(rejection, preferred, _render)
    return current_app.response_class(body, 503, headers)


def _render(context: dict[str, Any]) -> str:
    # Without context processors, which may call the very dependency that is down.
    try:
        template = current_app.jinja_env.get_template(unavailable.TEMPLATE)
    except TemplateNotFound:
        template = current_app.jinja_env.from_string(unavailable.DEFAULT_TEMPLATE)
    return template.render(context)
