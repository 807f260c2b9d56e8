"""Find a call's visitor: in Django, in Flask, in any other WSGI or ASGI app, or in a job."""

import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from importlib import import_module
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from cb_core.calls.last_good import visitor
from cb_core.calls.last_good.answers import Headers, lowered, values_of, without_tracing
from cb_core.calls.last_good.keys import frozen
from cb_core.calls.last_good.visitor import CSRF, Visitor
from cb_core.circuit.libraries import lineage, peek
from cb_core.util import event_loops

# What an incoming request says of its visitor, from a WSGI environ or an ASGI scope.
# Any header, cookie or part of the URL may be a credential or name a tenant. So all of them count,
# except those that are known to change while the visitor stays the same.

_READS = ("GET", "HEAD", "OPTIONS")
# Each is the start of a name.
_PASSING_HEADERS = (
    *("cache-control", "connection", "if-modified-since", "if-none-match", "keep-alive", "pragma"),
    *("priority", "referer", "sec-fetch-", "upgrade-insecure-requests", "x-csrf", "x-xsrf"),
    # Proxies add these.
    *("cf-ray", "connect-time", "fly-request-id", "total-route-time", "via", "x-amz-cf-id"),
    *("x-arr-log-id", "x-azure-ref", "x-queue-start", "x-request-start", "x-varnish"),
)
_PASSING_COOKIES = ("_ga_", "_gat", "_dd_s", "_hj", "_pk_", "_uet", "__cf_bm", "__utm", "AWSALB")
_ADDRESS_HEADERS = ("cf-connecting-ip", "forwarded", "x-forwarded-for", "x-real-ip")
_ENVIRON = ("wsgi.url_scheme", "SERVER_NAME", "SCRIPT_NAME", "PATH_INFO", "QUERY_STRING")
_SERVERS_CREDENTIALS = ("REMOTE_USER", "SSL_CLIENT_")


class Incoming(NamedTuple):
    method: str
    headers: Headers
    address: object  # The client's, or its proxy's.
    target: object  # The URL.
    credentials: object  # Those that the server has checked, such as a client certificate.

    @property
    def has_body(self) -> bool:
        """A WebSocket has no method, and its messages are its body."""
        lengths = set(values_of(self.headers, "content-length")) - {"", "0"}
        is_chunked = values_of(self.headers, "transfer-encoding")
        return bool(self.method not in _READS or lengths or is_chunked)

    def url(self) -> object:
        """With the format that is asked for, since one URL may have several."""
        names = ("host", "x-forwarded-host", "accept")
        return self.method, self.target, tuple(tuple(values_of(self.headers, n)) for n in names)

    def identity(self, *, other_than: str | None = None) -> object:
        """`other_than` names a cookie that the framework's facts stand in for."""
        cookies = [
            cookie
            for cookie in map(str.strip, ";".join(values_of(self.headers, "cookie")).split(";"))
            if cookie.partition("=")[0] not in ("", other_than)
            and not cookie.startswith(_PASSING_COOKIES)
        ]
        headers = [
            (name, value)
            for name, value in self.headers
            if name not in ("cookie", *_ADDRESS_HEADERS) and not name.startswith(_PASSING_HEADERS)
        ]
        # An address changes as people move and as proxies take turns. It counts only for a
        # visitor who has nothing better to be known by.
        has_session = any("session" in cookie.partition("=")[0].lower() for cookie in cookies)
        address = None
        if not (has_session or values_of(self.headers, "authorization")):
            forwarded = frozenset(pair for pair in self.headers if pair[0] in _ADDRESS_HEADERS)
            address = forwarded, self.address
        sent = without_tracing(headers), tuple(cookies)
        return self.method, self.target, sent, address, self.credentials


def read_incoming(request: Mapping[str, Any]) -> Incoming:
    return _from_environ(request) if "REQUEST_METHOD" in request else _from_scope(request)


def _from_environ(environ: Mapping[str, Any]) -> Incoming:
    headers = lowered(
        (name.removeprefix("HTTP_").replace("_", "-"), value)
        for name, value in environ.items()
        if name.startswith("HTTP_") or (name == "CONTENT_LENGTH" and value)
    )
    checked = {key: text for key, text in environ.items() if key.startswith(_SERVERS_CREDENTIALS)}
    if hasattr(socket := environ.get("gunicorn.socket"), "getpeercert"):
        checked["certificate"] = socket.getpeercert(True)  # type: ignore[union-attr]
    target = tuple(map(environ.get, _ENVIRON))
    method, address = environ["REQUEST_METHOD"], environ.get("REMOTE_ADDR")
    return Incoming(method, headers, address, target, frozen(checked))


def _from_scope(scope: Mapping[str, Any]) -> Incoming:
    target = tuple(map(scope.get, ("scheme", "root_path", "path", "query_string")))
    certificates = (scope.get("extensions") or {}).get("tls", {}).get("client_cert_chain", ())
    headers, address = lowered(scope.get("headers", ())), (scope.get("client") or [None])[0]
    return Incoming(scope.get("method", ""), headers, address, target, frozen(certificates))


# The visitor of a request in Django, in Flask, and in any other WSGI or ASGI app.

T = TypeVar("T")


class AppVisitor(Visitor):
    """`request` is a WSGI environ or an ASGI scope."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self._fields = request
        self._incoming = read_incoming(request)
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

    def is_view(self, argument: object) -> bool:
        is_endpoint = "starlette.endpoints.HTTPEndpoint" in lineage(argument)
        return is_endpoint and peek(argument, "scope") is self._fields

    def url(self) -> object:
        return self._incoming.url()


class DjangoVisitor(AppVisitor):
    def __init__(self, request: Any) -> None:
        self._request = request
        super().__init__({"REQUEST_METHOD": request.method, **request.META})

    def identity(self) -> object:
        request, settings = self._request, sys.modules["django.conf"].settings
        sent = self._incoming.identity(other_than=settings.CSRF_COOKIE_NAME)
        # Django leaves an ASGI request's scheme and certificate out of META.
        scope = getattr(request, "scope", None)
        certificate = scope and read_incoming(scope).credentials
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

    def is_view(self, argument: object) -> bool:
        is_a_view = "django.views.generic.base.View" in lineage(argument)
        return is_a_view and self.is_request(peek(argument, "request"))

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

    def is_view(self, argument: object) -> bool:
        is_a_view = "flask.views.View" in lineage(argument)
        return is_a_view and type(argument) is peek(self._view_function(), "view_class")

    def is_given_the_request(self, function: Any, arguments: Iterable[object]) -> bool:
        """Flask's views have the request without being passed it."""
        view = inspect.unwrap(self._view_function(), stop=lambda each: each is function)
        return view is function or super().is_given_the_request(function, arguments)

    def _view_function(self) -> Any:
        return self._flask.current_app.view_functions.get(self._flask.request.endpoint)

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


# Find a call's visitor: that of the request that is being served, or else the job's.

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
    served = visitor.request.get() or _on_the_stack()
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
