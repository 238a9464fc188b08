"""The `metashuffle` command. Each subcommand imports what it needs, so that help is quick."""

import typer

from metashuffle_plugin.cli import bench, check, doctor
from metashuffle_plugin.cli.terminal import Commands

app = typer.Typer(
    cls=Commands,
    help="MetaShuffle, a fast mixture-of-experts layer for LLM serving.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (doctor.doctor, check.check, bench.bench):
    app.command()(command)
