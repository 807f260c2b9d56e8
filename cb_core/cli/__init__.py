"""The commands behind `breakerboard`, `manage.py breakers` and `flask breakers`."""

import pkgutil
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Mapping, Sequence
from functools import partial

from cb_core.cli.commands import run
from cb_core.cli.parser import DESCRIPTION, add_commands
from cb_core.errors import ConfigError, StoreError
from cb_core.registry import Registry
from cb_core.registry.base import BaseRegistry
from cb_core.stores import Store, open_store
from cb_core.stores.sqlite import SQLiteStore
from cb_core.util.text import quoted, type_and_text

__all__ = ["DESCRIPTION", "add_commands", "main", "run"]

_WHERE = {
    "--store": ("URL", "such as redis://host:6379/0"),
    "--park-store": ("URL", "where calls are parked, if that is another store"),
    "--app": ("MODULE:NAME", "instead of a store: your Registry, with the functions to replay"),
}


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
        breakers = breakers or _named(vars(arguments), parser)
        run(breakers, arguments, print, partial(print, file=sys.stderr), sys.stdout.isatty())
    except (ConfigError, StoreError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


def _named(given: Mapping[str, str], parser: ArgumentParser) -> BaseRegistry:
    if "app" in given:
        if given.keys() & {"store", "park_store"}:
            parser.error("--app has its own stores")
        return _imported(given["app"])
    if given["command"] == "replay":
        parser.error("replay needs your functions: give --app, as in --app shop.mail:breakers")
    store = _existing(given.get("store") or parser.error("--store or --app is required"))
    return Registry(store, park_store=given.get("park_store") and _existing(given["park_store"]))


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
