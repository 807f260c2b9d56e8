"""The command line behind `breakerboard`, `manage.py breakers` and `flask breakers`."""

import pkgutil
import re
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NoReturn

from cb_core.control_room.cli import commands
from cb_core.control_room.cli.doctor import doctor
from cb_core.errors import ConfigError, StoreError
from cb_core.features import control_room_parts
from cb_core.operator.context import Operator
from cb_core.operator.invocation import Invocation, Write
from cb_core.registry import Registry
from cb_core.registry.base import BaseRegistry
from cb_core.stores import Store, open_store
from cb_core.stores.sqlite import SQLiteStore
from cb_core.util.text import hint, quoted, type_and_text

__all__ = ["DESCRIPTION", "add_commands", "main", "run"]

DESCRIPTION = "See and switch circuit breakers. A change reaches every worker within a second."
_NAME_HELP = "a breaker's name, or a pattern with * such as 'webhooks/*'"
_WHERE = {
    "--store": ("URL", "such as redis://host:6379/0"),
    "--park-store": ("URL", "where calls are parked, if that is another store"),
    "--app": ("MODULE:NAME", "instead of a store: your Registry, with the functions to replay"),
}


def add_commands(parser: ArgumentParser) -> list[ArgumentParser]:
    """Add the commands to `parser`, and return their own parsers."""
    parsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(
        name: str,
        help: str,
        run: Callable[[Invocation], None],
        names: str | int | None = None,
        *,
        changes: bool = False,
    ) -> ArgumentParser:
        sub = parsers.add_parser(name, help=help, description=help)
        sub.set_defaults(run=run)
        if names:
            sub.add_argument("names", nargs=names, metavar="NAME", help=_NAME_HELP)
        if changes:
            sub.add_argument("--reason", default="", help="why, for the history")
        sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    for part in (commands, *control_room_parts().values()):
        part.add_commands(add)
    add("doctor", "Report what is wrong with the set-up; exit 1 if so.", doctor)
    _hint_at_commands(parser, parsers.choices)
    return list(parsers.choices.values())


def _hint_at_commands(parser: ArgumentParser, commands: Collection[str]) -> None:
    """Answer a mistyped command with the nearest one. The parser may be a framework's own."""
    fail = parser.error

    def error(message: str) -> NoReturn:
        typed = re.search(r"COMMAND: invalid choice: '?([^' ]+)", message)
        if typed and (nearest := hint(typed[1].casefold(), commands)):
            message = f"there is no command {typed[1]!r}.{nearest}"
        fail(message)

    parser.error = error  # type: ignore[method-assign]


def run(breakers: BaseRegistry, args: Namespace, out: Write, err: Write, is_terminal: bool) -> None:
    """Carry out a command. It raises `ConfigError` or `StoreError` with a message for the user."""
    args.run(Invocation(Operator.of(breakers), args, out, err, is_terminal))


def main(
    argv: Sequence[str] | None = None,
    breakers: BaseRegistry | None = None,
    prog: str = "breakerboard",
) -> int:
    """Run a command line, on `breakers` or else on what `--store` or `--app` names."""
    parser = ArgumentParser(prog=prog, description=DESCRIPTION)
    parsers = add_commands(parser)
    if breakers is None:
        for each in (parser, *parsers):
            for option, (metavar, text) in _WHERE.items():
                each.add_argument(option, metavar=metavar, help=text, default=SUPPRESS)
    arguments = parser.parse_args(argv)
    try:
        with nullcontext(breakers) if breakers else _named(vars(arguments), parser) as named:
            run(named, arguments, print, partial(print, file=sys.stderr), sys.stdout.isatty())
    except (ConfigError, StoreError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


@contextmanager
def _named(given: Mapping[str, str], parser: ArgumentParser) -> Iterator[BaseRegistry]:
    if "app" in given:
        if given.keys() & {"store", "park_store"}:
            parser.error("--app has its own stores")
        yield _imported(given["app"])
        return
    if given["command"] == "replay":
        parser.error("replay needs your functions: give --app, as in --app shop.mail:breakers")
    store = _existing(given.get("store") or parser.error("--store or --app is required"))
    made = Registry(store, park_store=given.get("park_store") and _existing(given["park_store"]))
    try:
        yield made
    finally:
        made._worker().retire()


def _imported(path: str) -> BaseRegistry:
    sys.path.insert(0, "")
    try:
        found = pkgutil.resolve_name(path.strip() + ("" if ":" in path else ":breakers"))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot import {quoted(path)}: {type_and_text(error)}") from None
    if not isinstance(found, BaseRegistry):
        raise ConfigError(f"Invalid --app: {quoted(path)} is not a Registry.")
    return found


def _existing(url: str) -> Store:
    """Refuse a mistyped path, where a switch would succeed in a new file that no worker reads."""
    store = open_store(url)
    if isinstance(store, SQLiteStore) and not store.exists():
        raise ConfigError(f"There is no file for {store}. Give the path that the workers use.")
    return store
