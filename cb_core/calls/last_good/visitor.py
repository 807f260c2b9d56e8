"""Who a result is made for, so that `last_good` gives it to nobody else.

That is the visitor of a request in Django, in Flask or in any other WSGI or ASGI app, or else a
job. A framework is reached only through `sys.modules`, and only where the program already uses it.
"""

import inspect
import pickle
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any, TypeVar

from cb_core.calls.last_good.answers import READS, lowered, values_of, without_tracing
from cb_core.circuit.libraries import lineage, peek
from cb_core.util import event_loops

T = TypeVar("T")

CSRF = "csrf token"  # The name of a fact.
# Any header, cookie or part of the URL may be a credential or name a tenant. So all of them count,
# except those that are known to change while the visitor stays the same. Each is a name's start.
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
# The context variables of libraries that differ between jobs, and say nothing of who they are for.
_BOOKKEEPING = re.compile(
    r"(asgiref\.local|breakerboard_|flask\.app_ctx|sentry|structlog_|datadog_|numpy\.|apprise_)"
    r"|(current_(context|job|scope|async_library)|isolation_scope|decimal_context)$"
    r"|(_warnings_context|deadlock_context|(request|correlation|trace)_id)$"
)

# The Django request, WSGI environ or ASGI scope that this thread or task is serving.
_served: ContextVar[Any] = ContextVar("breakerboard_request", default=None)


