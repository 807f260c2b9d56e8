"""The control room's pages. The Django admin and the Flask blueprint both serve them."""

from collections.abc import Callable
from typing import Any

from cb_core.errors import StoreError
from cb_core.features.components.page import components
from cb_core.features.history.page import failures, report
from cb_core.features.incidents.page import incidents
from cb_core.features.parking.page import parked
from cb_core.features.shedding.page import shedding
from cb_core.operator.dashboard import breaker, overview, submissions
from cb_core.operator.dashboard.request import (
    DashboardRequest,
    Forbidden,
    Html,
    Redirect,
    Reply,
    asset,
    name_in,
)

__all__ = ["Forbidden", "Html", "Redirect", "serve"]

_VIEWS: dict[str, Callable[..., Reply]] = {
    "changelist": overview.overview,
    "add": breaker.add,
    "shedding": shedding,
    "parked": parked,
    "components": components,
    "incidents": incidents,
    "failures": failures,
    "report": report,
    "styles": lambda _: asset("room.css"),
    "script": lambda _: asset("room.js"),
    "history": breaker.history,
    "delete": breaker.remove,
    "change": breaker.detail,
}
_NEEDS = {"add": "add", "delete": "delete"}  # The rest need "view".


def serve(page: str, request: DashboardRequest, **arguments: Any) -> Reply:
    """Answer a request whose CSRF token the framework has checked. It may raise `Forbidden`."""
    if not (page in ("styles", "script") and any(request.may.values())):
        request.require(_NEEDS.get(page, "view"))
    if request.is_post and page != "add":
        request.require("change")
    url = request.url(page, name_in(arguments.get("object_id", "")))
    try:
        reply = submissions.once(request, url, lambda: _view(page, request, arguments))
    except StoreError as error:
        if request.is_post and not request.messages:
            request.flash("error", "The change was not confirmed.")
        return request.render("unavailable", "Circuit breakers", error=error)
    if request.is_live and isinstance(reply, Redirect):  # What the open page shows is gone.
        return request.render("gone", "Circuit breakers")
    return reply


def _view(page: str, request: DashboardRequest, arguments: dict[str, Any]) -> Reply:
    try:
        return _VIEWS[page](request, **arguments)
    except breaker.UnknownBreakerError as error:
        request.flash("warning", str(error))
        return Redirect(request.url("changelist"))
