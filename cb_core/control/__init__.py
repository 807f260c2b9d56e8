"""The one way to see and change breakers from outside. Every change is audited."""

from typing import Protocol

from cb_core.control.components import Components
from cb_core.control.incidents import Incidents
from cb_core.control.parking import Parking
from cb_core.control.rehearsals import Rehearsals
from cb_core.control.shedding import Shedding
from cb_core.control.suggest import Suggestions


class Control(Rehearsals, Shedding, Parking, Components, Suggestions, Incidents):
    """Each method waits for the store, and raises `StoreError` if it does not answer."""


class HasControl(Protocol):
    """A `Registry`, Django's `breakers` or the Flask extension."""

    @property
    def control(self) -> Control: ...
