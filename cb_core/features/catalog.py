"""What a program has declared to the features. It outlives a registry's workers."""

from collections import ChainMap

from cb_core.errors import ConfigError
from cb_core.features.components import Component
from cb_core.features.parking.functions import Functions


class Catalog:
    def __init__(self) -> None:
        self.functions = Functions()
        self.components: ChainMap[str, Component[object]] = ChainMap()

    def include(self, other: "Catalog") -> None:
        self.functions.maps.append(other.functions)
        self.components.maps.append(other.components)

    def add_component(self, new: Component[object]) -> None:
        old = self.components.get(new.name)
        if old and old._plan.place != new._plan.place:
            raise ConfigError(
                f"Component {new.name!r} is declared at {old._plan.place} and at {new._plan.place}."
            )
        self.components[new.name] = new
