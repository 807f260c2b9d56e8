"""The one way to see and change breakers from code. Every change is audited."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from cb_core.features import rehearsals
from cb_core.features.catalog import Catalog
from cb_core.features.components import operations as supervision
from cb_core.features.exposure.operations import exposure
from cb_core.features.history import operations as reports
from cb_core.features.history.suggest import suggest
from cb_core.features.incidents import operations as alerts
from cb_core.features.parking import operations as parking
from cb_core.features.shedding import operations as shedding
from cb_core.operator import journal, switches
from cb_core.operator.context import Operator
from cb_core.worker.wiring import Worker

P = ParamSpec("P")
T = TypeVar("T")


def _method(
    operation: Callable[Concatenate[Operator, P], T],
) -> Callable[Concatenate["Control", P], T]:
    """Make a method of an operation, with its signature and docstring."""

    @wraps(operation)
    def method(self: "Control", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return operation(Operator(self._find(), self._catalog), *args, **kwargs)

    return method


class Control:
    """Each method waits for the store, and raises `StoreError` if it does not answer."""

    def __init__(self, find: Callable[[], Worker], catalog: Catalog) -> None:
        self._find = find
        self._catalog = catalog

    statuses = _method(Operator.statuses)
    status = _method(Operator.status)

    force_open = _method(switches.force_open)
    force_close = _method(switches.force_close)
    shadow = _method(switches.shadow)
    release = _method(switches.release)
    reset = _method(switches.reset)
    tune = _method(switches.tune)
    untune = _method(switches.untune)
    add = _method(switches.add)
    remove = _method(switches.remove)
    _restore = _method(switches.restore)

    report = _method(reports.report)
    failures = _method(reports.failures)
    suggest = _method(suggest)
    exposure = _method(exposure)
    history = _method(journal.history)

    send_test_notification = _method(alerts.send_test_notification)
    incidents = _method(alerts.incidents)

    shed = _method(shedding.shed)
    reshed = _method(shedding.reshed)
    unshed = _method(shedding.unshed)
    rules = _method(shedding.rules)

    backlog = _method(parking.backlog)
    parked = _method(parking.parked)
    replay = _method(parking.replay)
    requeue = _method(parking.requeue)
    discard = _method(parking.discard)

    restart = _method(supervision.restart)
    stop = _method(supervision.stop)
    components = _method(supervision.components)

    inject = _method(rehearsals.inject)
    uninject = _method(rehearsals.uninject)
