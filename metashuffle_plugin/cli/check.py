"""`metashuffle check`."""

import sys
from contextlib import redirect_stdout
from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from metashuffle_plugin.bench import report
from metashuffle_plugin.cli.terminal import AsJson, print_json, printing
from metashuffle_plugin.hosts.engines import SGLANG, VLLM, installed
from metashuffle_plugin.models import hub
from metashuffle_plugin.models.deployment import Deployment
from metashuffle_plugin.plain_text import printable


class EngineName(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


def check(
    model: Annotated[str, Argument(help="A hub name, a folder or a config.json.")],
    tp: Annotated[int, Option(help="The tensor-parallel size.")] = 1,
    ep: Annotated[int, Option(help="How many ranks hold different experts.")] = 1,
    as_json: AsJson = False,
    engine: Annotated[
        EngineName | None,
        Option(case_sensitive=False, show_default="sglang if it alone is installed, else vllm"),
    ] = None,
    all2all: Annotated[
        str | None, Option(help="vLLM's --all2all-backend, or SGLang's --moe-a2a-backend.")
    ] = None,
    lora: Annotated[bool, Option("--lora", help="With the engine's --enable-lora.")] = False,
) -> None:
    """Say whether a model is served, and on a GPU time it. Exits with 1 if not, or if unsure."""
    sglang = (
        engine == EngineName.SGLANG if engine else installed("sglang") and not installed("vllm")
    )
    with redirect_stdout(sys.stderr):
        path = hub.locate(model)

        from metashuffle_plugin.bench.check import check

        verdict = check(path, Deployment(SGLANG if sglang else VLLM, tp, ep, all2all, lora))
    with printing():
        if as_json:
            print_json(verdict)
        else:
            print(*map(printable, [verdict.summary, *verdict.notes]), sep="\n")
            if verdict.results is not None:
                report.show_errors_and_times(verdict.results)
    raise typer.Exit(not verdict.served)
