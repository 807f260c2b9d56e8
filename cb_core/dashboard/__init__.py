"""The control room's pages. The Django admin and the Flask blueprint both serve them."""

from collections.abc import Callable
from typing import Any

from cb_core.dashboard import breaker, components, incidents, overview, parked, reports, shedding
from cb_core.dashboard.request import DashboardRequest, Forbidden, Html, Redirect, Reply, asset
from cb_core.errors import StoreError

__all__ = ["Forbidden", "Html", "Redirect", "serve"]

_VIEWS: dict[str, Callable[..., Reply]] = {
    "changelist": overview.overview,
    "add": breaker.add,
    "shedding": shedding.shedding,
    "parked": parked.parked,
    "components": components.components,
    "incidents": incidents.incidents,
    "failures": reports.failures,
    "report": reports.report,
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
    try:
        return _VIEWS[page](request, **arguments)
    except breaker.UnknownBreakerError as error:
        request.flash("warning", str(error))
        return Redirect(request.url("changelist"))
    except StoreError as error:
        if request.is_post:
            request.flash("error", "The change was not confirmed.")
        return request.render("unavailable", "Circuit breakers", error=error)
