"""`flask breakers`, which passes its arguments to the shared commands."""

import click
from flask import current_app
from flask.cli import with_appcontext

from cb_core import ConfigError, Registry
from cb_core.operator import cli
from cb_flask import config


def command_for(registry: Registry) -> click.Command:
    @click.command(
        "breakers",
        help=cli.DESCRIPTION,
        add_help_option=False,
        context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
    )
    @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
    @click.pass_context
    @with_appcontext
    def breakers(context: click.Context, arguments: tuple[str, ...]) -> None:
        try:
            config.refuse_late_changes(current_app)
        except ConfigError as error:  # Or a switch could go to another store than was meant.
            raise click.ClickException(str(error)) from None
        context.exit(cli.main(arguments, registry, prog="flask breakers"))

    return breakers
