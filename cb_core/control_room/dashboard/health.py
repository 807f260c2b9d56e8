"""The label and the colour that a breaker has on the pages."""

from typing import NamedTuple

from cb_core.circuit.machine import State
from cb_core.fleet.settings import Mode
from cb_core.operator import wording
from cb_core.worker.status import Status


class Health(NamedTuple):
    """How the pages label a breaker, and whether they count it as broken."""

    label: str
    colour: State  # That of a circuit in this state.
    is_intended: bool = False  # A rule or its rate_limit refuses calls, and nothing else is wrong.

    @property
    def is_broken(self) -> bool:
        return self.colour is not State.CLOSED and not self.is_intended

    @classmethod
    def of_state(cls, state: State) -> "Health":
        return cls(wording.STATES[state], state)

    @classmethod
    def of(cls, status: Status) -> "Health":
        if status.overdue and status.state is State.CLOSED:
            return cls("Stuck calls", State.HALF_OPEN)
        if wording.is_limited(status):
            verb = "Would limit" if status.mode is Mode.SHADOW else "Limited"
            label = f"{verb} to {wording.percent(status.admitted, 0)}"
            if not status.admitted and status.mode is not Mode.SHADOW:
                return cls(label, State.OPEN)
            is_intended = status.only_rules_limit and not wording.dissent(status)
            return cls(label, State.HALF_OPEN, is_intended)
        if status.state is State.CLOSED and wording.dissent(status):
            return cls("Partly open", State.HALF_OPEN)
        if status.state is State.CLOSED and status.is_throttled:
            return cls("Throttled", State.HALF_OPEN)
        if status.state is State.CLOSED and status.rate_limit_rejections:
            return cls("At its quota", State.HALF_OPEN, is_intended=True)
        return cls.of_state(status.state)
