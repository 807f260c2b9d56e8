"""The tree of supervised components, and the buttons that restart and stop them."""

from contextlib import suppress

from cb_core.errors import ConfigError, StoreError
from cb_core.features.components.operations import lineage
from cb_core.features.parking.page import recent
from cb_core.operator import wording
from cb_core.operator.dashboard.request import DashboardRequest, Redirect, Reply
from cb_core.util.text import clean_name

ORDERS = ("restart", "stop")


def components(request: DashboardRequest) -> Reply:
    if request.is_post and request.attempt(_order, request):
        return Redirect(request.url("components"))
    statuses = request.control.components()
    parents = {status.name: status.parent for status in statuses}
    rows = [(status, len(lineage(parents, status.name)) - 1) for status in statuses]
    return request.render("components", "Components", rows=rows, entries=recent(request, *ORDERS))


def _order(request: DashboardRequest) -> None:
    action, _, name = request.posted("row").partition(":")
    if action not in ORDERS:
        raise ConfigError("Press Restart or Stop beside a component.")
    names = getattr(request.control, action)(clean_name(name), **request.signed)
    stopped = ""
    with suppress(StoreError):  # The order has been given, whether or not it can be checked.
        stopped = wording.still_stopped(request.control.components(names))
    request.flash("warning" if stopped else "success", stopped or wording.ordered(action, names))
