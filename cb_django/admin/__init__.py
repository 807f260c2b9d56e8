"""The control room's place in the admin. It works through `control`, so on any store."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path

from cb_core.operator.dashboard.request import LIVE_HEADER, LOGGED_OUT, PATHS
from cb_django.admin.request import AdminRequest
from cb_django.models import CircuitBreaker
from cb_django.views import outside_transactions

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[CircuitBreaker]
else:
    ModelAdmin = admin.ModelAdmin


@admin.register(CircuitBreaker)
class CircuitBreakerAdmin(ModelAdmin):
    def get_urls(self) -> list[URLPattern]:
        return [
            path(route, self._view(page), name=f"cb_django_circuitbreaker_{page}")
            for page, route in PATHS.items()
        ]

    def _view(self, page: str) -> Callable[..., HttpResponse]:
        def view(request: HttpRequest, **arguments: Any) -> HttpResponse:
            return AdminRequest(self, request).serve(page, **arguments)

        is_asset = page in ("styles", "script")
        behind_login = self.admin_site.admin_view(view, cacheable=is_asset)

        @wraps(behind_login)
        def explaining_logout(request: HttpRequest, **arguments: Any) -> HttpResponse:
            is_press = request.method == "POST" and LIVE_HEADER not in request.headers
            if is_press and not self.admin_site.has_permission(request):
                messages.error(request, LOGGED_OUT)  # The login page shows it.
            return behind_login(request, **arguments)

        return outside_transactions(explaining_logout)
