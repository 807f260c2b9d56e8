"""The backlog, its calls, and one call's errors and arguments."""

from contextlib import suppress
from typing import Any

from cb_core.control import recovery_wording
from cb_core.dashboard.request import Desk, Redirect, Reply
from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.records import HistoryEntry
from cb_core.parking.parked import STATES
from cb_core.util.text import clean_name

MOST_CALLS = 100
REPLAY_SECONDS = 3.0  # A replay from here runs in the request.
ACTIONS = {
    "replay": "Replay: deliver now",
    "requeue": "Requeue: give a fresh start",
    "discard": "Discard: delete for good",
}


def parked(desk: Desk) -> Reply:
    if desk.is_post and (reply := _press(desk)):
        return reply
    control, here = desk.control, ("Parked calls", desk.url("parked"))
    try:
        if desk.asked("call"):
            call = next(iter(control.parked(ids=desk.asked("call"))), None)
            shown = call._arguments() if call and desk.may_see_arguments() else None
            return desk.render("parked_call", "A parked call", here, call=call, arguments=shown)
        name = clean_name(desk.asked("name")) if desk.asked("name") else None
        calls = control.parked(name, state=desk.asked("state") or None, limit=MOST_CALLS)
    except ConfigError as error:
        desk.say("error", str(error))
        return Redirect(here[1])
    return desk.render(
        "parked",
        "Parked calls",
        backlog=control.backlog(),
        calls=calls,
        most=MOST_CALLS,
        states=STATES,
        actions=ACTIONS,
        selected=set(desk.form.getlist("_selected_action")),
        is_durable=desk.breakers._worker().park_queue.store.durable,
        entries=recent(desk, *ACTIONS),
    )


def recent(desk: Desk, *actions: str) -> list[HistoryEntry] | None:
    with suppress(StoreError):
        entries = desk.control.history(limit=500, operators_only=True)
        return [entry for entry in entries if entry.action in actions][:20]
    return None


def _press(desk: Desk) -> Reply | None:
    # A row's button names its own breaker; the bar above the calls takes the ticked ones.
    action, _, name = desk.posted("row").partition(":")
    action, ids = action or desk.posted("action"), desk.form.getlist("_selected_action")
    if action == "discard":
        desk.require("delete")
        if (name or ids) and "confirmed" not in desk.form:
            parent = ("Parked calls", desk.url("parked"))
            return desk.render("discard", "Discard parked calls", parent, name=name, ids=ids)
    if not desk.attempt(lambda: _carry_out(desk, action, name, ids)):
        return None
    return Redirect(desk.url("parked") + desk.here().rstrip("?"))


def _carry_out(desk: Desk, action: str, name: str, ids: list[str]) -> bool:
    if action not in ACTIONS:
        raise ConfigError("Choose what to do.")
    if not (name or ids):
        raise ConfigError("Tick some calls.")
    given: dict[str, Any] = {"name": clean_name(name)} if name else {"ids": ids}
    given |= {"actor": desk.actor, "reason": desk.posted("reason")}
    if action == "replay":
        result = desk.control.replay(**given, duration=REPLAY_SECONDS)
        is_clean = not (result.failed or result.flagged or result.refused)
        desk.say("success" if is_clean else "warning", recovery_wording.replayed(result))
        return True
    if action == "discard" and name:
        given["state"] = "dead"
    desk.say("success", recovery_wording.moved(action, getattr(desk.control, action)(**given)))
    return True
