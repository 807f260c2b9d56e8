"""Handlers for the buttons that several pages share. They raise what `control` raises."""

from collections.abc import Sequence

from cb_core.circuit.machine import State
from cb_core.control import wording
from cb_core.dashboard.request import DashboardRequest
from cb_core.errors import ConfigError
from cb_core.fleet.records import Mode
from cb_core.runtime.status import Status
from cb_core.util.text import clean_name


def switch(request: DashboardRequest, action: str, names: Sequence[str]) -> None:
    chosen, duration = wording.SWITCHES.get(action), request.posted("duration")
    if chosen is None:
        raise ConfigError("Choose a switch.")
    if not names:
        raise ConfigError("Tick the breakers to switch.")
    if duration and not chosen.timed:
        raise ConfigError(f"{chosen.label} takes no duration.")
    options = {"duration": duration} if duration else {}
    names = list(map(clean_name, names))  # It refuses a pattern: the operator saw only these.
    request.confirm(action, getattr(request.control, action)(names, **request.signed, **options))


def end_rule(request: DashboardRequest) -> None:
    rule = request.control.unshed(request.posted("unshed"), actor=request.actor)
    request.flash("success", wording.rule_changed("unshed", rule))


def likely_switches(status: Status) -> list[wording.Switch]:
    """Return the switches for a row of the overview. The breaker's page has them all."""
    actions = [] if status.mode is Mode.FORCED_OPEN else ["force_open"]
    if status.mode_actor:
        actions.append("release")
    elif status.state is not State.CLOSED or wording.dissent(status):
        actions += ["force_close", "reset"]
    return [wording.SWITCHES[action] for action in actions]
