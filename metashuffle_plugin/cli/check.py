"""`metashuffle check`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer
from typer import Argument, Option

from metashuffle_plugin.bench import report
from metashuffle_plugin.cli.terminal import AsJson, print_json, printing
from metashuffle_plugin.models import config, hub
from metashuffle_plugin.plain_text import printable


def check(
    model: Annotated[str, Argument(help="A hub name, a folder or a config.json.")],
    tp: Annotated[int, Option(help="The tensor-parallel size.")] = 1,
    ep: Annotated[int, Option(help="How many of those ranks hold different experts.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Say whether a model is served, and on a GPU time it. Exits with 1 if not."""
    with redirect_stdout(sys.stderr):
        experts = config.read(hub.locate(model), tp, ep)

        from metashuffle_plugin.bench.check import check

        verdict = check(experts)
    with printing():
        if as_json:
            print_json(verdict)
        else:
            print(*map(printable, [verdict.summary, *verdict.notes]), sep="\n")
            if verdict.results is not None:
                report.show_errors_and_times(verdict.results)
    raise typer.Exit(not verdict.served)
