"""The commands behind `breakerboard`, `manage.py breakers` and `flask breakers`."""

import pkgutil
import re
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NoReturn

from cb_core.errors import ConfigError, StoreError
from cb_core.features.incidents.commands import add_incident_commands
from cb_core.operator import wording
from cb_core.operator.cli.commands import run
from cb_core.registry import Registry
from cb_core.registry.base import BaseRegistry
from cb_core.stores import Store, open_store
from cb_core.stores.sqlite import SQLiteStore
from cb_core.util.text import hint, quoted, type_and_text

# The commands' names, options and help.

DESCRIPTION = "See and switch circuit breakers. A change reaches every worker within a second."
_NAME_HELP = "a breaker's name, or a pattern with * such as 'webhooks/*'"


def add_commands(parser: ArgumentParser) -> list[ArgumentParser]:
    """Add the commands to `parser`, and return their own parsers."""
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, names: str | int | None, *, changes: bool) -> ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        if names:
            sub.add_argument("names", nargs=names, metavar="NAME", help=_NAME_HELP)
        if changes:
            sub.add_argument("--reason", default="", help="why, for the history")
        sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    sub = command("list", "List breakers, worst first.", "*", changes=False)
    sub.add_argument("--watch", action="store_true", help="keep it up to date, until Ctrl-C")
    command("show", "Show a breaker's state, workers and policy.", "+", changes=False)
    for action, switch in wording.SWITCHES.items():
        sub = command(action.replace("_", "-"), switch.effect, "+", changes=True)
        if switch.timed:
            sub.add_argument("--duration", help="such as 90s, 15m or 2h; otherwise until released")
    sub = command("tune", "Set policy fields over code and settings.", 1, changes=True)
    sub.add_argument("fields", nargs="+", metavar="FIELD=VALUE", help="such as failure_rate=25%%")
    sub = command("untune", "Give fields back to code and settings.", 1, changes=True)
    sub.add_argument("fields", nargs="*", metavar="FIELD", help="all of them if none is named")
    command("remove", "Drop a breaker's mode and tuning, and unlist it.", "+", changes=True)
    sub = command("history", "Show switches and transitions, newest first.", "*", changes=False)
    sub.add_argument("--limit", default="50", help="how many entries (default 50)")
    sub.add_argument("--operators", action="store_true", help="leave out transitions")

    sub = command("shed", "Refuse a share of calls, by a new rule.", None, changes=True)
    sub.add_argument("share", metavar="SHARE", help="such as 40%%")
    _add_terms(sub)
    sub.add_argument("--preview", action="store_true", help="only show what it would hit")
    sub = command("reshed", "Change a running rule.", None, changes=True)
    sub.add_argument("id", metavar="RULE")
    sub.add_argument("--share", help="such as 40%%")
    _add_terms(sub)
    command("unshed", "End a rule.", None, changes=True).add_argument("id", metavar="RULE")
    command("rules", "List the rules in force.", None, changes=False)

    command("failures", "Show failures by type and place.", "*", changes=False)
    sub = command("report", "Show availability and error budgets.", "*", changes=False)
    sub.add_argument("--period", default="30d", help="such as 1h, 1d or 7d (default 30d)")
    sub.add_argument("--until", help="its end, such as 2030-01-31T14:00 in UTC; otherwise now")
    sub.add_argument("--csv", action="store_true", help="print CSV")
    add_incident_commands(command)
    sub = command("inject", "Rehearse a fault in a share of the calls.", "+", changes=True)
    sub.add_argument("--error", help="an HTTP status, or a name such as TimeoutError")
    sub.add_argument("--latency", help="a delay before the call, such as 2s")
    sub.add_argument("--share", default="100%", help="of the calls (default 100%%)")
    sub.add_argument("--duration", required=True, help="such as 90s or 15m")
    command("uninject", "End a rehearsal.", "+", changes=True)
    command("suggest", "Propose thresholds from the history, with reasons.", "*", changes=False)
    command("export", "Print the operators' tuning as settings to commit.", "*", changes=False)
    command("doctor", "Report what is wrong with the set-up; exit 1 if so.", None, changes=False)
    _add_recovery(command)
    _hint_at_commands(parser, commands.choices)
    return list(commands.choices.values())


def _hint_at_commands(parser: ArgumentParser, commands: Collection[str]) -> None:
    """Answer a mistyped command with the nearest one. The parser may be a framework's own."""
    fail = parser.error

    def error(message: str) -> NoReturn:
        typed = re.search(r"COMMAND: invalid choice: '?([^' ]+)", message)
        if typed and (nearest := hint(typed[1].casefold(), commands)):
            message = f"there is no command {typed[1]!r}.{nearest}"
        fail(message)

    parser.error = error  # type: ignore[method-assign]


def _add_recovery(command: Callable[..., ArgumentParser]) -> None:
    def about_calls(name: str, text: str, names: str) -> ArgumentParser:
        sub = command(name, text, names, changes=name != "parked")
        sub.add_argument(
            "--id", action="append", dest="ids", help="only this call; may be repeated"
        )
        return sub

    states = "waiting, flagged, dead or all"
    sub = about_calls("parked", "Show the backlog, and parked calls in their order.", "*")
    sub.add_argument("--state", help=states)
    sub.add_argument("--limit", default="50", help="how many calls (default 50)")
    sub.add_argument("--arguments", action="store_true", help="show their arguments too")
    sub.add_argument("--backlog", action="store_true", help="only the totals")
    sub = about_calls("replay", "Deliver parked calls.", "*")
    sub.add_argument("--watch", action="store_true", help="keep doing so, until Ctrl-C or SIGTERM")
    sub.add_argument("--rate", default="100", help="calls a second, or off (default 100)")
    sub.add_argument("--limit", help="stop after this many calls")
    sub.add_argument("--duration", help="stop after this long, such as 50s")
    about_calls("requeue", "Give dead and flagged calls a fresh start.", "*")
    sub = about_calls("discard", "Delete parked calls for good.", "*")
    sub.add_argument("--state", help=states)

    command("components", "Show supervised components in every worker.", "*", changes=False)
    command("restart", "Have every worker rebuild a component.", "+", changes=True)
    command("stop", "Have every worker stop a component, until restart.", "+", changes=True)


def _add_terms(sub: ArgumentParser) -> None:
    for option, text in {
        "--breakers": "names or patterns; all by default",
        "--services": "the calling services; all by default",
        "--priorities": "of low, normal and critical; low and normal by default",
    }.items():
        sub.add_argument(option, action="append", help=f"{text}. Put commas between several.")
    sub.add_argument("--slower-than", help="only breakers whose median latency is above this")
    sub.add_argument("--duration", help="such as 90s, 15m or 2h; otherwise until it is ended")


# The commands behind `breakerboard`, `manage.py breakers` and `flask breakers`.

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
