"""The `metashuffle` command. Each subcommand imports what it needs, so that help is quick."""

import io
import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from typer import Argument, Option
from typer.core import TyperGroup

from metashuffle_plugin import hub
from metashuffle_plugin.bench import model_config, output, report, selection
from metashuffle_plugin.bench.cases import PRECISIONS, PRESETS, token_counts
from metashuffle_plugin.bench.output import Output
from metashuffle_plugin.bench.results import Results
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.plain_text import printable

_TOKENS = "1,8,128,2048,16384"
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_NO_PLOTS = "plots need matplotlib; pip install 'metashuffle[bench]'"

_Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]

# Typer exports only this subclass of the error that its parser raises.
_UsageError: Any = typer.BadParameter.__base__


class _Commands(TyperGroup):
    """Bad input ends with one line and status 2, whether the parser finds it or a command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args:
            return super().parse_args(ctx, args)  # Shows the help.
        ctx.meta["as_json"] = "--json" in args
        with _refusing(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _refusing(ctx):
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    help="MetaShuffle, a fast mixture-of-experts layer for LLM serving.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def doctor(as_json: _Json = False) -> None:
    """Examine the GPU, the providers and the engines. Exits with 1 on a problem."""
    with redirect_stdout(sys.stderr):
        from metashuffle_plugin.doctor import examine

        findings = examine()
    healthy = all(finding.status != "problem" for finding in findings)
    with _printing():
        if as_json:
            _print_json({"ok": healthy, "findings": findings})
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
    with redirect_stdout(sys.stderr):
        experts = model_config.read(hub.locate(model), tp, ep)

        from metashuffle_plugin.check import check

        verdict = check(experts)
    with _printing():
        if as_json:
            _print_json(verdict)
        else:
            print(*map(printable, [verdict.summary, *verdict.notes]), sep="\n")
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
    with redirect_stdout(sys.stderr):
        if as_json:
            _refuse("--json", {"--markdown": markdown or None})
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
            cases, notes = selection.select(presets or None, config, tp, shape, precision)
            counts, reading = token_counts(_TOKENS if tokens is None else tokens)
            if skew is not None and not 0 <= skew < math.inf:
                raise InputError(f"--skew must be 0 or more, got {skew}")
            saved.check()
            if drawn is not None:
                _check_apart(saved, drawn)

            from metashuffle_plugin.bench.runner import Runner

            if suite == "meta":
                results = Runner(cpu, saved).meta()
            else:
                names = None if peers is None else [name.strip() for name in peers.split(",")]
                results = Runner(cpu, saved).layers(
                    *(cases, counts, notes + reading, names),
                    skew=skew or 0.0,
                    invariant=batch_invariant,
                    warm=warm,
                )
        if saved is not None:
            drawn = drawn or _default_plot(saved)
        if drawn is not None:
            from metashuffle_plugin.bench.plot import draw

            draw(results, drawn)
    with _printing():
        if as_json:
            _print_json(results)
        elif markdown:
            print(report.markdown(results))
        else:
            report.show(results)
    if written := [str(file.path) for file in (saved, drawn) if file]:
        _say(f"Wrote {' and '.join(written)}.")
    if failures := results.our_failures():
        _say(f"error: we failed or were wrong in {len(failures)} of the cells")
        raise typer.Exit(1)


@contextmanager
def _refusing(ctx: Any) -> Iterator[None]:
    try:
        yield
    except (InputError, _UsageError) as error:
        line = str(error)
        if isinstance(error, _UsageError):
            line = f"{error.format_message().removesuffix('.')}; see --help"
        _say(f"error: {line}")
        if ctx.meta["as_json"] and not sys.stdout.closed:
            _print_json({"error": printable(line)})
        raise typer.Exit(2) from None


@contextmanager
def _printing() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # The reader has had enough, and Typer ends quietly.
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # Or Python would try again as it exits.
        raise InputError(f"cannot print the result: {error.strerror}; send it elsewhere") from None


def _say(line: str) -> None:
    typer.echo(printable(line), err=True)


def _print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=1))


def _refuse(mode: str, options: dict[str, object]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{mode} does not take {', '.join(given)}; drop one or the other")


def _plot_output(path: Path) -> Output:
    if path.suffix not in _PLOT_SUFFIXES:
        raise InputError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}, got {path.name!r}")
    if find_spec("matplotlib") is None:
        raise InputError(_NO_PLOTS)
    (drawn := output.for_plot(path)).check()
    return drawn


def _check_apart(saved: Output, drawn: Output) -> None:
    if saved.target == drawn.target:
        raise InputError(f"{saved.path} cannot hold both the results and the plot; rename one")


def _default_plot(saved: Output) -> Output | None:
    """Nobody asked for it, so its absence is no error."""
    try:
        return _plot_output(saved.path.with_suffix(".png"))
    except InputError as error:
        _say(f"No plot will be drawn: {error}.")
        return None


if __name__ == "__main__":
    app(prog_name="metashuffle")
