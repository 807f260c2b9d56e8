"""The tree of supervised components, and the buttons that restart and stop them."""

from cb_core.control import recovery_wording
from cb_core.control.components import lineage
from cb_core.dashboard.parked import recent
from cb_core.dashboard.request import Desk, Redirect, Reply
from cb_core.errors import ConfigError
from cb_core.util.text import clean_name

ORDERS = ("restart", "stop")


def components(desk: Desk) -> Reply:
    if desk.is_post and desk.attempt(lambda: _order(desk)):
        return Redirect(desk.url("components"))
    statuses = desk.control.components()
    parents = {status.name: status.parent for status in statuses}
    rows = [(status, len(lineage(parents, status.name)) - 1) for status in statuses]
    return desk.render("components", "Components", rows=rows, entries=recent(desk, *ORDERS))


def _order(desk: Desk) -> bool:
    action, _, name = desk.posted("row").partition(":")
    if action not in ORDERS:
        raise ConfigError("Press Restart or Stop beside a component.")
    signed = {"actor": desk.actor, "reason": desk.posted("reason")}
    names = getattr(desk.control, action)(clean_name(name), **signed)
    desk.say("success", recovery_wording.ordered(action, names))
    return True
