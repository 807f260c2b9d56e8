"""Keep the `OUTGOING` setting in force."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from django.apps import apps

from cb_core import ConfigError, Registry
from cb_core.registry.base import BaseRegistry
from cb_core.util.logs import log
from cb_django import conf

if TYPE_CHECKING:
    from cb_core.outgoing.patterns import Outgoing

_in_force = ExitStack()


def read(breakers: BaseRegistry) -> "Outgoing | None":
    if (given := conf.read().get("outgoing")) is None:
        return None
    from cb_core.outgoing.patterns import Outgoing

    return Outgoing(breakers, given)


def declare(registry: Registry) -> None:
    """Declared there and not on the project's breakers, its options end when the settings do."""
    if outgoing := read(registry):
        outgoing.declare(registry)


def apply(breakers: BaseRegistry) -> None:
    _in_force.close()
    try:
        if not apps.ready:
            conf.refuse_misnamed()
        outgoing = read(breakers)
    except ConfigError as error:
        # A server or a script runs no system checks, so it must not start. A management command
        # goes on to report every mistake, as does a test that has overridden the settings.
        if not (apps.ready or _is_management_command()):
            raise
        log.error("The breakers' settings are wrong, so OUTGOING protects nothing. %s", error)
        return
    if outgoing:
        from cb_core.outgoing.hooks import Instrumented

        _in_force.enter_context(Instrumented(outgoing))


def _is_management_command() -> bool:
    program = Path(sys.argv[0])
    return program.stem in ("manage", "django-admin") or program.match("django/__main__.py")
