"""How the overview and its map label a breaker, and which breakers they count as broken."""

from typing import NamedTuple

from cb_core.circuit.machine import State
from cb_core.control import wording
from cb_core.fleet.records import Mode
from cb_core.runtime.status import Status


class Health(NamedTuple):
    label: str
    colour: State  # That of a circuit in this state.
    is_intended: bool = False  # A rule sheds some of its calls, and nothing else is wrong.

    @property
    def is_broken(self) -> bool:
        return self.colour is not State.CLOSED and not self.is_intended

    @classmethod
    def of_state(cls, state: State) -> "Health":
        return cls(wording.STATES[state], state)

    @classmethod
    def of(cls, status: Status) -> "Health":
        if wording.is_limited(status):
            verb = "Would limit" if status.mode is Mode.SHADOW else "Limited"
            label = f"{verb} to {wording.percent(status.admitted, 0)}"
            if not status.admitted and status.mode is not Mode.SHADOW:
                return cls(label, State.OPEN)
            is_intended = status.only_rules_limit and not wording.dissent(status)
            return cls(label, State.HALF_OPEN, is_intended)
        if status.state is State.CLOSED and wording.dissent(status):
            return cls("Partly open", State.HALF_OPEN)
        return cls.of_state(status.state)
