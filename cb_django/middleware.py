"""Protect the workers and the routes, turn a rejection into a 503, and let reads use replicas."""

from asyncio import CancelledError
from contextlib import suppress
from functools import cache, partial
from typing import Any

from asgiref.local import Local
from asgiref.sync import iscoroutinefunction, sync_to_async
from django.conf import settings
from django.core.signals import request_finished, request_started, setting_changed
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse
from django.template import TemplateDoesNotExist, loader
from django.urls import Resolver404, ResolverMatch, get_script_prefix, resolve
from django.utils import translation
from django.utils.deprecation import MiddlewareMixin
from django.utils.log import log_response

from cb_core import RejectedError
from cb_core.calls.admission import CallSite, InjectedStatusError
from cb_core.incoming import queue_time, unavailable, workers
from cb_core.incoming.middleware import note_uncaught
from cb_core.incoming.routes import AsyncBody, Body, RouteCall, watch_input
from cb_core.outgoing import operators
from cb_core.util.event_loops import AWAITING
from cb_core.util.unwatched import unwatched
from cb_django import db
from cb_django.registry import breakers

_CALL = "_breakerboard_call"  # The request's attribute that holds its route call.
_UPLOAD = "breakerboard.upload"  # In a WSGI environ.
_OPERATOR_APPS = frozenset({"admin", "breakerboard"})
# Its `path` is the request's. It goes with the thread, as Django's connections do: under ASGI a
# signal's receiver runs on the request's thread, but in a context of its own.
_serving = Local(thread_critical=True)


