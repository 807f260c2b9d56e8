"""Turn a rejection into a 503."""

from functools import partial
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.template import Context, Engine, TemplateDoesNotExist, loader
from django.utils.deprecation import MiddlewareMixin
from django.utils.log import log_response

from cb_core import unavailable
from cb_django.home import breakers


class CircuitBreakerMiddleware(MiddlewareMixin):
    """Works under WSGI and ASGI, and does nothing for a request that was not refused."""

    def __init__(self, get_response: Any) -> None:
        super().__init__(get_response)
        # A server runs no system checks. Wrong settings should stop it now, not fail its calls.
        breakers._worker()

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        rejection = unavailable.rejection_behind(exception)
        if rejection is None:
            return None
        preferred = request.get_preferred_type(unavailable.OFFERS)
        body, headers = unavailable.answer(rejection, preferred, partial(_render, request))
        response = HttpResponse(body, status=503, headers=headers)
        # Django logs a response only once, and would log a 503 as an error, which mails ADMINS.
        log_response(
            "Service Unavailable (breaker %s): %s",
            rejection.name,
            request.path,
            response=response,
            request=request,
            level="warning",
        )
        return response


def _render(request: HttpRequest, context: dict[str, Any]) -> str:
    # Without context processors, which may call the very dependency that is down.
    context = {**context, "request": request}
    try:
        template = loader.get_template(unavailable.TEMPLATE)
    except TemplateDoesNotExist:
        return Engine().from_string(unavailable.DEFAULT_TEMPLATE).render(Context(context))
    return template.render(context)
