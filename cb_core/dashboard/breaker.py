"""The pages about one breaker."""

from typing import Any

from cb_core.circuit import policy
from cb_core.control import wording
from cb_core.control.shedding import known_rules
from cb_core.dashboard import charts, switching
from cb_core.dashboard.policy_form import PolicyForm
from cb_core.dashboard.request import Desk, Redirect, Reply, name_in
from cb_core.errors import ConfigError, StoreError
from cb_core.runtime.status import Status
from cb_core.util.text import clean_name

RECENT_ENTRIES = 10
HISTORY_ENTRIES = 500
RANGES = {"1h": ("Hour", 3600), "1d": ("Day", 86400), "30d": ("30 days", 30 * 86400)}


def detail(desk: Desk, object_id: str) -> Reply:
    status = _find(desk, object_id)
    if status is None:
        return Redirect(desk.url("changelist"))
    name, is_switch = status.name, "action" in desk.form or "unshed" in desk.form
    form = PolicyForm(desk, status, is_sent=desk.is_post and not is_switch)
    if desk.is_post:
        if "unshed" in desk.form:
            is_done = switching.end_rule(desk)
        elif is_switch:
            is_done = switching.switch(desk, desk.posted("action"), [name])
        else:
            is_done = form.save()
        if is_done:
            return Redirect(desk.url("change", name, range=desk.asked("range")))

    chosen = desk.asked("range") if desk.asked("range") in RANGES else "1h"
    past: dict[str, Any] = {"entries": None, "charts": None, "failures": [], "trouble": ""}
    try:
        if not status.stale:
            control, seconds = desk.control, RANGES[chosen][1]
            past["entries"] = control.history(name, limit=RECENT_ENTRIES)
            past["failures"] = control.failures(name)
            past["report"] = next(iter(control.report(name, period=seconds)), None)
            past["charts"] = charts.charts(*control._series(name, seconds))
    except StoreError as error:
        past["trouble"] = str(error)
    return desk.render(
        "detail",
        name,
        status=status,
        rules=[rule for rule in known_rules(desk.breakers._worker()) if rule.covers(name)],
        stale=wording.staleness([status]),
        ranges=RANGES,
        chosen=chosen,
        is_switch=is_switch,
        form=form,
        **past,
    )


def history(desk: Desk, object_id: str) -> Reply:
    name = _name(desk, object_id)
    if name is None:
        return Redirect(desk.url("changelist"))
    operators_only = desk.asked("only") == "operators"
    return desk.render(
        "history",
        f"History of {name}",
        (name, desk.url("change", name)),
        entries=desk.control.history(name, limit=HISTORY_ENTRIES, operators_only=operators_only),
        limit=HISTORY_ENTRIES,
        operators_only=operators_only,
    )


def add(desk: Desk) -> Reply:
    form, reason = PolicyForm(desk, None, is_sent=desk.is_post), desk.posted("reason")

    def change() -> list[str]:
        name, fields = clean_name(desk.posted("name")), form.edits()
        if desk.control.status(name) is not None:
            raise ConfigError(f"The breaker {name!r} is already listed.")
        return desk.control.add(name, actor=desk.actor, reason=reason, **fields)

    if desk.is_post:
        if any(
            map(desk.posted, policy.FIELDS)
        ):  # Tuning binds any code that comes to use the name.
            desk.require("change")
        if names := desk.attempt(change):
            desk.confirm("add", names, reason)
            return Redirect(desk.url("change", *names) if desk.may["view"] else desk.url("add"))
    return desk.render("add", "Add circuit breaker", form=form)


def remove(desk: Desk, object_id: str) -> Reply:
    desk.require("change")  # Removing ends a forced mode.
    status = _find(desk, object_id)
    if status is None:
        return Redirect(desk.url("changelist"))
    name, reason = status.name, desk.posted("reason")
    if desk.is_post:
        names = desk.attempt(lambda: desk.control.remove(name, actor=desk.actor, reason=reason))
        if names:
            desk.confirm("remove", names, reason)
            return Redirect(desk.url("changelist"))
    return desk.render("remove", f"Remove {name}?", (name, desk.url("change", name)), status=status)


def _name(desk: Desk, object_id: str) -> str | None:
    try:
        return clean_name(name_in(object_id))
    except ConfigError as error:
        desk.say("warning", str(error))
        return None


def _find(desk: Desk, object_id: str) -> Status | None:
    name = _name(desk, object_id)
    status = None if name is None else desk.control.status(name)
    if name is not None and status is None and not desk.is_live:
        desk.say("warning", f"There is no breaker named {name!r}.")
    return status
