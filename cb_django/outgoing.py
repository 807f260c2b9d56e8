"""Keep the `OUTGOING` setting in force."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from cb_core import ConfigError, Registry
from cb_core.registry.base import BaseRegistry
from cb_core.util.logs import log
from cb_django import conf

if TYPE_CHECKING:
    from cb_core.clients.outgoing import Outgoing

_in_force = ExitStack()


def read(breakers: BaseRegistry) -> "Outgoing | None":
    if (given := conf.read().get("outgoing")) is None:
        return None
    from cb_core.clients.outgoing import Outgoing

    return Outgoing(breakers, given)


def declare(registry: Registry) -> None:
    """Declared there and not on the project's breakers, its options end when the settings do."""
    if outgoing := read(registry):
        outgoing.declare(registry)


def apply(breakers: BaseRegistry) -> None:
    _in_force.close()
    try:
        outgoing = read(breakers)
    except ConfigError as error:  # Raising would keep the system check from reporting it.
        log.error("Outgoing requests are not protected. %s", error)
        return
    if outgoing:
        from cb_core.clients.instrument import Instrumented

        _in_force.enter_context(Instrumented(outgoing))
