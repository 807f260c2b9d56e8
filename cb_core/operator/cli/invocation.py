"""One run of a command: its arguments, its output and the breakers that it acts on."""

import getpass
from argparse import Namespace
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from cb_core.errors import ConfigError
from cb_core.operator.exports import as_json
from cb_core.operator.overview import OperatorControl
from cb_core.operator.statuses import matching
from cb_core.util.text import clean_name, hint

if TYPE_CHECKING:
    from cb_core.operator.cli.tables import Tables

T = TypeVar("T")
Write = Callable[[str], object]


class Invocation:
    def __init__(
        self, control: OperatorControl, args: Namespace, out: Write, err: Write, is_terminal: bool
    ) -> None:
        self.control, self.args = control, args
        self.out, self.err, self._is_terminal = out, err, is_terminal

    @cached_property
    def tables(self) -> "Tables":
        from cb_core.operator.cli.tables import (
            Tables,  # Rich is slow to import, and a switch needs none.
        )

        return Tables(self._is_terminal)

    @property
    def signed(self) -> dict[str, Any]:
        """The `actor` and `reason` of a change."""
        try:
            actor = f"{getpass.getuser()} (command line)"
        except (KeyError, OSError):  # A container's user may have no name.
            actor = "command line"
        return {"actor": actor, "reason": self.args.reason}

    @property
    def has_one_name(self) -> bool:
        return len(self.args.names) == 1 and "*" not in self.args.names[0]

    def show(self, value: T, as_text: Callable[[T], str]) -> None:
        self.out(as_json(value) if self.args.json else as_text(value))

    def confirm(self, text: str, **result: object) -> None:
        self.out(as_json(result, indent=None) if self.args.json else text)

    def require_matches(self, patterns: Sequence[str], found: Collection[str]) -> None:
        """Refuse a name or pattern that fits neither what was found nor a known breaker."""
        for pattern in (clean_name(name, pattern=True) for name in patterns):
            if not matching([pattern], found):
                known = [status.name for status in self.control.statuses()]
                if not matching([pattern], known):
                    raise ConfigError(f"No breaker matches {pattern!r}.{hint(pattern, known)}")

    def warn_if_unknown(self) -> None:
        """Like `require_matches`, for a command that succeeds all the same."""
        try:
            self.require_matches(self.args.names, [])
        except ConfigError as error:
            self.err(f"Warning: {error}")

    def warn_if_private(self) -> None:
        if not (store := self.control.worker.store).shared:
            self.err(f"Warning: {store} reaches no other process.")
