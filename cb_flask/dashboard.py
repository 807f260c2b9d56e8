"""The control room as a blueprint."""

import hmac
import secrets
import weakref
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

from flask import Blueprint, Response, abort, current_app, redirect, request, session, url_for
from flask.blueprints import BlueprintSetupState
from flask.typing import ResponseReturnValue
from werkzeug import Response as BaseResponse
from werkzeug.exceptions import HTTPException

from cb_core import ConfigError
from cb_core.control_room import dashboard, monitoring
from cb_core.control_room.dashboard import PATHS, templates
from cb_core.incoming.middleware import operator_paths
from cb_core.operator.exports import File
from cb_core.operator.request import LIVE_HEADER, LOGGED_OUT, DashboardRequest
from cb_core.registry.base import BaseRegistry
from cb_flask.hooks import OPERATOR_PAGE, is_operator_path

Authorize = Callable[[str], object]

TOKEN_KEY = "breakerboard.monitor_token"  # In the app's extensions.
_CSRF, _MESSAGES = "breakerboard_csrf", "breakerboard_messages"  # In the session.
_LONGEST_MESSAGE = 600  # The session may be a cookie.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src 'self'; form-action 'self'; "
    "frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
}


def blueprint(breakers: BaseRegistry, authorize: Authorize | None) -> Blueprint:
    if not callable(authorize):
        raise ConfigError(
            "The dashboard needs authorize=, a function that is given 'view', 'change', "
            "'arguments' or 'inject', and returns the operator's name if they may."
        )
    pages = Blueprint("breakerboard", __name__, url_prefix="/breakers")
    for page, route in PATHS.items():
        view = _as_operator_view(partial(_page, breakers, authorize, page))
        pages.add_url_rule(f"/{route}", page, view, methods=["GET", "POST"])
    for name, (route, answer) in monitoring.VIEWS.items():
        view = _as_operator_view(partial(_monitor, breakers, authorize, answer))
        pages.add_url_rule(f"/{route}", name, view)
    pages.record(_check_app)
    pages.after_request(_add_security_headers)
    return pages


def _as_operator_view(view: Any) -> Any:
    """Mark a view so that no route breaker or rule can lock operators out of it."""
    update_wrapper(view, view.func)  # Extensions such as Flask-WTF read a view's name.
    setattr(view, OPERATOR_PAGE, True)
    return view


def _check_app(state: BlueprintSetupState) -> None:
    if not state.app.secret_key:
        raise ConfigError("The dashboard needs the app's SECRET_KEY, to protect its forms.")
    operator_paths.append(partial(is_operator_path, weakref.ref(state.app)))


def _add_security_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _operator(authorize: Authorize, permission: str) -> str:
    """Return the operator's name, or "" if they may not. A `Response` is raised, to be sent."""
    answer = current_app.ensure_sync(authorize)(permission)
    if isinstance(answer, BaseResponse):
        abort(answer)
    if answer and answer is not True and not isinstance(answer, str):
        # Flask-Login's anonymous user is true as well.
        raise ConfigError(
            f"authorize must return a str, True, False or a Response, not {type(answer).__name__}."
        )
    return "dashboard" if answer is True else answer or ""


def _may(authorize: Authorize, permission: str) -> str:
    try:
        return _operator(authorize, permission)
    except HTTPException:
        return ""


def _monitor(
    breakers: BaseRegistry, authorize: Authorize, answer: Callable[[BaseRegistry], File]
) -> Response:
    token, offered = current_app.extensions.get(TOKEN_KEY), request.headers.get("Authorization", "")
    file = monitoring.serve(answer, breakers, token, offered, lambda: bool(_may(authorize, "view")))
    return _respond(file)


def _respond(file: File) -> Response:
    return Response(file.content, file.status, file.headers, content_type=file.kind)


def _page(
    breakers: BaseRegistry, authorize: Authorize, page: str, **arguments: Any
) -> ResponseReturnValue:
    try:
        viewer = _operator(authorize, "view") or abort(403)
    except HTTPException:
        if request.method == "POST" and LIVE_HEADER not in request.headers:
            session[_MESSAGES] = [("error", LOGGED_OUT)]  # For the first page after the login.
        raise
    incoming = FlaskRequest(breakers, viewer, authorize)
    expected, sent = session.get(_CSRF, "").encode(), incoming.posted(_CSRF).encode()
    if incoming.is_post and not (expected and hmac.compare_digest(expected, sent)):
        abort(403, "The form has expired, so nothing was changed. Go back, reload, and try again.")
    try:
        reply = dashboard.serve(page, incoming, **arguments)
    except dashboard.Forbidden:
        abort(403)
    if isinstance(reply, dashboard.Redirect):
        return redirect(reply.url)
    if not isinstance(reply, dashboard.Html):
        return _respond(reply)
    if incoming.is_live:
        return reply.body
    frame = templates().get_template("alone.html")
    return frame.render(reply._asdict(), request=incoming, messages=session.pop(_MESSAGES, []))


class FlaskRequest(DashboardRequest):
    command = "flask breakers"

    def __init__(self, breakers: BaseRegistry, viewer: str, authorize: Authorize) -> None:
        switcher = _may(authorize, "change")
        self._authorize = authorize
        self.breakers = breakers
        self.base = url_for(".changelist")
        self.is_post = request.method == "POST"
        self.is_live = LIVE_HEADER in request.headers
        self.accept = request.headers.get("Accept", "")
        self.query = request.args
        self.form = request.form
        self.actor = switcher or viewer
        self.may = {"view": True, **dict.fromkeys(("change", "add", "delete"), bool(switcher))}

    def csrf(self) -> Mapping[str, str]:
        if _CSRF not in session:
            session[_CSRF] = secrets.token_urlsafe()
        # Flask-WTF, if the app has it, checks every form for a token of its own.
        theirs: Any = current_app.jinja_env.globals.get("csrf_token")
        field = current_app.config.get("WTF_CSRF_FIELD_NAME", "csrf_token")
        return {_CSRF: session[_CSRF], **({field: theirs()} if callable(theirs) else {})}

    def may_see_arguments(self) -> bool:
        return bool(_may(self._authorize, "arguments"))

    def may_inject(self) -> bool:
        return bool(_may(self._authorize, "inject"))

    def show_message(self, level: str, text: str) -> None:
        waiting, message = session.get(_MESSAGES, [])[:3], (level, text[:_LONGEST_MESSAGE])
        if message not in map(tuple, waiting):
            session[_MESSAGES] = [*waiting, message]
