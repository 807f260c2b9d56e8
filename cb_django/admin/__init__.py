"""The breakers' place in the admin. Its pages read and write through `control`, on any store."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.contrib import admin
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path

from cb_django.admin import views
from cb_django.admin.page import Page
from cb_django.models import CircuitBreaker

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[CircuitBreaker]
else:
    ModelAdmin = admin.ModelAdmin


@admin.register(CircuitBreaker)
class CircuitBreakerAdmin(ModelAdmin):
    def get_urls(self) -> list[URLPattern]:
        routes: list[tuple[str, str, Callable[..., HttpResponse]]] = [
            ("", "changelist", views.overview),
            ("add/", "add", views.add),
            ("<path:object_id>/history/", "history", views.history),
            ("<path:object_id>/delete/", "delete", views.remove),
            ("<path:object_id>/change/", "change", views.detail),
        ]
        return [
            path(route, self._wrap(view), name=f"cb_django_circuitbreaker_{name}")
            for route, name, view in routes
        ]

    def _wrap(self, view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
        @wraps(view)
        def bound(request: HttpRequest, **kwargs: Any) -> HttpResponse:
            return Page(self, request).serve(view, **kwargs)

        wrapped = self.admin_site.admin_view(bound)
        # On SQLite, a transaction around the request would lock the store's own connection out.
        for alias in settings.DATABASES:
            wrapped = transaction.non_atomic_requests(alias)(wrapped)
        return wrapped
