"""Protect the routes in the settings, turn a rejection into a 503, and let reads use replicas."""

from asyncio import CancelledError
from functools import partial
from typing import Any, cast

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.template import Context, Engine, TemplateDoesNotExist, loader
from django.utils.deprecation import MiddlewareMixin
from django.utils.log import log_response

from cb_core import RejectedError
from cb_core.calls.admission import CallSite, InjectedStatusError
from cb_core.incoming import unavailable
from cb_core.incoming.route_call import AsyncBody, Body, RouteCall, WsgiInput, has_body
from cb_django import db
from cb_django.backends import read_your_writes
from cb_django.registry import breakers
from cb_django.routes import is_operator_page

_CALL = "_breakerboard_call"  # The request's attribute that holds its route call,
_UPLOAD = "_breakerboard_upload"  # and the one that holds its `Upload`.


class CircuitBreakerMiddleware(MiddlewareMixin):
    """Works under WSGI and ASGI. Without routes or replicas it only answers rejections."""

    def __init__(self, get_response: Any) -> None:
        # A server runs no system checks. Wrong settings should stop it now, not fail its calls.
        if db.has_router():
            db.read_replicas()
            get_response = read_your_writes.in_visits(get_response)
        super().__init__(get_response)
        if breakers._bound_routes().all:
            self._inner = get_response
            is_async = iscoroutinefunction(get_response)
            self.get_response = self._respond_async if is_async else self._respond
            # Only by then has Django chosen the URLconf and the language, and found the view.
            self.process_view = self._admit_async if is_async else self._admit

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        if call := getattr(request, _CALL, None):
            call.error = exception
        unavailable.note_uncaught(exception)
        rejection = unavailable.rejection_behind(exception)
        return None if rejection is None else _unavailable(request, rejection)

    def _admit(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        try:
            if site := _site_for(request):
                upload = getattr(request, _UPLOAD, None)
                call = RouteCall.begin(site, upload)
                setattr(request, _CALL, call)
        except InjectedStatusError as error:
            return _injected(request, error)
        except RejectedError as rejection:
            return _unavailable(request, rejection)
        return None

    async def _admit_async(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        try:
            if site := _site_for(request):
                call = await RouteCall.begin_async(site)
                setattr(request, _CALL, call)
        except InjectedStatusError as error:
            return _injected(request, error)
        except RejectedError as rejection:
            # A project's template may use the ORM.
            return await sync_to_async(_unavailable)(request, rejection)
        return None

    def _respond(self, request: HttpRequest) -> HttpResponseBase:
        # Under ASGI, Django runs no middleware until it has the whole body.
        if isinstance(request, WSGIRequest) and has_body(request.META):
            # Django has already taken `wsgi.input`, and the CSRF check may read before `_admit`.
            watched = vars(request)["_stream"] = WsgiInput(vars(request)["_stream"], request.META)
            setattr(request, _UPLOAD, watched.upload)
        try:
            return _counted(request, self._inner(request))
        except BaseException as error:
            _aborted(request, error)
            raise

    async def _respond_async(self, request: HttpRequest) -> HttpResponseBase:
        try:
            try:
                return _counted(request, await self._inner(request))
            except CancelledError:
                if hasattr(request, _CALL):
                    # The client has gone, but a sync view runs on. This queues behind it.
                    await sync_to_async(bool)()
                raise
        except BaseException as error:
            _aborted(request, error)
            raise


def _site_for(request: HttpRequest) -> CallSite | None:
    path, match = request.path_info, request.resolver_match
    site = breakers._bound_routes().find(path, match.view_name if match else None)
    return None if site is None or is_operator_page(path, match) else site


def _aborted(request: HttpRequest, error: BaseException) -> None:
    if call := request.__dict__.pop(_CALL, None):
        call.leave()
        call.raised(error)


def _counted(request: HttpRequest, response: Any) -> HttpResponseBase:
    if call := request.__dict__.pop(_CALL, None):
        call.leave()
        # A file is left as it is, so that the server can send it without Python.
        is_streamed = isinstance(response, StreamingHttpResponse) and not getattr(
            response, "file_to_stream", None
        )
        if unfinished := call.settle(response.status_code, is_streamed):
            body = AsyncBody if response.is_async else Body
            response.streaming_content = body(unfinished, response.streaming_content)
    return cast(HttpResponseBase, response)


def _unavailable(request: HttpRequest, rejection: RejectedError) -> HttpResponse:
    preferred = request.get_preferred_type(unavailable.MEDIA_TYPES)
    body, headers = unavailable.answer(rejection, preferred, partial(_render, request))
    response = HttpResponse(body, status=503, headers=headers)
    return _logged(request, response, "Service Unavailable (breaker %s): %s", rejection.name)


def _injected(request: HttpRequest, error: InjectedStatusError) -> HttpResponse:
    status, headers = unavailable.injected_answer(error)
    response = HttpResponse(status=status, headers=headers)
    return _logged(request, response, "Injected status %s: %s", status)


def _logged(request: HttpRequest, response: HttpResponse, text: str, cause: object) -> HttpResponse:
    # Django logs a response only once, and would log a 503 as an error, which mails ADMINS.
    log_response(text, cause, request.path, response=response, request=request, level="warning")
    return response


def _render(request: HttpRequest, context: dict[str, Any]) -> str:
    # Without context processors, which may call the very dependency that is down.
    context = {**context, "request": request}
    try:
        template = loader.get_template(unavailable.TEMPLATE)
    except TemplateDoesNotExist:
        return Engine().from_string(unavailable.DEFAULT_TEMPLATE).render(Context(context))
    return template.render(context)
