"""Find a call's visitor: that of the request that is being served, or else the job's."""

import re
import sys
from collections.abc import Iterable
from contextvars import copy_context
from types import FrameType
from typing import Any

from cb_core.guards.keys import frozen
from cb_core.guards.visitors import current
from cb_core.guards.visitors.frameworks import (
    AppVisitor,
    DjangoVisitor,
    FlaskVisitor,
    django_locale,
    django_request,
    is_starlettes,
)
from cb_core.guards.visitors.visitor import Visitor

# The context variables of libraries that differ between jobs, and say nothing of who they are for.
_BOOKKEEPING = re.compile(
    r"(asgiref\.local|breakerboard_|flask\.app_ctx|sentry|structlog_|datadog_|numpy\.|apprise_)"
    r"|(current_(context|job|scope|async_library)|isolation_scope|decimal_context)$"
    r"|(_warnings_context|deadlock_context|(request|correlation|trace)_id)$"
)


def visitor_for(arguments: Iterable[Any]) -> Visitor:
    """A request among the arguments comes first, since it may have been handed to a thread."""
    for argument in arguments:
        if (request := django_request(argument)) is not None:
            return DjangoVisitor(request)
        if is_starlettes(argument):
            return AppVisitor(argument.scope)
    flask = sys.modules.get("flask")
    if flask and flask.has_request_context():
        return FlaskVisitor(flask)
    served = current.request.get() or _on_the_stack()
    if served is None:
        return Job()
    return AppVisitor(served) if django_request(served) is None else DjangoVisitor(served)


def _on_the_stack() -> dict[str, Any] | None:
    """Find the request of an app without our middleware, by the names that both standards use."""
    frame: FrameType | None = sys._getframe()
    while frame:
        parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        for name, field in (("environ", "REQUEST_METHOD"), ("scope", "headers")):
            value = frame.f_locals.get(name) if name in parameters else None
            if isinstance(value, dict) and field in value:
                return value
        frame = frame.f_back
    return None


class Job(Visitor):
    """Where no request is to be seen, the context variables say who the work is for."""

    def identity(self) -> object:
        variables = [
            (variable.name, value)
            for variable, value in copy_context().items()
            if value is not None and not _BOOKKEEPING.match(variable.name)
        ]
        context = frozenset((name, frozen(value)) for name, value in variables)
        return context, django_locale(), _flask_globals()


def _flask_globals() -> object:
    flask = sys.modules.get("flask")
    if not (flask and flask.has_app_context()):
        return None
    own = {name: flask.g.get(name) for name in flask.g if not name.startswith("_")}
    forced = getattr(flask.g.get("_flask_babel"), "forced_babel_locale", None)
    return flask.current_app.name, frozen(own), str(forced)
