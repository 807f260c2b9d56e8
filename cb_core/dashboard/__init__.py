"""The control room's pages, written once. The Django admin and the Flask dashboard frame them."""

from collections.abc import Callable
from typing import Any

from cb_core.dashboard import accounts, breaker, components, overview, parked, shedding
from cb_core.dashboard.request import PATHS, Desk, Forbidden, Html, Redirect, Reply, asset
from cb_core.errors import StoreError

__all__ = ["PATHS", "Desk", "Forbidden", "Html", "Redirect", "serve"]

_VIEWS: dict[str, Callable[..., Reply]] = {
    "changelist": overview.overview,
    "add": breaker.add,
    "shedding": shedding.shedding,
    "parked": parked.parked,
    "components": components.components,
    "failures": accounts.failures,
    "report": accounts.report,
    "styles": lambda desk: asset("room.css"),
    "script": lambda desk: asset("room.js"),
    "history": breaker.history,
    "delete": breaker.remove,
    "change": breaker.detail,
}
_NEEDS = {"add": "add", "delete": "delete"}  # The rest need "view".


def serve(page: str, desk: Desk, **arguments: Any) -> Reply:
    """Answer a request whose CSRF token the framework has checked. It may raise `Forbidden`."""
    if not (page in ("styles", "script") and any(desk.may.values())):
        desk.require(_NEEDS.get(page, "view"))
    if desk.is_post and page != "add":
        desk.require("change")
    try:
        return _VIEWS[page](desk, **arguments)
    except StoreError as error:
        if desk.is_post:
            desk.say("error", "The change was not confirmed.")
        return desk.render("unavailable", "Circuit breakers", error=error)