class CircuitBreakerMiddleware(MiddlewareMixin):
    """Works under WSGI and ASGI."""

    def __init__(self, get_response: Any) -> None:
        # A server runs no system checks. Wrong settings should stop it now, not fail its calls.
        if db.has_router():
            db.read_replicas()
            get_response = db.in_visits(get_response)
        super().__init__(get_response)
        request_started.connect(_begin_request)
        request_finished.connect(_end_request)
        self._times_the_queue = bool(breakers._worker().config.max_queue_time)
        if breakers._bound_routes().all or self._times_the_queue:
            self._inner = get_response
            is_async = iscoroutinefunction(get_response)
            self.get_response = self._respond_async if is_async else self._respond
            # Only by then has Django chosen the URLconf and the language, and found the view.
            self.process_view = self._admit_async if is_async else self._admit
            request_started.connect(_watch_upload)

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        if call := getattr(request, _CALL, None):
            call.error = exception
        note_uncaught(exception)
        rejection = unavailable.rejection_behind(exception)
        return None if rejection is None else _answer(request, rejection)

    def _admit(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        try:
            site = _site_for(request)
            if self._times_the_queue and not _is_for_an_operator(request):
                queue_time.check(breakers._worker(), queue_time.waited_in_wsgi(request.META), site)
            if site:
                name = request.resolver_match.view_name if request.resolver_match else ""
                setattr(request, _CALL, RouteCall.begin(site, request.META.get(_UPLOAD), name))
        except (RejectedError, InjectedStatusError) as error:
            return _answer(request, error)
        return None

    async def _admit_async(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        try:
            site = _site_for(request)
            if self._times_the_queue and not _is_for_an_operator(request):
                waited = queue_time.waited_in_wsgi(request.META)
                await queue_time.check_with(AWAITING, breakers._worker(), waited, site)
            if site:
                setattr(request, _CALL, await RouteCall.begin_async(site))
        except (RejectedError, InjectedStatusError) as error:
            return await sync_to_async(_answer)(request, error)  # A template may use the ORM.
        return None

    def _respond(self, request: HttpRequest) -> Any:
        try:
            return _counted(request, self._inner(request))
        except BaseException as error:
            if call := request.__dict__.pop(_CALL, None):
                call.raised(error)
            raise

    async def _respond_async(self, request: HttpRequest) -> Any:
        try:
            return _counted(request, await self._inner(request))
        except BaseException as error:
            if call := request.__dict__.pop(_CALL, None):
                try:
                    if isinstance(error, CancelledError):
                        # The client has gone, but a sync view runs on. This queues behind it.
                        await sync_to_async(bool)()
                finally:
                    call.raised(error)
            raise


def _begin_request(environ: dict[str, Any] | None = None, **kwargs: Any) -> None:
    if environ:  # Under ASGI there is none, and no worker is scarce.
        workers.begin_request(environ)


def _end_request(**kwargs: Any) -> None:
    workers.end_request()


def _watch_upload(environ: dict[str, Any] | None = None, **kwargs: Any) -> None:
    """Django is about to take `wsgi.input`. Under ASGI it waits for the whole body itself."""
    if environ and (upload := watch_input(environ)):
        environ[_UPLOAD] = upload


def _site_for(request: HttpRequest) -> CallSite | None:
    match = request.resolver_match
    site = breakers._bound_routes().find(request.path_info, match.view_name if match else None)
    return None if site is None or _is_for_an_operator(request) else site


def _is_for_an_operator(request: HttpRequest) -> bool:
    return _is_operator_page(request.path_info, request.path, request.resolver_match)


def _counted(request: HttpRequest, response: Any) -> Any:
    if call := request.__dict__.pop(_CALL, None):
        # A file is left as it is, so that the server can send it without Python.
        is_streamed = response.streaming and not getattr(response, "file_to_stream", None)
        if call.settle(response.status_code, is_streamed):
            body = AsyncBody if response.is_async else Body
            response.streaming_content = body(call, response.streaming_content)
    return response


def _answer(request: HttpRequest, error: unavailable.Answerable) -> HttpResponse:
    accept = request.headers.get("Accept", "")
    body, status, headers = unavailable.answer(error, accept, partial(_render, request))
    response = HttpResponse(body, status=status, headers=headers)
    why = f"Injected status {status}"
    if isinstance(error, RejectedError):
        why = f"Service Unavailable (breaker {error.name})"
    # Django logs a response only once, and would log a 503 as an error, which mails ADMINS.
    log_response("%s: %s", why, request.path, response=response, request=request, level="warning")
    return response


def _render(request: HttpRequest, context: dict[str, Any]) -> str | None:
    try:
        template = loader.get_template(unavailable.TEMPLATE)
    except TemplateDoesNotExist:
        return None
    return template.render({**context, "request": request})


def _is_operator_page(path: str, with_prefix: str, match: ResolverMatch | None) -> bool:
    """Tell whether an operator needs this page to reach the switches."""
    static, login = _static_and_login_urls()
    if match and (not _OPERATOR_APPS.isdisjoint(match.app_names) or match.view_name == login):
        return True
    if static and (path.startswith(static) or with_prefix.startswith(static)):
        return True
    return str(login).partition("?")[0] in (path, with_prefix)


def is_operator_path(path: str) -> bool:
    """The same for the WSGI and ASGI middlewares, which run before Django has chosen a language."""
    if not getattr(settings, "ROOT_URLCONF", None):
        return False
    match, language = None, translation.get_language_from_path(path) or settings.LANGUAGE_CODE
    with translation.override(language), suppress(Resolver404):
        match = resolve(path)
    return _is_operator_page(path, get_script_prefix() + path[1:], match)


def spare_operators_pages() -> None:
    """Have `OUTGOING` refuse them no database or Redis, also in the middleware before ours."""
    request_started.connect(_note_path)
    request_finished.connect(_note_path)
    if _serves_an_operator not in operators.request_tests:
        operators.request_tests.append(_serves_an_operator)


def _note_path(environ: Any = None, scope: Any = None, **kwargs: Any) -> None:
    if scope:
        _serving.path = scope["path"].removeprefix(scope.get("root_path", ""))
    else:
        _serving.path = environ.get("PATH_INFO") if environ else None


def _serves_an_operator() -> bool:
    if (path := getattr(_serving, "path", None)) is None:
        return False
    with unwatched():  # Loading the URLconf may query.
        return is_operator_path(path)


@cache  # Reading a setting takes as long as all the rest.
def _static_and_login_urls() -> tuple[str | None, object]:
    return None if settings.STATIC_URL == "/" else settings.STATIC_URL, settings.LOGIN_URL


@receiver(setting_changed)
def _forget_urls(**kwargs: object) -> None:
    _static_and_login_urls.cache_clear()
