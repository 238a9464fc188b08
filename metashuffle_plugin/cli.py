"""The `metashuffle` command. Each subcommand imports what it needs, so that help is quick."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from metashuffle_plugin import hub
from metashuffle_plugin.bench import model_config, report, selection
from metashuffle_plugin.bench.cases import PRECISIONS, PRESETS, positive_integers
from metashuffle_plugin.bench.results import Results
from metashuffle_plugin.input_error import InputError

_TOKENS = "1,8,128,2048,16384"
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_NO_PLOTS = "plots need matplotlib; pip install 'metashuffle[bench]'"

_Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]

app = typer.Typer(
    help="MetaShuffle, a fast mixture-of-experts layer for LLM serving.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def doctor(as_json: _Json = False) -> None:
    """Examine the GPU, the providers and the engines. Exits with 1 on a problem."""
    with _working(as_json):
        from metashuffle_plugin.doctor import examine

        findings = examine()
    healthy = all(finding.status != "problem" for finding in findings)
    if as_json:
        _print_json({"ok": healthy, "findings": [asdict(finding) for finding in findings]})
    else:
        print(*findings, sep="\n")
    raise typer.Exit(not healthy)


@app.command()
def check(
    model: Annotated[str, Argument(help="A hub name, a folder or a config.json.")],
    tp: Annotated[int, Option(help="The tensor-parallel size.")] = 1,
    ep: Annotated[int, Option(help="How many of those ranks hold different experts.")] = 1,
    as_json: _Json = False,
) -> None:
    """Say whether a model is served, and on a GPU time it. Exits with 1 if not."""
    with _working(as_json):
        experts = model_config.read(hub.locate(model), tp, ep)

        from metashuffle_plugin.check import check

        verdict = check(experts)
    if as_json:
        _print_json(asdict(verdict))
    else:
        print(verdict.summary, *verdict.notes, sep="\n")
        if verdict.results is not None:
            report.show_errors_and_times(verdict.results)
    raise typer.Exit(not verdict.served)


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
    batch_invariant: Annotated[
        bool, Option("--batch-invariant", help="Also time our batch-invariant mode.")
    ] = False,
    warm: Annotated[
        bool, Option("--warm", help="The peers have run here before: skip their trial runs.")
    ] = False,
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
    as_json: _Json = False,
) -> None:
    """Check and time the layer beside its peers. Exits with 1 if ours fails."""
    layer_options: dict[str, object]
    layer_options = {"presets": presets or None, "--config": config, "--tp": tp, "--shape": shape}
    layer_options |= {"--precision": precision, "--tokens": tokens, "--skew": skew}
    layer_options |= {"--peers": peers, "--cpu": cpu or None, "--warm": warm or None}
    layer_options |= {"--batch-invariant": batch_invariant or None}
    with _working(as_json):
        if as_json:
            _refuse("--json", {"--markdown": markdown or None})
        _check_plot(plot)
        if load is not None:
            _refuse("--load", layer_options | {"--suite": suite, "--out": out})
            results = Results.load(load)
        else:
            out = out or Path(f"bench-{suite or 'layer'}.json")
            if suite == "meta":
                _refuse("--suite meta", layer_options)
            elif suite not in (None, "layer"):
                raise InputError(f"unknown suite {suite!r}; use layer or meta")
            cases, notes = selection.select(presets or None, config, tp, shape, precision)
            counts = positive_integers("--tokens", _TOKENS if tokens is None else tokens)
            if skew is not None and not 0 <= skew < math.inf:
                raise InputError(f"--skew must be 0 or more, got {skew}")
            _make_room(out)
            plot = plot or _default_plot(out)

            from metashuffle_plugin.bench.runner import Runner

            if suite == "meta":
                results = Runner(cpu, out).meta()
            else:
                names = None if peers is None else [name.strip() for name in peers.split(",")]
                results = Runner(cpu, out).layers(
                    *(cases, sorted(set(counts)), notes, names),
                    skew=skew or 0.0,
                    invariant=batch_invariant,
                    warm=warm,
                )
    if as_json:
        _print_json(asdict(results))
    elif markdown:
        print(report.markdown(results))
    else:
        report.show(results)
    _finish(results, out, plot)


@contextmanager
def _working(as_json: bool) -> Iterator[None]:
    """Keep what libraries print out of the result, and end on bad input with one line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError as error:
        line = " ".join(str(error).splitlines())
        typer.echo(f"error: {line}", err=True)
        if as_json:
            _print_json({"error": line})
        raise typer.Exit(2) from None


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def _refuse(mode: str, options: dict[str, object]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{mode} does not take {', '.join(given)}; drop one or the other")


def _check_plot(path: Path | None) -> None:
    if path is None:
        return
    if path.suffix not in _PLOT_SUFFIXES:
        raise InputError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}, got {path.name!r}")
    if find_spec("matplotlib") is None:
        raise InputError(_NO_PLOTS)
    _make_room(path)


def _default_plot(out: Path) -> Path | None:
    if find_spec("matplotlib") is None:
        typer.echo(f"No plot will be drawn: {_NO_PLOTS}.", err=True)
        return None
    _check_plot(path := out.with_suffix(".png"))
    return path


def _make_room(path: Path) -> None:
    """Fail before the run, and not after it, if `path` cannot be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; pick another path") from None


def _finish(results: Results, out: Path | None, plot: Path | None) -> None:
    if plot is not None:
        from metashuffle_plugin.bench.plot import draw

        draw(results, plot)
    if written := [str(path) for path in (out, plot) if path]:
        typer.echo(f"Wrote {' and '.join(written)}.", err=True)
    if failures := results.our_failures():
        typer.echo(f"error: we failed or were wrong in {len(failures)} of the cells", err=True)
        raise typer.Exit(1)


if __name__ == "__main__":
    app(prog_name="metashuffle")
