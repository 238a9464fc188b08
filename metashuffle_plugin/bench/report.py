"""Results as tables, for a terminal or in Markdown."""

from collections import Counter, defaultdict
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from metashuffle_plugin.bench.results import INVARIANT, OURS, SHUFFLERS, Cell, Rate, Results
from metashuffle_plugin.plain_text import markdown_cell, markdown_code, markdown_line, printable

_NONE = "-"
_UNITS: dict[Rate, str] = {
    "read_tbps": "TB/s read",
    "bf16_tflops": "TFLOP/s in BF16",
    "fp8_tflops": "in FP8",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def show_errors_and_times(results: Results) -> None:
    names = results.timed_layers()
    rows = [
        _where(cell) + [_number(cell.outcomes[name].error, ".2%") for name in names]
        for cell in results.cells
    ]
    errors = Table("Error of the worst row, from float32", ["case", "T", *names], rows)
    show(results, [errors, _times(results)])


def show(results: Results, tables: list[Table] | None = None) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    print(printable(_heading(results)))
    for title, header, rows in tables or _tables(results):
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(map(printable, header)):
            table.add_column(name, justify="right" if index else "left", no_wrap=True)
        for row in rows:
            table.add_row(*map(printable, row))
        # A table wider than the terminal keeps its digits.
        table.width = console.measure(table, options=console.options.update_width(2**31)).maximum
        console.width = max(console.width, table.width)
        console.print(f"\n{title}", style="bold")
        console.print(table)
    print(*map(printable, _notes(results)), sep="\n")


def markdown(results: Results) -> str:
    parts = [markdown_line(_heading(results))]
    for title, header, rows in _tables(results):
        lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
        table = "\n".join(f"| {' | '.join(map(markdown_cell, line))} |" for line in lines)
        parts += [f"**{title}**", table]
    notes = [markdown_line(note) for note in (*_notes(results), f"Method: {results.method}")]
    notes.append(f"Command: {markdown_code(results.command)}")
    return "\n\n".join([*parts, "\n".join(f"- {note}" for note in notes)])


def _heading(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    rates = ", ".join(
        f"{rate:{',.0f' if rate >= 100 else '.3g'}} {unit}"
        for name, unit in _UNITS.items()
        if (rate := results.rates.get(name)) is not None
    )
    return f"{results.card}: {rates}. {versions}."


def _tables(results: Results) -> list[Table]:
    if results.suite == "meta":
        tables = [_meta_figures(results), _meta_shuffling(results)]
    else:
        tables = [_times(results), _memory(results), _invariance(results)]
        tables += [_means(results, a8=False), _means(results, a8=True)]
    return [table for table in tables if table.rows]


def _times(results: Results) -> Table:
    names = results.timed_layers()
    header = ["case", "T", "floor", *names, "best peer / ours", "TFLOP/s", "TB/s"]
    rows = [
        [*_where(cell), _us(cell.floor_us)]
        + [_time(cell, name) for name in names]
        + [_number(cell.speedup(), ".2f"), *_throughput(cell)]
        for cell in results.cells
    ]
    return Table("Time in µs, and our throughput", header, rows)


def _memory(results: Results) -> Table:
    names = results.timed_layers()
    rows = [
        _where(cell) + [_number(cell.outcomes[name].peak_bytes, ",.2f", 2**20) for name in names]
        for cell in results.cells
        if cell.outcomes[OURS].peak_bytes is not None
    ]
    return Table("Peak extra memory in MiB", ["case", "T", *names], rows)


def _invariance(results: Results) -> Table:
    ratios: dict[str, dict[int, str]] = defaultdict(dict)
    cells = [cell for cell in results.cells if INVARIANT in cell.outcomes]
    for cell in cells:
        ratios[cell.case][cell.tokens] = _over_ours(cell, cell.us(INVARIANT))
    counts = sorted({cell.tokens for cell in cells})
    rows = [[case, *(row.get(count, _NONE) for count in counts)] for case, row in ratios.items()]
    title = "Time in the batch-invariant mode / in the default one"
    return Table(title, ["T", *(f"{count:,}" for count in counts)], rows)


def _means(results: Results, a8: bool) -> Table:
    speedups = results.speedups(a8)
    rows = [
        ["geometric mean", *(f"{mean:.2f}" for mean in results.mean_speedups(a8).values())],
        ["worst case", *(f"{min(values):.2f}" for values in speedups.values())],
        ["cases", *(str(len(values)) for values in speedups.values())],
    ]
    header = ["T", *(f"{tokens:,}" for tokens in speedups)]
    title = "Best peer's time / ours" + ", with FP8 activations on 4-bit weights" * a8
    return Table(title, header, rows if speedups else [])


def _meta_figures(results: Results) -> Table:
    header = ["case", "T", "floor", OURS, "TFLOP/s", "TB/s", "Meta's H100", "target"]
    rows = [
        [
            *(*_where(cell), _us(cell.floor_us), _time(cell, OURS), *_throughput(cell)),
            *(cell.published, _us(cell.target_us), _over_ours(cell, cell.target_us)),
        ]
        for cell in results.cells
        if cell.target_us
    ]
    return Table("Time in µs beside Meta's", [*header, "target / ours"], rows)


def _meta_shuffling(results: Results) -> Table:
    ratios = [f"{name} / ours" for name in SHUFFLERS]
    header = ["case", "T", OURS, *SHUFFLERS, *ratios, "Meta's H100"]
    rows = [
        _where(cell)
        + [_time(cell, name) for name in (OURS, *SHUFFLERS)]
        + [*(_over_ours(cell, cell.us(name)) for name in SHUFFLERS), cell.published]
        for cell in results.cells
        if not cell.target_us
    ]
    return Table("Index shuffling in µs", header, rows)


def _notes(results: Results) -> list[str]:
    """The run's notes, and why each time that is missing is so."""
    places: dict[str, list[Cell]] = defaultdict(list)
    verbs = {"skipped": "does not apply", "failed": "FAILED", "wrong": "is WRONG"}
    for cell in results.cells:
        for name, outcome in cell.outcomes.items():
            if outcome.status != "ok":
                places[f"{name} {verbs[outcome.status]}: {outcome.reason}"].append(cell)

    sizes = Counter(cell.case for cell in results.cells)

    def listed(cells: list[Cell]) -> str:
        whole = {case for case, n in Counter(c.case for c in cells).items() if n == sizes[case]}
        names = (c.case if c.case in whole else f"{c.case} at T={c.tokens}" for c in cells)
        return "; ".join(dict.fromkeys(names))

    cut = "This run was cut off; these are the cells that it finished."
    notes = [] if results.finished else [cut]
    if providers := sorted({case.provider for case in results.cases if case.provider}):
        notes.append(f"Our provider: {', '.join(providers)}.")
    return notes + results.notes + [f"{why} ({listed(cells)})." for why, cells in places.items()]


def _where(cell: Cell) -> list[str]:
    return [cell.case, f"{cell.tokens:,}"]


def _time(cell: Cell, name: str) -> str:
    outcome = cell.outcomes[name]
    return outcome.status.upper() if outcome.status in ("failed", "wrong") else _us(outcome.us)


def _throughput(cell: Cell) -> list[str]:
    if not (us := cell.us(OURS)):
        return [_NONE, _NONE]
    return [f"{1e-6 * cell.flops / us:,.1f}", f"{1e-6 * cell.bytes / us:.2f}"]


def _over_ours(cell: Cell, us: float | None) -> str:
    ours = cell.us(OURS)
    return _number(us / ours if us and ours else None, ".2f")


def _us(value: float | None) -> str:
    return _number(value, ".1f" if value and value < 100 else ",.0f")


def _number(value: float | None, form: str, unit: int = 1) -> str:
    return _NONE if value is None else format(value / unit, form)
