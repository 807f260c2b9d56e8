"""`status.json` and `metrics`. They are closed until `MONITOR_TOKEN` or a permission opens them."""

from collections.abc import Callable

from django.conf import settings
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.urls import path
from django.utils.log import log_response
from django.views.decorators.http import require_safe

from cb_core.control_room import monitoring
from cb_core.operator.exports import File
from cb_core.registry.base import BaseRegistry
from cb_django import conf
from cb_django.registry import breakers

View = Callable[..., HttpResponse]


def _monitor(answer: Callable[[BaseRegistry], File]) -> View:
    @require_safe
    def view(request: HttpRequest) -> HttpResponse:
        def may_view() -> bool:
            user = getattr(request, "user", None)
            codes = (f"cb_django.{verb}_circuitbreaker" for verb in ("view", "change"))
            return bool(
                user and getattr(user, "is_staff", False) and any(map(user.has_perm, codes))
            )

        token = monitoring.read_token(conf.read().get("monitor_token"))
        offered = request.headers.get("Authorization", "")
        return respond(request, monitoring.serve(answer, breakers, token, offered, may_view))

    view.login_required = False  # type: ignore[attr-defined]  # For LoginRequiredMiddleware.
    return outside_transactions(view)


def respond(request: HttpRequest, file: File) -> HttpResponse:
    response = HttpResponse(file.content, file.kind, file.status, headers=file.headers)
    if file.status >= 500:  # Or each scrape during an outage would mail ADMINS.
        log_response(
            "Unavailable: %s", request.path, response=response, request=request, level="warning"
        )
    return response


def outside_transactions(view: View) -> View:
    """On SQLite, a transaction around the request would lock the store's own connection out."""
    for alias in settings.DATABASES:
        view = transaction.non_atomic_requests(alias)(view)
    return view


app_name = "breakerboard"
urlpatterns = [
    path(route, _monitor(answer), name=name) for name, (route, answer) in monitoring.VIEWS.items()
]
