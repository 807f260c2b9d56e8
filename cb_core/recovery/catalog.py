"""The functions and components that a program has declared, by the names that a store knows."""

from collections import ChainMap

from cb_core.errors import ConfigError
from cb_core.recovery.component import Component
from cb_core.recovery.parkable import Parkable


class Catalog:
    def __init__(self) -> None:
        self.functions: ChainMap[tuple[str, str], Parkable] = ChainMap()  # By breaker and name.
        self.components: ChainMap[str, Component[object]] = ChainMap()

    def include(self, other: "Catalog") -> None:
        self.functions.maps.append(other.functions)
        self.components.maps.append(other.components)

    def add_function(self, new: Parkable) -> None:
        if old := self.functions.get((new.breaker.name, new.name)):
            new.take_over(old)
        self.functions[new.breaker.name, new.name] = new

    def add_component(self, new: Component[object]) -> None:
        old = self.components.get(new.name)
        if old and old._plan.place != new._plan.place:
            raise ConfigError(
                f"Component {new.name!r} is declared at {old._plan.place} and at {new._plan.place}."
            )
        self.components[new.name] = new
