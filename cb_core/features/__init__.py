"""The features, each in a folder of its own. The core knows them only through this list."""

from importlib import import_module
from types import ModuleType

from cb_core.worker.wiring import Feature

# The modules whose `FEATURE` is a part of each worker, in the order in which their hooks run.
MODULES = [
    "cb_core.features.adaptive",
    "cb_core.features.quotas",
    "cb_core.features.shedding",
    "cb_core.features.components",
    "cb_core.features.parking",
    "cb_core.features.history",
    "cb_core.features.incidents",
]
# The folders that have a `control_room` module, in the order of their tabs. Such a module has
# `add_commands`, and may have `TABS` for the dashboard and `CHECKS` for `doctor`.
IN_CONTROL_ROOM = [
    "incidents",
    "exposure",
    "shedding",
    "parking",
    "components",
    "history",
    "rehearsals",
]


def control_room_parts() -> dict[str, ModuleType]:
    return {name: import_module(f"{__name__}.{name}.control_room") for name in IN_CONTROL_ROOM}


def worker_parts() -> list[type[Feature]]:
    return [import_module(name).FEATURE for name in MODULES]
