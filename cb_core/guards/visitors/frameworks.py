"""The visitor of a request in Django, in Flask, and in any other WSGI or ASGI app."""

import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

from cb_core.circuit.libraries import lineage, peek
from cb_core.guards.keys import frozen
from cb_core.guards.visitors import incoming
from cb_core.guards.visitors.visitor import CSRF, Visitor
from cb_core.util import event_loops

T = TypeVar("T")


class AppVisitor(Visitor):
    """`request` is a WSGI environ or an ASGI scope."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self._fields = request
        self._incoming = incoming.read(request)
        self.has_body = self._incoming.has_body

    def identity(self) -> object:
        return self._incoming.identity(), django_locale()

    def loaded(self) -> list[str]:
        # Starlette's middlewares put these in the scope.
        return [name for name in ("session", "user") if name in self._fields]

    def fact(self, name: str) -> object:
        value = self._fields.get(name)
        if name == "user":
            return peek(value, "is_authenticated"), peek(value, "display_name")
        return frozen(value)

    def is_request(self, argument: object) -> bool:
        return is_starlettes(argument) and getattr(argument, "scope", None) is self._fields


class DjangoVisitor(AppVisitor):
    def __init__(self, request: Any) -> None:
        self._request = request
        super().__init__({"REQUEST_METHOD": request.method, **request.META})

    def identity(self) -> object:
        request, settings = self._request, sys.modules["django.conf"].settings
        sent = self._incoming.identity(other_than=settings.CSRF_COOKIE_NAME)
        # Django leaves an ASGI request's scheme and certificate out of META.
        scope = getattr(request, "scope", None)
        certificate = scope and incoming.read(scope).credentials
        return sent, request.scheme, certificate, django_locale()

    def loaded(self) -> list[str]:
        held = vars(self._request)
        session, user = held.get("session"), held.get("user")
        is_lazy = "django.utils.functional.LazyObject" in lineage(user)
        at_hand = {
            "session": isinstance(session, dict) or hasattr(session, "_session_cache"),
            "user": user is not None
            and (not is_lazy or held.keys() & {"_cached_user", "_acached_user"}),
            CSRF: "CSRF_COOKIE_NEEDS_UPDATE" in self._request.META,  # `get_token` sets it.
        }
        return [name for name, is_at_hand in at_hand.items() if is_at_hand]

    def fact(self, name: str) -> object:
        request = self._request
        if name == CSRF:
            return request.META.get("CSRF_COOKIE")
        if name == "session":
            return frozen(dict(request.session.items()))
        # `auser` does not fill in the lazy `user`, which would query on the event loop.
        user = request.user
        if "django.utils.functional.LazyObject" in lineage(user):
            user = vars(request).get("_acached_user", user)
        return tuple(getattr(user, field, None) for field in ("pk", "is_staff", "is_superuser"))

    def is_request(self, argument: object) -> bool:
        return django_request(argument) is self._request

    def in_thread(self, work: Callable[[], T]) -> Awaitable[T]:
        if event_loops.running() != "asyncio":
            return super().in_thread(work)
        # On the request's own thread, whose connections Django closes.
        thread: Awaitable[T] = sys.modules["asgiref.sync"].sync_to_async(work)()
        return thread


class FlaskVisitor(AppVisitor):
    def __init__(self, flask: Any) -> None:
        self._flask = flask
        super().__init__(flask.request.environ)

    def identity(self) -> object:
        app = self._flask.current_app
        sessions, cookie = app.session_interface, None
        if isinstance(sessions, self._flask.sessions.SecureCookieSessionInterface):
            cookie = sessions.get_cookie_name(app)  # It holds the session and a time.
        # Flask-Login and Flask-WTF add these in the course of a page. The facts have them.
        session = {
            k: v for k, v in self._flask.session.items() if k not in ("_fresh", "csrf_token")
        }
        forced = getattr(self._flask.g.get("_flask_babel"), "forced_babel_locale", None)
        return app.name, self._incoming.identity(other_than=cookie), frozen(session), str(forced)

    def loaded(self) -> list[str]:
        g = self._flask.g
        at_hand = {
            "session": True,
            "user": "_login_user" in g,
            "locale": getattr(g.get("_flask_babel"), "babel_locale", None),
            "time zone": getattr(g.get("_flask_babel"), "babel_tzinfo", None),
            CSRF: self._csrf_field() in g,
        }
        return [name for name, is_at_hand in at_hand.items() if is_at_hand]

    def fact(self, name: str) -> object:
        if name == "user":
            return sys.modules["flask_login"].current_user.get_id()
        if name == "locale":
            return str(sys.modules["flask_babel"].get_locale())
        if name == "time zone":
            return str(sys.modules["flask_babel"].get_timezone())
        session = self._flask.session
        return session.get(self._csrf_field()) if name == CSRF else frozen(session)

    def is_request(self, argument: object) -> bool:
        request = self._flask.request
        return argument is request or argument is request._get_current_object()

    def _csrf_field(self) -> str:
        return str(self._flask.current_app.config.get("WTF_CSRF_FIELD_NAME", "csrf_token"))


def django_request(value: Any) -> Any:
    """Return the Django request that the value is, or that it wraps for REST framework."""
    names = lineage(value)
    if "rest_framework.request.Request" in names:
        return value._request
    return value if "django.http.request.HttpRequest" in names else None


def is_starlettes(value: object) -> bool:
    return "starlette.requests.HTTPConnection" in lineage(value)


def django_locale() -> object:
    """Return Django's site, language and time zone, which a job has too."""
    settings: Any = getattr(sys.modules.get("django.conf"), "settings", None)
    if settings is None or not settings.configured:
        return None
    zone = None
    with suppress(TypeError):  # TIME_ZONE is None, and no other is active.
        zone = import_module("django.utils.timezone").get_current_timezone_name()
    language = import_module("django.utils.translation").get_language()
    return frozen(getattr(settings, "SITE_ID", None)), language, zone
