"""The one way to see and change breakers from outside. Every change is audited."""

from typing import Protocol

from cb_core.features.components.operations import Components
from cb_core.features.history.suggest import Suggestions
from cb_core.features.incidents.operations import Incidents
from cb_core.features.parking.operations import ParkedCalls
from cb_core.features.rehearsals import Rehearsals
from cb_core.features.shedding.operations import Shedding


class Control(Rehearsals, Shedding, ParkedCalls, Components, Suggestions, Incidents):
    """Each method waits for the store, and raises `StoreError` if it does not answer."""


class HasControl(Protocol):
    """A `Registry`, Django's `breakers` or the Flask extension."""

    @property
    def control(self) -> Control: ...
