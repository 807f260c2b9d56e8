"""The backlog, its calls, and one call's errors and arguments."""

from contextlib import suppress

from cb_core.control import wording
from cb_core.dashboard.request import DashboardRequest, Redirect, Reply
from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.records import HistoryEntry
from cb_core.parking.notes import STATES
from cb_core.util.text import clean_name

MOST_CALLS = 100
REPLAY_SECONDS = 3.0  # A replay from here runs in the request.
ACTIONS = {
    "replay": "Replay: deliver now",
    "requeue": "Requeue: give a fresh start",
    "discard": "Discard: delete for good",
}


def parked(request: DashboardRequest) -> Reply:
    if request.is_post and (reply := _submit(request)):
        return reply
    control, here = request.control, ("Parked calls", request.url("parked"))
    try:
        if request.param("call"):
            call = next(iter(control.parked(ids=request.param("call"))), None)
            shown = call._arguments() if call and request.may_see_arguments() else None
            return request.render("parked_call", "A parked call", here, call=call, arguments=shown)
        name = clean_name(request.param("name")) if request.param("name") else None
        calls = control.parked(name, state=request.param("state") or None, limit=MOST_CALLS)
    except ConfigError as error:
        request.flash("error", str(error))
        return Redirect(here[1])
    return request.render(
        "parked",
        "Parked calls",
        backlog=control.backlog(),
        calls=calls,
        most=MOST_CALLS,
        states=STATES,
        actions=ACTIONS,
        selected=set(request.form.getlist("_selected_action")),
        is_durable=request.control.worker.park_queue.store.durable,
        entries=recent(request, *ACTIONS),
    )


def recent(request: DashboardRequest, *actions: str) -> list[HistoryEntry] | None:
    with suppress(StoreError):
        entries = request.control.history(limit=500, operators_only=True)
        return [entry for entry in entries if entry.action in actions][:20]
    return None


def _submit(request: DashboardRequest) -> Reply | None:
    # A row's button names its own breaker; the bar above the calls takes the ticked ones.
    action, _, name = request.posted("row").partition(":")
    action, ids = action or request.posted("action"), request.form.getlist("_selected_action")
    if action == "discard":
        request.require("delete")
        if (name or ids) and "confirmed" not in request.form:
            parent = ("Parked calls", request.url("parked"))
            return request.render("discard", "Discard parked calls", parent, name=name, ids=ids)
    if not request.attempt(_carry_out, request, action, name, ids):
        return None
    return Redirect(request.url("parked") + request.here().rstrip("?"))


def _carry_out(request: DashboardRequest, action: str, name: str, ids: list[str]) -> None:
    if action not in ACTIONS:
        raise ConfigError("Choose what to do.")
    if not (name or ids):
        raise ConfigError("Tick some calls.")
    given = request.signed | ({"name": clean_name(name)} if name else {"ids": ids})
    if action == "replay":
        result = request.control.replay(**given, duration=REPLAY_SECONDS)
        is_clean = not (result.failed or result.flagged or result.refused)
        request.flash("success" if is_clean else "warning", wording.replayed(result))
        return
    if action == "discard" and name:
        given["state"] = "dead"
    request.flash("success", wording.moved(action, getattr(request.control, action)(**given)))
