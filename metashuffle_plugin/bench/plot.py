"""Results as a picture."""

import io
import math

from matplotlib import rc, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from metashuffle_plugin.bench.output import PLOT_MARK, Output
from metashuffle_plugin.bench.results import BASELINES, INVARIANT, OURS, Cell, Results
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.plain_text import printable

_OUR_COLOR, _GREY = "#d1361f", "#666666"
_PEERS = {
    OURS: ("MetaShuffle", _OUR_COLOR),
    INVARIANT: ("MetaShuffle, batch-invariant", "#f09a7e"),
    "vllm-triton": ("vLLM Triton", "#1f6fb2"),
    "vllm-tma": ("vLLM Triton, TMA", "#62b8e0"),
    "vllm-cutlass": ("vLLM CUTLASS", "#8a6bbe"),
    "vllm-deep-gemm": ("vLLM DeepGEMM", "#4b2a8c"),
    "vllm-flashinfer-cutlass": ("FlashInfer CUTLASS", "#2e6b2e"),
    "vllm-flashinfer-cutedsl": ("FlashInfer CuTeDSL", "#8c2a5c"),
    "vllm-humming": ("vLLM Humming", "#17406b"),
    "vllm-humming-grouped": ("vLLM Humming, grouped", "#2fb5b0"),
    "vllm-openai": ("vLLM triton_kernels", "#c46bb0"),
    "vllm-wna16": ("vLLM Triton WNA16", "#8c6d31"),
    "vllm-marlin": ("vLLM Marlin", "#8fb339"),
    "fbgemm": ("FBGEMM GenAI", "#1b9e77"),
    "grouped-mm": ("torch._grouped_mm", "#d9a520"),
    "padding": ("padding", "#555555"),
    "slicing": ("slicing", "#aaaaaa"),
}
_PANELS_ACROSS = 4
_MAX_CASES = 32


def draw(results: Results, output: Output) -> None:
    if len({cell.case for cell in results.cells}) > _MAX_CASES:
        raise InputError(f"a plot holds up to {_MAX_CASES} cases; drop --plot")
    picture, form = io.BytesIO(), output.path.suffix.removeprefix(".")
    # Or a name with dollar signs would be a formula.
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        rc("axes.spines", top=False, right=False)
        figure = _meta(results) if results.suite == "meta" else _layers(results)
        figure.savefig(picture, format=form, dpi=140, metadata={"Creator": PLOT_MARK})
    output.write(picture.getvalue())


def _layers(results: Results) -> Figure:
    """A panel for each case, and one for the mean over them."""
    cases = list(dict.fromkeys(cell.case for cell in results.cells))
    means = results.mean_speedups()
    panels = len(cases) + bool(means)
    across, rows = min(panels, _PANELS_ACROSS), math.ceil(panels / _PANELS_ACROSS)
    figure = Figure(figsize=(max(3.1 * across, 8), 2.8 * rows + 1), layout="constrained")
    card = printable(results.card)
    figure.suptitle(f"Speed of the MoE layer as a share of the hardware's limit: {card}")
    lines: dict[object, Line2D] = {}
    for index, case in enumerate(cases):
        axes = figure.add_subplot(rows, across, index + 1)
        _case(axes, [cell for cell in results.cells if cell.case == case])
        axes.set_ylabel("" if index % across else "floor / time (higher is faster)")
        lines |= {line.get_label(): line for line in axes.get_lines()}
    if means:
        _means(figure.add_subplot(rows, across, panels), means)
    if handles := [lines[label] for label, _ in _PEERS.values() if label in lines]:
        labels = 5 if across == _PANELS_ACROSS else 4
        figure.legend(handles=handles, loc="outside lower center", ncols=labels, frameon=False)
    return figure


def _case(axes: Axes, cells: list[Cell]) -> None:
    cells = sorted(cells, key=lambda cell: cell.tokens)
    for name, (label, color) in _PEERS.items():
        if not any(cell.us(name) for cell in cells):
            continue
        axes.plot(
            [(cell.floor_us or math.nan) / (cell.us(name) or math.nan) for cell in cells],
            "o--" if name in BASELINES else "o-",
            label=label,
            color=color,
            linewidth=2.6 if name == OURS else 1.2,
            markersize=5 if name == OURS else 3,
            zorder=3 if name == OURS else 2,
        )
    axes.set_ylim(0, max(1.0, axes.get_ylim()[1]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y", color="#e8e8e8")
    _label(axes, printable(cells[0].case), [cell.tokens for cell in cells])


def _means(axes: Axes, means: dict[int, float]) -> None:
    bars = axes.bar(range(len(means)), list(means.values()), width=0.65, color=_OUR_COLOR)
    axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize=9)
    axes.axhline(1, color=_GREY, linewidth=1, linestyle=":")
    axes.margins(y=0.12)
    _label(axes, "Best peer / ours, geometric mean", list(means))


def _label(axes: Axes, title: str, tokens: list[int]) -> None:
    axes.set_title(title, fontsize=10.5)
    axes.set_xticks(range(len(tokens)), [f"{count:,}" for count in tokens], fontsize=9)
    axes.set_xlabel("tokens", color=_GREY)


def _meta(results: Results) -> Figure:
    """Our speed-up over Meta's figures, and over the two other ways to shuffle."""
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    figure.suptitle(f"MetaShuffle's speed-up: {printable(results.card)}")
    titles = {"": "over Meta's figures", "pytorch": "over PyTorch", "fbgemm": "over FBGEMM GenAI"}
    for index, (name, title) in enumerate(titles.items()):
        ratios = {
            printable(cell.case).replace(", ", "\n")
            if cell.target_us
            else f"{printable(cell.case)}, T={cell.tokens}": theirs / ours
            for cell in results.cells
            if (theirs := cell.us(name) if name else cell.target_us) and (ours := cell.us(OURS))
        }
        axes = figure.add_subplot(1, len(titles), index + 1)
        bars = axes.barh(list(ratios), list(ratios.values()), height=0.6, color=_OUR_COLOR)
        axes.bar_label(bars, fmt="%.2f×", padding=2)
        axes.axvline(1, color=_GREY, linewidth=1, linestyle=":")
        axes.set_title(title, fontsize=10.5)
        axes.tick_params(labelsize=8.5)
        axes.margins(x=0.25)
        axes.invert_yaxis()
    return figure
