"""The control room's place in the admin. It works through `control`, so on any store."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any

import django
from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin.models import ADDITION, CHANGE, DELETION, LogEntry
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import get_token
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils import timezone
from django.utils.safestring import mark_safe

from cb_core.control_room import dashboard
from cb_core.control_room.dashboard import PATHS
from cb_core.operator import wording
from cb_core.operator.request import LIVE_HEADER, LOGGED_OUT, DashboardRequest
from cb_core.util.logs import log
from cb_core.util.text import MAX_NOTE, one_line, type_and_text
from cb_django import breakers
from cb_django.models import CircuitBreaker
from cb_django.urls import outside_transactions, respond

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


class AdminRequest(DashboardRequest):
    breakers = breakers
    command = "manage.py breakers"

    def __init__(self, model_admin: ModelAdmin, request: HttpRequest) -> None:
        self.request = request
        self._admin = model_admin
        site = request.current_app = model_admin.admin_site.name
        self.base = reverse("admin:cb_django_circuitbreaker_changelist", current_app=site)
        self.is_post = request.method == "POST"
        self.is_live = LIVE_HEADER in request.headers
        self.accept = request.headers.get("Accept", "")
        self.query = {key: request.GET.get(key, "") for key in request.GET}
        self.form = request.POST
        self.actor = _name_of(request.user)
        # Without TIME_ZONE, Django goes by the system's time and has no current zone.
        self.zone = timezone.get_current_timezone() if settings.TIME_ZONE else None
        self.may = {
            "view": model_admin.has_view_or_change_permission(request),
            "change": model_admin.has_change_permission(request),
            "add": model_admin.has_add_permission(request),
            "delete": model_admin.has_delete_permission(request),
        }

    def serve(self, page: str, **arguments: Any) -> HttpResponse:
        try:
            reply = dashboard.serve(page, self, **arguments)
        except dashboard.Forbidden:
            raise PermissionDenied from None
        if isinstance(reply, dashboard.Redirect):
            return HttpResponseRedirect(reply.url)
        if not isinstance(reply, dashboard.Html):
            return respond(self.request, reply)
        if self.is_live:
            return HttpResponse(reply.body)
        context = {
            **self._admin.admin_site.each_context(self.request),
            **reply._replace(body=mark_safe(reply.body))._asdict(),
            "opts": self._admin.opts,
            "styles": self.url("styles"),
            "script": self.url("script"),
            "breadcrumbs_are_a_list": django.VERSION >= (6, 1),
        }
        return TemplateResponse(self.request, "admin/cb_django/circuitbreaker/room.html", context)

    def csrf(self) -> Mapping[str, str]:
        return {"csrfmiddlewaretoken": get_token(self.request)}

    def may_see_arguments(self) -> bool:
        user: Any = self.request.user
        return bool(user.has_perm("cb_django.view_parked_arguments"))

    def may_inject(self) -> bool:
        user: Any = self.request.user
        return bool(user.has_perm("cb_django.inject_faults"))

    def show_message(self, level: str, text: str) -> None:
        waiting: Any = messages.get_messages(self.request)
        is_waiting = any(each.message == text for each in waiting)
        if hasattr(waiting, "used"):
            waiting.used = False  # Reading them would otherwise count as showing them.
        if not is_waiting:
            getattr(messages, level)(self.request, text)

    def confirm(self, action: str, names: Sequence[str]) -> None:
        """Also add the change to the admin's own log."""
        super().confirm(action, names)
        user: Any = self.request.user
        try:
            LogEntry.objects.log_actions(
                user_id=user.pk,
                # The log takes each one's key and name. They are never saved.
                queryset=[self._admin.model(key=name, name=name) for name in names],
                action_flag={"add": ADDITION, "remove": DELETION}.get(action, CHANGE),
                change_message=f"{wording.ACTIONS[action]}. {self.posted('reason')}".strip(),
            )
        except Exception as error:
            # The change is made and is in the breaker's history. An error page would deny it.
            log.warning("Cannot add to the admin's log: %s", type_and_text(error))


def _name_of(user: Any) -> str:
    """A username may be any field's value, such as a number or a phone number, or be empty."""
    username = user.get_username()
    return one_line("" if username is None else str(username))[:MAX_NOTE] or f"user {user.pk}"
