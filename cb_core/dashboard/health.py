"""How the overview and its map label a breaker, and which breakers they count as broken."""

from typing import NamedTuple

from cb_core.circuit.machine import State
from cb_core.control import wording
from cb_core.fleet.records import Mode
from cb_core.runtime.status import Status


class Health(NamedTuple):
    label: str
    colour: State  # That of a circuit in this state.

    @property
    def is_broken(self) -> bool:
        return self.colour is not State.CLOSED

    @classmethod
    def of_state(cls, state: State) -> "Health":
        return cls(wording.STATES[state], state)

    @classmethod
    def of(cls, status: Status) -> "Health":
        if wording.is_limited(status):
            share = wording.percent(status.admitted, 0)
            if status.mode is Mode.SHADOW:
                return cls(f"Would limit to {share}", State.HALF_OPEN)
            return cls(f"Limited to {share}", State.HALF_OPEN if status.admitted else State.OPEN)
        if status.state is State.CLOSED and wording.dissent(status):
            return cls("Partly open", State.HALF_OPEN)
        return cls.of_state(status.state)
