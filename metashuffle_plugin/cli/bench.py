"""`metashuffle bench`."""

import math
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from metashuffle_plugin.bench import cases, output, report
from metashuffle_plugin.bench.cases import DEFAULTS, PRESETS, Case
from metashuffle_plugin.bench.output import Output
from metashuffle_plugin.bench.results import Results
from metashuffle_plugin.cli.terminal import AsJson, print_json, printing, say
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.models.config import read

_TOKENS = "1,8,128,2048,16384"
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    presets: Annotated[
        list[str] | None,
        Argument(
            help=f"Names or their beginnings. By default {', '.join(DEFAULTS)}. There are also "
            f"{', '.join(name for name in PRESETS if name not in DEFAULTS)}."
        ),
    ] = None,
    config: Annotated[Path | None, Option(help="A model's config.json, or its folder.")] = None,
    tp: Annotated[int | None, Option(help="The tensor-parallel size for --config.")] = None,
    ep: Annotated[
        int | None, Option(help="How many ranks hold different experts, for --config or --shape.")
    ] = None,
    shape: Annotated[
        str | None, Option(metavar="E,K,D,F", help="Experts, top-k, hidden size, expert width.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(
            help="For --shape or --config: bf16, fp8-tensor, fp8-row, fp8-block, mxfp4, nvfp4, "
            "int4-g32, int4-g64, int4-g128 or int4-row. For INT4, add -zp for zero points, and "
            "then -act for act-order. End another 4-bit name in -a8 for FP8 activations."
        ),
    ] = None,
    tokens: Annotated[str | None, Option(help="Token counts.", show_default=_TOKENS)] = None,
    skew: Annotated[float | None, Option(help="0 routes evenly, and 1 by Zipf's law.")] = None,
    peers: Annotated[
        str | None,
        Option(
            help="Any of vllm-triton, vllm-tma, vllm-cutlass, vllm-deep-gemm, "
            "vllm-flashinfer-cutlass, vllm-flashinfer-cutedsl, vllm-humming, vllm-humming-grouped, "
            "vllm-openai, vllm-wna16, vllm-marlin, fbgemm, grouped-mm, padding and slicing, with "
            "commas; metashuffle for us alone.",
            show_default="all that are installed",
        ),
    ] = None,
    batch_invariant: Annotated[
        bool, Option("--batch-invariant", help="Also time our batch-invariant mode.")
    ] = False,
    warm: Annotated[
        bool, Option("--warm", help="The peers have run here before: skip their trial runs.")
    ] = False,
    force: Annotated[
        str | None, Option(help="Our launch choices, such as path=pipelined,up.stages=3.")
    ] = None,
    suite: Annotated[
        str | None, Option(help="layer, or meta for the figures that Meta published.")
    ] = None,
    cpu: Annotated[bool, Option("--cpu", help="Run eagerly on the CPU, to try it out.")] = False,
    out: Annotated[
        Path | None, Option(help="Where to save the results.", show_default="bench-SUITE.json")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="Where to save the plot.", show_default="beside new results")
    ] = None,
    load: Annotated[Path | None, Option(help="Show saved results; needs no GPU.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print tables in Markdown.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check and time the layer beside its peers. Exits with 1 if ours fails."""
    layer_options: dict[str, object] = {"presets": presets or None, "--config": config, "--tp": tp}
    layer_options |= {"--ep": ep, "--shape": shape, "--precision": precision, "--tokens": tokens}
    layer_options |= {"--skew": skew, "--peers": peers, "--cpu": cpu, "--warm": warm}
    layer_options |= {"--batch-invariant": batch_invariant, "--force": force}
    with redirect_stdout(sys.stderr):
        if as_json:
            _refuse("--json", {"--markdown": markdown})
        saved, drawn = None, None if plot is None else _plot_output(plot)
        if load is not None:
            _refuse("--load", layer_options | {"--suite": suite, "--out": out})
            results = Results.load(load)
        else:
            saved = output.for_results(out or Path(f"bench-{suite or 'layer'}.json"))
            if suite == "meta":
                _refuse("--suite meta", layer_options)
            elif suite not in (None, "layer"):
                raise InputError(f"unknown suite {suite!r}; use layer or meta")
            chosen, notes = _select(presets or [], config, tp, ep, shape, precision)
            counts, reading = cases.token_counts(_TOKENS if tokens is None else tokens)
            if skew is not None and not 0 <= skew < math.inf:
                raise InputError(f"--skew must be 0 or more, got {skew}")
            saved.check()
            if drawn is not None and drawn.target == saved.target:
                raise InputError(f"{plot} cannot hold both the results and the plot; rename one")

            from metashuffle_plugin.bench.runner import Runner

            runner = Runner(cpu, saved, skew or 0.0, batch_invariant, warm, force or "")
            if suite == "meta":
                results = runner.meta()
            else:
                names = None if peers is None else [name.strip() for name in peers.split(",")]
                results = runner.layers(chosen, counts, notes + reading, names)
            drawn = drawn or _default_plot(saved)
        if drawn is not None:
            from metashuffle_plugin.bench.plot import draw

            draw(results, drawn)
    with printing():
        if as_json:
            print_json(results)
        elif markdown:
            print(report.markdown(results))
        else:
            report.show(results)
    if written := [str(file.path) for file in (saved, drawn) if file]:
        say(f"Wrote {' and '.join(written)}.")
    if failures := results.our_failures():
        say(f"error: we failed or were wrong in {len(failures)} of the cells")
        raise typer.Exit(1)


def _select(
    names: list[str],
    config: Path | None,
    tp: int | None,
    ep: int | None,
    shape: str | None,
    precision: str | None,
) -> tuple[list[Case], list[str]]:
    """The cases, and notes on how they differ from what was asked for."""
    if sum(source is not None for source in (names or None, config, shape)) > 1:
        raise InputError("presets, --config and --shape exclude each other; give one of them")
    if tp is not None and config is None:
        raise InputError("--tp goes with --config; presets and shapes are already per GPU")
    ranks = 1 if ep is None else ep
    if config is not None:
        case, notes = cases.stand_in(read(config, 1 if tp is None else tp, ranks), precision)
        return [case], notes
    if shape is not None:
        return [cases.from_shape(shape, "bf16" if precision is None else precision, ranks)], []
    for option, value in (("--precision", precision), ("--ep", ep)):
        if value is not None:
            raise InputError(f"{option} goes with --shape or --config; a preset names its own")
    return cases.presets(names or DEFAULTS), []


def _refuse(mode: str, options: dict[str, object]) -> None:
    given = [name for name, value in options.items() if value is not None and value is not False]
    if given:
        raise InputError(f"{mode} does not take {', '.join(given)}; drop one or the other")


def _plot_output(path: Path) -> Output:
    if path.suffix not in _PLOT_SUFFIXES:
        raise InputError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}, got {path.name!r}")
    if find_spec("matplotlib") is None:
        raise InputError("plots need matplotlib; pip install 'metashuffle[bench]'")
    (drawn := output.for_plot(path)).check()
    return drawn


def _default_plot(saved: Output) -> Output | None:
    """Nobody asked for it, so its absence is no error."""
    try:
        return _plot_output(saved.path.with_suffix(".png"))
    except InputError as error:
        say(f"No plot will be drawn: {error}.")
        return None
