from argparse import SUPPRESS, Namespace
from typing import Any

from django.core.checks import Tags
from django.core.management.base import BaseCommand, CommandError, CommandParser

from cb_core import ConfigError, StoreError
from cb_core.control_room import cli
from cb_django import breakers


class Command(BaseCommand):
    help = cli.DESCRIPTION
    # Checking the URLs imports the views, and so finds breakers that no worker has called yet.
    # The other checks are left out, so that none of them can keep an operator from a switch.
    requires_system_checks = [Tags.urls]

    def add_arguments(self, parser: CommandParser) -> None:
        for sub in cli.add_commands(parser):
            # People put Django's own options last.
            for option in ("--settings", "--pythonpath"):
                sub.add_argument(option, default=SUPPRESS, help=SUPPRESS)
            for flag in ("--skip-checks", "--no-color", "--traceback"):
                sub.add_argument(flag, action="store_true", default=SUPPRESS, help=SUPPRESS)

    def handle(self, *args: Any, **options: Any) -> None:
        is_terminal = self.stdout.isatty() and not options["no_color"]
        out, err = self.stdout.write, self.stderr.write
        try:
            cli.run(breakers, Namespace(**options), out, err, is_terminal)
        except (ConfigError, StoreError) as error:
            raise CommandError(error) from None
