"""Handlers for the buttons that several pages share. They raise what `control` raises."""

from collections.abc import Sequence

from cb_core.circuit.machine import State
from cb_core.errors import ConfigError
from cb_core.fleet.settings import Mode
from cb_core.operator import wording
from cb_core.operator.dashboard.request import DashboardRequest
from cb_core.util.text import clean_name
from cb_core.worker.status import Status

ACTIONS = {**wording.SWITCHES, wording.ENFORCE.action: wording.ENFORCE}


def switch(request: DashboardRequest, action: str, names: Sequence[str]) -> None:
    chosen, duration = ACTIONS.get(action), request.posted("duration")
    if chosen is None:
        raise ConfigError("Choose a switch.")
    if not names:
        raise ConfigError("Tick the breakers to switch.")
    names = list(map(clean_name, names))  # It refuses a pattern: the operator saw only these.
    if chosen is wording.ENFORCE:
        done = _enforce(request, names)
    else:
        options = {"duration": duration} if duration and chosen.timed else {}
        done = getattr(request.control, action)(names, **request.signed, **options)
    after = request.control.statuses(done) if action in ("enforce", "release") else []
    if overridden := wording.still_overridden(after):
        done = [status.name for status in after if status.mode is Mode.AUTO]
        request.flash("warning", overridden)
    if done:
        request.confirm(action, done)
    if duration and not chosen.timed:
        request.flash("warning", f"{chosen.label} takes no duration, so that was left out.")


def _enforce(request: DashboardRequest, names: Sequence[str]) -> list[str]:
    """Shadow mode comes from an operator's switch, from the policy, or from both."""
    control = request.control
    if switched := [
        s.name for s in control.statuses(names) if s.mode is Mode.SHADOW and s.mode_actor
    ]:
        control.release(switched, **request.signed)
    return control.tune(names, **request.signed, shadow=False)


def end_rule(request: DashboardRequest) -> None:
    rule = request.control.unshed(request.posted("unshed"), **request.signed)
    request.flash("success", wording.rule_changed("unshed", rule))


def is_shadow_by_policy(status: Status) -> bool:
    return status.mode is Mode.SHADOW and not status.mode_actor


def main_switch(status: Status) -> wording.Switch:
    """Return the switch for a row of the overview. The breaker's page has them all."""
    if status.mode_actor:
        return ACTIONS["release"]
    if is_shadow_by_policy(status):
        return wording.ENFORCE
    if status.state is not State.CLOSED or wording.dissent(status):
        return ACTIONS["reset"]
    return ACTIONS["force_open"]


def all_switches(status: Status) -> list[wording.Switch]:
    """Return the switches for a breaker's page."""
    if not status.policy.shadow:
        return list(wording.SWITCHES.values())
    if not is_shadow_by_policy(status):
        return list(ACTIONS.values())
    return [wording.ENFORCE, *(s for s in wording.SWITCHES.values() if s.action != "release")]
