"""The backlog, its calls, and one call's errors and arguments."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from cb_core.errors import ConfigError, StoreError
from cb_core.features.parking import Location, Parking
from cb_core.features.parking.records import DEAD, FLAGGED, STATES
from cb_core.fleet.codec import utc
from cb_core.fleet.records import HistoryEntry
from cb_core.operator import wording
from cb_core.operator.dashboard.request import DashboardRequest, Html, Redirect, Reply
from cb_core.util import grouped
from cb_core.util.text import clean_name

MOST_CALLS = 100
MOST_DISCARDED = 500  # At once, since the confirmation lists each.
_MOST_SKIPPED = 10  # That a message names.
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
    may_read = request.may_see_arguments()  # And errors, which often quote them.
    try:
        if request.param("call"):
            call = next(iter(control.parked(ids=request.param("call"))), None)
            shown = call._arguments() if call and may_read else None
            return request.render(
                "parked_call", "A parked call", here, call=call, arguments=shown, now=_now(request)
            )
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
        may_read=may_read,
        now=_now(request),
        place=Parking.of(control.worker).locations.own.store,
        elsewhere=_elsewhere(request),
        most=MOST_CALLS,
        states=STATES,
        actions=ACTIONS,
        selected=set(request.form.getlist("_selected_action")),
        is_durable=Parking.of(request.control.worker).queue.store.durable,
        entries=recent(request, *ACTIONS),
    )


def recent(request: DashboardRequest, *actions: str) -> list[HistoryEntry] | None:
    with suppress(StoreError):
        entries = request.control.history(limit=500, operators_only=True)
        return [entry for entry in entries if entry.action in actions][:20]
    return None


def _now(request: DashboardRequest) -> datetime:
    return utc(request.control.worker.store_time())


def _elsewhere(request: DashboardRequest) -> list[Location] | None:
    with suppress(StoreError):
        return request.control.parked_elsewhere()
    return None


def _submit(request: DashboardRequest) -> Reply | None:
    # A row's button names its own breaker; the bar above the calls takes the ticked ones.
    action, _, name = request.posted("row").partition(":")
    action, ids = action or request.posted("action"), request.form.getlist("_selected_action")
    if action == "discard":
        request.require("delete")
    if action == "discard" and request.posted("listed"):
        is_done = request.attempt(_discard, request)
    elif action == "discard" and (name or ids):
        try:
            return _confirmation(request, name, ids)
        except ConfigError as error:
            request.flash("error", f"{error} Nothing was changed.")
            return None
    else:
        is_done = request.attempt(_carry_out, request, action, name, ids)
    if skipped := request.control.skipped:
        more = f"; and {len(skipped[_MOST_SKIPPED:])} more" if skipped[_MOST_SKIPPED:] else ""
        request.flash("warning", f"Left alone: {'; '.join(skipped[:_MOST_SKIPPED])}{more}.")
    return Redirect(request.url("parked") + request.here().rstrip("?")) if is_done else None


def _confirmation(request: DashboardRequest, name: str, ids: list[str]) -> Html:
    control = request.control
    if name:
        calls = control.parked(clean_name(name), state=DEAD, limit=MOST_DISCARDED)
        more = sum(each.dead for each in control.backlog(clean_name(name))) - len(calls)
    else:
        calls, more = control.parked(ids=ids), 0
    return request.render(
        "discard",
        "Discard parked calls",
        ("Parked calls", request.url("parked")),
        calls=calls,
        more=max(0, more),
        gone=0 if name else len(set(ids)) - len(calls),
        # In one field, since Django limits their number.
        listed=" ".join(f"{call.state}:{call.id}" for call in calls),
    )


def _discard(request: DashboardRequest) -> None:
    """Delete the calls that the confirmation listed, if they are still in the state it showed."""
    listed = [item.partition(":") for item in request.posted("listed").split()]
    count = sum(
        request.control.discard(ids=[id for _, _, id in items], state=state, **request.signed)
        for state, items in grouped(listed, lambda item: item[0]).items()
    )
    request.flash("success" if count else "warning", wording.moved("discard", count))


def _carry_out(request: DashboardRequest, action: str, name: str, ids: list[str]) -> None:
    if action not in ACTIONS:
        raise ConfigError("Choose what to do.")
    if not (name or ids):
        raise ConfigError("Tick some calls.")
    chosen: dict[str, Any] = {"name": clean_name(name)} if name else {"ids": ids}
    given = request.signed | chosen
    if action == "replay":
        result = request.control.replay(**given, duration=REPLAY_SECONDS)
        flagged = request.control.parked(**chosen, state=FLAGGED, limit=1)
        is_clean = result.delivered and not (
            result.failed or result.dead or result.refused or flagged
        )
        text = " ".join([wording.replayed(result), *map(wording.still_flagged, flagged)])
        request.flash("success" if is_clean else "warning", text)
    else:
        count = request.control.requeue(**given)
        request.flash("success" if count else "warning", wording.moved(action, count))
