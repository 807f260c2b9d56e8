"""What the buttons do that several pages have."""

from collections.abc import Sequence

from cb_core.circuit.machine import State
from cb_core.control import wording
from cb_core.dashboard.request import Desk
from cb_core.errors import ConfigError
from cb_core.fleet.records import Mode
from cb_core.runtime.status import Status
from cb_core.util.text import clean_name


def switch(desk: Desk, action: str, names: Sequence[str]) -> bool:
    reason, duration = desk.posted("reason"), desk.posted("duration")

    def change() -> list[str]:
        chosen = wording.SWITCHES.get(action)
        if chosen is None:
            raise ConfigError("Choose a switch.")
        if not names:
            raise ConfigError("Tick the breakers to switch.")
        if duration and not chosen.timed:
            raise ConfigError(f"{chosen.label} takes no duration.")
        options = {"duration": duration} if duration else {}
        # clean_name refuses a pattern: the operator has seen only these names.
        changed: list[str] = getattr(desk.control, action)(
            list(map(clean_name, names)), actor=desk.actor, reason=reason, **options
        )
        return changed

    if changed := desk.attempt(change):
        desk.confirm(action, changed, reason)
    return bool(changed)


def end_rule(desk: Desk) -> bool:
    rule = desk.attempt(lambda: desk.control.unshed(desk.posted("unshed"), actor=desk.actor))
    if rule:
        desk.say("success", wording.rule_changed("unshed", rule))
    return bool(rule)


def likely_switches(status: Status) -> list[wording.Switch]:
    """Those that an operator is most likely to want. The breaker's page has them all."""
    actions = [] if status.mode is Mode.FORCED_OPEN else ["force_open"]
    if status.mode is not Mode.AUTO:
        actions.append("release")
    elif status.state is not State.CLOSED or wording.dissent(status):
        actions += ["force_close", "reset"]
    return [wording.SWITCHES[action] for action in actions]
