"""The `metashuffle` command. It loads torch only once there is something to measure."""

import math
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

if _missing := [name for name in ("typer", "rich", "matplotlib") if find_spec(name) is None]:
    sys.exit(f"error: {', '.join(_missing)} not found; run pip install 'metashuffle[bench]'")

import typer
from typer import Argument, Option

from metashuffle_plugin.bench import report, selection
from metashuffle_plugin.bench.cases import PRECISIONS, PRESETS, BenchError, positive_integers
from metashuffle_plugin.bench.results import Results

_TOKENS = "1,8,128,2048,16384"
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """MetaShuffle, a fast mixture-of-experts layer for LLM serving."""


@app.command()
def bench(
    presets: Annotated[
        list[str] | None,
        Argument(help=f"Names or their beginnings; by default all of {', '.join(PRESETS)}."),
    ] = None,
    config: Annotated[Path | None, Option(help="A model's config.json, or its folder.")] = None,
    tp: Annotated[int | None, Option(help="The tensor-parallel size for --config.")] = None,
    shape: Annotated[
        str | None, Option(metavar="E,K,D,F", help="Experts, top-k, hidden size, expert width.")
    ] = None,
    precision: Annotated[
        str | None, Option(help=f"For --shape or --config: {', '.join(PRECISIONS)}.")
    ] = None,
    tokens: Annotated[str | None, Option(help="Token counts.", show_default=_TOKENS)] = None,
    skew: Annotated[float | None, Option(help="0 routes evenly, and 1 by Zipf's law.")] = None,
    peers: Annotated[
        str | None,
        Option(
            help="Any of vllm-triton, vllm-tma, vllm-cutlass, fbgemm, grouped-mm, padding and "
            "slicing, with commas; metashuffle for us alone.",
            show_default="all that are installed",
        ),
    ] = None,
    suite: Annotated[
        str | None, Option(help="layer, or meta for the figures that Meta published.")
    ] = None,
    cpu: Annotated[bool, Option("--cpu", help="Run eagerly on the CPU, to try it out.")] = False,
    json: Annotated[
        Path | None, Option(help="Where to save the results.", show_default="bench-SUITE.json")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="Where to save the plot.", show_default="beside a new JSON")
    ] = None,
    load: Annotated[Path | None, Option(help="Show saved results; needs no GPU.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print tables in Markdown.")] = False,
) -> None:
    """Check and time the layer beside its peers. Exits with 1 if ours is wrong or fails."""
    layer_options: dict[str, object]
    layer_options = {"presets": presets or None, "--config": config, "--tp": tp, "--shape": shape}
    layer_options |= {"--precision": precision, "--tokens": tokens, "--skew": skew}
    layer_options |= {"--peers": peers, "--cpu": cpu or None}
    try:
        if plot is not None and plot.suffix not in _PLOT_SUFFIXES:
            raise BenchError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}, got {plot.name!r}")
        if load is not None:
            _refuse("--load", layer_options | {"--suite": suite, "--json": json})
            results = Results.load(load)
            _make_room(plot)
        else:
            json = json or Path(f"bench-{suite or 'layer'}.json")
            if suite == "meta":
                _refuse("--suite meta", layer_options)
            elif suite not in (None, "layer"):
                raise BenchError(f"unknown suite {suite!r}; use layer or meta")
            cases, notes = selection.select(presets or None, config, tp, shape, precision)
            counts = positive_integers("--tokens", _TOKENS if tokens is None else tokens)
            if skew is not None and not 0 <= skew < math.inf:
                raise BenchError(f"--skew must be 0 or more, got {skew}")
            _make_room(json)
            _make_room(plot := plot or json.with_suffix(".png"))

            from metashuffle_plugin.bench.runner import Runner

            runner = Runner(cpu, shlex.join(["metashuffle", *sys.argv[1:]]), json)
            if suite == "meta":
                results = runner.meta()
            else:
                names = None if peers is None else [name.strip() for name in peers.split(",")]
                results = runner.layers(cases, sorted(set(counts)), skew or 0.0, names, notes)
    except BenchError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None
    _present(results, markdown, json, plot)


def _refuse(mode: str, options: dict[str, object]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise BenchError(f"{mode} does not take {', '.join(given)}; drop one or the other")


def _make_room(path: Path | None) -> None:
    """Fail before the run, and not after it, if `path` cannot be written."""
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}; pick another path") from None


def _present(results: Results, markdown: bool, json: Path | None, plot: Path | None) -> None:
    if markdown:
        print(report.markdown(results))
    else:
        report.show(results)
    if plot is not None:
        from metashuffle_plugin.bench.plot import draw

        draw(results, plot)
        typer.echo(f"Wrote {' and '.join(str(path) for path in (json, plot) if path)}.", err=True)
    if failures := results.our_failures():
        typer.echo(f"error: we failed or were wrong in {len(failures)} of the cells", err=True)
        raise typer.Exit(1)


if __name__ == "__main__":
    app(prog_name="metashuffle")
