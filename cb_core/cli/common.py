"""What all the commands use."""

import getpass
from collections.abc import Callable, Sequence
from typing import Protocol

from cb_core.control import Control
from cb_core.errors import ConfigError
from cb_core.registry.base import BaseRegistry
from cb_core.util.text import clean_name, hint, matches

Write = Callable[[str], object]


class Named(Protocol):
    @property
    def name(self) -> str: ...


def require_matches(control: Control, names: Sequence[str], found: Sequence[Named]) -> None:
    """Refuse a name or pattern that fits neither what was found nor a known breaker."""
    for pattern in (clean_name(name, pattern=True) for name in names):
        if not any(matches(pattern, each.name) for each in found):
            known = [status.name for status in control.statuses()]
            if not any(matches(pattern, name) for name in known):
                raise ConfigError(f"No breaker matches {pattern!r}.{hint(pattern, known)}")


def warn_if_private(breakers: BaseRegistry, err: Write) -> None:
    if not (store := breakers._worker().store).shared:
        err(f"Warning: {store} reaches no other process.")


def actor() -> str:
    try:
        return f"{getpass.getuser()} (command line)"
    except (KeyError, OSError):  # A container's user may have no name.
        return "command line"
