"""The commands behind `breakerboard`, `manage.py breakers` and `flask breakers`."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from cb_core.cli.commands import run
from cb_core.cli.parser import DESCRIPTION, add_commands
from cb_core.errors import ConfigError, StoreError
from cb_core.home import Home
from cb_core.registry import Registry
from cb_core.stores import SQLiteStore, Store, open_store

__all__ = ["DESCRIPTION", "add_commands", "main", "run"]


def main(
    argv: Sequence[str] | None = None, breakers: Home | None = None, prog: str = "breakerboard"
) -> int:
    """Run a command line, on `breakers` or else on the store that `--store` names."""
    parser = ArgumentParser(prog=prog, description=DESCRIPTION)
    parsers = add_commands(parser)
    if breakers is None:
        parser.add_argument("--store", metavar="URL", help="such as redis://host:6379/0")
        for sub in parsers:
            sub.add_argument("--store", metavar="URL", dest="late_store", help="as above")
    arguments = parser.parse_args(argv)
    try:
        if breakers is None:
            store = arguments.late_store or arguments.store
            breakers = Registry(_existing(store or parser.error("--store is required")))
        run(
            breakers,
            arguments,
            print,
            lambda line: print(line, file=sys.stderr),
            sys.stdout.isatty(),
        )
    except (ConfigError, StoreError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


def _existing(url: str) -> Store:
    """Refuse a mistyped path, where a switch would succeed in a new file that no worker reads."""
    store = open_store(url)
    if isinstance(store, SQLiteStore) and not store._exists():
        raise ConfigError(f"There is no file for {store}. Give the path that the workers use.")
    return store
