"""`flask breakers`, which passes its arguments to the shared commands."""

import click

from cb_core import Registry, cli


def command_for(registry: Registry) -> click.Command:
    @click.command(
        "breakers",
        help=cli.DESCRIPTION,
        add_help_option=False,
        context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
    )
    @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
    @click.pass_context
    def breakers(context: click.Context, arguments: tuple[str, ...]) -> None:
        context.exit(cli.main(arguments, registry, prog="flask breakers"))

    return breakers