class Visitor(ABC):
    """Its identity is part of a result's key, and is read before the call.

    Its facts, such as the session and the user, may take a query to load, which a healthy call
    must not be made to do. A result cannot depend on a fact that nothing has loaded. So it is kept
    with those that were loaded when the call ended, and they are compared before it is given out.
    """

    has_body = False  # Its request has one, which we cannot read.
    _is_shared = _is_shared_by_url = False
    _loaded_before: tuple[str, ...] = ()

    @abstractmethod
    def identity(self) -> object: ...

    def loaded(self) -> list[str]:
        """Return the names of the facts that are at hand."""
        return []

    def fact(self, name: str) -> object:
        """Return a fact as part of a key, loading it if need be."""
        return None

    def is_request(self, argument: object) -> bool:
        """Tell whether the argument is the request that the identity describes."""
        return False

    def is_view(self, argument: object) -> bool:
        """Tell whether the argument is the class-based view that serves the request."""
        return False

    def is_given_the_request(self, function: Any, arguments: Iterable[object]) -> bool:
        is_passed = any(self.is_request(each) or self.is_view(each) for each in arguments)
        return is_passed or self.view_method(function) is not None

    def url(self) -> object:
        """Return what the request asks for, whoever asks."""
        return None

    def in_thread(self, work: Callable[[], T]) -> Awaitable[T]:
        """Do work that loads facts, without blocking the event loop."""
        return event_loops.AWAITING.work(work)

    def share(self, *, by_url: bool) -> None:
        """The result is for everyone, unless the call itself puts a CSRF token in it.

        A page that is shared by its URL also stays theirs if it loads the user or the session.
        """
        self._is_shared, self._is_shared_by_url = True, by_url
        self._loaded_before = tuple(self.loaded())

    def was_given_a_token(self) -> bool:
        return CSRF not in self._loaded_before and CSRF in self.loaded()

    def consulted(self) -> list[str]:
        """Return the names of the facts that the result may depend on."""
        if self._is_shared_by_url:
            return [name for name in self.loaded() if name not in self._loaded_before]
        if self._is_shared:
            return [CSRF] if self.was_given_a_token() else []
        return self.loaded()

    def stand_ins(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> object:
        named = frozenset((name, self._stand_in(value)) for name, value in kwargs.items())
        return tuple(map(self._stand_in, args)), named

    def _stand_in(self, argument: object) -> object:
        """A request and its view are new on each call. The identity or URL stands for them."""
        if self.is_view(argument):
            return Visitor, type(argument)
        return Visitor if self.is_request(argument) else argument

    def view_method(self, function: Any) -> object:
        """Name a method of the view, which Django's `method_decorator` wraps anew on each call."""
        inner = inspect.unwrap(function, stop=lambda each: isinstance(each, partial))
        if isinstance(inner, partial) and not (inner.args or inner.keywords):
            function = inner.func
        if inspect.ismethod(function) and self.is_view(function.__self__):
            return type(function.__self__), function.__func__
        return None


class AppVisitor(Visitor):
    """`request` is a WSGI environ or an ASGI scope."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self._fields = request
        if "REQUEST_METHOD" in request:
            self._read_environ(request)
        else:
            self._read_scope(request)
        lengths = set(values_of(self._headers, "content-length")) - {"", "0"}
        is_chunked = values_of(self._headers, "transfer-encoding")
        # A WebSocket has no method, and its messages are its body.
        self.has_body = bool(self._method not in READS or lengths or is_chunked)

    def _read_environ(self, environ: Mapping[str, Any]) -> None:
        self._method, self._target = environ["REQUEST_METHOD"], tuple(map(environ.get, _ENVIRON))
        self._headers = lowered(
            (name.removeprefix("HTTP_").replace("_", "-"), value)
            for name, value in environ.items()
            if name.startswith("HTTP_") or (name == "CONTENT_LENGTH" and value)
        )
        self._address = environ.get("REMOTE_ADDR")  # The client's, or its proxy's.
        checked = {key: environ[key] for key in environ if key.startswith(_SERVERS_CREDENTIALS)}
        if hasattr(socket := environ.get("gunicorn.socket"), "getpeercert"):
            checked["certificate"] = socket.getpeercert(True)  # type: ignore[union-attr]
        self._credentials = _frozen(checked)  # Those that the server has checked.

    def _read_scope(self, scope: Mapping[str, Any]) -> None:
        self._method, self._headers = scope.get("method", ""), lowered(scope.get("headers", ()))
        self._target = tuple(map(scope.get, ("scheme", "root_path", "path", "query_string")))
        self._address, self._credentials = (scope.get("client") or [None])[0], _certificates(scope)

    def _sent(self, *, other_than: str | None = None) -> object:
        """`other_than` names a cookie that the framework's facts stand in for."""
        cookies = [
            cookie
            for cookie in map(str.strip, ";".join(values_of(self._headers, "cookie")).split(";"))
            if cookie.partition("=")[0] not in ("", other_than)
            and not cookie.startswith(_PASSING_COOKIES)
        ]
        headers = [
            (name, value)
            for name, value in self._headers
            if name not in ("cookie", *_ADDRESS_HEADERS) and not name.startswith(_PASSING_HEADERS)
        ]
        # An address changes as people move and as proxies take turns. It counts only for a
        # visitor who has nothing better to be known by.
        has_session = any("session" in cookie.partition("=")[0].lower() for cookie in cookies)
        address = None
        if not (has_session or values_of(self._headers, "authorization")):
            forwarded = frozenset(pair for pair in self._headers if pair[0] in _ADDRESS_HEADERS)
            address = forwarded, self._address
        sent = without_tracing(headers), tuple(cookies)
        return self._method, self._target, sent, address, self._credentials

    def identity(self) -> object:
        return self._sent(), _django_locale()

    def loaded(self) -> list[str]:
        # Starlette's middlewares put these in the scope.
        return [name for name in ("session", "user") if name in self._fields]

    def fact(self, name: str) -> object:
        value = self._fields.get(name)
        if name == "user":
            return peek(value, "is_authenticated"), peek(value, "display_name")
        return _frozen(value)

    def is_request(self, argument: object) -> bool:
        return _is_starlettes(argument) and getattr(argument, "scope", None) is self._fields

    def is_view(self, argument: object) -> bool:
        is_endpoint = "starlette.endpoints.HTTPEndpoint" in lineage(argument)
        return is_endpoint and peek(argument, "scope") is self._fields

    def url(self) -> object:
        """With the format that is asked for, since one URL may have several."""
        names = ("host", "x-forwarded-host", "accept")
        return self._method, self._target, tuple(tuple(values_of(self._headers, n)) for n in names)


class DjangoVisitor(AppVisitor):
    def __init__(self, request: Any) -> None:
        self._request = request
        super().__init__({"REQUEST_METHOD": request.method, **request.META})

    def identity(self) -> object:
        request, settings = self._request, sys.modules["django.conf"].settings
        sent = self._sent(other_than=settings.CSRF_COOKIE_NAME)
        # Django leaves an ASGI request's scheme and certificate out of META.
        scope = getattr(request, "scope", None)
        return sent, request.scheme, scope and _certificates(scope), _django_locale()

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
            return _frozen(dict(request.session.items()))
        # `auser` does not fill in the lazy `user`, which would query on the event loop.
        user = request.user
        if "django.utils.functional.LazyObject" in lineage(user):
            user = vars(request).get("_acached_user", user)
        return tuple(getattr(user, field, None) for field in ("pk", "is_staff", "is_superuser"))

    def is_request(self, argument: object) -> bool:
        return _django_request(argument) is self._request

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
        return app.name, self._sent(other_than=cookie), _frozen(session), str(forced)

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
        return session.get(self._csrf_field()) if name == CSRF else _frozen(session)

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


class Job(Visitor):
    """Where no request is to be seen, the context variables say who the work is for."""

    def identity(self) -> object:
        variables = [
            (variable.name, value)
            for variable, value in copy_context().items()
            if value is not None and not _BOOKKEEPING.match(variable.name)
        ]
        context = frozenset((name, _frozen(value)) for name, value in variables)
        return context, _django_locale(), _flask_globals()


def visitor_for(arguments: Iterable[Any]) -> Visitor:
    """A request among the arguments comes first, since it may have been handed to a thread."""
    for argument in arguments:
        if (request := _django_request(argument)) is not None:
            return DjangoVisitor(request)
        if _is_starlettes(argument):
            return AppVisitor(argument.scope)
    flask = sys.modules.get("flask")
    if flask and flask.has_request_context():
        return FlaskVisitor(flask)
    served = _served.get() or _on_the_stack()
    if served is None:
        return Job()
    return AppVisitor(served) if _django_request(served) is None else DjangoVisitor(served)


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


def _django_request(value: Any) -> Any:
    """Return the Django request that the value is, or that it wraps for REST framework."""
    names = lineage(value)
    if "rest_framework.request.Request" in names:
        return value._request
    return value if "django.http.request.HttpRequest" in names else None


def _is_starlettes(value: object) -> bool:
    return "starlette.requests.HTTPConnection" in lineage(value)


def _django_locale() -> object:
    """Return Django's site, language and time zone, which a job has too."""
    settings: Any = getattr(sys.modules.get("django.conf"), "settings", None)
    if settings is None or not settings.configured:
        return None
    zone = None
    with suppress(TypeError):  # TIME_ZONE is None, and no other is active.
        zone = import_module("django.utils.timezone").get_current_timezone_name()
    language = import_module("django.utils.translation").get_language()
    return _frozen(getattr(settings, "SITE_ID", None)), language, zone


def _flask_globals() -> object:
    flask = sys.modules.get("flask")
    if not (flask and flask.has_app_context()):
        return None
    own = {name: flask.g.get(name) for name in flask.g if not name.startswith("_")}
    forced = getattr(flask.g.get("_flask_babel"), "forced_babel_locale", None)
    return flask.current_app.name, _frozen(own), str(forced)


def _certificates(scope: Mapping[str, Any]) -> object:
    return _frozen((scope.get("extensions") or {}).get("tls", {}).get("client_cert_chain", ()))


def _frozen(value: object) -> object:
    """Return what a session or other changeable data holds now, as part of a key."""
    if isinstance(value, Mapping):
        return frozenset((name, _frozen(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, set):
        return frozenset(value)
    return value if isinstance(value, Hashable) else pickle.dumps(value)


class serving:
    """The block in which a request is served."""

    __slots__ = ("_outer", "_request")

    def __init__(self, request: object) -> None:
        self._request = request

    def __enter__(self) -> None:
        self._outer = _served.get()
        _served.set(self._request)

    def __exit__(self, *error: object) -> None:
        _served.set(self._outer)  # Not a token's reset: the collector may close it elsewhere.


@cache  # Once.
def watch_django() -> None:
    """Follow Django's requests, if the program ever loads Django, with or without our middleware.

    The `request_started` signal would not do. It does not carry the request, and under ASGI its
    receivers run in another context than the view.
    """
    import wrapt  # It is slow to import.

    wrapt.register_post_import_hook(_wrap_handler, "django.core.handlers.base")


def _wrap_handler(module: ModuleType) -> None:
    handler = module.BaseHandler
    respond: Callable[..., Any] = handler.get_response
    respond_async: Callable[..., Any] = handler.get_response_async

    @wraps(respond)
    def get_response(self: object, request: object) -> Any:
        with serving(request):
            return respond(self, request)

    @wraps(respond_async)
    async def get_response_async(self: object, request: object) -> Any:
        with serving(request):
            return await respond_async(self, request)

    handler.get_response, handler.get_response_async = get_response, get_response_async
