"""What the admin's views share: permissions, links, rendering and the audit."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import django
from django.contrib import admin, messages
from django.contrib.admin.models import ADDITION, CHANGE, DELETION, LogEntry
from django.contrib.admin.utils import quote
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import reverse

from cb_core import StoreError, wording
from cb_core.text import describe
from cb_django import breakers

log = logging.getLogger("breakerboard")


class Page:
    def __init__(self, model_admin: "admin.ModelAdmin[Any]", request: HttpRequest) -> None:
        self.request = request
        self._admin = model_admin
        self.may = {
            "view": model_admin.has_view_or_change_permission(request),
            "change": model_admin.has_change_permission(request),
            "add": model_admin.has_add_permission(request),
            "delete": model_admin.has_delete_permission(request),
        }

    def serve(self, view: Callable[..., HttpResponse], **kwargs: Any) -> HttpResponse:
        try:
            return view(self, **kwargs)
        except StoreError as error:
            return self.render("unavailable", "Circuit breakers", error=error)

    def require(self, permission: str) -> None:
        if not self.may[permission]:
            raise PermissionDenied

    @property
    def actor(self) -> str:
        return self.request.user.get_username()

    def url(self, view: str, name: str | None = None) -> str:
        if name in (".", ".."):  # A browser would resolve these. Names are trimmed when read.
            name = f"{name} "
        return reverse(
            f"admin:cb_django_circuitbreaker_{view}",
            args=[] if name is None else [quote(name)],
            current_app=self._admin.admin_site.name,
        )

    def render(self, template: str, title: str, **context: Any) -> HttpResponse:
        self.request.current_app = self._admin.admin_site.name
        context = {
            **self._admin.admin_site.each_context(self.request),
            "opts": self._admin.opts,
            "title": title,
            "may": self.may,
            "store_is_shared": breakers._worker().store.shared,
            "store_caveat": breakers._worker().store.caveat(),
            "breadcrumbs_are_a_list": django.VERSION >= (6, 1),
            **context,
        }
        name = f"admin/cb_django/circuitbreaker/{template}.html"
        return TemplateResponse(self.request, name, context)

    def confirm(self, action: str, names: Sequence[str], reason: str = "") -> None:
        """Tell the operator of a change that the store took, and add it to the admin's own log."""
        messages.success(self.request, wording.changed(action, list(names)))
        try:
            kind = ContentType.objects.get_for_model(self._admin.model, for_concrete_model=False)
            LogEntry.objects.bulk_create(
                LogEntry(
                    user_id=self.request.user.pk,
                    content_type=kind,
                    object_id=name,
                    object_repr=name,
                    action_flag={"add": ADDITION, "remove": DELETION}.get(action, CHANGE),
                    change_message=f"{wording.ACTIONS[action]}. {reason}".strip(),
                )
                for name in names
            )
        except DatabaseError as error:
            # The change is made and is in the breaker's history. An error page would deny it.
            log.warning("Cannot add to the admin's log: %s", describe(error))
