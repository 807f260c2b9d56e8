"""The features, each in a folder of its own. The core knows them only through this list."""

from importlib import import_module

from cb_core.worker.wiring import Feature

# The modules whose `FEATURE` is a part of each worker, in the order in which their hooks run.
MODULES = [
    "cb_core.features.adaptive",
    "cb_core.features.shedding",
    "cb_core.features.components",
    "cb_core.features.parking",
    "cb_core.features.history",
    "cb_core.features.incidents",
]


def worker_parts() -> list[type[Feature]]:
    return [import_module(name).FEATURE for name in MODULES]
