"""What a command is made of: its declaration, and one run with its arguments and its output."""

import getpass
import io
import shutil
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from cb_core.errors import ConfigError
from cb_core.operator.context import Operator, matching
from cb_core.operator.exports import as_json
from cb_core.util.text import clean_name, hint

if TYPE_CHECKING:
    from rich.text import Text

T = TypeVar("T")
Write = Callable[[str], object]
Row = Sequence["str | Text"]

FORGOTTEN_SECONDS = 86400  # After this long, `doctor` reports a switch or a rule with no end.
_UNWRAPPED = 100_000  # The width of a pipe, where each row is one line.


class AddCommand(Protocol):
    """Declares a command. It takes `names` as argparse's `nargs` says, and `--json`."""

    def __call__(
        self,
        name: str,
        help: str,
        run: Callable[["Invocation"], None],
        names: str | int | None = None,
        *,
        changes: bool = False,  # Then it takes `--reason`.
    ) -> ArgumentParser: ...


@dataclass(frozen=True, slots=True)
class Finding:
    """What one of `doctor`'s checks found."""

    check: str
    name: str  # The breaker's, pattern's, rule's or receiver's. Empty if it is about a store.
    problem: str  # What is wrong, and what to do.


@dataclass(eq=False)
class Invocation:
    operator: Operator
    args: Namespace
    out: Write
    err: Write
    is_terminal: bool

    @property
    def signed(self) -> dict[str, Any]:
        """The `actor` and `reason` of a change."""
        try:
            actor = f"{getpass.getuser()} (command line)"
        except (KeyError, OSError):  # A container's user may have no name.
            actor = "command line"
        return {"actor": actor, "reason": self.args.reason}

    @property
    def patterns(self) -> list[str]:
        """The names that were given, or else all."""
        return self.args.names or ["*"]

    @property
    def has_one_name(self) -> bool:
        return len(self.args.names) == 1 and "*" not in self.args.names[0]

    def show(self, value: T, as_text: Callable[[T], str]) -> None:
        self.out(as_json(value) if self.args.json else as_text(value))

    def confirm(self, text: str, **result: object) -> None:
        self.out(as_json(result, indent=None) if self.args.json else text)

    def warn(self, text: object) -> None:
        self.err(f"Warning: {text}")

    def warn_if_private(self) -> None:
        if not (store := self.operator.worker.store).shared:
            self.warn(f"{store} reaches no other process.")

    def require_matches(self, found: Collection[str], given: Sequence[str] | None = None) -> None:
        """Refuse a name or pattern that fits neither what was found nor a known breaker."""
        for name in self.args.names if given is None else given:
            if not matching([pattern := clean_name(name, pattern=True)], found):
                known = [status.name for status in self.operator.statuses()]
                if not matching([pattern], known):
                    raise ConfigError(f"No breaker matches {pattern!r}.{hint(pattern, known)}")

    def table(self, head: str, cells: Iterable[Row], empty: str = "") -> str:
        """`head` has the titles, between commas. A table without them is indented."""
        from rich.console import Console  # Rich is slow to import, and a switch needs none.
        from rich.table import Table
        from rich.text import Text

        if not (rows := list(cells)):
            return empty
        titles = head.split(",") if head else [""] * len(rows[0])
        width = shutil.get_terminal_size().columns if self.is_terminal else _UNWRAPPED
        # No number or word is split, and the first column, which is typed next, stays whole.
        least = [
            max(len(word) for cell in column for word in ["", *str(cell).split()])
            for column in zip(titles, *rows, strict=True)
        ]
        least[0] = max(len(str(row[0])) for row in [titles, *rows])
        if head and sum(least) + 2 * len(least) + 10 > width:
            return "\n".join(_card(titles, width, row) for row in rows)
        table = Table(box=None, show_header=bool(head), padding=(0, 0, 0, 2), pad_edge=not head)
        for title, narrowest in zip(titles, least, strict=True):
            table.add_column(title, overflow="fold", min_width=min(narrowest, width // 2))
        for row in rows:  # Each cell is a `Text`, so that nobody's words are read as markup.
            table.add_row(*(cell if isinstance(cell, Text) else Text(cell) for cell in row))
        text = io.StringIO()
        Console(file=text, force_terminal=self.is_terminal, width=width, height=100).print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _card(titles: Sequence[str], width: int, row: Row) -> str:
    """A row, for a terminal that is too narrow for the table."""
    pairs = zip(titles[1:], map(str, row[1:]), strict=True)
    facts = " | ".join(f"{title.lower()}: {cell}" for title, cell in pairs if cell != "-")
    lines = textwrap.wrap(facts, max(20, width - 2), break_long_words=False)
    return "\n  ".join([str(row[0]), *lines])
